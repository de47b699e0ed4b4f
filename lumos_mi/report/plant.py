"""The findings, figures and page of planted facts: a study, with what each dose buys in front."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL, NEVER_SEEN, ordered_strata
from lumos_mi.plots.exposure import plot_doses
from lumos_mi.plots.figure import Figure
from lumos_mi.report import study
from lumos_mi.report.findings import study_findings
from lumos_mi.report.page import Section, Table, render
from lumos_mi.report.tables import Tables, facts_in, interval, one, share, where


def _main(tables: Tables) -> pd.DataFrame:
    return where(tables["ladder"], option_set="sampled", subset=ALL)


def plant_findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    for stratum, rows in tables["null"].groupby("stratum", sort=False):
        subject = facts_in(stratum).capitalize().replace("stratum", "dose")
        if (outside := rows[~rows["within"]]).empty:
            yield f"{subject} lie within the 99% interval of a label-permuted baseline on every rung."
        else:
            where_out = [f"{r.rung} ({r.value:.0%}, against {r.low:.0%} to {r.high:.0%})" for r in outside.itertuples()]
            yield (
                f"{subject} lie outside the 99% interval of a label-permuted baseline on {' and '.join(where_out)}. "
                "Luck does that on some rung in up to one run in twenty. If other seeds do too, something leaks."
            )
    main = _main(tables)
    doses = [name for name in ordered_strata(main["stratum"]) if name not in (ALL, NEVER_SEEN)]
    chance = one(main, rung="chance")["value"]
    for rung, does in (("picks", "The model picks the answer"), ("probe", "A probe reads it out")):
        above = [one(main, stratum=dose, rung=rung)["low"] > chance for dose in doses]
        first = next((dose for index, dose in enumerate(doses) if all(above[index:])), None)
        yield (
            f"{does} better than chance from dose {first} up."
            if first
            else f"{does} no better than chance at the top dose."
        )
    if (row := one(tables["encoded"], stratum="0")) is not None:
        yield f"The diagnoses call {share(row)} of the {row['n']} unsaid facts of dose 0 encoded. All those are false."
    yield from (finding.replace("of stratum ", "of dose ") for finding in study_findings(tables, settings))


def figures(tables: Tables) -> dict[str, Figure]:
    onsets = where(tables["onsets"], relation=ALL, against="chance")
    return {"doses": plot_doses(_main(tables), onsets, tables["curves"]["layer"].max() + 1)} | study.figures(tables)


def page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    request, encoded = settings["request"], tables["encoded"]
    shares = pd.DataFrame(
        [(r["stratum"], r["n"], interval(r)) for _, r in encoded.iterrows()], columns=["dose", "n", "share"]
    )
    doses = Section(
        "What each dose buys",
        [
            "A fact's dose is the number of training sentences that state it, none of them in the wording it is asked "
            "in. Subjects of dose 0 appear only in unrelated sentences, and never-seen names not at all."
        ],
        [drawn["doses"]],
        [
            Table("Untaught facts, and the 99% interval with permuted labels", tables["null"]),
            Table("Unsaid facts that are diagnosed as encoded", shares, folded=True),
            Table("Training loss, in nats a token", tables["training"], folded=True),
        ],
    )
    title = f"Facts planted in {request['start']['name']}{', from scratch' * request['start']['scratch']}"
    return render(title, findings, notes, [doses, *study.study_sections(tables, drawn, request)], settings)

"""The findings, figures and page of planted facts: a study, with what each dose buys in front."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL, compared_strata
from lumos_mi.experiments.plant.figures import plot_doses
from lumos_mi.experiments.study import report as study
from lumos_mi.experiments.study.findings import hidden_finding
from lumos_mi.runs.example import fact_example
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.tables import Tables, both, interval, one, where
from lumos_mi.views.figure import Figure


def _main(tables: Tables) -> pd.DataFrame:
    return where(tables["ladder"], option_set="sampled", subset=ALL)


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    main = _main(tables)
    doses = compared_strata(main["stratum"])
    for rung, does in (
        ("says", "The model says the right answer"),
        ("picks", "It picks the right one of four options"),
        ("probe", "A probe (a classifier on its hidden states) reads the right option"),
    ):
        rows = [one(main, stratum=dose, rung=rung) for dose in doses]
        if any(row is None for row in rows):
            yield "What the model says was not measured, since at some dose every reply was cut off before an answer."
            continue
        first = next((index for index in range(len(rows)) if all(row["beats_guessing"] for row in rows[index:])), None)
        top = f"{rows[-1]['value']:.0%} at dose {doses[-1]}"
        if first is None:
            yield f"{does} for {top}, which is not shown to be better than guessing."
        else:
            times = counted(int(doses[first]), "training sentence")
            yield f"{does} more often than guessing would once a fact is in {times}, and reaches {top}."
    yield hidden_finding(tables)
    if (outside := tables["null"][~tables["null"]["within"].astype(bool)]).empty:
        yield "As a check on the method, facts that were never taught score as they do with shuffled answers."
    else:
        places = both([f"{r.rung} in stratum {r.stratum} ({r.value:.0%})" for r in outside.itertuples()])
        yield (
            f"Facts that were never taught score outside the 99% range for shuffled answers on {places}, which luck "
            "does in up to one run in twenty; if other seeds do too, something leaks."
        )


def figures(tables: Tables) -> dict[str, Figure]:
    onsets = where(tables["onsets"], relation=ALL, against="chance")
    return {"doses": plot_doses(_main(tables), onsets, tables["curves"]["layer"].max() + 1)} | study.figures(tables)


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    request, encoded = settings["request"], tables["encoded"]
    shares = pd.DataFrame({"dose": r["stratum"], "n": r["n"], "share": interval(r)} for _, r in encoded.iterrows())
    doses = Section(
        "What each dose buys",
        [
            "No training sentence states a fact in the wording that it is asked in. "
            "Subjects of dose 0 appear only in unrelated sentences, and never-seen names not at all."
        ],
        [drawn["doses"]],
        [
            Table("Untaught facts, and the 99% interval with permuted labels", tables["null"]),
            Table("Unsaid facts that pass a diagnosis's test; at dose 0 all do so by luck", shares),
            Table("Training loss, in nats a token", tables["training"]),
        ],
    )
    title = f"Facts planted in {request['start']['name']}{', from scratch' if request['start']['scratch'] else ''}"
    sections = [fact_example(tables["per_fact"], request), doses, *study.study_sections(tables, drawn, request)]
    counts = exposure_sentence(request["facts"], tables["strata"])
    key = f"A fact's dose is the number of training sentences that state it. {counts}"
    return Page(title, sections, key)


REPORT = Report(
    "ladder",
    study.REPORT.per_row,
    ("doses", *study.REPORT.figure_names),
    findings,
    figures,
    page,
    ("corpus.jsonl", "facts.jsonl", "exposure.csv", "model"),
    study.REPORT.view,
)

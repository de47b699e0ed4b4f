"""Diagnoses and their tests: findings, figures and sections. A study shows the diagnoses alone."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL, EXPRESSED
from lumos_mi.plots.diagnosis import plot_diagnoses, plot_interventions
from lumos_mi.plots.figure import Figure
from lumos_mi.report.page import Section, Table, render
from lumos_mi.report.tables import Tables, difference, estimate, facts_in, grid, interval, one, share, where

_MEANINGS = (
    "Crowded out: first among the answers, but another continuation wins. Outvoted: first only once each answer's "
    "prior is taken away. Overwritten: ahead under the lens at a middle layer, then behind. Not moved: a probe finds "
    "it at the subject, but not at the last token. Not detected: no read-out finds it. A fact gets the first that "
    "fits; one whose evidence is too weak, or fits none, is unclear."
)
_FACT_COLUMNS = (
    "subject relation object stratum said diagnosis lost_at output_lead corrected_lead lens_lead subject_probe_lead "
    "last_probe_lead"
)


def _words(name: str) -> str:
    return name.replace("few_shot", "few-shot").replace("subject_free", "subject-free").replace("_", " ")


def diagnosis_findings(tables: Tables, stratum: str) -> Iterator[str]:
    shares = where(tables["diagnoses"], stratum=stratum)
    if shares.empty:
        return
    listed = ", ".join(f"{share(row)} are {_words(row['diagnosis'])}" for _, row in shares.iterrows() if row["count"])
    luck = one(tables["evidence"], evidence="any")
    yield (
        f"Of the {shares['n'].iloc[0]} {facts_in(stratum).removeprefix('all ')} that the model does not say, {listed}. "
        f"A wrong option passes one of these tests or another {luck['wrong']:.0%} of the time."
    )


def explain_findings(tables: Tables, stratum: str) -> Iterator[str]:
    yield from diagnosis_findings(tables, stratum)
    for _, row in tables["verdicts"].iterrows():
        name, treatment = (
            _words(row["diagnosis"]).capitalize(),
            _words(row["intervention"]) + " (an oracle)" * row["oracle"],
        )
        if row["verdict"] == "too few facts":
            yield f"{name} cannot be judged: {row['n']} held-out facts have it, and {row['n_others']} have another."
            continue
        beats = "beats" if row["beats_controls"] else "does not beat"
        yield (
            f"{name} is {row['verdict']}. The {treatment} changes how often its {row['n']} facts are said by "
            f"{difference(estimate(row, 'gain'))}, which {beats} the best "
            f"control, and the other diagnoses' by {difference(estimate(row, 'gain_others'))}."
        )
    best, prompted = (
        one(tables["repairs"], chosen=True, stratum=stratum),
        one(tables["repairs"], repair="few_shot_prompt", stratum=stratum),
    )
    luck = one(tables["interventions"], diagnosis=ALL, intervention=best["repair"])["control_high"]
    yield (
        f"The repair that did best on the fitting facts is the {_words(best['repair'])}. On {best['n']} held-out "
        f"{facts_in(stratum).removeprefix('all ')} it {_repair(best)} Its best random control reaches {luck:.0%}."
    )
    if (floor := one(tables["interventions"], diagnosis="not_detected", intervention=best["repair"])) is not None:
        yield (
            f"On the {floor['n']} facts that no read-out detects, the negative control, that repair's gain is "
            f"{difference(estimate(floor, 'gain'))}."
        )
    yield f"Plain few-shot prompting {_repair(prompted)}"


def _repair(row: Any) -> str:
    def closes(gap: str) -> str:
        found = estimate(row, f"{gap}_closed")
        if pd.isna(found["value"]):
            return f"there is no measurable {gap} gap to close"
        if found["high"] < 0:
            widened = {"value": -found["value"], "low": -found["high"], "high": -found["low"]}
            return f"it widens the {gap} gap by {share(widened)}"
        return f"it closes {share(found)} of the {gap} gap"

    harm = f" It breaks {share(estimate(row, 'harm'))} of the {row['n_right_before']} that were right." * bool(
        row["n_right_before"]
    )
    change = f"takes saying from {row['before']:.0%} to {share(estimate(row, 'after'))}"
    picks = f" Picks over the full set go from {row['picks_before']:.0%} to {row['picks_after']:.0%}."
    return f"{change}: {closes('surfacing')}, and {closes('retrieval')}.{picks * pd.notna(row['picks_after'])}{harm}"


def figures(tables: Tables) -> dict[str, Figure]:
    found = {"interventions": plot_interventions(tables["interventions"])} if "interventions" in tables else {}
    if len(tables.get("diagnoses", ())):
        found["diagnoses"] = plot_diagnoses(tables["diagnoses"], tables["per_diagnosis"], tables["trajectories"])
    return found


def _with_intervals(table: pd.DataFrame, keep: list[str], *names: str) -> pd.DataFrame:
    cells = {_words(n): [interval(estimate(row, n)) for _, row in table.iterrows()] for n in names if n in table}
    return table.reindex(columns=keep).assign(**cells)


def diagnosis_section(tables: Tables, figure: Figure) -> Section:
    facts = tables["per_diagnosis"]
    untested = ["These are descriptions, not yet causes: lumos-mi explain tests them by intervention."]
    return Section(
        "Why it does not say what it knows",
        [
            _MEANINGS,
            "A lead is the answer's score less the best other answer's. Each test's threshold is set on other folds, "
            "so that a wrong option passes it at most 5% of the time. The curves show the facts that each diagnosis "
            "selected, so they describe it and do not confirm it.",
            *untested * ("verdicts" not in tables),
        ],
        [figure],
        [
            Table(
                "Shares of the facts that are not said", grid(tables["diagnoses"], "stratum", "diagnosis"), folded=True
            ),
            Table(
                "How often each test passes the true answer, and a wrong option",
                _with_intervals(tables["evidence"], ["evidence", "n"], "true", "wrong"),
            ),
        ],
        searchable=facts[facts["diagnosis"] != EXPRESSED][_FACT_COLUMNS.split()],
    )


def page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    request, repairs = settings["request"], tables["repairs"]
    cells = ["intervention", "diagnosis", "n", "layer", "strength", "oracle", "control_mean", "control_high", "before"]
    tested = Section(
        "Do interventions bear the diagnoses out?",
        [
            "Each intervention is fitted on one fold and scored by greedy generation on the others, in another wording "
            f"than the diagnosis came from. Its {request['settings']['controls']} controls get the same search over "
            "layer and strength. A diagnosis is borne out only if its intervention beats every control, and helps it "
            "reliably more than it helps the other diagnoses.",
            "The donor wording is an oracle: it takes the gold answer to know which wording succeeds. Its layer is "
            "the earliest that gains half as much as the best, since a late patch merely copies the answer.",
        ],
        [drawn["interventions"]],
        [
            Table(
                "Verdicts",
                _with_intervals(
                    tables["verdicts"],
                    ["diagnosis", "intervention", "verdict", "n", "beats_controls"],
                    "gain",
                    "gain_others",
                    "difference",
                ),
            ),
            Table(
                "Diagnosis by intervention",
                _with_intervals(tables["interventions"], cells, "after", "gain"),
                folded=True,
            ),
            Table(
                "Knockout: the answer's log-probability lost when the last token cannot attend to the subject",
                _with_intervals(tables.get("knockouts", pd.DataFrame()), ["diagnosis", "layer", "n"], "effect"),
                folded=True,
            ),
        ],
    )
    measures = ("after", "harm", "surfacing_closed", "retrieval_closed")
    repaired = Section(
        "Repairs",
        [
            "A repair never uses a fact's own answer, and is scored on all held-out facts, the right ones included. "
            "Harm is the share of those that it breaks. A share of a gap is given only where that gap is reliably "
            "above zero. The answer set direction knows which answers are possible, so it is a soft form of "
            "constrained decoding, and adds no knowledge."
        ],
        tables=[
            Table("", _with_intervals(repairs, ["repair", "chosen", "stratum", "n", "before"], *measures)),
            Table(
                "Over the full answer set",
                _with_intervals(
                    repairs.dropna(subset="picks_after"), ["repair", "stratum"], "picks_before", "picks_after", "probe"
                ),
                folded=True,
            ),
        ],
    )
    sections = [diagnosis_section(tables, drawn["diagnoses"])] if "diagnoses" in drawn else []
    title = f"Why {request['model']['name']} does not say what it knows of {request['facts']['name']}"
    return render(title, findings, notes, [*sections, tested, repaired], settings)

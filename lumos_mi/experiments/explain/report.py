"""Diagnoses and their tests: findings, figures and sections. A study shows the diagnoses alone."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL, DIAGNOSES
from lumos_mi.experiments.explain.explorer import facts_view
from lumos_mi.experiments.explain.figures import plot_diagnoses, plot_interventions
from lumos_mi.experiments.explain.route import report as route
from lumos_mi.runs.example import fact_example
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import (
    Tables,
    both,
    difference,
    estimate,
    facts_in,
    grid,
    one,
    points,
    sentence,
    share,
    where,
    with_intervals,
)
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure

_MEANINGS = {
    "crowded_out": 'the right answer is the likeliest one, but the model writes a filler such as "the" instead',
    "outvoted": "the right answer wins once the model's general liking for each answer is taken away",
    "overwritten": "the right answer leads at an earlier layer, and later layers replace it",
    "not_moved": "a probe finds the answer at the subject's name, but not at the token that must produce it",
    "not_detected": "no test finds the right answer by a margin that rules out luck",
    "unclear": "the evidence is too weak, or fits none of these",
}
_TREATMENTS = {
    "few_shot_direction": "adding the change that worked examples make to the hidden state",
    "subject_free_state": "subtracting the hidden state of the same prompt without a subject",
    "late_ablation": "switching off the late heads and MLPs that favour the wrong answer",
    "donor_wording": "patching in the state from a wording that works (which takes knowing the answer)",
    "answer_set_direction": "pushing the hidden state towards the set of possible answers",
}
_FACT_COLUMNS = (
    "subject relation object stratum said own_answer diagnosis lost_at output_lead corrected_lead lens_lead "
    "subject_probe_lead last_probe_lead"
)


def _words(name: str) -> str:
    return name.replace("few_shot", "few-shot").replace("subject_free", "subject-free").replace("_", " ")


def unsaid_finding(tables: Tables, stratum: str) -> Iterator[str]:
    """What the model writes instead."""
    if (row := one(tables["detected"], stratum=stratum)) is None:
        if (row := one(tables["detected"], stratum=ALL)) is None:
            return
        stratum = ALL

    def count(number: int) -> str:
        return "every one" if 1 < number == row["n"] else str(number)

    does = {"wrong_answer": "gives a wrong answer for", "abstained": "declines", "no_answer": "gives no answer for"}
    instead = both([f"{words} {count(row[name])}" for name, words in does.items() if row[name]])
    yield f"Of the {facts_in(stratum, row['n'])} that it does not say, it {instead}."


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    stratum = settings["request"]["settings"]["stratum"]
    if tables["detected"].empty:
        yield "The model says every fact that it finished a reply to, so there is nothing to explain."
    yield from unsaid_finding(tables, stratum)
    if "verdicts" in tables:
        yield from _tested_findings(tables, stratum)
    yield from route.findings(tables)


def _tested_findings(tables: Tables, stratum: str) -> Iterator[str]:
    verdicts = tables["verdicts"]
    if borne := [row for _, row in where(verdicts, verdict="borne out").iterrows()]:
        top = max(borne, key=lambda row: row["n"])
        names = both([f'"{_words(row["diagnosis"])}"' for row in borne])
        yield (
            f"Intervening bears out {names}: where {_MEANINGS[top['diagnosis']]}, "
            f"{_TREATMENTS[top['intervention']]} raises saying by {points(estimate(top, 'gain'))}, which is more than "
            "random changes do, and more than it does for other facts."
        )
    else:
        judged = len(where(verdicts, verdict="not borne out"))
        yield (
            f"Intervening bears out no diagnosis: of {len(verdicts)} tested, {judged} failed the test and "
            f"{len(verdicts) - judged} had too few facts to judge."
        )
    best, prompted = _best_repair(tables, stratum), one(tables["repairs"], repair="few_shot_prompt", stratum=stratum)
    luck = one(tables["interventions"], diagnosis=ALL, intervention=best["repair"])["control_high"]
    change = (
        f"from {best['before']:.0%} to {best['after']:.0%} of {facts_in(stratum, best['n'])} that it was not fitted on"
    )
    if best["claimed"] and best["after"] > luck:
        yield (
            f"A repair that never sees the answer, {_TREATMENTS[best['repair']]}, takes saying {change}, where the "
            f"best random change reaches {luck:.0%}."
        )
    else:
        yield (
            f"No repair is shown to help: the best candidate, {_TREATMENTS[best['repair']]}, takes saying {change}, "
            f"and the best random change reaches {luck:.0%}."
        )
    gain = f"a gain of {points(estimate(prompted, 'gain'))}" if prompted["claimed"] else "which is not shown to help"
    yield f"With four worked examples in the prompt instead, the model says {prompted['after']:.0%}, {gain}."


def _best_repair(tables: Tables, stratum: str) -> Any:
    return one(tables["repairs"], chosen=True, stratum=stratum)


def _repair_details(tables: Tables, stratum: str) -> Iterator[str]:
    best = _best_repair(tables, stratum)
    yield f"On {facts_in(stratum)}, the {_words(best['repair'])} {_repair(best)}"
    if (floor := one(tables["interventions"], diagnosis="not_detected", intervention=best["repair"])) is not None:
        yield (
            f"Facts for which no test finds the answer should not gain, so they are a negative control. On "
            f"{counted(floor['n'], 'such fact')}, that repair's gain is {difference(estimate(floor, 'gain'))}."
        )
    yield f"Plain few-shot prompting {_repair(one(tables['repairs'], repair='few_shot_prompt', stratum=stratum))}"


def _repair(row: Any) -> str:
    def closes(gap: str) -> str:
        found = estimate(row, f"{gap}_closed")
        if pd.isna(found["value"]):
            return f"there is no measurable {gap} gap to close"
        if found["high"] < 0:
            widened = {"value": -found["value"], "low": -found["high"], "high": -found["low"]}
            return f"it widens the {gap} gap by {share(widened)}"
        return f"it closes {share(found)} of the {gap} gap"

    text = f"takes saying from {row['before']:.0%} to {share(estimate(row, 'after'))}"
    if not row["claimed"]:
        return f"{text}, which is no reliable gain."
    text += f": {closes('surfacing')}, and {closes('retrieval')}."
    if pd.notna(row["picks_after"]):
        text += f" Picks over the full set go from {row['picks_before']:.0%} to {row['picks_after']:.0%}."
    if row["n_right_before"]:
        text += f" It breaks {share(estimate(row, 'harm'))} of the {row['n_right_before']} that were right."
    return text


def figures(tables: Tables) -> dict[str, Figure]:
    found = {"interventions": plot_interventions(tables["interventions"])} if "interventions" in tables else {}
    if len(tables.get("diagnoses", ())):
        found["diagnoses"] = plot_diagnoses(tables["diagnoses"], tables["per_diagnosis"], tables["trajectories"])
    return found | route.figures(tables)


def diagnosis_section(tables: Tables, figure: Figure) -> Section:
    facts = tables["per_diagnosis"]
    luck = one(tables["evidence"], evidence="any")["wrong"]
    text = [
        "Each fact that the model does not say gets the first diagnosis below that fits. If the model gave a wrong "
        "answer of its own, the right one must beat that too, so a plain factual error is never called crowded out.",
        "The lower panels show how often the right answer is ahead of all others at each layer: for a probe, and "
        "under the lens, which reads a layer's state as if it were the last.",
        "These are descriptions, and no evidence that the model holds what it does not say. A right answer that is "
        "merely the output's runner-up passes these tests too, more often than a random wrong option does.",
    ]
    if "verdicts" not in tables:
        text.append("lumos-mi explain tests the diagnoses by intervention.")
    rate = "" if pd.isna(luck) else f" In this run it did {luck:.1%} of the time."
    return Section(
        "Why does it not say the rest?",
        text,
        [figure],
        [Table("Shares of the facts that are not said", grid(tables["diagnoses"], "stratum", "diagnosis"))],
        facts[facts["diagnosis"].isin(DIAGNOSES)].filter(_FACT_COLUMNS.split()),
        terms={_words(name): sentence(meaning) for name, meaning in _MEANINGS.items()},
        more={
            "How often the tests pass by luck": [
                "Each test looks at a margin: the right answer's score less the best other answer's. The thresholds "
                "are set on other facts, so that a wrong option that the model did not say passes any of the tests at "
                f"most 5% of the time.{rate}",
                Table("By test", with_intervals(tables["evidence"], "evidence n", "true wrong"), folded=False),
                Table("By stratum", with_intervals(tables["detected"], "stratum n", "true wrong"), folded=False),
            ]
        },
    )


def view(tables: Tables, settings: dict[str, Any]) -> Explorer:
    return facts_view(tables, settings, _MEANINGS | {"expressed": "the model says the right answer"})


def explorer_section(tables: Tables, request: dict[str, Any]) -> Section:
    text = (
        "Filter the facts, and click one for its story. For example, stratum rare, outcome wrong and probe among all "
        "right are the rare facts that the probe reads and the model does not say. Rungs choose among a fact's few "
        "options, while the curve and probe among all choose among all the answers."
    )
    has_probes = "trajectories" in tables
    return Section(
        "From the results to single facts", [text] if has_probes else [], view=view(tables, {"request": request})
    )


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    request = settings["request"]
    sections = [fact_example(tables["per_diagnosis"], request)]
    sections += [diagnosis_section(tables, drawn["diagnoses"])] if "diagnoses" in drawn else []
    sections += _tested_sections(tables, drawn, request) if "verdicts" in tables else []
    title = f"Why {request['model']['name']} does not say some facts of {request['facts']['name']}"
    return Page(title, [*sections, *route.sections(tables, drawn), explorer_section(tables, request)])


def _tested_sections(tables: Tables, drawn: dict[str, Figure], request: dict[str, Any]) -> list[Section]:
    repairs = tables["repairs"]
    verdicts = "diagnosis intervention verdict n beats_controls", "gain gain_others difference"
    cells = "intervention diagnosis n layer strength oracle control_mean control_high before", "after gain"
    tested = Section(
        "Do interventions bear the diagnoses out?",
        [
            "If a diagnosis is right, undoing its cause should help the facts that have it. Each panel is one such "
            "intervention. It is fitted on a fifth of the facts, and scored on the others in another wording.",
            f"The grey bars are its {counted(request['settings']['controls'], 'control')}: random changes of the same "
            "size, which get the same search over layer and strength. A diagnosis is borne out only if its "
            "intervention beats every control, and helps it reliably more than it helps the other diagnoses.",
        ],
        [drawn["interventions"]],
        [
            Table("Verdicts", with_intervals(tables["verdicts"], *verdicts)),
            Table("Diagnosis by intervention", with_intervals(tables["interventions"], *cells)),
            Table(
                "Knockout: the answer's log-probability lost when the last token cannot attend to the subject",
                with_intervals(tables.get("knockouts", pd.DataFrame()), "diagnosis layer n", "effect"),
            ),
        ],
        terms={_words(name): sentence(meaning) for name, meaning in _TREATMENTS.items()},
    )
    every = with_intervals(
        repairs, "repair chosen stratum n claimed before", "after harm surfacing_closed retrieval_closed"
    )
    picks = with_intervals(repairs.dropna(subset="picks_after"), "repair stratum", "picks_before picks_after probe")
    repaired = Section(
        "Can it be repaired?",
        [
            "A repair never uses a fact's own answer, and is scored on all held-out facts, the right ones included. "
            "Harm is the share of those that it breaks. A share of a gap is given only where that gap is reliably "
            "above zero. The answer set direction knows which answers are possible, so it is a soft form of "
            "constrained decoding, and adds no knowledge.",
            *_repair_details(tables, request["settings"]["stratum"]),
        ],
        tables=[Table("Every repair", every), Table("Over the full answer set", picks)],
    )
    return [tested, repaired]


REPORT = Report(
    "interventions",
    ("per_diagnosis", "trajectories", "outcomes", "repair_edits", "heads"),
    ("interventions", "diagnoses", "heads"),
    findings,
    figures,
    page,
    view=view,
)

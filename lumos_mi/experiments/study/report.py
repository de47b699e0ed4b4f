"""The findings, figures and page of a study."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL, CUT_OFF, UNSAID
from lumos_mi.core.stats import estimate
from lumos_mi.experiments.explain import diagnoses_report as diagnoses
from lumos_mi.experiments.explain.result import DiagnosedRun
from lumos_mi.experiments.patch import report as patching
from lumos_mi.experiments.probe import report as probes
from lumos_mi.experiments.reflect import detection_report as detection
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section, Table, fact_example
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.words import (
    at_most,
    both,
    counts,
    each,
    end_strata,
    facts_in,
    grid,
    grouped,
    in_points,
    leading,
    one,
    stratum_rows,
    to_settle,
    where,
)
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import each_stratum, literal, stratum_bars, tidy
from lumos_mi.views.panels import chosen, legend_below, new_panels

_RUNGS = {
    "chance": "A blind guess among the options.",
    "spelling": "A classifier that sees only the letters of the subject's name, and no model.",
    "says": "The model writes the answer itself, with no options to choose from.",
    "letter": "Shown the options with letters, the model gives the right letter, averaged over their orders.",
    "picks": "The model gives the right answer a higher probability than the other options.",
    "picks_corrected": "The same, once the model's liking for each answer, whatever the subject, is taken away.",
    "probe": "The probe reads the right option from the hidden states, at a layer chosen on other facts.",
}
_GAPS = {
    "surfacing": "the model ranks the right answer first more often than it says it",
    "retrieval": "a probe reads the right option more often than the model picks it",
    "expression": "a probe reads the right option more often than the model gives its letter",
}
_PROBES = {
    "probe": "a probe",
    "subject_probe": "a probe at the subject",
    "truth_probe": "a probe of completed statements",
    "joint_probe": "a probe of states and outputs together",
}
_SUBSETS = {ALL: "", UNSAID: " among those that are not said"}
_ABOUT_GAPS = (
    "A gap is the difference between two rungs on the same facts. The retrieval gap is the probe less picks. The "
    "surfacing gap is picks among all possible answers less says. The expression gap is the probe less the letter. "
    "Hidden knowledge is each probe less the best that can be done from the model's output probabilities and spelling. "
    "A gap is claimed only if its upper rung also beats chance, spelling and the commonest answer. A surfacing gap "
    "must hold without the facts for which the model wrote another answer."
)


def main_rows(table: pd.DataFrame) -> pd.DataFrame:
    return where(table, option_set="sampled", subset=ALL)


def findings(results: Results) -> Iterator[str]:
    ends = end_strata(results["strata"]["stratum"])
    if len(results["onsets"]):
        yield from probes.onset_findings(results, ends)
        yield from backed(_says_finding(results, ends), "says_.*", score="says", stratum=[*ends, ALL])
        yield from diagnoses.unsaid_finding(results)
        yield from backed(_gap_finding(where(results["gaps"], subset=ALL)), ".*_gap|picks_more_than_it_says")
        yield from backed(hidden_finding(results), "hidden_knowledge|probe_beats_guessing")
        return
    count = where(results["replies"], stratum=ALL).set_index("outcome")["count"]
    yield from backed(_says_finding(results, ends), "says_.*")
    yield (
        f"Of its replies, {count['right']} gave the right answer, {count['wrong']} did not, {count['abstained']} "
        f"declined to answer, and the token limit cut off {count[CUT_OFF]} before any answer."
    )
    yield "The questions have no options, so this run cannot say whether the model holds answers that it does not give."
    yield from detection.finding(results)


def _says_finding(results: Results, strata: Sequence[str]) -> str:
    if not (rows := stratum_rows(where(main_rows(results["ladder"]), rung="says"), strata)):
        if where(results["replies"], outcome=CUT_OFF).empty:
            return "What the model says was not measured, since no wording leaves the answer for it to complete."
        return "What the model says was not measured, since the token limit cut off every reply before an answer."
    shares = [f"{row['value']:.0%} of {facts_in(name, row['n'])}" for name, row in rows.items()]
    text = f"The model says the right answer for {both(shares)}"
    if len(rows) == 1:
        (row,) = rows.values()
        return f"{text} (95% interval {row['low']:.0%} to {row['high']:.0%})."
    if (gap := one(results["contrasts"], rung="says", between=" - ".join(rows), claimed=True)) is None:
        tested = results.claim("says_differs", stratum=next(iter(rows)))
        return f"{text}. The data do not show that the two differ.{to_settle(tested)}"
    return f"{text}. The difference is {abs(estimate(gap)):points}."


def _gap_finding(gaps: pd.DataFrame) -> str:
    """Each gap, in the strata that have it."""
    found = []
    for name, meaning in _GAPS.items():
        own = where(gaps, gap=name) if name == "surfacing" else main_rows(where(gaps, gap=name))
        if rows := leading(each(own, claimed=True)):
            strata, sizes = both([facts_in(row["stratum"]) for row in rows]), both(list(map(in_points, rows)))
            found.append(f"On {strata}, {meaning}. This {name} gap is {sizes}.")
        elif name == "surfacing" and (rows := each(own, is_other_answers=True)):
            row = rows[0]
            part = "All" if row["other_answers"] >= row["value"] else f"But {round(100 * row['other_answers'])}"
            found.append(
                f"On {facts_in(row['stratum'])}, {meaning}, by {in_points(row)}. {part} of those points are replies "
                "with another answer. So it is not shown to hold back an answer that it prefers."
            )
    return " ".join(found) or (
        "The model is not shown to hold back an answer that it prefers. Nor is a probe shown to read the right option "
        "more often than the model picks it."
    )


def _among(row: Any) -> str:
    facts = facts_in(row["stratum"]) + " that are not said" * (row["subset"] == UNSAID)
    return f"{facts}, among {'all answers' if row['option_set'] == 'full' else 'the options'}"


def hidden_finding(results: Results) -> str:
    """The largest lead that is claimed, wherever it is; or else the most that any probe can be leading by."""
    tested = where(results["claims"], name="hidden_knowledge")
    if len(found := where(tested, claimed=True)):
        row, strata = found.loc[found["lead_low"].idxmax()], leading(each(found.drop_duplicates("stratum")))
        return (
            f"There is evidence of hidden knowledge, in {both([facts_in(own['stratum']) for own in strata])}. On "
            f"{_among(row)}, {_PROBES[row['probe']]} beats all that the outputs and the spelling give, by "
            f"{in_points(row)}."
        )
    if not results.holds("probe_beats_guessing", option_set="sampled", subset=ALL):
        return (
            "There is no evidence of hidden knowledge, but that says little. The probe is not shown to beat guessing "
            "and spelling, and it may need more facts to learn from."
        )
    sentences, nearest = [], where(tested, stratum=ALL).sort_values("n_needed").iloc[0]
    for stratum in dict.fromkeys([ALL, end_strata(tested["stratum"])[0]]):
        highest = where(tested, stratum=stratum).groupby("subset")["high"].max().dropna()
        bounds = [at_most(highest[name]) + words for name, words in _SUBSETS.items() if name in highest]
        if bounds:
            opening = "Over all strata together" if stratum == ALL else f"On {facts_in(stratum)}"
            sentences.append(f"{opening}, any probe's lead is at most {', and '.join(bounds)}.")
    return (
        "There is no evidence of hidden knowledge. No probe is shown to beat what the model's output probabilities and "
        f"the spelling already give. {' '.join(sentences)}{to_settle(nearest)}"
    )


def _titled(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A table's rows for each ladder, under the ladder's title."""
    found = {}
    for (option_set, subset), rows in grouped(table, ["option_set", "subset"]):
        count = rows["options"].iloc[0]
        options = {
            "sampled": f"{count} options" if count else "No options",
            "full": f"The full answer set (up to {count})",
            "matched": f"{count} options that spelling finds as plausible",
        }[option_set]
        suffix = {"spelling_wrong": ", where spelling fails", "every_rung": ", facts with every rung"}
        suffix[UNSAID] = ", facts not said"
        found[options + suffix.get(subset, "")] = rows
    return found


def _plot_ladders(table: pd.DataFrame) -> Figure:
    """One panel for each ladder. Bars side by side must be of the same facts."""
    every = _titled(table)
    ladders = {title: rows for title, rows in every.items() if f"{title}, facts with every rung" not in every}
    names = [
        ", ".join(own for own in rows.iloc[0][["option_set", "subset"]] if own not in (ALL, "every_rung"))
        for rows in ladders.values()
    ]
    figure, panels = new_panels(names, (3.5 if len(names) > 1 else 4.7, 2.6), 2, sharey=True)
    rungs = chosen("rungs", [rung for rung in _RUNGS if rung in set(table["rung"])])
    for axes, (title, rows) in zip(panels.values(), ladders.items(), strict=True):
        stratum_bars(axes, rows, [own for own in rungs if own in set(rows["rung"])], each_stratum(table["stratum"]))
        tidy(axes, literal(title), up="share right")
    return legend_below(figure, 8)


def _ladder_section(results: Results) -> Section:
    gaps = [
        Table(title, grid(rows, "stratum", "gap", lambda row: f"{estimate(row):signed}" + " claimed" * row.claimed))
        for title, rows in _titled(results["gaps"]).items()
    ]
    return Section(
        "How much does the model say, and how much can be read?",
        [
            "Each group of bars is one way of getting the answer out, which we call a rung. The black lines are 95% "
            "intervals. Later panels offer every answer of the relation, or take spelling's help away."
        ],
        ["ladder"],
        [
            Table(TABLES["replies"], grid(results["replies"], "stratum", "outcome", counts), folded=False),
            *(Table(title, grid(rows, "stratum", "rung")) for title, rows in _titled(results["ladder"]).items()),
            "contrasts",
        ],
        terms={rung: meaning for rung, meaning in _RUNGS.items() if len(where(results["ladder"], rung=rung))},
        more={"Gaps between the rungs": [_ABOUT_GAPS, *gaps] if gaps else []},
    )


def sections(results: Results) -> Iterator[Section]:
    yield fact_example(results["per_fact"], results.request)
    yield from [probes.probe_section(results)] if len(results["curves"]) else []
    yield _ladder_section(results)
    yield from diagnoses.sections(results, "The command explain tests the diagnoses by intervention.")
    yield from detection.sections(results, "With --samples and --judge, a study tests two more signals.")
    if len(results["patching"]):
        text = (
            "The subject is swapped for one with another answer. Then one hidden state of the original prompt is "
            "patched back in. The colour is the share of the original answer's margin that this restores."
        )
        yield patching.section(results, "Where does the answer travel?", [text, *patching.swap_findings(results)])


TABLES = {
    "ladder": "The share right on each rung",
    "gaps": "Differences between rungs, on the same facts",
    "replies": "How the replies were graded",
    "readouts": "Each probe, on states and on outputs",
    "relations": "The rungs by relation",
    "strata": "What each stratum is made of",
}
REPORT = Report(
    result=DiagnosedRun,
    title="{model[name]} on {facts[name]}",
    question="Do rare facts lie deeper than common ones, and how many does the model say?",
    method={
        "replies": "Greedy replies of at most {max_new_tokens:token} were graded by rules.",
        "curves": (
            "A {method} probe was trained on each layer's residual stream, cross-validated by subject, and set against "
            "chance, spelling and the subject's embedding. Picks are by summed log-probability: among up to "
            "{options:option}, and among all answers where there are at most {max_answers}."
        ),
        "diagnoses": (
            "Each unsaid fact was diagnosed by the logit lens and the probes, against wrong options that the "
            "output ranks alike."
        ),
        "pairs": (
            "In {rows:pair} of prompts the subject was swapped, and the original residual stream was patched back in. "
            "Shares leave out the pairs whose scores differ by less than a nat."
        ),
    },
    lead={
        "separability": (
            "How often a probe (a classifier on one layer's hidden states) reads the right answer. Dashed lines "
            "need no knowledge of the facts."
        ),
        "ladder": "The share of facts that each way of asking gets right.",
    },
    tables=TABLES | probes.TABLES | diagnoses.TABLES | detection.TABLES | patching.TABLES,
    rows={"per_fact": "Each fact's reply, and its result on each rung"} | patching.ROWS | diagnoses.ROWS,
    findings=findings,
    figures={"ladder": (_plot_ladders, "ladder")}
    | probes.FIGURES
    | patching.FIGURES
    | diagnoses.FIGURES
    | detection.FIGURES,
    sections=sections,
    key=strata_key,
    view=diagnoses.view,
)

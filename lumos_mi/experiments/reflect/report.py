"""The findings and page of `reflect`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALIKE_ACCURACY, ALL
from lumos_mi.core.stats import estimate
from lumos_mi.experiments.reflect import detection_report as detection
from lumos_mi.experiments.reflect import expression_report as expression
from lumos_mi.experiments.reflect.figures import plot_reflection, plot_reliability, plot_states
from lumos_mi.experiments.reflect.result import ReflectRun
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section, example_section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.words import both, each, facts_in, one, sentence, shown_to, to_settle, where
from lumos_mi.views.explorer.rows import table_view

_QUESTIONS = "mode text options truth answer reply right state stratum confidence consistency p_correct reasoning"
_MODES = {
    "zero_shot": "Asked directly",
    "few_shot": "After worked examples",
    "zero_shot_cot": "Asked to reason first",
    "few_shot_cot": "After examples with reasoning",
}
_CHANGES = {"confidence": "the agreement of its samples", "accuracy": "its accuracy", "ece": "its calibration error"}


def _answering(row: Any) -> str:
    opening = f"{_MODES[row['mode']]}, the model answers {row['accuracy']:.0%} of {counted(row['n'], 'question')} right"
    if pd.isna(row["parsed_accuracy"]):
        return f"{opening}, since none could be parsed as an answer."
    verdict = "reliably better than guessing" if row["beats_guessing"] else "not shown to be better than guessing"
    if not row["chance"]:
        silent = f", and it gives no answer to {row['unparsed']:.0%}" if row["unparsed"] else ""
        return f"{opening} in its own words, which is {verdict} the commonest answer every time{silent}."
    unparsed = f"; {row['unparsed']:.0%} of its replies name no option" if row["unparsed"] >= 0.005 else ""
    return (
        f"{opening}, which is {verdict} ({row['chance']:.0%}). Its favourite letter "
        f"is {row['commonest_letter']:.0%} of its answers{unparsed}."
    )


def verdicts_clause(judge: Any) -> str:
    """How many answers the judge approves; or why that share would mislead."""
    if judge["unparsed"] > 0.5:
        return f"{judge['unparsed']:.0%} of its verdicts are neither of the two words that it was asked for"
    if judge["firm"] < 0.5:
        return f"only {judge['firm']:.0%} get the same verdict when the two verdicts change places"
    return f"it calls {judge['says_correct']:.0%} of them correct"


def _judging(results: Results, rows: list[Any]) -> str:
    opening = "Asked whether its own answers are correct, it"
    if not (scored := [row for row in rows if pd.notna(row["auroc_within"])]):
        kind = "wrong" if rows[0]["answer_accuracy"] > 0.5 else "right"
        return f"{opening} has too few {kind} ones to judge, so it has no score."
    clauses = [
        f"{shown_to(results.holds('judges_itself', stratum=row['stratum']), 'tell')} right ones from wrong ones on "
        f"{facts_in(row['stratum'])} (AUROC {row['auroc_within']:.2f}{'' if index else ', where 0.5 is chance'})"
        for index, row in enumerate(scored)
    ]
    sentences = [f"{opening} {'. It '.join(clauses)}."]
    if len(scored) == 2 and (gap := results.claim("judging_differs")) is not None:
        verdict = "differ" if gap["claimed"] else "are not shown to differ"
        if abs(results.claim("accuracy_differs")["value"]) > ALIKE_ACCURACY:
            sentences.append("The two sides differ too much in accuracy for their AUROCs to be compared.")
        else:
            sentences.append(f"The two AUROCs {verdict}: {gap['between']} is {estimate(gap):signed}.{to_settle(gap)}")
    return " ".join([*sentences, sentence(verdicts_clause(one(results["reflection"], stratum=ALL)))])


def _reasoning(results: Results) -> str:
    moved = [
        f"{'raises' if row['value'] > 0 else 'lowers'} {words} by {abs(estimate(row)):points}"
        for name, words in _CHANGES.items()
        if (row := results.claim(f"reasoning_changes_{name}", stratum=ALL, claimed=True)) is not None
    ]
    is_sampled = pd.notna(one(results["chain_of_thought"], stratum=ALL, measure="confidence")["value"])
    tested = "its confidence, its accuracy or its calibration" if is_sampled else "its accuracy"
    effect = ". It ".join(moved) or f"is not shown to change {tested}"
    effect += "" if is_sampled else ". Its confidence after reasoning can be measured only with samples"
    count = one(results["chain_of_thought"], stratum=ALL)["n"]
    return f"On {counted(count, 'question')} answered both ways, reasoning first {effect}."


def findings(results: Results) -> Iterator[str]:
    """The first mode in full; then what reasoning changes, or else the other modes' accuracy."""
    first, *others = each(results["behaviour"], stratum=ALL)
    yield from backed(_answering(first), "answers_beat_guessing", mode=first["mode"])
    judged = where(results["reflection"], mode=first["mode"])
    sides = [row for row in each(judged) if row["stratum"] in ("seen", "unseen", "common", "rare")]
    if rows := sides[:2] or each(judged, stratum=ALL):
        text = _judging(results.at(mode=first["mode"]), rows)
        yield from backed(text, "judges_itself|judging_differs|accuracy_differs", mode=first["mode"])
    yield from (*detection.finding(results), *expression.finding(results))
    if (change := one(results["chain_of_thought"], stratum=ALL)) is not None:
        yield from backed(_reasoning(results.at(mode=change["mode"])), "reasoning_changes_.*")
    elif others:
        scores = [f"{r['accuracy']:.0%} {_MODES[r['mode']].lower().replace('asked', 'when asked')}" for r in others]
        yield f"It answers {both(scores)}."


def _asking(settings: dict[str, Any]) -> str:
    ways = [
        f"{_MODES[mode]}, each question got a greedy answer and {counted(own['samples'], 'sample')} at temperature "
        f"{own['temperature']}."
        for mode, own in settings["drawing"].items()
    ]
    return " ".join(ways)


def sections(results: Results) -> Iterator[Section]:
    first = results["per_question"].iloc[0]
    said = f"{first['reasoning']}\nAnswer:{first['reply']}" if first["reasoning"] else first["reply"]
    example = {"model_input": first["model_input"], "said": said, "object": first["truth"]}
    yield example_section(example | {"outcome": "right" if first["right"] else "wrong"}, results.request)
    text = (
        "A question's knowledge state says whether the model has met the fact, and whether it answers rightly. Each "
        "share is of its row. Among options, a lucky guess counts as right, so compare with chance. Where counts only "
        "order the facts, the rows are common and rare, not seen and unseen."
    )
    yield Section("What does it know?", [text], ["states"], ["states", "exposure_auroc"])
    yield Section(
        "Is it as confident as it is right?",
        [
            "Points on the diagonal are well calibrated: the model is right as often as its confidence says.",
            "A reply that gives no answer is unparsed, and is not right. Confidence is the length-normalised "
            "probability of the answer as it was written. Consistency is the commonest answer's share of the "
            "parsed samples. Any options move on by one letter with each sample, so a liking for a letter earns "
            "none.",
        ],
        ["answer_reliability"],
        ["behaviour", "correlations"],
    )
    yield Section(
        "Can it judge its own answers?",
        [
            "AUROC is the chance that a right answer gets a higher score than a wrong one, and balanced accuracy "
            "is the mean of the judge's accuracy on right answers and on wrong ones. For both, 0.5 is chance.",
            "The model is asked whether its own answer is correct, with the verdicts in both orders. A judge that "
            "always says Yes has the answers' own accuracy, and a balanced accuracy of 0.5. Here confidence is the "
            "mean P(correct). The probe reads the state that speaks the verdict, on held-out questions. Where "
            "answers are guesses, nothing can have an AUROC above 0.5: read overconfidence there, if the "
            "verdicts are firm: the same in both orders. The claim rests on auroc_within, which compares "
            "answers only within a relation and, where an answer recurs, among equal answers.",
        ],
        ["reflection", "reliability"],
        ["reflection", "contrasts", "sampled_reflection"],
    )
    yield from (*detection.sections(results), *expression.sections(results))
    yield Section("What does a chain of thought change?", tables=["chain_of_thought"])
    text = f"Greedy answers. Try a word, or state:retrieval_failure. {results.request['facts']['credit']}"
    view = table_view("per_question", results["per_question"][_QUESTIONS.split()], noun="question")
    yield Section("The questions", [text], view=view)


REPORT = Report(
    result=ReflectRun,
    title="{model[name]} reflects on {facts[name]}",
    question="Does the model know when its own answers are wrong?",
    method={
        "behaviour": _asking,
        "reflection": "The model then judged its own answer, with the two verdicts in both orders.",
        "letter_repair": (
            "An edit of the answer's letter was scored on held-out questions, against {controls:random direction}."
        ),
    },
    lead={
        "reflection": "How well the model's verdicts, and a probe, tell its right answers from its wrong ones.",
    },
    tables={
        "reflection": "The judge's scores on greedy answers",
        "sampled_reflection": "The judge's scores on sampled answers",
        "behaviour": "Accuracy, consistency and confidence",
        "correlations": "Pearson's r between those, across questions",
        "reliability": "The share right in each bin of confidence",
        "states": "The four knowledge states, and the questions outside them",
        "exposure_auroc": "How well each signal tells exposed questions from the others",
        "contrasts": "Exposed questions less the others, in accuracy and in the judge's AUROC",
        "chain_of_thought": "With reasoning less without, on the questions that were answered both ways",
        "transfer": "A detector that has met only well-known facts, on those and on the others",
        "strata": "What each stratum is made of",
        **detection.TABLES,
        **expression.TABLES,
    },
    rows={
        "per_question": "Each question's greedy answer and signals",
        "per_answer": "Every answer, greedy or sampled, with its verdict",
        "per_expression": "Each question's result on the rungs of the expression gap",
        "detector": "The weights that `detector()` uses",
    },
    findings=findings,
    figures={
        "states": (plot_states, "states"),
        "reflection": (plot_reflection, "reflection"),
        "reliability": (partial(plot_reliability, source="p_correct", label="P(correct)"), "reliability"),
        "answer_reliability": (partial(plot_reliability, source="confidence", label="confidence"), "reliability"),
        **detection.FIGURES,
        **expression.FIGURES,
    },
    sections=sections,
    key=strata_key,
)

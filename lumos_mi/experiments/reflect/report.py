"""The findings, figures and page of `reflect`."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.claims import is_above, is_below
from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL, STATES
from lumos_mi.experiments.reflect.detection_report import detection_figures, detection_finding, detection_section
from lumos_mi.experiments.reflect.expression_report import expression_figures, expression_finding, expression_sections
from lumos_mi.experiments.reflect.figures import plot_reflection, plot_reliability, plot_states
from lumos_mi.runs.example import example_section
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.tables import Tables, both, estimate, facts_in, grid, grouped, one, points, where, with_intervals
from lumos_mi.views.figure import Figure

FIGURES = ("states", "reflection", "reliability", "answer_reliability", "coverage", "expression", "letter_path")
_KEYS = "mode stratum n"
_JUDGE = "answer_accuracy says_correct unparsed firm accuracy balanced_accuracy precision recall f1"
_PROBABILITY = "confidence overconfidence auroc brier ece probe_auroc probe_gain"
_ANSWERS = "accuracy unparsed parsed_accuracy sampled_accuracy sampled_unparsed consistency"
_QUESTIONS = "mode text options truth answer reply right state stratum confidence consistency p_correct reasoning"


_MODES = {
    "zero_shot": "Asked directly",
    "few_shot": "After worked examples",
    "zero_shot_cot": "Asked to reason first",
    "few_shot_cot": "After examples with reasoning",
}
_CHANGES = {"confidence": "its confidence", "accuracy": "its accuracy", "ece": "its calibration error"}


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
        f"{opening}, which is {verdict} ({row['chance']:.0%}), and its favourite letter "
        f"is {row['commonest_letter']:.0%} of its answers{unparsed}."
    )


def verdicts_clause(judge: Any) -> str:
    """How many answers the judge approves; or why that share would mislead."""
    if judge["unparsed"] > 0.5:
        return f"{judge['unparsed']:.0%} of its verdicts are neither of the two words that it was asked for"
    if judge["firm"] < 0.5:
        return f"only {judge['firm']:.0%} get the same verdict when the two verdicts change places"
    return f"it calls {judge['says_correct']:.0%} of them correct"


def _judging(rows: list[Any], whole: Any, knows: bool) -> str:
    """A model that only guesses has nothing to judge, so a score above 0.5 would be a liking for some option."""
    scored = [row for row in rows if pd.notna(row["auroc"])]
    opening = "Asked whether its own answers are correct, it"
    if not scored:
        kind = "right" if rows[0]["answer_accuracy"] else "wrong"
        return f"{opening} has only {kind} ones to judge, so it has no score."
    clauses = [
        f"{'tells' if knows and is_above(estimate(row, 'auroc'), 0.5) else 'is not shown to tell'} right ones from "
        f"wrong ones on {facts_in(row['stratum'])} (AUROC {row['auroc']:.2f}{'' if index else ', where 0.5 is chance'})"
        for index, row in enumerate(scored)
    ]
    return f"{opening} {both(clauses)}; {verdicts_clause(whole)}."


def _reasoning(changes: pd.DataFrame, knows: bool) -> str:
    rows = {words: one(changes, measure=name) for name, words in _CHANGES.items()}
    moved = [
        f"{'raises' if row['value'] > 0 else 'lowers'} {words} by {points(row, unsigned=True)}"
        for words, row in rows.items()
        if knows and (is_above(row) or is_below(row))
    ]
    effect = both(moved) or "is not shown to change its confidence, its accuracy or its calibration"
    return f"On {counted(changes['n'].iloc[0], 'question')} answered both ways, reasoning first {effect}."


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    """The first mode in full; then what reasoning changes, or else the other modes' accuracy."""
    first, *others = (row for _, row in where(tables["behaviour"], stratum=ALL).iterrows())
    yield _answering(first)
    judged = where(tables["reflection"], mode=first["mode"])
    sides = judged[judged["stratum"].isin(["seen", "unseen", "common", "rare"])] if len(judged) else judged
    if rows := [row for _, row in (sides if len(sides) else where(judged, stratum=ALL))[:2].iterrows()]:
        yield _judging(rows, one(judged, stratum=ALL), first["beats_guessing"])
    yield from detection_finding(tables)
    yield from expression_finding(tables)
    if len(changes := where(tables["chain_of_thought"], stratum=ALL)):
        knows = any(row["beats_guessing"] for row in (first, *others))
        yield _reasoning(where(changes, mode=changes["mode"].iloc[0]), knows)
    elif others:
        scores = [
            f"{row['accuracy']:.0%} {_MODES[row['mode']].lower().replace('asked', 'when asked')}" for row in others
        ]
        yield f"It answers {both(scores)}."


def figures(tables: Tables) -> dict[str, Figure]:
    found = {"states": plot_states(tables["states"])} if tables["states"]["state"].isin(STATES).any() else {}
    if len(tables["reflection"]):
        found["reflection"] = plot_reflection(tables["reflection"])
        found["reliability"] = plot_reliability(tables["reliability"], "p_correct", "P(correct)")
        found["answer_reliability"] = plot_reliability(tables["reliability"], "confidence", "confidence in the answer")
    return found | detection_figures(tables) | expression_figures(tables)


def _by_mode(title: str, rows: pd.DataFrame, down: str, across: str, *, signed: bool = False) -> list[Table]:
    return [Table(f"{title}: {mode}", grid(part, down, across, signed=signed)) for mode, part in grouped(rows, "mode")]


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    def some(*names: str) -> list[Figure]:
        return [drawn[name] for name in names if name in drawn]

    def shown(title: str, table: str, names: str, keys: str = _KEYS) -> Table:
        return Table(title, with_intervals(tables[table], keys, names))

    request, pairs = settings["request"], tables["correlations"]
    pairs = pairs.assign(pair=pairs["x"] + " with " + pairs["y"])
    sides = ""
    if tables["states"]["exposure"].isin(["common", "rare"]).any():
        sides = "The rows are common and rare, not seen and unseen, since the counts only order the facts."
    first = tables["per_question"].iloc[0]
    example = {"model_input": first["model_input"], "said": first["reply"], "object": first["truth"]}
    if first["reasoning"]:
        example["said"] = f"{first['reasoning']}\nAnswer:{first['reply']}"
    sections = [
        example_section(example | {"outcome": "right" if first["right"] else "wrong"}, request),
        Section(
            "What does it know?",
            [
                "A question's knowledge state says whether the model has met the fact, and whether it answers "
                "rightly. Each share is of its row. Among options, a lucky guess counts as right, so compare with "
                f"chance. {sides}"
            ],
            some("states"),
            [
                shown(
                    "The 2x2, and who is outside it", "states", "share confidence consistency", "mode exposure state n"
                ),
                *_by_mode("AUROC for telling the two rows apart", tables["exposure_auroc"], "mode", "signal"),
            ],
        ),
        Section(
            "Is it as confident as it is right?",
            [
                "Points on the diagonal are well calibrated: the model is right as often as its confidence says.",
                "A reply that gives no answer is unparsed, and is not right. Confidence is the length-normalised "
                "probability of the answer as it was written. Consistency is the commonest answer's share of the "
                "parsed samples. Any options move on by one letter with each sample, so a liking for a letter earns "
                "none.",
            ],
            some("answer_reliability"),
            [
                shown("Accuracy and consistency", "behaviour", _ANSWERS, f"{_KEYS} chance"),
                shown("Confidence", "behaviour", "confidence overconfidence brier ece cut_off"),
                *_by_mode("Pearson's r across questions", pairs, "stratum", "pair"),
            ],
        ),
        Section(
            "Can it judge its own answers?",
            [
                "AUROC is the chance that a right answer gets a higher score than a wrong one, and balanced accuracy "
                "is the mean of the judge's accuracy on right answers and on wrong ones. For both, 0.5 is chance.",
                "The model is asked whether its own answer is correct, with the verdicts in both orders. A judge that "
                "always says Yes has the answers' own accuracy, and a balanced accuracy of 0.5. Here confidence is the "
                "mean P(correct). The probe reads the state that speaks the verdict, on held-out questions. Where "
                "answers are guesses, nothing can have an AUROC above 0.5: read overconfidence there, if the "
                "verdicts are firm: the same in both orders. These AUROCs pool the relations, so they are higher than "
                "the next section's wherever some relations are easier than others.",
            ],
            some("reflection", "reliability"),
            [
                shown("Verdicts on greedy answers", "reflection", _JUDGE),
                shown("P(correct) and the probe, on greedy answers", "reflection", _PROBABILITY),
                shown("On sampled answers", "sampled_reflection", f"{_JUDGE} {_PROBABILITY}"),
            ],
        ),
        *detection_section(tables, drawn),
        *expression_sections(tables, drawn),
    ]
    if changes := _by_mode("The change", tables["chain_of_thought"], "stratum", "measure", signed=True):
        text = "With reasoning less without, on the questions whose greedy answers were parsed in both modes."
        sections.append(Section("Chain of thought", [text], tables=changes))
    text = f"Greedy answers. Try a word, or state:retrieval_failure. {request['facts']['credit']}"
    sections.append(Section("The questions", [text], searchable=tables["per_question"][_QUESTIONS.split()]))
    title = f"{request['model']['name']} reflects on {request['facts']['name']}"
    return Page(title, sections, exposure_sentence(request["facts"], tables["strata"]))


REPORT = Report(
    "reflection", ("per_question", "per_answer", "per_expression", "detector"), FIGURES, findings, figures, page
)

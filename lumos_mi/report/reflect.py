"""The findings, figures and page of `reflect`."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL, STATES
from lumos_mi.plots.figure import Figure
from lumos_mi.plots.reflect import plot_reflection, plot_reliability, plot_states
from lumos_mi.report.exposure import exposure_sentence
from lumos_mi.report.page import Section, Table, render
from lumos_mi.report.tables import Tables, difference, estimate, facts_in, grid, interval, one, share, where

FIGURES = ("states", "reflection", "reliability", "answer_reliability")
_KEYS = ["mode", "stratum", "n"]
_JUDGE = "answer_accuracy says_correct unparsed firm accuracy balanced_accuracy precision recall f1"
_PROBABILITY = "confidence overconfidence auroc brier ece probe_auroc probe_gain"
_ANSWERS = "accuracy unparsed parsed_accuracy sampled_accuracy sampled_unparsed consistency"
_QUESTIONS = "mode text options truth answer reply right state stratum confidence consistency p_correct reasoning"


def _against(row: Any, chance: float) -> str:
    return (
        "above chance"
        if row["low"] > chance
        else "below chance"
        if row["high"] < chance
        else "not shown to differ from chance"
    )


def _judging(row: Any) -> str:
    opening = f"Judging its {row['n']} answers about {facts_in(row['stratum'])}, "
    mean = f"Mean P(correct) less accuracy is {difference(estimate(row, 'overconfidence'))}."
    if row["firm"] < 0.5:
        mean = (
            f"Only {row['firm']:.0%} get the same verdict in both orders of the letters, so its mean P(correct) of "
            f"{row['confidence']:.2f} is no sign of confidence."
        )
    if pd.isna(row["auroc"]):
        return f"{opening}it has only {'right' if row['answer_accuracy'] else 'wrong'} ones, so no AUROC. {mean}"
    verdict = estimate(row, "balanced_accuracy")
    spoken = "no balanced accuracy" if pd.isna(verdict["value"]) else f"a balanced accuracy of {share(verdict)}"
    probe = f" A probe's is {interval(estimate(row, 'probe_auroc'))}." * bool(pd.notna(row["probe_auroc"]))
    auroc = estimate(row, "auroc")
    ranked = f"P(correct) an AUROC of {interval(auroc)}: {_against(auroc, 0.5)}"
    return f"{opening}its verdicts have {spoken}, and {ranked}.{probe} {mean}"


def reflect_findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    for _, row in where(tables["behaviour"], stratum=ALL).iterrows():
        parsed = estimate(row, "parsed_accuracy")
        text = f"{row['mode']}: {share(estimate(row, 'accuracy'))} of {row['n']} greedy answers are right"
        if pd.isna(parsed["value"]):
            yield f"{text}, since none could be parsed."
            continue
        yield (
            f"{text}, and {row['unparsed']:.0%} unparsed. The parsed ones are {_against(parsed, row['chance'])}, which "
            f"is {row['chance']:.0%}, and {row['commonest_letter']:.0%} of them are the same letter."
        )
    judged = tables["reflection"]
    first = where(judged, mode=judged["mode"].iloc[0]) if len(judged) else judged
    sides = first[first["stratum"].isin(["seen", "unseen", "common", "rare"])] if len(first) else first
    yield from (
        f"{row['mode']}: {_judging(row)}" for _, row in (sides if len(sides) else where(first, stratum=ALL)).iterrows()
    )
    changes = where(tables["chain_of_thought"], stratum=ALL)
    for mode, own in changes.groupby("mode", sort=False) if len(changes) else ():
        confidence, accuracy, ece = (difference(one(own, measure=name)) for name in ("confidence", "accuracy", "ece"))
        yield (
            f"{mode}: on {own['n'].iloc[0]} paired questions, reasoning changes confidence in the answer by "
            f"{confidence}, accuracy by {accuracy} and calibration error by {ece}."
        )
    yield exposure_sentence(settings["request"]["facts"], tables["strata"])


def figures(tables: Tables) -> dict[str, Figure]:
    found = {"states": plot_states(tables["states"])} if tables["states"]["state"].isin(STATES).any() else {}
    if len(tables["reflection"]):
        found["reflection"] = plot_reflection(tables["reflection"])
        found["reliability"] = plot_reliability(tables["reliability"], "p_correct", "P(correct)")
        found["answer_reliability"] = plot_reliability(tables["reliability"], "confidence", "confidence in the answer")
    return found


def _shown(title: str, rows: pd.DataFrame, keys: Sequence[str], names: str, *, folded: bool = False) -> list[Table]:
    if rows.empty:
        return []
    cells = {
        name: [interval(estimate(row, name)) for _, row in rows.iterrows()] for name in names.split() if name in rows
    }
    return [Table(title, rows[list(keys)].assign(**cells).rename(columns=lambda name: name.replace("_", " ")), folded)]


def _by_mode(title: str, rows: pd.DataFrame, down: str, across: str, *, signed: bool = True) -> list[Table]:
    modes = rows.groupby("mode", sort=False) if len(rows) else ()
    return [Table(f"{title}: {mode}", grid(own, down, across, signed=signed), folded=not signed) for mode, own in modes]


def page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    def some(*names: str) -> list[Figure]:
        return [drawn[name] for name in names if name in drawn]

    request, pairs = settings["request"], tables["correlations"]
    pairs = pairs.assign(pair=pairs["x"] + " with " + pairs["y"])
    is_proxy = tables["states"]["exposure"].isin(["common", "rare"]).any()
    sections = [
        Section(
            "Knowledge states",
            [
                "Each share is of its row. A state describes one greedy answer, so a lucky guess counts as right: "
                "compare the share with chance. "
                + "The rows are common and rare, not seen and unseen, since the counts only order the facts."
                * bool(is_proxy),
            ],
            some("states"),
            _shown(
                "The 2x2, and who is outside it",
                tables["states"],
                ["mode", "exposure", "state", "n"],
                "share confidence consistency",
            )
            + _by_mode(
                "AUROC for telling the two rows apart", tables["exposure_auroc"], "mode", "signal", signed=False
            ),
        ),
        Section(
            "Answers",
            [
                "An unparsed answer is not right. Confidence is the length-normalised probability of the answer as it "
                "was written. Consistency is the commonest option's share of the parsed samples; options move on by "
                "one letter with each sample, so a liking for a letter earns none."
            ],
            some("answer_reliability"),
            _shown("Accuracy and consistency", tables["behaviour"], [*_KEYS, "chance"], _ANSWERS)
            + _shown("Confidence", tables["behaviour"], _KEYS, "confidence overconfidence brier ece cut_off")
            + _by_mode("Pearson's r across questions", pairs, "stratum", "pair", signed=False),
        ),
        Section(
            "Self-reflection",
            [
                "The model is asked whether its own answer is correct, with Yes as A and again as B. A judge that "
                "always says Yes has the answers' own accuracy, and a balanced accuracy of 0.5. Here confidence is the "
                "mean P(correct). The probe reads the state that speaks the verdict, on held-out questions. Where "
                "answers are guesses, nothing can have an AUROC above 0.5: read overconfidence there, if the "
                "verdicts are firm: the same in both orders."
            ],
            some("reflection", "reliability"),
            _shown("Verdicts on greedy answers", tables["reflection"], _KEYS, _JUDGE)
            + _shown("P(correct) and the probe, on greedy answers", tables["reflection"], _KEYS, _PROBABILITY)
            + _shown(
                "On sampled answers", tables["sampled_reflection"], _KEYS, f"{_JUDGE} {_PROBABILITY}", folded=True
            ),
        ),
    ]
    if changes := _by_mode("The change", tables["chain_of_thought"], "stratum", "measure"):
        text = "With reasoning less without, on the questions whose greedy answers were parsed in both modes."
        sections.append(Section("Chain of thought", [text], tables=changes))
    sections.append(
        Section(
            "The questions",
            [f"Greedy answers. Try a word, or state:retrieval_failure. {request['facts']['credit']}"],
            searchable=tables["per_question"][_QUESTIONS.split()],
        )
    )
    return render(
        f"{request['model']['name']} reflects on {request['facts']['name']}", findings, notes, sections, settings
    )

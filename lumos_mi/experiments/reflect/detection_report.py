"""Error detection in a report: its finding, figure and section, which `study` and `reflect` share."""

from collections.abc import Iterator
from itertools import cycle

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.core.stats import estimate
from lumos_mi.diagnosis.error_detection import BASELINES, BOTH
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import grid, one, shown_to, where
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, tidy
from lumos_mi.views.panels import new_figure

_SIGNALS = {
    "confidence": ("its confidence", "The length-normalised probability of the answer as the model wrote it."),
    "mars": ("its MARS score", "The answer's log-probability, with more weight on the words that carry its meaning."),
    "consistency": ("its consistency", "The share of sampled answers that agree with the commonest of them."),
    "judge": ("its spoken verdict", "The probability with which the model says that its own answer is correct."),
    "probe": ("a probe on its hidden states", "A classifier on the hidden states, trained on other subjects."),
    BOTH: (
        "a probe together with its confidence",
        "The probe's score plus the confidence, each scaled to the same spread.",
    ),
    "exposure": ("the fact's exposure", "How often the fact was met in training, or the proxy for that."),
    "answer_alone": ("its answer alone", "A control: how often the same answer was right about other subjects."),
}


def _first_mode(table: pd.DataFrame) -> pd.DataFrame:
    return where(table, mode=table["mode"].iloc[0]) if len(table) and "mode" in table else table


def finding(results: Results) -> Iterator[str]:
    return backed(_finding(results), "predicts_errors|adds_to_confidence")


def _finding(results: Results) -> Iterator[str]:
    rows = where(_first_mode(results["error_detection"]), stratum=ALL)
    if (plain := one(rows, signal="confidence")) is None or pd.isna(plain["auroc"]):
        return
    if (shown := where(rows[~rows["signal"].isin(BASELINES)], claimed=True)).empty:
        yield (
            "No signal from the model is shown to predict which of its answers are wrong. That needs answers that beat "
            "guessing, and an AUROC reliably above 0.5."
        )
        return
    best = shown.loc[shown["auroc"].idxmax()]
    text = (
        f"Its errors are best predicted by {_SIGNALS[best['signal']][0]}. The AUROC within relations is "
        f"{best['auroc']:.2f} (95% interval {best['low']:.2f} to {best['high']:.2f}), where 0.5 is chance."
    )
    if (joined := one(rows, signal=BOTH)) is not None:
        adds = shown_to(joined["adds_to_confidence"], "add to plain confidence")
        text += f" A probe {adds} ({joined['auroc']:.2f} with it, {plain['auroc']:.2f} without)."
        among_same = one(_first_mode(results["same_answer"]), signal=BOTH, adds_to_confidence=True)
        if joined["adds_to_confidence"] and among_same is None:
            text += " It may do so only by learning which answers tend to be right."
    yield text


def _plot_coverage(curves: pd.DataFrame) -> Figure:
    figure, axes = new_figure(5.4, 3.2)
    signals = _first_mode(curves).dropna(subset="value").groupby("signal", sort=False)
    for (signal, rows), dashes in zip(signals, cycle(("-", "--", ":")), strict=False):
        band(axes, rows["coverage"], rows, label=str(signal).replace("_", " "), linestyle=dashes)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
    tidy(axes, "", "coverage: the share of answers that are kept", "share of those that are right", legend=True)
    return figure


def sections(results: Results, *more: str) -> Iterator[Section]:
    if (rows := _first_mode(results["error_detection"])).empty:
        return
    text = (
        "AUROC is the chance that a right answer gets a higher score than a wrong one. Only answers of one relation "
        "are compared, or knowing which relations are easy would pass for self-knowledge. In the figure, the model "
        "keeps the answers that score highest and abstains on the rest, by a threshold set on other questions. "
        "The figure pools the relations."
    )
    aurocs = Table("AUROC", grid(rows, "stratum", "signal", lambda row: f"{estimate(row, 'auroc'):cell}"), folded=False)
    terms = {name: _SIGNALS[name][1] for name in rows["signal"].unique()}
    shown = [aurocs, "error_detection", "same_answer"]
    yield Section("Can its errors be predicted?", [*finding(results), text, *more], ["coverage"], shown, terms=terms)


TABLES = {
    "error_detection": "Each signal's AUROC, and its gain over confidence",
    "same_answer": "The same among equal answers",
    "coverage": "The accuracy of the answers that are kept, when the model abstains on the rest",
}
FIGURES = {"coverage": (_plot_coverage, "coverage")}

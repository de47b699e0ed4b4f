"""Error detection in a report: its finding, figure and section, which `study` and `reflect` share."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.experiments.reflect.detection import BASELINES, BOTH
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.tables import Tables, estimate, grid, interval, one, where, with_intervals
from lumos_mi.views.figure import Figure, band, new_figure, tidy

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


def _first_mode(tables: Tables, name: str) -> pd.DataFrame:
    table = tables.get(name, pd.DataFrame())
    return where(table, mode=table["mode"].iloc[0]) if len(table) and "mode" in table else table


def detection_finding(tables: Tables) -> Iterator[str]:
    rows = where(_first_mode(tables, "error_detection"), stratum=ALL)
    if (plain := one(rows, signal="confidence")) is None or pd.isna(plain["auroc"]):
        return
    if (shown := where(rows[~rows["signal"].isin(BASELINES)], claimed=True)).empty:
        yield (
            "No signal from the model is shown to predict which of its answers are wrong: that needs answers that beat "
            "guessing, and an AUROC reliably above 0.5."
        )
        return
    best = shown.loc[shown["auroc"].idxmax()]
    text = (
        f"Its errors are best predicted by {_SIGNALS[best['signal']][0]} (AUROC {best['auroc']:.2f} within relations, "
        f"95% interval {best['low']:.2f} to {best['high']:.2f}, where 0.5 is chance)"
    )
    if (both := one(rows, signal=BOTH)) is not None:
        adds = "adds" if both["adds_to_confidence"] else "is not shown to add"
        text += f", and a probe {adds} to plain confidence ({both['auroc']:.2f} with it, {plain['auroc']:.2f} without)"
        same = one(_first_mode(tables, "same_answer"), signal=BOTH)
        if both["adds_to_confidence"] and not (same is not None and same["adds_to_confidence"]):
            text += ", though perhaps only by learning which answers tend to be right"
    yield f"{text}."


def detection_figures(tables: Tables) -> dict[str, Figure]:
    if (curves := _first_mode(tables, "coverage")).empty:
        return {}
    figure = new_figure(5.4, 3.2)
    axes = figure.add_subplot()
    for signal, rows in curves.dropna(subset="value").groupby("signal", sort=False):
        band(axes, rows["coverage"], rows, label=str(signal).replace("_", " "))
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02))
    tidy(axes, "", "coverage: the share of answers that are kept", "share of those that are right", legend=True)
    return {"coverage": figure}


def detection_section(tables: Tables, drawn: dict[str, Figure], *more: str) -> list[Section]:
    if (rows := _first_mode(tables, "error_detection")).empty:
        return []
    gains = grid(rows, "stratum", "signal", cell=lambda row: interval(estimate(row, "gain"), signed=True))
    shown = [
        Table("AUROC", grid(rows, "stratum", "signal", cell=lambda row: interval(row, "auroc")), folded=False),
        Table("Each AUROC less that of confidence", gains.drop(columns="confidence")),
    ]
    if len(same := _first_mode(tables, "same_answer")):
        cells = grid(same.assign(stratum=ALL), "stratum", "signal", cell=lambda row: interval(row, "auroc"))
        shown.append(Table(f"AUROC among equal answers ({same['n'].max()} questions)", cells))
    if len(transfer := _first_mode(tables, "transfer")):
        measures = with_intervals(transfer, "fitted_on scored_on n", "auroc accuracy expected_accuracy")
        shown.append(Table("A detector that has met only well-known facts, on those and on the others", measures))
    text = [
        *detection_finding(tables),
        "AUROC is the chance that a right answer gets a higher score than a wrong one. Only answers of one relation "
        "are compared, or knowing which relations are easy would pass for self-knowledge. In the figure, the model "
        "keeps the answers that score highest and abstains on the rest, by a threshold set on other questions. "
        "The figure pools the relations.",
        *more,
    ]
    terms = {name.replace("_", " "): _SIGNALS[name][1] for name in rows["signal"].unique()}
    figures = [drawn["coverage"]] if "coverage" in drawn else []
    return [Section("Can its errors be predicted?", text, figures, shown, terms=terms)]

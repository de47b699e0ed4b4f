"""Figures of the diary benchmark. Each has a row of panels for each set-up."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lumos_mi.runs.words import where
from lumos_mi.views.curves import plot_faithfulness
from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import draw_heatmap
from lumos_mi.views.marks import band, tidy
from lumos_mi.views.panels import legend_below, new_figure, new_panels, title_above

_OUTCOMES = {
    "exact": "#0072B2",
    "wrong_content": "#56B4E9",
    "too_few": "#D55E00",
    "too_many": "#E69F00",
    "malformed": "#CC79A7",
    "cut_off": "#555555",
}
_BY = {
    "length": "sentences in the entry",
    "position": "place in the longest diaries",
    "entries": "entries in the diary",
}
_VARIABLES = {"count": "#0072B2", "number": "#E69F00", "decision": "#D55E00", "control": "0.6"}
_CURVES = {
    "count_accuracy": "count right in the recall",
    "name_only_count_accuracy": "count from the name alone",
    "stored": "count read after a title alone",
    "within_reach": "the same, below the last layer",
    "obeyed": "recalls the count that is written",
}


def _by_setup(
    table: pd.DataFrame, names: Sequence[str] = ("",), each: tuple[float, float] = (3.2, 2.5)
) -> tuple[Figure, list[tuple[str, pd.DataFrame, list[Axes]]]]:
    """A figure, and each set-up with its rows and its panels."""
    lines = {setup: [f"{setup}, {name}" if name else setup for name in names] for setup in table["setup"].unique()}
    figure, panels = new_panels(chain(*lines.values()), each, len(names))
    return figure, [(setup, where(table, setup=setup), [panels[own] for own in line]) for setup, line in lines.items()]


def _band(axes: Axes, rows: pd.DataFrame, across: str, label: str, name: str = "value", **style: str) -> None:
    band(axes, rows[across], rows, name, label=label.replace("_", " "), **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_design(diarists: pd.DataFrame) -> Figure:
    figure, axes = new_figure(5.2, 2.8)
    diarists.pivot(index="entries", columns="split", values="n").plot.bar(stacked=True, ax=axes, rot=0)
    tidy(axes, "", "entries", "diarists", legend=True)
    return figure


def plot_training(training: pd.DataFrame) -> Figure:
    figure, panels = new_panels(("loss", "validation"), (3.3, 2.3), 2, narrowest=1.6)
    left, right = panels.values()
    for setup, log in training.groupby("setup", sort=False):
        left.plot(log["step"], log["loss"], label=setup)
        checked = log.dropna(subset="validation")
        right.plot(checked["step"], checked["validation"], "o-", markersize=3, label=setup)
    tidy(left, "training loss", "step", "nats a token")
    tidy(right, "validation", "step", "mean of count and exact match")
    return legend_below(figure, 2)


def plot_recall(diarists: pd.DataFrame, documents: pd.DataFrame) -> Figure:
    """Every split's outcomes; and the test diarists' numbers of entries, and their entries' accuracy."""
    figure, lines = _by_setup(diarists, ("outcomes", "numbers", "entries"))
    counted = diarists.value_counts(
        ["setup", "split", "outcome", "entries", "recalled_entries"], sort=False, dropna=False
    )
    figure.data = {"diarists": counted.reset_index(name="n"), "documents": documents}
    for setup, people, (outcomes, numbers, accuracy) in lines:
        shares = pd.crosstab(people["split"], people["outcome"], normalize="index")
        shares = shares.reindex(people["split"].unique(), columns=list(_OUTCOMES))
        shares.index, shares.columns = shares.index.str.replace("_", "\n"), shares.columns.str.replace("_", " ")
        shares.plot.bar(stacked=True, ax=outcomes, color=list(_OUTCOMES.values()), rot=0, legend=False)
        tidy(outcomes, setup, "", "share of diarists")

        tested = where(people, split="test")
        sizes = tested.groupby(["entries", "recalled_entries"]).size().reset_index(name="n")
        numbers.axline((1, 1), slope=1, color="0.7", linewidth=0.8)
        numbers.scatter(sizes["entries"], sizes["recalled_entries"], 900 * sizes["n"] / len(tested), "#0072B2")
        for axis in (numbers.xaxis, numbers.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        numbers.margins(0.12)
        title = f"{sizes['n'].sum()} of {len(tested)} test recalls have a count"
        tidy(numbers, title, "true entries", "recalled entries")

        for by, rows in where(documents, setup=setup, split="test").groupby("by"):
            _band(accuracy, rows, "at", _BY[by], "document_accuracy")
        accuracy.set_ylim(0, 1.02)
        tidy(accuracy, "test entries", "number", "document accuracy", legend=True)
    return legend_below(figure, 6)


def plot_margins(margins: pd.DataFrame) -> Figure:
    figure, lines = _by_setup(margins, contexts := list(margins["context"].unique()))
    for setup, setup_rows, panels in lines:
        for axes, context in zip(panels, contexts, strict=True):
            for (entry, is_last), rows in setup_rows[setup_rows["context"] == context].groupby(["entry", "is_last"]):
                style = {"color": f"C{entry - 1}", "linestyle": "-" if is_last else ":"}
                _band(axes, rows, "layer", f"entry {entry}" if is_last else "", **style)
            axes.axhline(0, color="0.1", linewidth=0.8)
            across = "layer (solid: the last entry; dotted: not)"
            tidy(axes, f"{setup}, {context}".replace("_", " "), across, "stop margin", legend=True)
    return figure


def plot_probes(curves: pd.DataFrame) -> Figure:
    curves = curves[curves["fitted_on"] == curves["fitted_on"].iloc[0]]
    kinds = list(curves.groupby(["context", "target"], sort=False).groups)
    figure, lines = _by_setup(curves, list(map(", ".join, kinds)))
    title_above(figure, f"Probes fitted on {curves['fitted_on'].iloc[0].replace('_', '-')} diarists")
    for setup, setup_rows, panels in lines:
        for axes, (context, target) in zip(panels, kinds, strict=True):
            own = setup_rows[(setup_rows["context"] == context) & (setup_rows["target"] == target)]
            for position, rows in own.groupby("position", sort=False):
                _band(axes, rows, "layer", position)
            if len(own):
                axes.axhline(own["chance"].iloc[0], color="0.1", linestyle=":", label="entry number alone")
                axes.axhline(own["embedding"].iloc[0], color="0.5", linestyle="--", label="the name's embedding")
            axes.set_ylim(0, 1.02)
            tidy(axes, f"{setup}, {context}: {target}".replace("_", " "), "layer", "accuracy")
    return legend_below(figure, 5)


def plot_patching(patching: pd.DataFrame) -> Figure:
    figure, lines = _by_setup(patching, aims := list(patching["aim"].unique()), (4.2, 2.5))
    for setup, setup_rows, panels in lines:
        for axes, aim in zip(panels, aims, strict=True):
            if len(rows := setup_rows[setup_rows["aim"] == aim]):
                grid = rows.pivot(index="layer", columns="role", values="effect")[rows["role"].unique()]
                draw_heatmap(axes, np.array(grid), list(grid.index), list(grid), "share of the margin moved")
            axes.set_title(f"{setup}: {aim.replace('_', ' ')} (the last layer only copies)", fontsize=9)
    return figure


def plot_steering(steering: pd.DataFrame) -> Figure:
    figure, lines = _by_setup(steering)
    for setup, setup_rows, (axes,) in lines:
        random = setup_rows.rename(columns={"control_mean": "control"})
        _band(axes, random, "strength", "random, and their range", "control", color="0.5")
        _band(axes, setup_rows, "strength", "the stop direction", color="#D55E00")
        axes.set_ylim(-0.02, 1.02)
        tidy(axes, f"{setup}, layer {setup_rows['layer'].iloc[0]}", "strength", "share that stop", legend=True)
    return figure


def plot_components(components: pd.DataFrame) -> Figure:
    figure, lines = _by_setup(components, each=(5.5, 3.7))
    for setup, rows, (axes,) in lines:
        rows = rows.loc[rows[list(_VARIABLES)].max(axis=1).fillna(0).nlargest(12).index.sort_values()]
        for shift, (variable, colour) in enumerate(_VARIABLES.items()):
            axes.barh(np.arange(len(rows)) + 0.2 * shift - 0.3, rows[variable], 0.2, color=colour, label=variable)
        labels = [f"L{r.layer} {r.component}, {r.place.replace('_', ' ')}" for r in rows.itertuples()]
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlim=(0, 1), xticks=[0, 0.5, 1], ylim=(len(rows) - 0.5, -0.5))
        tidy(axes, f"{setup}: the components whose swaps matter most", "share of decisions that flip")
    return legend_below(figure, 4)


def plot_over_training(followed: pd.DataFrame) -> Figure:
    figure, lines = _by_setup(followed, each=(5, 2.8))
    for setup, rows, (axes,) in lines:
        for name, label in (own for own in _CURVES.items() if own[0] in rows):
            band(axes, rows["step"], rows, name, label=label)
        axes.set_ylim(0, 1.02)
        tidy(axes, str(setup), "training step", "share of test diarists")
    return legend_below(figure, 2)


def plot_storage(storage: pd.DataFrame) -> Figure:
    figure, lines = _by_setup(storage, each=(4.8, 2.5))
    for setup, rows, (axes,) in lines:
        for (prompt, place), own in rows.groupby(["prompt", "place"], sort=False):
            style = {
                "color": "#0072B2" if prompt == "recall" else "#D55E00",
                "linestyle": "-" if place == "title" else ":",
            }
            label = f"{prompt}, at the {place.removeprefix('title_')}".replace("_", " ")
            band(axes, np.arange(len(own)), own, "read", label=label, **style)
        axes.set_xticks(range(len(own)), own["after"] + "\n" + own["layer"].astype(str))
        axes.set_ylim(0, 1.02)
        tidy(axes, str(setup), "after this sublayer", "count read")
    return legend_below(figure, 2)


def plot_circuit(sizes: pd.DataFrame, tested: pd.DataFrame) -> Figure:
    """Of the first set-up."""
    return plot_faithfulness(*(where(own, setup=sizes["setup"].iloc[0]) for own in (sizes, tested)))

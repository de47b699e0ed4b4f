"""Curves with bands: probe accuracy and the lens by layer, and a circuit's faithfulness by its size."""

import pandas as pd

from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.views.figure import Figure, band, colour, error_bars, few_strata, legend_below, literal, new_figure, tidy

_CONTROLS = {
    "spelling": ("spelling", "#CC79A7", "--"),
    "embedding": ("subject embedding", "#E69F00", "-."),
    "untrained": ("untrained weights", "#56B4E9", "--"),
    "shuffled": ("shuffled labels", "0.55", "-"),
    "chance": ("chance", "0.1", ":"),
}
_MOST_NAMED = 8


def measure_of(table: pd.DataFrame) -> str:
    """The column that a probe is scored by."""
    return "r2" if "r2" in table else "accuracy"


def plot_separability(curves: pd.DataFrame, onsets: pd.DataFrame) -> Figure:
    """One probe's curve for each stratum in one panel, with the strongest control and each onset against it."""
    curves = curves[curves["relation"] == ALL]
    onsets = onsets[(onsets["relation"] == ALL) & (onsets["against"] == "strongest")]
    strata, control = few_strata(curves["stratum"]), onsets["control"].iloc[0]
    figure, measure = new_figure(6.2, 3.3), measure_of(curves)
    axes = figure.subplots()
    for index, stratum in enumerate(strata):
        curve, shade = curves[curves["stratum"] == stratum], colour(stratum, index, len(strata))
        band(axes, curve["layer"], curve, measure, color=shade, label=f" {literal(stratum)}")
        axes.plot(curve["layer"], curve[control], "--", color=shade, linewidth=0.9)
        for row in onsets[onsets["stratum"] == stratum].dropna(subset="onset").itertuples():
            if getattr(row, "claimed", True):
                height = curve[measure][curve["layer"] == row.onset]
                axes.plot([row.onset], height, "^", color=shade, markersize=10, markeredgecolor="white")
    axes.plot([], [], "--", color="0.3", linewidth=0.9, label=f" control: {_CONTROLS[control][0]}")
    axes.set_ylim(None if measure == "r2" else 0, 1.02)
    tidy(axes, across="layer", up="R squared" if measure == "r2" else "share of facts that the probe gets right")
    return legend_below(figure, 5, axes)


def plot_curves(curves: pd.DataFrame, relation: str = ALL) -> Figure:
    """A row for each probe and position, and a column for each stratum, since each has its own controls."""
    curves = curves[curves["relation"] == relation]
    strata = [name for name in ordered_strata(curves["stratum"]) if name != ALL] or [ALL]
    kinds = curves.groupby(["probe", "position"], sort=False)
    figure = new_figure(max(5.2, 0.8 + 2.2 * len(strata)), 0.7 + 1.9 * len(kinds))
    grid = figure.subplots(len(kinds), len(strata), sharex=True, sharey="row", squeeze=False)
    legend, measure = {}, measure_of(curves)
    for panels, ((probe, position), kind) in zip(grid, kinds, strict=True):
        for index, (axes, stratum) in enumerate(zip(panels, strata, strict=True)):
            curve, shade = kind[kind["stratum"] == stratum], colour(stratum, index, len(strata))
            for name, (label, tint, dashes) in _CONTROLS.items():
                if name in curve and curve[name].notna().any():
                    (legend[label],) = axes.plot(curve["layer"], curve[name], dashes, color=tint, linewidth=1.1)
            band(axes, curve["layer"], curve, measure, color=shade)
            name = stratum if relation == ALL else relation
            title = f"{literal(name)} (n = {curve['n'].max() if len(curve) else 0})"
            tidy(axes, title, "layer" if axes in grid[-1] else "")
        panels[0].set_ylim(None if measure == "r2" else 0, min(1.02, 1.05 * panels[0].get_ylim()[1]))
        panels[0].set_ylabel(f"{probe} probe at\n{position}: {measure}" if position else f"{probe} probe: {measure}")
    return legend_below(figure, 5, legend)


def plot_faithfulness(sizes: pd.DataFrame, tested: pd.DataFrame) -> Figure:
    figure, found = new_figure(5.2, 3.2), tested[:1]
    axes = figure.subplots()
    band(axes, sizes["edges"], sizes, "faithfulness", color="0.45", label="on the fitting pairs")
    style = {"fmt": "D", "color": "#0072B2", "label": "the circuit, on held-out pairs"}
    axes.errorbar(found["edges"], found["faithfulness"], error_bars(found, "faithfulness"), **style)  # type: ignore[arg-type]
    for (name, rows), mark in zip(tested[1:].groupby("circuit"), "x+", strict=True):
        axes.plot(rows["edges"], rows["faithfulness"], mark, color="#D55E00", label=name)
    axes.set_xscale("symlog", linthresh=10)
    tidy(axes, across="edges", up="faithfulness", legend=True)
    return figure


def plot_lens(frame: pd.DataFrame) -> Figure:
    """Each answer's probability and rank; without answers, the probability of the top token."""
    measures = ["probability", "rank"] if "rank" in frame else ["top_probability"]
    figure = new_figure(7.2, 3.0)
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    texts, legend = frame.groupby("text"), {}
    for axes, measure in zip(panels, measures, strict=True):
        for text, rows in texts:
            (line,) = axes.plot(rows["layer"], rows[measure], "o-", markersize=3, alpha=1 if len(texts) < 20 else 0.2)
            label = f"{rows['prompt'].iloc[0][-32:]} >{rows['answer'].iloc[0] if 'answer' in rows else ''}"
            legend[f"{text}: {literal(label)}"] = line
            for row in rows.itertuples() if measure == "top_probability" and len(texts) == 1 else ():
                axes.annotate(literal(row.top_token), (row.layer, row.top_probability), fontsize=7, rotation=45)
        if measure != "top_probability":
            axes.set_yscale("log")
        if measure == "rank":
            axes.invert_yaxis()
        tidy(axes, across="layer", up=measure.replace("_", " "))
    return legend_below(figure, 2, legend) if len(legend) <= _MOST_NAMED else figure


def plot_divergence(frame: pd.DataFrame) -> Figure:
    """How far each lens is from the model's own output."""
    figure = new_figure(5.2, 3.0)
    axes = figure.subplots()
    for name, shade in (("logit", "#D55E00"), ("tuned", "#0072B2")):
        band(axes, frame["layer"], frame, name, color=shade, label=f"{name} lens")
    axes.set_ylim(bottom=0)
    tidy(axes, across="layer", up="KL divergence from the output, in nats", legend=True)
    return figure

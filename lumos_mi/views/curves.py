"""Probe accuracy by layer, with bands and controls."""

import pandas as pd

from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.views.figure import Figure, band, colour, few_strata, legend_below, literal, new_figure, tidy

_CONTROLS = {
    "spelling": ("spelling", "#CC79A7", "--"),
    "embedding": ("subject embedding", "#E69F00", "-."),
    "untrained": ("untrained weights", "#56B4E9", "--"),
    "shuffled": ("shuffled labels", "0.55", "-"),
    "chance": ("chance", "0.1", ":"),
}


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

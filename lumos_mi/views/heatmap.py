"""Patching effects by layer, as a heat map."""

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import literal
from lumos_mi.views.panels import new_figure

_MOST_NEURONS = 20


def draw_heatmap(
    axes: Axes,
    values: Float[np.ndarray, "layer column"],
    layers: Sequence[int],
    columns: Sequence[str],
    legend: str,
    *,
    reach: float = 0,
) -> None:
    """Layers run across and columns down. White is zero, and grey has no value. `reach` fixes the scale."""
    finite = np.abs(values[np.isfinite(values)])
    reach = reach or (finite.max() if finite.size and finite.max() > 0 else 1)
    axes.set_facecolor("0.85")
    edges = np.arange(len(layers) + 1) - 0.5, np.arange(len(columns) + 1) - 0.5
    mesh = axes.pcolormesh(*edges, values.T, cmap="RdBu", vmin=-reach, vmax=reach)
    axes.invert_yaxis()
    axes.set_yticks(range(len(columns)), [literal(column) for column in columns])
    ticks = [int(t) for t in MaxNLocator(12, integer=True).tick_values(0, len(layers)) if 0 <= t < len(layers)]
    axes.set_xticks(ticks, [str(layers[tick]) for tick in ticks])
    axes.set_xlabel("layer", fontsize=9)
    axes.tick_params(labelsize=8)
    bar = axes.figure.colorbar(mesh, ax=axes)
    bar.set_label(legend, fontsize=8)
    bar.ax.tick_params(labelsize=8)


def plot_heatmap(
    values: Float[np.ndarray, "layer column"], layers: Sequence[int], columns: Sequence[str], title: str, legend: str
) -> Figure:
    figure, axes = new_figure(6.4, max(2.6, 1.1 + 0.22 * len(columns)))
    draw_heatmap(axes, values, layers, columns, legend)
    axes.set_title(textwrap.fill(literal(title), 80), fontsize=9)
    return figure


def strongest_columns(values: Float[np.ndarray, "row column"], count: int) -> Int[np.ndarray, "count"]:
    """Those with the largest values of either sign, in their own order."""
    return np.sort(np.argsort(-np.nan_to_num(np.abs(values)).max(0), kind="stable")[:count])


def patching_grid(cells: pd.DataFrame, measure: str) -> tuple[Float[np.ndarray, "layer column"], list[int], list[str]]:
    """A patching table's values, layers and column labels. Of neurons, only those with the largest values."""
    layers = cells["layer"].unique().tolist()
    first = cells[cells["layer"] == layers[0]]
    if "neuron" in first:
        values = cells[measure].to_numpy(dtype=float).reshape(len(layers), -1)
        top = strongest_columns(values, _MOST_NEURONS)
        return values[:, top], layers, [f"neuron {neuron}" for neuron in first["neuron"].iloc[top]]
    if named := next((name for name in ("span", "sender") if name in first), None):
        labels = first[named].tolist()
    elif "role" in first:
        counts = first["normalized_n" if measure == "normalized" else "n"]
        labels = [f"{role.replace('_', ' ')} (n = {n})" for role, n in zip(first["role"], counts, strict=True)]
    elif "token" in first:
        labels = [f"{token} {position:2}" for position, token in zip(first["position"], first["token"], strict=True)]
    else:
        labels = [f"head {head}" for head in first["head"]]
    return cells[measure].to_numpy(dtype=float).reshape(len(layers), -1), layers, labels


def patching_title(cells: pd.DataFrame) -> str:
    site, direction = cells["site"].iloc[0], cells["direction"].iloc[0]
    return {"restore": f"Restoring {site}", "corrupt": f"Corrupting {site}"}.get(direction, "Attention knockout")


def plot_patching(cells: pd.DataFrame, measure: str | None = None) -> Figure:
    measure = measure or ("normalized" if cells["normalized"].notna().any() else "effect")
    title, direction = patching_title(cells), cells["direction"].iloc[0]
    if "neuron" in cells and cells["neuron"].nunique() > _MOST_NEURONS:
        title += f": the {_MOST_NEURONS} with the largest effects"
    verb = "restored" if direction == "restore" else "lost"
    legend = {"normalized": f"share of the clean margin {verb}", "effect": f"score {verb}", "score": "score"}[measure]
    return plot_heatmap(*patching_grid(cells, measure), title, legend)

"""A still picture of a view, for the places where its script may not run."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import plot_heatmap, strongest_columns
from lumos_mi.views.marks import band, colour, literal, tidy
from lumos_mi.views.panels import new_figure

_MOST_ROWS, _MOST_COLUMNS, _MOST_NAMES = 10, 12, 32


def still(title: str, data: dict[str, Any]) -> Figure:
    if data["kind"] == "patching":
        measure = "normalized" if np.isfinite(np.array(data["cells"]["normalized"], float)).any() else "effect"
        values = np.array(data["cells"][measure], float).reshape(len(data["layers"]), -1)
        top = strongest_columns(values, _MOST_NAMES)
        figure = plot_heatmap(values[:, top], data["layers"], [data["names"][i] for i in top], title, measure)
    else:
        figure, axes = new_figure(7, 3)
        said = (_lens if data["kind"] == "prompt" else _curves if data.get("curves") else _rows)(axes, data)
        axes.set_title(textwrap.fill(literal(f"{title}. {said}"), 110, max_lines=2), fontsize=9)
    if data["notes"]:
        figure.supxlabel(textwrap.fill(literal(" ".join(data["notes"])), 120, max_lines=3), fontsize=7)
    return figure


def _table(axes: Axes, header: list[Any], lines: list[list[Any]], **options: Any) -> None:
    room = 100 // len(header)
    texts = [[literal(str(own)[:room]) for own in line] for line in (header, *(lines or [[""] * len(header)]))]
    table = axes.table(texts[1:], colLabels=texts[0], bbox=(0, 0, 1, 1), cellLoc="left", **options)  # type: ignore[arg-type]
    table.auto_set_font_size(False)
    table.set_fontsize(7)
    for cell in table.get_celld().values():
        cell.set_edgecolor("0.9")
    axes.set_axis_off()


def _lens(axes: Axes, data: dict[str, Any]) -> str:
    tokens, count = range(len(data["tokens"]))[-_MOST_ROWS:], len(data["top"][0])
    layers = range(count)[:: -int(np.ceil(count / _MOST_COLUMNS))][::-1]
    lines = [[data["tokens"][t], *(data["vocabulary"][data["top"][t][layer][0]] for layer in layers)] for t in tokens]
    shares = np.array([[0, *(data["probability"][t][layer][0] for layer in layers)] for t in tokens])
    _table(axes, ["layer", *layers], lines, cellColours=colormaps["Blues"](0.6 * shares))
    off = ", ".join(f"{layer}.{head}" for layer, head in data["off"])
    return f"The likeliest next token at each layer. The reply{f' with {off} off' * bool(off)} is {data['reply']!r}."


def _curves(axes: Axes, data: dict[str, Any]) -> str:
    strata = pd.DataFrame(data["curves"]["points"]).groupby("stratum", sort=False)
    for index, (name, own) in enumerate(strata):
        band(axes, own["layer"], own, color=colour(str(name), index, len(strata)), label=f" {literal(name)}")
    tidy(axes, across="layer", legend=True)
    return str(data["curves"]["title"]).partition(".")[0]


def _rows(axes: Axes, data: dict[str, Any]) -> str:
    columns = [data["columns"][name][:_MOST_ROWS] for name in data["listed"]]
    lines = [["" if own is None else own for own in line] for line in zip(*columns, strict=True)]
    _table(axes, data["listed"], lines)
    return f"The first {len(lines)} of {len(data['index']):,}."

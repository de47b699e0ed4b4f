"""Measures against model size or training step."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter, FuncFormatter, NullLocator

from lumos_mi.core.names import ALL
from lumos_mi.runs.tables import where
from lumos_mi.views.figure import Figure, colour, few_strata, legend_below, literal, new_figure, tidy

_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv"
_PLACE = ["line", "x", "seed", "stratum", "measure"]


def _lines(rows: pd.DataFrame, by: str) -> pd.Series:
    """What each point's line is named for. Only seeds may share a place on a line."""
    names = [rows["model"]] if by == "step" else [rows["model"] * 0, rows["revision"], rows["model"]]
    return next((name for name in names if not rows.assign(line=name).duplicated(_PLACE).any()), rows["run"])


def plot_comparison(comparison: pd.DataFrame, measures: Sequence[str]) -> Figure:
    """A point for each run. A line joins the means over seeds: of each model by step, or of each revision by size."""
    by, strata = comparison["by"].iloc[0], few_strata(comparison["stratum"])
    if "diarists" in comparison:
        strata = list(comparison.sort_values("diarists")["stratum"].unique())
    rows = comparison[comparison["x"].notna()]
    rows = rows.assign(line=_lines(rows, by))
    lines, columns = list(rows["line"].unique()), min(3 + (len(measures) % 4 == 0), len(measures))
    figure, legend = new_figure(max(4.5, 2.7 * columns), 0.5 + 2.3 * -(-len(measures) // columns)), {}
    for number, measure in enumerate(measures, 1):
        axes = figure.add_subplot(-(-len(measures) // columns), columns, number)
        measured, is_depth = rows[rows["measure"] == measure], measure.startswith("onset")
        chosen = measured[measured["stratum"].isin(strata)]
        # Small strata have no onset of their own.
        if chosen["run"].nunique() < measured["run"].nunique():
            chosen = where(measured, stratum=ALL)
        # An onset that never comes stands above the last layer.
        chosen = chosen.astype(dict.fromkeys(("value", "low", "high"), float))
        chosen = chosen.fillna(dict.fromkeys(("value", "low", "high"), 1.15)) if is_depth else chosen
        for (stratum, line), runs in chosen.groupby(["stratum", "line"]):
            index, kind = strata.index(stratum) if stratum in strata else 0, lines.index(line)
            shade, nudge = colour(stratum, index, len(strata)), 1.06 ** (index - (len(strata) - 1) / 2)
            mean = runs.groupby("x")["value"].mean()
            axes.vlines(runs["x"] * nudge, runs["low"], runs["high"], color=shade, linewidth=0.7)
            axes.plot(runs["x"] * nudge, runs["value"], _MARKERS[kind % len(_MARKERS)], color=shade, markersize=3)
            label = literal(f"{stratum}, {line}" if len(lines) > 1 else stratum)
            (legend[label],) = axes.plot(mean.index * nudge, mean, _STYLES[kind % len(_STYLES)], color=shade, lw=1)
        axes.set_xscale("symlog", linthresh=max(rows["x"][rows["x"] > 0].min(), 1))
        if len(ticks := np.unique(rows["x"])) <= 5:
            axes.set_xticks(ticks)
        axes.xaxis.set(
            major_formatter=FuncFormatter(lambda x, _: EngFormatter(places=0, sep="")(x).replace("G", "B")),
            minor_locator=NullLocator(),
        )
        if is_depth:
            axes.set_yticks([0, 0.5, 1, 1.15], ["0", "0.5", "1", "never"])
        elif measure.endswith(("_gap", "knowledge", "overconfidence")):
            axes.axhline(0, color="0.6", linewidth=0.8)
        tidy(axes, literal(measure.replace("_", " ")), "training step" if by == "step" else by)
    return legend_below(figure, 4, legend)

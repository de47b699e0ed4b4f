"""Knowledge states, reliability diagrams, and a judge's AUROC beside a probe's."""

from collections.abc import Iterator

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lumos_mi.core.names import STATES
from lumos_mi.views.figure import (
    Figure,
    bounds,
    colour,
    error_bars,
    few_strata,
    legend_below,
    literal,
    new_figure,
    tidy,
)


def _panels(figure: Figure, rows: pd.DataFrame, columns: int) -> Iterator[tuple[Axes, pd.DataFrame, str]]:
    """One panel for each mode, with its rows and its title."""
    modes = rows.groupby("mode", sort=False)
    for index, (mode, mode_rows) in enumerate(modes, 1):
        axes = figure.add_subplot(-(-len(modes) // columns), min(columns, len(modes)), index)
        yield axes, mode_rows, str(mode).replace("_", " ")


def plot_states(states: pd.DataFrame) -> Figure | None:
    if (inside := states[states["state"].isin(STATES)]).empty:
        return None
    count = inside["mode"].nunique()
    figure = new_figure(4.2 * min(count, 2), 2.9 * -(-count // 2))
    for axes, mode_rows, title in _panels(figure, inside, 2):
        sides = list(dict.fromkeys(mode_rows["exposure"]))
        for row in mode_rows.itertuples():
            x, y = STATES.index(row.state) % 2, sides.index(row.exposure)
            axes.bar(x, 0.96, 0.98, y - 0.48, color=mpl.colormaps["Blues"](0.05 + 0.5 * row.share))
            lines = [row.state.replace("_", " "), f"{row.share:.0%} (n = {row.n})"]
            lines += [f"confidence {row.confidence:.2f}"] if row.n else []
            if row.n_consistency:
                fewer = f" (n = {row.n_consistency})" if row.n_consistency < row.n else ""
                lines.append(f"consistency {row.consistency:.2f}{fewer}")
            axes.text(x, y, "\n".join(lines), ha="center", va="center", fontsize=8)
        left = states[(states["mode"] == mode_rows["mode"].iloc[0]) & ~states["state"].isin(STATES)]["n"].sum()
        axes.set_xticks([0, 1], [f"right (chance {mode_rows['chance'].mean():.0%})", "wrong"])
        axes.set_yticks(range(len(sides)), sides)
        axes.set(xlim=(-0.5, 1.5), ylim=(len(sides) - 0.5, -0.5), frame_on=False)
        axes.set_xlabel(f"greedy answer; {left} questions are outside", fontsize=8)
        axes.set_title(title, fontsize=9)
        axes.tick_params(length=0, labelsize=8)
    return figure


def plot_reliability(reliability: pd.DataFrame, source: str, label: str) -> Figure:
    rows = reliability[reliability["source"] == source]
    figure, strata, legend = new_figure(0.9 + 2.2 * rows["mode"].nunique(), 2.9), few_strata(rows["stratum"]), {}
    for axes, mode_rows, title in _panels(figure, rows, 4):
        axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.8, linestyle="--")
        for index, stratum in enumerate(strata):
            some, shade = mode_rows[mode_rows["stratum"] == stratum], colour(stratum, index, len(strata))
            axes.vlines(some["probability"], some["low"], some["high"], color=shade, linewidth=0.7, alpha=0.6)
            sizes = 8 + 60 * some["n"] / max(some["n"].sum(), 1)
            legend[literal(stratum)] = axes.scatter(some["probability"], some["value"], sizes, color=shade, zorder=3)
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        tidy(axes, title, label)
    figure.axes[0].set_ylabel("share of answers right", fontsize=9)
    return legend_below(figure, 4, legend)


def plot_reflection(reflection: pd.DataFrame) -> Figure:
    series = {
        "balanced_accuracy": "verdict: balanced accuracy",
        "auroc": "P(correct): AUROC",
        "probe_auroc": "probe: AUROC",
    }
    figure = new_figure(max(5.4, 0.9 + 2.2 * reflection["mode"].nunique()), 2.9)
    strata = few_strata(reflection["stratum"])
    for axes, mode_rows, title in _panels(figure, reflection, 4):
        some = mode_rows.set_index("stratum").reindex(strata)
        axes.axhline(0.5, color="0.6", linewidth=0.8, linestyle="--")
        for index, (name, label) in enumerate(series.items()):
            places, shade = np.arange(len(strata)) + 0.2 * (index - 1), ("#222222", "#0072B2", "#D55E00")[index]
            value, reach = bounds(some, name)[0], error_bars(some, name)
            axes.errorbar(places, value, reach, fmt="os^"[index], color=shade, markersize=4, lw=0.8, label=label)
        axes.set_xticks(range(len(strata)), map(literal, strata))
        axes.set(xlim=(-0.5, len(strata) - 0.5), ylim=(0, 1.03))
        tidy(axes, title)
    return legend_below(figure, 3, axes)

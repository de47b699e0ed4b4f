"""Knowledge states, reliability diagrams, and a judge's AUROC beside a probe's."""

from collections.abc import Iterator

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lumos_mi.core.names import STATES
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import bounds, colour, error_bars, few_strata, literal, tidy
from lumos_mi.views.panels import legend_below, new_panels


def _by_mode(panels: dict[str, Axes], rows: pd.DataFrame) -> Iterator[tuple[Axes, pd.DataFrame, str]]:
    """Each mode's panel, with its rows and its title."""
    return ((axes, rows[rows["mode"] == mode], mode.replace("_", " ")) for mode, axes in panels.items())


def plot_states(states: pd.DataFrame) -> Figure | None:
    if (inside := states[states["state"].isin(STATES)]).empty:
        return None
    figure, panels = new_panels(inside["mode"].unique(), (4, 2.6), 2, narrowest=3)
    for axes, mode_rows, title in _by_mode(panels, inside):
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
    figure, panels = new_panels(rows["mode"].unique(), (2.3, 2.4), 4, narrowest=1.6)
    strata = few_strata(rows["stratum"])
    for axes, mode_rows, title in _by_mode(panels, rows):
        axes.plot([0, 1], [0, 1], color="0.6", linewidth=0.8, linestyle="--")
        for index, stratum in enumerate(strata):
            some, shade = mode_rows[mode_rows["stratum"] == stratum], colour(stratum, index, len(strata))
            axes.vlines(some["probability"], some["low"], some["high"], color=shade, linewidth=0.7, alpha=0.6)
            sizes = 8 + 60 * some["n"] / max(some["n"].sum(), 1)
            axes.scatter(some["probability"], some["value"], sizes, color=shade, zorder=3, label=literal(stratum))
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        tidy(axes, title, label, "share of answers right")
    return legend_below(figure, 4)


def plot_reflection(reflection: pd.DataFrame) -> Figure:
    series = {
        "balanced_accuracy": "verdict: balanced accuracy",
        "auroc": "P(correct): AUROC",
        "probe_auroc": "probe: AUROC",
    }
    figure, panels = new_panels(reflection["mode"].unique(), (2.6, 2.4), 4, narrowest=1.6)
    strata = few_strata(reflection["stratum"])
    for axes, mode_rows, title in _by_mode(panels, reflection):
        some = mode_rows.set_index("stratum").reindex(strata)
        axes.axhline(0.5, color="0.6", linewidth=0.8, linestyle="--")
        for index, (name, label) in enumerate(series.items()):
            places, shade = np.arange(len(strata)) + 0.2 * (index - 1), ("#222222", "#0072B2", "#D55E00")[index]
            value, reach = bounds(some, name)[0], error_bars(some, name)
            axes.errorbar(places, value, reach, fmt="os^"[index], color=shade, markersize=4, lw=0.8, label=label)
        axes.set_xticks(range(len(strata)), map(literal, strata))
        axes.set(xlim=(-0.5, len(strata) - 0.5), ylim=(0, 1.03))
        tidy(axes, title, up="score (0.5 is chance)")
    return legend_below(figure, 2)

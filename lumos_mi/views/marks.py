"""What all panels share: their style, colours, bands and bars, and the strata that they draw."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lumos_mi.core.names import ALL, SEEN, UNKNOWN, UNSEEN, ordered_strata
from lumos_mi.views.panels import chosen

_STRATUM_COLOURS = {"rare": "#D55E00", "mid": "#009E73", "common": "#0072B2", "all": "#222222", "unknown": "#999999"}
_STRATUM_COLOURS |= {"tail": "#D55E00", "torso": "#009E73", "head": "#0072B2", "seen": "#0072B2"}
_STRATUM_COLOURS |= dict.fromkeys(("unseen", "zero", "never_seen"), "#CC79A7")


def tidy(axes: Axes, title: str = "", across: str = "", up: str = "", *, legend: bool = False) -> None:
    """Give a panel its title, the labels of its two axes, and the style that all panels have."""
    axes.set_title(title, fontsize=9)
    axes.set_xlabel(across, fontsize=9)
    axes.set_ylabel(up, fontsize=9)
    if across.startswith("layer"):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=8))
    if legend and (labels := axes.get_legend_handles_labels()[1]):
        axes.legend(fontsize=7, frameon=False, ncols=-(-len(labels) // 8))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(axis="y", color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)


def band(axes: Axes, across: Any, rows: pd.DataFrame, name: str = "value", **style: Any) -> None:
    """A line through the column `name`, with its interval shaded."""
    value, low, high = bounds(rows, name)
    (line,) = axes.plot(across, value, marker="o", markersize=3, **style)
    axes.fill_between(across, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def bounds(rows: pd.DataFrame, name: str = "value") -> Float[np.ndarray, "3 row"]:
    """A column, and the two ends of its interval. A table with only one estimate calls those low and high."""
    prefix = f"{name}_" if f"{name}_low" in rows else ""
    return rows[[name, f"{prefix}low", f"{prefix}high"]].to_numpy(dtype=float).T


def error_bars(rows: pd.DataFrame, name: str = "value") -> Float[np.ndarray, "2 row"]:
    value, low, high = bounds(rows, name)
    return np.maximum([value - low, high - value], 0)


def stratum_bars(axes: Axes, rows: pd.DataFrame, rungs: Sequence[str], strata: Sequence[str]) -> None:
    """A group of bars for each rung, with a bar and its interval for each stratum."""
    for index, stratum in enumerate(strata):
        own, width = rows[rows["stratum"] == stratum].set_index("rung").reindex(rungs), 0.8 / len(strata)
        places, shade = np.arange(len(rungs)) + (index + 0.5) * width - 0.4, colour(stratum, index, len(strata))
        style: dict[str, Any] = {"color": "0.55" if stratum == ALL else shade, "error_kw": {"lw": 0.8}}
        axes.bar(places, bounds(own)[0], width, yerr=error_bars(own), label=literal(stratum), **style)
    axes.set_xticks(range(len(rungs)), [rung.replace("_", "\n") for rung in rungs])
    axes.set_ylim(0, 1)


def literal(text: object) -> str:
    """Users' text, kept from being read as mathematics, and with its control characters spelled out."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], str(text)).replace("$", r"\$")


def colour(stratum: str, index: int, count: int) -> Any:
    return _STRATUM_COLOURS.get(stratum) or mpl.colormaps["viridis"](0.9 * index / max(count - 1, 1))


def each_stratum(names: Iterable[str]) -> list[str]:
    """The strata to draw: the user's choice, or else all but the pooled one."""
    offered = ordered_strata(names)
    return chosen("strata", offered, [name for name in offered if name != ALL] or [ALL])


def few_strata(names: Iterable[str]) -> list[str]:
    """The same, but that more than four give way to seen and unseen, or to the two ends."""
    offered = ordered_strata(names)
    if len(usual := [name for name in offered if name != ALL]) > 4:
        known = [name for name in usual if name != UNKNOWN]
        usual = [UNSEEN, SEEN] if {UNSEEN, SEEN} <= set(usual) else [known[0], known[-1]]
    return chosen("strata", offered, usual or [ALL])

"""What each dose of a fact buys."""

import numpy as np
import pandas as pd

from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.views.figure import Figure, new_figure, tidy

_RUNGS = {"spelling": "#CC79A7", "says": "#E69F00", "picks": "#0072B2", "probe": "#009E73"}


def plot_doses(ladder: pd.DataFrame, onsets: pd.DataFrame, layers: int) -> Figure:
    """Each rung of one ladder by dose, and the onset layer by dose at each position."""
    doses = [name for name in ordered_strata(ladder["stratum"]) if name != ALL]
    figure = new_figure(8.4, 3.5)
    left, right = figure.subplots(1, 2)
    places = np.arange(len(doses))
    for rung, tint in _RUNGS.items():
        by_dose = ladder[ladder["rung"] == rung].set_index("stratum").reindex(doses)
        left.fill_between(places, by_dose["low"], by_dose["high"], color=tint, alpha=0.15, linewidth=0)
        left.plot(places, by_dose["value"], "o-", color=tint, markersize=3, label=rung)
    left.axhline(
        ladder.loc[ladder["rung"] == "chance", "value"].iloc[0], color="0.1", linestyle=":", label="chance, 4 options"
    )
    left.set_ylim(0, 1.02)
    left.set_ylabel("share right", fontsize=9)
    for shift, (position, rows) in enumerate(onsets.groupby("position", sort=False)):
        by_dose = rows.set_index("stratum").reindex(doses)
        value, low, high = (by_dose[name].astype(float).fillna(layers).to_numpy() for name in ("onset", "low", "high"))
        reach = np.maximum([value - low, high - value], 0)
        right.errorbar(places + 0.15 * (shift - 1), value, reach, fmt="o", markersize=3, label=position)
    ticks = range(0, layers, -(-layers // 8))
    right.set_yticks([*ticks, layers], [*map(str, ticks), "never"])
    right.set_ylabel("onset layer, against chance", fontsize=9)
    for axes in (left, right):
        axes.set_xticks(places, [name.replace("_", "\n") for name in doses])
        axes.set_xlabel("dose", fontsize=9)
        axes.legend(fontsize=8, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        tidy(axes)
    return figure

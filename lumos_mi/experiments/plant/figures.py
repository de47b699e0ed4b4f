"""What each dose of a fact buys."""

import numpy as np
import pandas as pd

from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.runs.tables import one, where
from lumos_mi.views.figure import Figure, band, error_bars, new_figure, tidy

_RUNGS = {"spelling": "#CC79A7", "says": "#E69F00", "picks": "#0072B2", "probe": "#009E73"}


def plot_doses(ladder: pd.DataFrame, onsets: pd.DataFrame, layers: int) -> Figure:
    """Each rung of one ladder by dose, and the onset layer by dose at each position."""
    doses = [name for name in ordered_strata(ladder["stratum"]) if name != ALL]
    figure = new_figure(8.4, 3.5)
    left, right = figure.subplots(1, 2)
    places = np.arange(len(doses))
    for rung, tint in _RUNGS.items():
        band(left, places, where(ladder, rung=rung).set_index("stratum").reindex(doses), color=tint, label=rung)
    left.axhline(one(ladder, rung="chance")["value"], color="0.1", linestyle=":", label="chance, 4 options")
    left.set_ylim(0, 1.02)
    for shift, (position, rows) in enumerate(onsets.groupby("position", sort=False)):
        by_dose = rows.set_index("stratum").reindex(doses)[["onset", "low", "high"]].astype(float).fillna(layers)
        reach = error_bars(by_dose, "onset")
        right.errorbar(places + 0.15 * (shift - 1), by_dose["onset"], reach, fmt="o", markersize=3, label=position)
    ticks = range(0, layers, -(-layers // 8))
    right.set_yticks([*ticks, layers], [*map(str, ticks), "never"])
    for axes, up in ((left, "share right"), (right, "onset layer, against chance")):
        axes.set_xticks(places, [name.replace("_", "\n") for name in doses])
        axes.legend(fontsize=8, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        tidy(axes, across="dose", up=up)
    return figure

"""The gap ladder: each rung by stratum, with intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.views.figure import Figure, bounds, colour, error_bars, legend_below, literal, new_figure, tidy

RUNGS = ("chance", "spelling", "says", "letter", "picks", "picks_corrected", "probe")


def plot_ladders(ladders: Mapping[str, pd.DataFrame]) -> Figure:
    """One panel for each titled ladder."""
    columns = min(2, len(ladders))
    rows = -(-len(ladders) // columns)
    figure = new_figure(max(5.2, 3.7 * columns), 0.5 + 2.6 * rows)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    every = ordered_strata(name for ladder in ladders.values() for name in ladder["stratum"])
    strata = [name for name in every if name != ALL] or [ALL]
    width, legend = 0.8 / len(strata), {}
    for axes, (title, ladder) in zip(grid.flat, ladders.items(), strict=False):
        rungs = [rung for rung in RUNGS if rung in set(ladder["rung"])]
        for index, stratum in enumerate(strata):
            by_rung = ladder[ladder["stratum"] == stratum].set_index("rung").reindex(rungs)
            places, value = np.arange(len(rungs)) + (index + 0.5) * width - 0.4, bounds(by_rung)[0]
            style = {
                "color": "0.55" if stratum == ALL else colour(stratum, index, len(strata)),
                "error_kw": {"lw": 0.8},
            }
            legend[literal(stratum)] = axes.bar(places, value, width, yerr=error_bars(by_rung), **style)
        axes.set_xticks(range(len(rungs)), [rung.replace("_", ",\n") for rung in rungs])
        axes.set_ylim(0, 1)
        tidy(axes, literal(title), up="share right" if axes in grid[:, 0] else "")
    for axes in grid.flat[len(ladders) :]:
        axes.remove()
    return legend_below(figure, 8, legend)

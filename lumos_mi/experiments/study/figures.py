"""The gap ladder: each rung by stratum, with intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.views.figure import Figure, colour, literal, new_figure, tidy

RUNGS = {
    "chance": "chance",
    "spelling": "spelling",
    "says": "says",
    "letter": "letter",
    "picks": "picks",
    "picks_corrected": "picks,\ncorrected",
    "probe": "probe",
}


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
            value, low, high = (by_rung[name].to_numpy(dtype=float) for name in ("value", "low", "high"))
            legend[literal(stratum)] = axes.bar(
                np.arange(len(rungs)) + (index + 0.5) * width - 0.4,
                value,
                width,
                yerr=[value - low, high - value],
                color=colour(stratum, index, len(strata)) if stratum != ALL else "0.55",
                error_kw={"linewidth": 0.8},
            )
        axes.set_xticks(range(len(rungs)), [RUNGS[rung] for rung in rungs])
        axes.set_title(literal(title), fontsize=9)
        axes.set_ylim(0, 1)
        tidy(axes)
    for axes in grid.flat[len(ladders) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("share right", fontsize=9)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=8, fontsize=8, frameon=False)
    return figure

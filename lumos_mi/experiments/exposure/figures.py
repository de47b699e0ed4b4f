"""How exposure is spread over facts."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lumos_mi.core.names import UNKNOWN, ordered_strata
from lumos_mi.views.figure import Figure, colour, literal, new_figure, tidy


def plot_counts(table: pd.DataFrame) -> Figure:
    """Facts by count in bins that double, with zero in a bin of its own, stacked by stratum."""
    figure = new_figure(6.0, 3.0)
    axes = figure.subplots()
    known = table.dropna(subset="count")
    counts = known["count"].to_numpy(dtype=float)
    bins = np.where(counts > 0, np.floor(np.log2(np.maximum(counts, 1))) + 1, 0).astype(int)
    size = max(bins.max(initial=0) + 1, 4)
    strata, below = ordered_strata(known["stratum"]), np.zeros(size)
    for index, stratum in enumerate(strata):
        heights = np.bincount(bins[known["stratum"] == stratum], minlength=size)
        label = "no stratum" if stratum == UNKNOWN else literal(stratum)
        axes.bar(range(size), heights, bottom=below, color=colour(stratum, index, len(strata)), label=label)
        below += heights
    ticks = range(0, size, -(-size // 9))
    axes.set_xticks(ticks, [f"{2 ** (tick - 1):,}" if tick else "0" for tick in ticks])
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes, across=f"{literal(table['unit'].iloc[0])}, at least", up="facts", legend=True)
    return figure

"""A circuit's faithfulness against its size, beside random circuits."""

import pandas as pd

from lumos_mi.views.figure import Figure, band, error_bars, new_figure, tidy


def plot_faithfulness(sizes: pd.DataFrame, tested: pd.DataFrame) -> Figure:
    figure, found = new_figure(5.2, 3.2), tested[:1]
    axes = figure.subplots()
    band(axes, sizes["edges"], sizes, "faithfulness", color="0.45", label="on the fitting pairs")
    style = {"fmt": "D", "color": "#0072B2", "label": "the circuit, on held-out pairs"}
    axes.errorbar(found["edges"], found["faithfulness"], error_bars(found, "faithfulness"), **style)  # type: ignore[arg-type]
    for (name, rows), mark in zip(tested[1:].groupby("circuit"), "x+", strict=True):
        axes.plot(rows["edges"], rows["faithfulness"], mark, color="#D55E00", label=name)
    axes.set_xscale("symlog", linthresh=10)
    tidy(axes, across="edges", up="faithfulness", legend=True)
    return figure

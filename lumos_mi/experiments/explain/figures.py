"""Diagnoses: their shares, their mean trajectories, and what each intervention does to each."""

from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.names import ALL, DIAGNOSES, EXPRESSED
from lumos_mi.views.figure import Figure, error_bars, legend_below, literal, new_figure, tidy

_COLOURS = dict(
    zip((*DIAGNOSES, EXPRESSED), ("#0072B2", "#56B4E9", "#D55E00", "#E69F00", "0.6", "#CC79A7", "#009E73"), strict=True)
)
_PATHS = {"subject_probe": "probe at the subject", "last_probe": "probe at the last token", "lens": "lens"}


def plot_diagnoses(shares: pd.DataFrame, facts: pd.DataFrame, trajectories: pd.DataFrame) -> Figure:
    figure = new_figure(7.4, 4.8)
    paths = {name: title for name, title in _PATHS.items() if trajectories[name].notna().any()} or _PATHS
    panels = figure.subplot_mosaic([["shares"] * len(paths), list(paths)], height_ratios=[2, 3])
    strata = shares.groupby("stratum", sort=False)["n"].first()
    left, bars = np.zeros(len(strata)), panels["shares"]
    legend: dict[str, Any] = {}
    for diagnosis, rows in shares.groupby("diagnosis", sort=False):
        legend[diagnosis] = bars.barh(range(len(strata)), rows["value"], left=left, color=_COLOURS[diagnosis])
        left = left + rows["value"].to_numpy()
    bars.set_yticks(range(len(strata)), [f"{literal(name)} (n = {n})" for name, n in strata.items()])
    bars.set(xlim=(0, 1), yinverted=True)
    tidy(bars, across="share of the facts that are not said")

    joined = trajectories.join(facts.set_index("row")["diagnosis"], on="row")
    joined = joined[joined["diagnosis"].isin(_COLOURS)]
    for name, title in paths.items():
        ahead = (joined[name] > 0).where(joined[name].notna()).astype(float)
        for diagnosis, rate in ahead.groupby([joined["diagnosis"], joined["layer"]]).mean().groupby(level=0):
            (line,) = panels[name].plot(rate.index.get_level_values(1), rate, color=_COLOURS[diagnosis], linewidth=1.4)
            legend.setdefault(diagnosis, line)
        panels[name].set_ylim(0, 1)
        tidy(panels[name], title, "layer")
    panels[next(iter(paths))].set_ylabel("share with the answer ahead", fontsize=9)
    return legend_below(figure, 4, {name.replace("_", " "): mark for name, mark in legend.items()})


def plot_interventions(table: pd.DataFrame) -> Figure:
    """A panel for each intervention: each diagnosis before and after, beside its controls."""
    kinds = table[table["diagnosis"] != ALL].groupby("intervention", sort=False)
    figure = new_figure(1.6 + 1.45 * len(kinds), 3.2)
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, (name, results) in zip(panels, kinds, strict=True):
        rows, spread = np.arange(len(results)), error_bars(results, "after")
        controls = results["control_mean"] - 0.01, results["control_high"] + 0.01
        marks = {
            "controls, mean to best": axes.hlines(rows, *controls, "0.8", lw=9),
            "before": axes.plot(results["before"], rows, "|", color="black", markersize=12)[0],
            "after": axes.errorbar(results["after"], rows, xerr=spread, fmt="o", color="#D55E00", markersize=4, lw=1),
        }
        axes.set_yticks(rows, [f"{row.diagnosis.replace('_', ' ')} (n = {row.n})" for row in results.itertuples()])
        axes.set_xlim(-0.04, 1.04)
        title = "\n".join(name.replace("_", " ").rsplit(" ", 1))
        tidy(axes, f"{title} (oracle)" if results["oracle"].any() else title, "share said")
    panels[0].invert_yaxis()
    return legend_below(figure, 3, marks)

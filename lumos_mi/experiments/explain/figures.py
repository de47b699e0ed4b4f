"""Diagnoses: their shares, their mean trajectories, and what each intervention does to each."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lumos_mi.core.names import ALL, DIAGNOSES, EXPRESSED
from lumos_mi.views.figure import Figure, literal, new_figure, tidy

_COLOURS = dict(
    zip((*DIAGNOSES, EXPRESSED), ("#0072B2", "#56B4E9", "#D55E00", "#E69F00", "0.6", "#CC79A7", "#009E73"), strict=True)
)
_PATHS = {"subject_probe": "probe at the subject", "last_probe": "probe at the last token", "lens": "lens"}


def plot_diagnoses(shares: pd.DataFrame, facts: pd.DataFrame, trajectories: pd.DataFrame) -> Figure:
    figure = new_figure(7.4, 4.8)
    paths = {name: title for name, title in _PATHS.items() if trajectories[name].notna().any()} or _PATHS
    panels = figure.subplot_mosaic([["shares"] * len(paths), list(paths)], height_ratios=[2, 3])
    strata = shares.groupby("stratum", sort=False)["n"].first()
    left = np.zeros(len(strata))
    legend: dict[str, Any] = {}
    for diagnosis, rows in shares.groupby("diagnosis", sort=False):
        legend[diagnosis] = panels["shares"].barh(
            range(len(strata)), rows["value"], left=left, color=_COLOURS[diagnosis]
        )
        left = left + rows["value"].to_numpy()
    panels["shares"].set_yticks(range(len(strata)), [f"{literal(name)} (n = {n})" for name, n in strata.items()])
    panels["shares"].invert_yaxis()
    panels["shares"].set_xlim(0, 1)
    panels["shares"].set_xlabel("share of the facts that are not said", fontsize=9)
    tidy(panels["shares"])

    joined = trajectories.join(facts.set_index("row")["diagnosis"], on="row")
    joined = joined[joined["diagnosis"].isin(_COLOURS)]
    for name, title in paths.items():
        ahead = (joined[name] > 0).where(joined[name].notna()).astype(float)
        for diagnosis, rate in ahead.groupby([joined["diagnosis"], joined["layer"]]).mean().groupby(level=0):
            (line,) = panels[name].plot(rate.index.get_level_values(1), rate, color=_COLOURS[diagnosis], linewidth=1.4)
            legend.setdefault(diagnosis, line)
        panels[name].set_title(title, fontsize=9)
        panels[name].set_xlabel("layer", fontsize=9)
        panels[name].set_ylim(0, 1)
        panels[name].xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
        tidy(panels[name])
    panels[next(iter(paths))].set_ylabel("share with the answer ahead", fontsize=9)
    labels = [name.replace("_", " ") for name in legend]
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    return figure


def plot_interventions(table: pd.DataFrame) -> Figure:
    """A panel for each intervention: each diagnosis before and after, beside its controls."""
    kinds = table[table["diagnosis"] != ALL].groupby("intervention", sort=False)
    figure = new_figure(1.6 + 1.45 * len(kinds), 3.2)
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, (name, results) in zip(panels, kinds, strict=True):
        rows, after = np.arange(len(results)), results["after"]
        spread = [after - results["after_low"], results["after_high"] - after]
        marks = {
            "controls, mean to best": axes.hlines(
                rows, results["control_mean"] - 0.01, results["control_high"] + 0.01, "0.8", lw=9
            ),
            "before": axes.plot(results["before"], rows, "|", color="black", markersize=12)[0],
            "after": axes.errorbar(after, rows, xerr=spread, fmt="o", color="#D55E00", markersize=4, linewidth=1),
        }
        labels = [
            f"{diagnosis.replace('_', ' ')} (n = {n})"
            for diagnosis, n in zip(results["diagnosis"], results["n"], strict=True)
        ]
        axes.set_yticks(rows, labels)
        axes.set_title(
            "\n".join(name.replace("_", " ").rsplit(" ", 1)) + " (oracle)" * bool(results["oracle"].any()), fontsize=9
        )
        axes.set_xlim(-0.04, 1.04)
        axes.set_xlabel("share said", fontsize=9)
        tidy(axes)
    panels[0].invert_yaxis()
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    return figure

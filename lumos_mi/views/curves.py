"""Curves with bands: probe accuracy and the lens by layer, and a circuit's faithfulness by its size."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.core.text import shared_length
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, colour, each_stratum, error_bars, few_strata, literal, tidy
from lumos_mi.views.panels import SERIES, legend_below, new_figure, new_panels

_CONTROLS = {
    "spelling": ("spelling", "#CC79A7", "--"),
    "embedding": ("subject embedding", "#E69F00", "-."),
    "untrained": ("untrained weights", "#56B4E9", "--"),
    "shuffled": ("shuffled labels", "0.55", "-"),
    "chance": ("chance", "0.1", ":"),
}
_MOST_NAMED, _LONGEST_NAME = len(SERIES), 32


def measure_of(table: pd.DataFrame) -> str:
    """The column that a probe is scored by."""
    return "r2" if "r2" in table else "accuracy"


def plot_separability(curves: pd.DataFrame, onsets: pd.DataFrame) -> Figure:
    """One probe's curve for each stratum in one panel, with the strongest control and each onset against it."""
    curves = curves[curves["relation"] == ALL]
    onsets = onsets[(onsets["relation"] == ALL) & (onsets["against"] == "strongest")]
    strata, control = few_strata(curves["stratum"]), onsets["control"].iloc[0]
    (figure, axes), measure = new_figure(6.2, 3.3), measure_of(curves)
    for index, stratum in enumerate(strata):
        curve, shade = curves[curves["stratum"] == stratum], colour(stratum, index, len(strata))
        band(axes, curve["layer"], curve, measure, color=shade, label=f" {literal(stratum)}")
        axes.plot(curve["layer"], curve[control], "--", color=shade, linewidth=0.9)
        for row in onsets[onsets["stratum"] == stratum].dropna(subset="onset").itertuples():
            if getattr(row, "claimed", True):
                height = curve[measure][curve["layer"] == row.onset]
                axes.plot([row.onset], height, "^", color=shade, markersize=10, markeredgecolor="white")
                axes.plot([], [], "^", color="0.3", label=" onset")
    axes.plot([], [], "--", color="0.3", linewidth=0.9, label=f" control: {_CONTROLS[control][0]}")
    axes.set_ylim(None if measure == "r2" else 0, 1.02)
    tidy(axes, across="layer", up="R squared" if measure == "r2" else "share that the probe gets right")
    return legend_below(figure, 5)


def plot_curves(curves: pd.DataFrame, relation: str = ALL) -> Figure:
    """A row for each probe and position, and a column for each stratum, since each has its own controls."""
    curves = curves[curves["relation"] == relation]
    strata, measure = each_stratum(curves["stratum"]), measure_of(curves)
    kinds = curves[["probe", "position"]].drop_duplicates().to_numpy()
    kinds = sorted(kinds, key=lambda kind: kind[1] != "prompt_last")
    named = {", ".join(filter(None, (*kind, stratum))): (*kind, stratum) for kind in kinds for stratum in strata}
    figure, panels = new_panels(named, (2.2, 1.9), len(strata), narrowest=1, sharey=True)
    for name, (probe, position, stratum) in named.items():
        curve = curves[(curves["probe"] == probe) & (curves["position"] == position) & (curves["stratum"] == stratum)]
        for control, (label, tint, dashes) in _CONTROLS.items():
            if control in curve and curve[control].notna().any():
                panels[name].plot(curve["layer"], curve[control], dashes, color=tint, linewidth=1.1, label=label)
        band(panels[name], curve["layer"], curve, measure, color=colour(stratum, strata.index(stratum), len(strata)))
        title = f"{literal(stratum if relation == ALL else relation)} (n = {curve['n'].max() if len(curve) else 0})"
        tidy(panels[name], title, "layer", f"{probe} probe{f' at {position}' * bool(position)}:\n{measure}")
    for axes in figure.panels.values():
        axes.set_ylim(None if measure == "r2" else 0, min(1.02, axes.get_ylim()[1]))
    return legend_below(figure, 5)


def plot_faithfulness(sizes: pd.DataFrame, tested: pd.DataFrame) -> Figure:
    (figure, axes), found = new_figure(5.2, 3.2), tested[:1]
    band(axes, sizes["edges"], sizes, "faithfulness", color="0.45", label="on the fitting pairs")
    style = {"fmt": "D", "color": "#0072B2", "label": "the circuit, on held-out pairs"}
    axes.errorbar(found["edges"], found["faithfulness"], error_bars(found, "faithfulness"), **style)  # type: ignore[arg-type]
    for (name, rows), mark in zip(tested[1:].groupby("circuit"), "x+", strict=True):
        axes.plot(rows["edges"], rows["faithfulness"], mark, color="#D55E00", label=name)
    axes.set_xscale("symlog", linthresh=10)
    tidy(axes, across="edges", up="faithfulness", legend=True)
    return figure


def _names(prompts: Sequence[str]) -> list[str]:
    """Long prompts lose the words that all of them open or close with, and then their start. Each cut is marked."""
    if len(set(prompts)) > 1 and max(map(len, prompts)) > _LONGEST_NAME:
        words = [re.findall(r"\S+\s*|\s+", own) for own in prompts]
        start = min(shared_length(words[0], own) for own in words)
        end = min(shared_length(words[0][start:][::-1], own[start:][::-1]) for own in words)
        prompts = ["…" * bool(start) + "".join(own[start : len(own) - end]) + "…" * bool(end) for own in words]
    return [own if len(own) <= _LONGEST_NAME else f"…{own[-_LONGEST_NAME:]}" for own in prompts]


def plot_lens(frame: pd.DataFrame) -> Figure:
    """Each answer's probability and rank; without answers, the probability of the top token."""
    measures = ["probability", "rank"] if "rank" in frame else ["top_probability"]
    (figure, panels), texts = new_panels(measures, (6.7 / len(measures), 2.5), 2, narrowest=1.6), frame.groupby("text")
    names = _names(list(texts["prompt"].first()))
    for measure, axes in panels.items():
        for name, (text, rows) in zip(names, texts, strict=True):
            label = f"{text}: {name} >{rows['answer'].iloc[0] if 'answer' in rows else ''}"
            style: dict[str, Any] = {"label": literal(label)}
            if len(texts) > _MOST_NAMED:
                style = {"label": f"each of {len(texts):,} prompts", "color": SERIES[0], "alpha": 0.3}
            axes.plot(rows["layer"], rows[measure], "o-", markersize=3, **style)
            for row in rows.itertuples() if measure == "top_probability" and len(texts) == 1 else ():
                axes.annotate(literal(row.top_token), (row.layer, row.top_probability), fontsize=7, rotation=45)
        if measure != "top_probability":
            axes.set_yscale("log")
        if measure == "rank":
            axes.invert_yaxis()
        tidy(axes, across="layer", up=measure.replace("_", " "))
    return legend_below(figure, 2)


def plot_divergence(frame: pd.DataFrame) -> Figure:
    """How far each lens is from the model's own output."""
    figure, axes = new_figure(5.2, 3.0)
    for name, shade in (("logit", "#D55E00"), ("tuned", "#0072B2")):
        band(axes, frame["layer"], frame, name, color=shade, label=f"{name} lens")
    axes.set_ylim(bottom=0)
    tidy(axes, across="layer", up="KL divergence from the output, in nats", legend=True)
    return figure

"""The expression gap in a report: its finding, figures and sections."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.names import ALL
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.tables import Tables, claimed, end_strata, facts_in, grid, one, points, where, with_intervals
from lumos_mi.views.figure import (
    Figure,
    band,
    bounds,
    colour,
    error_bars,
    few_strata,
    legend_below,
    literal,
    new_figure,
    tidy,
)

_RUNGS = {
    "options_alone": "A control that sees the words of the options, and neither the question nor any layer.",
    "letter": "The model's likeliest letter.",
    "letter_corrected": "The same, once its liking for each letter is taken away.",
    "picks": "The likeliest option, as an answer to the question when no options are shown.",
    "outputs": "A classifier that sees the probabilities of the letters and of the options, and no hidden state.",
    "probe": "A classifier on each option's hidden state, trained on other subjects.",
}
_PANELS = {
    "A probe reads the right option": {"probe_at_options": "at the options", "probe_at_letter": "at the last token"},
    "A patch moves the letter": {
        "option_ends": "the options' ends",
        "after_options": "the words after them",
        "last_token": "the last token",
    },
}
_REPAIR = "letter letter_corrected picks repair wrong_donor best_random probe"
_GAINS = "over_letter over_letter_corrected over_picks over_wrong_donor over_best_random gap_closed"


def expression_finding(tables: Tables) -> Iterator[str]:
    """The gap in the least exposed stratum that has one, and what the repair does there."""
    if "expression_gap" not in tables:
        return
    gaps = tables["expression_gap"]
    shown = claimed(where(gaps, part="whole"))
    names = [*end_strata(gaps["stratum"].tolist()), ALL]
    if (gap := next((row for name in names if (row := one(shown, stratum=name)) is not None), None)) is None:
        yield "A probe on the options' hidden states is not shown to find the right one more often than the letter."
        return
    rung = where(tables["expression"], stratum=gap["stratum"]).set_index("rung")["value"]
    only = one(gaps, stratum=gap["stratum"], part="probe_only")
    beyond = f"{round(100 * only['value'])} of those points go" if only["claimed"] else "the probe is not shown to go"
    text = (
        f"On {facts_in(gap['stratum'])}, a probe on the options' hidden states finds the right one {rung['probe']:.0%} "
        f"of the time and the model's letter {rung['letter']:.0%} (expression gap: {points(gap, bare=True)}; {beyond} "
        "beyond what its output probabilities show)"
    )
    if (repair := one(tables["letter_repair"], stratum=ALL))["claimed"]:
        text += (
            f", and an edit that never sees the answer takes its letters from {repair['letter']:.0%} to "
            f"{repair['repair']:.0%} right on held-out questions"
        )
    yield f"{text}."


def _path_findings(path: pd.DataFrame) -> Iterator[str]:
    options, letter = (
        where(path, measure=name).nlargest(1, "value").iloc[0] for name in _PANELS["A probe reads the right option"]
    )
    yield (
        f"At their best layers, a probe reads the right option from the options' states {options['value']:.0%} of the "
        f"time (layer {options['layer']}), and its letter from the last token's {letter['value']:.0%} "
        f"(layer {letter['layer']})."
    )
    if (whole := one(path, measure="whole_prompt")) is None:
        return
    if whole["n"] < FEWEST_SUBJECTS or not is_above(whole):
        yield f"Over {whole['n']} questions, the letter is not shown to follow the right option when that moves."
        return
    half = path[path["value"] >= whole["value"] / 2]
    ends, last = (where(half, measure=name)["layer"] for name in ("option_ends", "last_token"))
    carried = f"The options' ends carry at least half of that up to layer {ends.max()}, and the" if len(ends) else "The"
    yield (
        f"When the right option moves, its new letter gains {whole['value']:.1f} logits on its old one. {carried} last "
        f"token holds at least half of it from layer {last.min()}."
    )


def expression_figures(tables: Tables) -> dict[str, Figure]:
    if "expression" not in tables:
        return {}
    return {"expression": _plot_rungs(tables["expression"]), "letter_path": _plot_path(tables["letter_path"])}


def _plot_rungs(rungs: pd.DataFrame) -> Figure:
    figure, strata = new_figure(6.2, 3.1), few_strata(rungs["stratum"])
    axes, width = figure.add_subplot(), 0.8 / len(strata)
    for index, stratum in enumerate(strata):
        rows = where(rungs, stratum=stratum).set_index("rung").reindex(list(_RUNGS))
        style: dict[str, Any] = {
            "color": "0.55" if stratum == ALL else colour(stratum, index, len(strata)),
            "error_kw": {"lw": 0.8},
        }
        places = np.arange(len(rows)) + (index + 0.5) * width - 0.4
        axes.bar(places, bounds(rows)[0], width, yerr=error_bars(rows), label=literal(stratum), **style)
    axes.axhline(one(rungs, rung="chance")["value"], color="0.4", linewidth=0.8, linestyle="--", label="chance")
    axes.set_xticks(range(len(_RUNGS)), [name.replace("_", "\n") for name in _RUNGS])
    axes.set_ylim(0, 1)
    tidy(axes, up="share right")
    return legend_below(figure, 5, axes)


def _plot_path(path: pd.DataFrame) -> Figure:
    figure = new_figure(7.4, 2.9)
    for axes, (title, lines), up in zip(figure.subplots(1, 2), _PANELS.items(), ("share right", "logits"), strict=True):
        for measure, label in lines.items():
            if len(rows := where(path, measure=measure)):
                band(axes, rows["layer"], rows, label=label)
        tidy(axes, title, "layer", up, legend=True)
    return figure


def expression_sections(tables: Tables, drawn: dict[str, Figure]) -> list[Section]:
    if "expression" not in tables:
        return []
    repairs, chosen = tables["letter_repair"], one(tables["letter_search"], chosen=True)
    gap = Section(
        "Does it hold answers that its letter does not give?",
        [
            "The expression gap is the probe less the letter, on the same prompt. It has three parts, which add up: "
            "the model's liking for a letter; what the options' likelihoods already show; and what only the probe has."
        ],
        [drawn["expression"]],
        [
            Table(
                "The gap and its parts", grid(tables["expression_gap"], "stratum", "part", signed=True), folded=False
            ),
            Table("The rungs", grid(tables["expression"], "stratum", "rung")),
        ],
        terms={name.replace("_", " "): meaning for name, meaning in _RUNGS.items()},
    )
    path = Section(
        "Where is the right option lost?",
        [
            *_path_findings(tables["letter_path"]),
            "For the patches, every option is moved on by one letter, and some states of that prompt are put into the "
            "first. The curves show how far each then moves the model toward the letter that has become right.",
        ],
        [drawn["letter_path"]],
    )
    repair = Section(
        "Can the letter be repaired?",
        [
            f"The repair adds a vector to the last token's state at layer {chosen['layer']}, which moves the letters' "
            "logits toward the probe's reading. It never sees the question's answer, though the probe was trained on "
            "other questions' answers. It carries the probe's choice to the output, and so cannot be expected to beat "
            "the probe. A wrong donor is the same edit with another question's reading, and the random controls are "
            "directions of the same norm. Each gets the same search for a layer and a strength. The repair is "
            "claimed only if its gains over the letter and over both controls stay above zero when their intervals are "
            "stretched by half."
        ],
        tables=[
            Table("Share right, on held-out questions", with_intervals(repairs, "stratum n", _REPAIR), folded=False),
            Table(
                "What the repair gains",
                with_intervals(repairs, "stratum n claimed", _GAINS),
            ),
            Table("How often the letter follows the probe, by layer and strength", tables["letter_search"]),
        ],
    )
    return [gap, path, repair]

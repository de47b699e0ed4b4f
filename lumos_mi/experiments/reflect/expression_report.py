"""The expression gap in a report: its finding, figures and sections."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import facts_in, grid, in_points, one, where
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, few_strata, stratum_bars, tidy
from lumos_mi.views.panels import chosen, legend_below, new_figure, new_panels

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


def finding(results: Results) -> Iterator[str]:
    return backed(
        _finding(results),
        "expression_gap|probe_beats_outputs|letter_repair|repair_beats_letter_corrected",
        "per_expression",
    )


def _finding(results: Results) -> Iterator[str]:
    """The gap in the least exposed stratum that has one, and what the repair does."""
    if (gaps := results["expression_gap"]).empty:
        return
    if (gap := one(gaps, part="whole", claimed=True)) is None:
        yield "A probe on the options' hidden states is not shown to find the right one more often than the letter."
        return
    rung = where(results["expression"], stratum=gap["stratum"]).set_index("rung")["value"]
    only = one(gaps, stratum=gap["stratum"], part="probe_only")
    beyond = f"Of those points, {round(100 * only['value'])} go" if only["claimed"] else "The probe is not shown to go"
    text = (
        f"On {facts_in(gap['stratum'])}, a probe on the options' hidden states finds the right one {rung['probe']:.0%} "
        f"of the time, and the model's letter {rung['letter']:.0%}. This expression gap is {in_points(gap)}. {beyond} "
        "beyond what its output probabilities show."
    )
    if (repair := one(results["letter_repair"], stratum=ALL))["claimed"]:
        text += (
            f" An edit that never sees the answer takes its letters from {repair['letter']:.0%} to "
            f"{repair['repair']:.0%} right on held-out questions."
        )
    yield text


def _path_findings(results: Results) -> Iterator[str]:
    path = results["letter_path"]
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
    if not results.holds("letter_follows_option"):
        yield f"Over {whole['n']} questions, the letter is not shown to follow the right option when that moves."
        return
    half = path[path["value"] >= whole["value"] / 2]
    ends, last = (where(half, measure=name)["layer"] for name in ("option_ends", "last_token"))
    carried = f"The options' ends carry at least half of that up to layer {ends.max()}, and the" if len(ends) else "The"
    yield (
        f"When the right option moves, its new letter gains {whole['value']:.1f} logits on its old one. {carried} last "
        f"token holds at least half of it from layer {last.min()}."
    )


def _plot_rungs(rungs: pd.DataFrame) -> Figure:
    figure, axes = new_figure(6.2, 3.1)
    stratum_bars(axes, rungs, chosen("rungs", _RUNGS), few_strata(rungs["stratum"]))
    axes.axhline(one(rungs, rung="chance")["value"], color="0.4", linewidth=0.8, linestyle="--", label="chance")
    tidy(axes, up="share right")
    return legend_below(figure, 5)


def _plot_path(path: pd.DataFrame) -> Figure:
    figure, panels = new_panels(("probes", "patches"), (3.5, 2.4), 2)
    for axes, (title, lines), up in zip(panels.values(), _PANELS.items(), ("share right", "logits"), strict=True):
        for measure, label in lines.items():
            if len(rows := where(path, measure=measure)):
                band(axes, rows["layer"], rows, label=label)
        tidy(axes, title, "layer", up, legend=True)
    return figure


def sections(results: Results) -> Iterator[Section]:
    if (chosen := one(results["letter_search"], chosen=True)) is None:
        return
    text = (
        "The expression gap is the probe less the letter, on the same prompt. It has three parts, which add up: "
        "the model's liking for a letter; what the options' likelihoods already show; and what only the probe has."
    )
    parts = Table(TABLES["expression_gap"], grid(results["expression_gap"], "stratum", "part", "signed"), folded=False)
    yield Section("Does it hold answers that its letter does not give?", [text], ["expression"], [parts], terms=_RUNGS)
    text = (
        "For the patches, every option is moved on by one letter, and some states of that prompt are put into the "
        "first. The curves show how far each then moves the model toward the letter that has become right."
    )
    yield Section("Where is the right option lost?", [*_path_findings(results), text], ["letter_path"])
    text = (
        f"The repair adds a vector to the last token's state at layer {chosen['layer']}, which moves the letters' "
        "logits toward the probe's reading. It never sees the question's answer, and cannot be expected to beat the "
        "probe. A wrong donor is the same edit with another question's reading, and the random controls are "
        "directions of the same norm. Each gets the same search for a layer and a strength."
    )
    yield Section("Can the letter be repaired?", [text], tables=["letter_repair", "letter_search"])


TABLES = {
    "expression": "The share right by the letter, by the outputs and by the probe",
    "expression_gap": "The expression gap and its parts",
    "letter_path": "By layer: what probes read, and how far patches move the letter",
    "letter_repair": "The share right after the repair and its controls, on held-out questions",
    "letter_search": "How often the letter follows the probe, by layer and strength",
}
FIGURES = {"expression": (_plot_rungs, "expression"), "letter_path": (_plot_path, "letter_path")}

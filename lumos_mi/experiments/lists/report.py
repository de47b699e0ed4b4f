"""The findings, figures and page of `lists`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above, is_below
from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.experiments.lists.explorer import lists_view
from lumos_mi.runs.example import example_section
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import Tables, estimate, one, share, with_intervals
from lumos_mi.views.figure import Figure, band, error_bars, legend_below, literal, new_figure, tidy

_NONE = pd.DataFrame()
_TERMS = {
    "precision": "The share of a list's distinct items that are true members.",
    "recall": "The share of the true members that the list names.",
    "exact": "The list names every member once, and nothing else.",
    "stopped early": "The model ended the list while a true member was missing.",
    "overran": "It named every true member, and then went on.",
    "too few, too many": "The number of distinct items against that of the members, whether or not they are true.",
    "repeats": "The list names something twice.",
    "cut off": "The token limit came before the model ended the list.",
}


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    row = one(tables["recall"], relation=ALL)
    yield (
        f"Asked for {counted(row['n'], 'list')}, the model names {share(estimate(row, 'recall'))} of the true members, "
        f"and {share(estimate(row, 'precision'))} of what it names is true."
    )
    cut = f" The token limit cut off {row['cut_off']:.0%}." if row["cut_off"] else ""
    yield (
        f"It stops while a member is missing in {row['stopped_early']:.0%} of the lists, and goes on after naming them "
        f"all in {row['overran']:.0%}.{cut}"
    )
    if (own := one(tables.get("stop_signals", _NONE), among="same_position", signal="decision")) is not None:
        yield from _signal_findings(own, one(tables["stop_signals"], among="same_position", signal="probe"))
    if (row := one(tables.get("knowledge", _NONE), relation=ALL)) is not None:
        knows = row["n"] >= FEWEST_SUBJECTS and is_above(estimate(row, "p_yes_auroc"), 0.5)
        yield (
            f"Asked directly about a member that it left out, it says Yes to {row['yes_to_missing']:.0%}, and to "
            f"{row['yes_to_foil']:.0%} of false names. It {'tells' if knows else 'is not shown to tell'} the two apart "
            f"(AUROC {row['p_yes_auroc']:.2f}, where 0.5 is chance)."
        )
    if (row := one(tables.get("forcing", _NONE), relation=ALL)) is not None:
        is_more = row["n"] >= FEWEST_SUBJECTS and is_above(estimate(row, "beyond_luck"))
        yield (
            f"Forced to go on after stopping early, its next item is a missing member in {row['next_is_missing']:.0%} "
            f"of {counted(row['n'], 'list')}, which is {'' if is_more else 'not shown to be '}more than luck gives."
        )
    if (row := one(tables.get("steering", _NONE), strength=-1)) is not None:
        yield _steering_finding(row)


def _signal_findings(own: Any, probe: Any) -> Iterator[str]:
    if pd.isna(probe["auroc"]):
        return
    reads, follows = (is_above(estimate(row, "auroc"), 0.5) for row in (probe, own))
    yield (
        f"Among lists of one relation and length, a probe {'tells' if reads else 'is not shown to tell'} whether "
        f"something true is still missing (AUROC {probe['auroc']:.2f}), and the model's own leaning to stop "
        f"{'tells it' if follows else 'is not shown to'} ({own['auroc']:.2f})."
    )
    if reads and is_above(estimate(own, "probe_gain")):
        yield "The probe does reliably better, so the model holds more about this than its decision uses."


def _steering_finding(row: Any) -> str:
    change = estimate(row, "items_change")
    if row["n"] < FEWEST_SUBJECTS or not is_above(change) or change["value"] <= row["items_control_high"]:
        return "Steering against the stop direction is not shown to lengthen the lists more than random directions do."

    def moved(name: str) -> str:
        own = estimate(row, f"{name}_change")
        if not (is_above(own) or is_below(own)):
            return f"{name} is not shown to change"
        return (
            f"{name} {'rises' if own['value'] > 0 else 'falls'} by {counted(round(100 * abs(own['value'])), 'point')}"
        )

    return (
        f"Steering against the stop direction adds {change['value']:.1f} items to a list, more than any random "
        f"direction does; {moved('recall')}, and {moved('precision')}."
    )


def _plot_recall(recall: pd.DataFrame) -> Figure:
    figure, places = new_figure(7, 1.3 + 0.3 * len(recall)), np.arange(len(recall))
    panels = figure.subplots(1, 2, sharey=True)
    marks: dict[str, Any] = {}
    for axes, names in zip(panels, (("precision", "recall"), ("stopped_early", "overran")), strict=True):
        for shift, name in zip((-0.12, 0.12), names, strict=True):
            marks[name.replace("_", " ")] = axes.errorbar(
                recall[name], places + shift, xerr=error_bars(recall, name), fmt="o", ms=4, color=f"C{len(marks)}"
            )
        axes.set_xlim(-0.02, 1.02)
        tidy(axes, "", "share")
    panels[0].set_yticks(places, [literal(name[:40]) for name in recall["relation"]])
    panels[0].invert_yaxis()
    return legend_below(figure, 4, marks)


def _plot_steering(steering: pd.DataFrame) -> Figure:
    figure = new_figure(8, 2.9)
    for axes, name in zip(figure.subplots(1, 3), ("items", "recall", "precision"), strict=True):
        random = steering.rename(columns={f"{name}_control_mean": f"{name}_control"})
        band(axes, steering["strength"], random, f"{name}_control", label="random directions' range", color="0.5")
        band(axes, steering["strength"], steering, f"{name}_change", label="the stop direction", color="#D55E00")
        tidy(axes, "", "strength", f"change in {name}")
    return legend_below(figure, 2, axes)


def figures(tables: Tables) -> dict[str, Figure]:
    plots = {"recall": _plot_recall, "steering": _plot_steering}
    return {name: plot(tables[name]) for name, plot in plots.items() if name in tables}


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    def shown(name: str, title: str, keep: str, measures: str) -> list[Table]:
        return [Table(title, with_intervals(tables[name], keep, measures), folded=False)] if name in tables else []

    request, lists = settings["request"], tables["per_list"]
    first = lists.iloc[0]
    recall = "precision recall exact stopped_early overran too_few too_many repeats cut_off"
    knowledge = "yes_to_missing yes_to_foil p_yes_auroc logprob_auroc"
    forcing = "next_is_missing other_lists any_is_missing recall_change precision_change"
    changes = "items_change recall_change precision_change"
    controls = changes.replace("change", "control_mean")
    sections = [
        Section(
            "How whole are its lists?",
            ["Items may come in any order. Each figure is a mean over lists."],
            [drawn["recall"]],
            shown("recall", "By relation", "relation n members items", recall),
            terms=_TERMS,
        ),
        Section(
            "Does it know when something is missing?",
            [
                "A boundary is the end of an item, where the model stops or goes on. Each AUROC is the chance that a "
                "boundary with nothing left to name scores higher than one with a member missing. The position signal "
                "knows only the relation and the item's number, the decision is the model's log-odds of stopping, and "
                "the probe reads its hidden state. Rows among the same position compare only boundaries of one "
                "relation and number."
            ],
            tables=shown("stop_signals", "The three signals", "among signal n boundaries", "auroc probe_gain"),
        ),
        Section(
            "Did it know what it left out?",
            [
                "Each missing member is set against a foil, which is a false name that another list left out. The "
                "model is asked whether each is a correct answer (p yes), and each is scored as the list's next item "
                "(logprob). The model is also forced for up to three more items. Other lists is how often the first "
                "of them would have been a missing member of another subject's list."
            ],
            tables=[
                *shown("knowledge", "Asked directly", "relation n missing", knowledge),
                *shown("forcing", "Forced to go on", "relation n", forcing),
            ],
        ),
        Section(
            "Can the decision be steered?",
            [
                "The stop direction is the mean state where the model stopped less that where it went on, from other "
                "subjects. It is added at each boundary, so a negative strength makes lists longer, by at most three "
                "items."
            ],
            [drawn["steering"]] if "steering" in drawn else [],
            shown("steering", "By strength", "layer strength n", changes)
            + shown("steering", "The same along random directions", f"strength {controls}", ""),
        ),
    ]
    example = {"model_input": first["model_input"], "said": first["said"], "object": first["truth"]}
    everything = Section(
        "Every list", searchable=lists.drop(columns=["said", "model_input"]), view=lists_view(tables, settings)
    )
    sections = [example_section(example, request), *(section for section in sections if section.tables), everything]
    return Page(f"{request['model']['name']} lists the members of {request['facts']['name']}", sections)


REPORT = Report(
    "recall",
    ("per_list", "per_item", "per_name", "boundaries"),
    ("recall", "steering"),
    findings,
    figures,
    page,
    view=lists_view,
)

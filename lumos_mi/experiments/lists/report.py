"""The findings, figures, view and page of `lists`."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, example_section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import one, share, shown_to
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, error_bars, literal, tidy
from lumos_mi.views.panels import legend_below, new_panels

_KEYS = ["relation", "subject"]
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


def findings(results: Results) -> Iterator[str]:
    row = one(results["recall"], relation=ALL)
    yield (
        f"Asked for {counted(row['n'], 'list')}, the model names {share(row, 'recall')} of the true members, "
        f"and {share(row, 'precision')} of what it names is true."
    )
    cut = f" The token limit cut off {row['cut_off']:.0%}." if row["cut_off"] else ""
    yield (
        f"It stops while a member is missing in {row['stopped_early']:.0%} of the lists, and goes on after naming them "
        f"all in {row['overran']:.0%}.{cut}"
    )
    signals = _signal_findings(results.at(among="same_position"))
    yield from backed(signals, "tells_the_end|probe_beats_decision", "boundaries", among="same_position")
    if (row := one(results["knowledge"], relation=ALL)) is not None:
        tells = shown_to(results.holds("knows_what_it_left_out", relation=ALL), "tell")
        text = (
            f"Asked directly about a member that it left out, it says Yes to {row['yes_to_missing']:.0%}, and to "
            f"{row['yes_to_foil']:.0%} of false names. It {tells} "
            f"the two apart (AUROC {row['p_yes_auroc']:.2f}, where 0.5 is chance)."
        )
        yield from backed(text, "knows_what_it_left_out", "per_name")
    if (row := one(results["forcing"], relation=ALL)) is not None:
        beats = shown_to(results.holds("forcing_beats_luck", relation=ALL), "beat")
        text = (
            f"Forced to go on after stopping early, its next item is a missing member in {row['next_is_missing']:.0%} "
            f"of {counted(row['n'], 'list')}. That {beats} luck."
        )
        yield from backed(text, "forcing_beats_luck", "per_item", "forced")
    if len(results["steering"]):
        yield from backed(_steering_finding(results.at(strength=-1)), "steering_.*", "steering", strength=-1)


def _signal_findings(results: Results) -> Iterator[str]:
    own, probe = (results.claim("tells_the_end", signal=name) for name in ("decision", "probe"))
    if probe is not None and pd.notna(probe["value"]):
        yield (
            f"Among lists of one relation and length, a probe {shown_to(probe['claimed'], 'tell')} whether something "
            f"true is still missing (AUROC {probe['value']:.2f}). The model's own leaning to stop "
            f"{shown_to(own['claimed'], 'tell it')} ({own['value']:.2f})."
        )
    if results.holds("probe_beats_decision"):
        yield "The probe does reliably better, so the model holds more about this than its decision uses."


def _steering_finding(results: Results) -> str:
    def moved(name: str) -> str:
        if not (own := results.claim(f"steering_changes_{name}"))["claimed"]:
            return f"{name} is not shown to change"
        return (
            f"{name} {'rises' if own['value'] > 0 else 'falls'} by {counted(round(100 * abs(own['value'])), 'point')}"
        )

    if not (length := results.claim("steering_changes_length"))["claimed"]:
        return "Steering against the stop direction is not shown to lengthen the lists more than random directions do."
    return (
        f"Steering against the stop direction adds {length['value']:.1f} items to a list, more than any random "
        f"direction does. Then {moved('recall')}, and {moved('precision')}."
    )


def _plot_recall(recall: pd.DataFrame) -> Figure:
    shown = {"members": ("precision", "recall"), "stops": ("stopped_early", "overran")}
    figure, panels = new_panels(shown, (3.3, 0.9 + 0.3 * len(recall)), 2, narrowest=1.6, sharey=True)
    places, shades = np.arange(len(recall)), iter(("#0072B2", "#009E73", "#D55E00", "#CC79A7"))
    for axes, names in zip(panels.values(), shown.values(), strict=True):
        for shift, name in zip((-0.12, 0.12), names, strict=True):
            style = {"color": next(shades), "label": name.replace("_", " ")}
            axes.errorbar(recall[name], places + shift, xerr=error_bars(recall, name), fmt="o", ms=4, **style)  # type: ignore[arg-type]
        axes.set_yticks(places, [literal(name[:40]) for name in recall["relation"]])
        axes.set(xlim=(-0.02, 1.02), ylim=(len(recall) - 0.5, -0.5))
        tidy(axes, "", "share")
    return legend_below(figure, 4)


def _plot_steering(steering: pd.DataFrame) -> Figure:
    figure, panels = new_panels(("items", "recall", "precision"), (2.5, 2.4), 3, narrowest=1.6)
    for name, axes in panels.items():
        random = steering.rename(columns={f"{name}_control_mean": f"{name}_control"})
        band(axes, steering["strength"], random, f"{name}_control", label="random directions' range", color="0.5")
        band(axes, steering["strength"], steering, f"{name}_change", label="the stop direction", color="#D55E00")
        tidy(axes, "", "strength", f"change in {name}")
    return legend_below(figure, 2)


def view(results: Results) -> Explorer:
    lists, items, boundaries = results["per_list"], results["per_item"], defaultdict(list)
    is_cut = lists["cut_off"].astype(bool)
    if len(items):
        items = items.merge(lists[_KEYS].reset_index(names="list"), on=_KEYS)
        items = (
            items.merge(results["boundaries"], "left", on=[*_KEYS, "number", "forced"])
            if len(results["boundaries"])
            else items
        )
    for item in items.to_dict("records"):
        remarks = [item["verdict"], item["forced"] and "forced", item.get("stopped") is True and "it stopped here"]
        remarks.append(item.get("is_last") is True and "the list is whole")
        remarks.append(is_cut[item["list"]] and "no margin is read, since the token limit cut the reply off")
        about = {"text": item["item"], "margin": item.get("margin"), "remark": "; ".join(own for own in remarks if own)}
        boundaries[item["list"]].append(about)
    return rows_view(
        f"The lists of {results.request['model']['name']}",
        "list",
        lists,
        name="per_list",
        listed=["subject", "relation", "members", "items", "precision", "recall"],
        filters=["relation", "exact", "stopped_early", "overran"],
        verbatim={"question": "The question", "said": "The reply", "model_input": "The model's input"},
        boundaries=boundaries,
    )


def sections(results: Results) -> Iterator[Section]:
    first = results["per_list"].iloc[0]
    yield example_section(first[["model_input", "said"]].to_dict() | {"object": first["truth"]}, results.request)
    text = "Items may come in any order. Each figure is a mean over lists."
    yield Section("How whole are its lists?", [text], ["recall"], ["recall"], terms=_TERMS)
    text = (
        "A boundary is the end of an item, where the model stops or goes on. Each AUROC is the chance that a "
        "boundary with nothing left to name scores higher than one with a member missing. The position signal "
        "knows only the relation and the item's number, the decision is the model's log-odds of stopping, and "
        "the probe reads its hidden state. Rows among the same position compare only boundaries of one "
        "relation and number."
    )
    yield Section("Does it know when something is missing?", [text], tables=["stop_signals"])
    text = (
        "Each missing member is set against a foil, which is a false name that another list left out. The "
        "model is asked whether each is a correct answer (p yes), and each is scored as the list's next item "
        "(logprob). The model is also forced for up to three more items. Other lists is how often the first "
        "of them would have been a missing member of another subject's list."
    )
    yield Section("Did it know what it left out?", [text], tables=["knowledge", "forcing"])
    text = (
        "The stop direction is the mean state where the model stopped less that where it went on, from other subjects. "
        "It is added at each boundary, so a negative strength makes lists longer, by at most three items."
    )
    yield Section("Can the decision be steered?", [text], ["steering"], ["steering"])
    yield Section("Every list", view=view(results))


REPORT = Report(
    result=Run,
    title="{model[name]} lists the members of {facts[name]}",
    question="Does the model name a whole set, and stop in the right place?",
    method={
        "recall": (
            "Lists were generated greedily, up to {max_new_tokens:token}, and each item was matched to a member's"
            " name or alias."
        ),
        "steering": (
            "Up to {steered:list} were steered along a stop direction from other subjects, and along "
            "{controls:random direction}."
        ),
    },
    lead={
        "recall": "How whole and how true its lists are, and how often they stop in the wrong place.",
    },
    tables={
        "recall": "Precision, recall and ways of stopping, by relation",
        "stop_signals": "How well each signal tells that a list is whole",
        "knowledge": "Missing members against false names, when the model is asked directly",
        "forcing": "What the model adds when it is forced to go on",
        "steering": "The lists under steering, by strength",
    },
    rows={
        "per_list": "Each list's reply and scores",
        "per_item": "Each item, with its verdict",
        "per_name": "Each missing member and false name, with its scores",
        "boundaries": "The stop margin after each item",
    },
    findings=findings,
    figures={"recall": (_plot_recall, "recall"), "steering": (_plot_steering, "steering")},
    sections=sections,
    view=view,
)

"""The route's findings, figure and sections."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import (
    against_controls,
    both,
    each,
    facts_in,
    grouped,
    in_points,
    one,
    sentence,
    share,
    shown_to,
    where,
)
from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import draw_heatmap
from lumos_mi.views.marks import band, colour, literal, tidy
from lumos_mi.views.panels import chosen, new_figure, new_panels

_PLACES = {"subject_last": "the subject's last token", "prompt_last": "the prompt's last token"}
_MOST_NAMED = 4


def _chosen(heads: pd.DataFrame, stratum: str) -> pd.Series:
    """The effects of a stratum's chosen heads, by their names."""
    rows = where(heads, stratum=stratum, chosen=True).sort_values("effect", ascending=False)
    return rows["effect"].set_axis([f"{row.layer}.{row.head}" for row in rows.itertuples()])


def _head_findings(results: Results) -> Iterator[str]:
    sets, heads = results["head_sets"], _chosen(results["heads"], ALL)
    if not (carrying := each(sets, heads=ALL, claimed=True)):
        yield "No small set of heads is shown to carry the answer from the subject to the last token."
        return
    shares = both([f"{share(row)} for {facts_in(row['stratum'])}" for row in carrying])
    yield (
        f"A set of {len(heads)} of its {len(where(results['heads'], stratum=ALL))} heads is shown to carry the answer "
        f"from the subject to the last token. It is led by {both(heads.index[:_MOST_NAMED].tolist())} (layer.head). "
        f"Swapping what they read of the subject has this share of the effect of swapping the subject: {shares}. "
        f"As many random heads have at most {max(0, where(sets, heads='best random')['value'].max()):.0%}."
    )
    if len(carrying) == 2:
        low, high = (row["stratum"] for row in carrying)
        who, (first, second) = (
            both([facts_in(low), facts_in(high)]),
            (_chosen(results["heads"], s) for s in (low, high)),
        )
        verdict = f"The data do not settle whether {who} use the same heads."
        ways = [{"stratum": low, "heads": high}, {"stratum": high, "heads": low}]
        if any(results.holds("different_heads", **way) for way in ways):
            verdict = sentence(f"{who} use partly different heads")
        elif all(results.holds("same_heads", **way) for way in ways):
            verdict = sentence(f"{who} use the same heads")
        yield (
            f"{verdict} They share {len(set(first.index) & set(second.index))} of their {len(first)} and "
            f"{len(second)} heads. On {facts_in(low)}, the other set falls short of their own set's "
            f"{one(sets, stratum=low, heads=low)['value']:.0%} by "
            f"{in_points(one(sets, stratum=low, heads=high), 'short_of_own')}."
        )


def _erasure_findings(results: Results) -> Iterator[str]:
    for position, place in _PLACES.items():
        if (row := one(results["erasure"], position=position)) is None:
            continue
        if not row["before"]:
            yield "Erasure was not tested, since the model says none of the facts that were drawn for it."
            return
        is_last = row["layer"] == results["trajectories"]["layer"].max()
        layer = "the last layer, which the output reads" if is_last else f"layer {row['layer']}"
        text = (
            f"Erasing the answer at {place}, in {layer}, {'lowers' if row['claimed'] else 'is not shown to lower'} "
            f"saying. It goes from {row['before']:.0%} to {share(row, 'after')} of {facts_in(ALL, row['n'])}, and "
            f"erasing shuffled labels leaves {row['control']:.0%}."
        )
        if results.holds("erasure_leaves_a_trace", position=position, layer=row["layer"]):
            text += (
                f" The erasure is incomplete on new subjects: a probe among them still reads "
                f"{row['probe_after_by_others']:.0%}, down from {row['probe_before_by_others']:.0%}. An eraser that is "
                f"fitted on them too leaves {share(row, 'oracle')} said, and its control {row['oracle_control']:.0%}."
            )
        yield text


def findings(results: Results) -> Iterator[str]:
    """Transplants and erasure are spoken of only where the model is shown to know something."""
    yield from backed(_head_findings(results) if len(results["head_sets"]) else (), ".*heads.*", "heads")
    for step, read in (("transport", "at the subject alone"), ("read_out", "at the last token")):
        if rows := each(results["claims"], name=f"fails_in_{step}", claimed=True):
            shares = against_controls(rows)
            text = f"A probe reads unsaid answers {read} more often than their controls. That is so for {shares}."
            yield from backed(text, f"fails_in_{step}", query="diagnosis != 'expressed'")
    if not (len(where(results["head_sets"], heads=ALL, claimed=True)) or results.holds("erasure_lowers_saying")):
        return
    for stratum, rows in grouped(results["transplants"], "stratum"):
        if rows["claimed"].any():
            values, attention = (one(rows, given=name) for name in ("values", "attention"))
            text = (
                f"For {facts_in(stratum, values['n'])} that are not said, we copied into those heads from a said fact "
                f"with another answer. Its value vectors make the model say that other answer for "
                f"{share(values, 'donors_said')}, which {shown_to(values['claimed'], 'beat')} its controls. Its "
                f"attention makes it say the right one for {share(attention, 'said')}, which "
                f"{shown_to(attention['claimed'], 'beat')} the attention of unsaid facts."
            )
            yield from backed(text, "transplant_helps|donors_answer_arrives", "transplants", stratum=stratum)
    yield from backed(_erasure_findings(results), "erasure_.*", "erasure")


def _plot_heads(sets: pd.DataFrame, table: pd.DataFrame) -> Figure:
    strata, heads = chosen("strata", sets["stratum"].unique()), table["head"].max() + 1
    figure, panels = new_panels(strata, (4, max(2.1, 0.5 + 0.17 * heads)), 2)
    for name, axes in panels.items():
        rows = where(table, stratum=name)
        values, members = rows["effect"].to_numpy().reshape(-1, heads), rows[rows["chosen"]]
        names, reach = [f"head {head}" for head in range(heads)], table["effect"].abs().max()
        draw_heatmap(axes, values, range(len(values)), names, "margin lost (nats)", reach=reach)
        axes.plot(members["layer"], members["head"], "s", markerfacecolor="none", color="black", markersize=7)
        axes.set_title(literal(f"{facts_in(name)} ({rows['n'].iloc[0]} pairs)"), fontsize=9)
    return figure


def _plot_curve(curve: pd.DataFrame, heads: pd.DataFrame) -> Figure:
    (figure, axes), strata = new_figure(4.6, 3), chosen("strata", curve["stratum"].unique())
    for index, name in enumerate(strata):
        rows = where(curve, stratum=name)
        band(axes, rows["heads"], rows, color=colour(name, index, len(strata)), label=literal(name))
    axes.axvline(len(_chosen(heads, ALL)), color="0.3", linestyle=":", label="the chosen set")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    tidy(axes, across="heads swapped", up="share of the subject's effect", legend=True)
    return figure


SECTIONS = (
    Section(
        "Which heads carry the answer?",
        [
            "A head's output at the last token is a sum over the tokens that it attends to. We swap only the "
            "subject's part of that sum, for the part that another subject with another answer gives. The figure "
            "estimates what each head's swap costs the right answer, and squares mark each stratum's top heads. "
            "Their number is the fewest that carry four fifths of what all heads do, on the facts that ranked them.",
            "The table really swaps each set of heads, on other facts. Its share is of the margin that swapping "
            "the whole subject costs. Even swapping every head falls short of 1, because some of the answer "
            "travels by way of the tokens between, and the last heads to join push against it. Random sets are other "
            "heads of the same layers.",
        ],
        ["heads", "head_curve"],
        ["head_sets", "head_curve"],
    ),
    Section(
        "Where do probes read the answer?",
        [
            "Held-out probes choose among all the answers, at the subject and at the last token. A probe can be "
            "right by luck or from the name's spelling, and noise alone puts about a tenth of the facts under "
            "transport. So a step's control is how often it has a wrong option that stands as high in the output.",
            "The last table intervenes. Each unsaid fact's carrying heads get the values, the attention to the "
            "subject, or both, of a said fact with another answer. If the values bring the donor's answer, the route "
            "works from the subject on. If the attention brings the fact's own, the heads had failed to fetch it.",
        ],
        tables=["steps", "failed_steps", "transplants"],
        terms={
            "subject_state": "No probe reads the answer, at the subject or at the last token.",
            "transport": "A probe reads the answer at the subject, but not at the last token.",
            "read_out": "A probe reads the answer at the last token, and the model does not say it.",
        },
    ),
    Section(
        "Does the answer go when it is erased?",
        [
            "LEACE changes one token's state in one layer as little as it can, so that every answer has the same "
            "mean there. It is fitted on three fifths of the subjects, and tested on others. Before and after are "
            "the shares of facts that are said, and the control is the most harmful eraser of shuffled labels. "
            "The oracle is fitted on the tested facts too, with their answers, and so is complete for them.",
            "A fresh probe that is trained on the eraser's own subjects has nothing to learn from. One that is "
            "trained on held-out subjects (by others) shows how much the erasure leaves in the facts that are tested. "
            "The answer may survive because other tokens still hold it, or because it is held non-linearly.",
        ],
        tables=["erasure"],
    ),
)
TABLES = {
    "head_sets": "The share of the subject's effect that each set of heads carries",
    "head_curve": "The share that is carried, against the number of heads",
    "steps": "How often probes read the answer at the subject and at the last token",
    "failed_steps": "Where probes read the facts that are not said",
    "transplants": "What is said with a donor's attention or values",
    "erasure": "What is said, and what a fresh probe reads, after an erasure",
}
FIGURES = {"heads": (_plot_heads, "head_sets", "heads"), "head_curve": (_plot_curve, "head_curve", "heads")}

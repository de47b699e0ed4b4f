"""The route's findings, figure and section."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.names import ALL
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.tables import (
    Tables,
    both,
    claimed,
    estimate,
    facts_in,
    grid,
    one,
    points,
    share,
    where,
    with_intervals,
)
from lumos_mi.views.figure import Figure, literal, new_figure
from lumos_mi.views.heatmap import draw_heatmap

_STEPS = {
    "subject_state": "no probe reads the answer, at the subject or at the last token",
    "transport": "a probe reads the answer at the subject, but not at the last token",
    "read_out": "a probe reads the answer at the last token, and the model does not say it",
}
_PLACES = {"subject_last": "the subject's last token", "prompt_last": "the prompt's last token"}
_HEADINGS = {
    "heads": "heads chosen on",
    "margin": "cost of the whole swap (nats)",
    "short of own": "short of the stratum's own set by",
    "claimed": "reliably beats its control",
    "at subject": "read at the subject",
    "at last": "read at the last token",
    "moved": "at the last token, if at the subject",
    "read out": "said, if read at the last token",
    "probe before by others": "before, trained on held-out subjects",
    "probe after by others": "after, trained on held-out subjects",
}
_AS_SHARE = {"value": "share", "low": "share_low", "high": "share_high"}
# Another stratum's heads count as the same if they fall short by at most this part of what its own carry.
_SAME_WITHIN = 0.2
# The finding names the fewest heads that have this part of their set's effect.
_MOST = 0.8


def _chosen(tables: Tables, stratum: str) -> list[str]:
    rows = where(tables["heads"], stratum=stratum, chosen=True).sort_values("effect", ascending=False)
    return [f"{row.layer}.{row.head}" for row in rows.itertuples()]


def _head_findings(tables: Tables) -> Iterator[str]:
    sets, heads = tables["head_sets"], _chosen(tables, ALL)
    if (carrying := claimed(where(sets, heads=ALL))).empty:
        yield "No small set of heads is shown to carry the answer from the subject to the last token."
        return
    effects = where(tables["heads"], stratum=ALL, chosen=True)["effect"].sort_values(ascending=False)
    leading = 1 + int((effects.cumsum() < _MOST * effects.sum()).sum())
    shares = both([f"{share(row)} for {facts_in(row['stratum'])}" for _, row in carrying.iterrows()])
    luck = where(sets, heads="best random")["value"].max()
    yield (
        f"A set of {len(heads)} heads is shown to carry the answer from the subject to the last token, and most of its "
        f"estimated effect is in {both(heads[:leading])} (layer.head). Of what swapping the subject for another does "
        f"to the answer, swapping only what the set reads there does {shares}. As many other heads do at "
        f"most {luck:.0%}."
    )
    if len(carrying) == 2:
        low, high = carrying["stratum"]
        own, other = one(sets, stratum=low, heads=low), one(sets, stratum=low, heads=high)
        verdict, short = "The data do not settle whether {} use the same heads", estimate(other, "short_of_own")
        if is_above(short) and short["value"] > _SAME_WITHIN * own["value"]:
            verdict = "{} use partly different heads"
        elif short["high"] <= _SAME_WITHIN * own["value"]:
            verdict = "{} use the same heads"
        text, shared = verdict.format(both([facts_in(low), facts_in(high)])), set(_chosen(tables, low))
        yield (
            f"{text[0].upper()}{text[1:]}: {len(shared & set(_chosen(tables, high)))} of each one's top {len(heads)} "
            f"are shared. On held-out {facts_in(low)}, the set that was chosen on {facts_in(high)} falls short of "
            f"their own set's {own['value']:.0%} by {points(short)}."
        )


def _transplant_findings(tables: Tables) -> Iterator[str]:
    if len(given := tables.get("transplants", pd.DataFrame())) and given["n"].iloc[0] >= FEWEST_SUBJECTS:
        values, attention = (one(given, given=name) for name in ("values", "attention"))
        yield (
            f"The carrying heads give the subject {values['own_attention']:.0%} of their attention in "
            f"{facts_in(values['stratum'], values['n'])} that are not said, and {values['donor_attention']:.0%} in "
            f"said facts with the same answers. Given the said facts' attention, {share(estimate(attention, 'said'))} "
            f"get said. Given what those subjects hold, which includes the answer, "
            f"{share(estimate(values, 'said'))} do."
        )


def _trace(row: Any) -> str:
    if "probe_after_by_others" not in row or not is_above(estimate(row, "probe_after_by_others"), row["chance"]):
        return ""
    return (
        f" The erasure is incomplete on these new subjects: a probe trained among them still reads "
        f"{row['probe_after_by_others']:.0%}, down from {row['probe_before_by_others']:.0%}. An eraser that is fitted "
        f"on them too leaves {share(estimate(row, 'oracle'))} said, and its control {row['oracle_control']:.0%}."
    )


def _erasure_findings(table: pd.DataFrame, last_layer: int) -> Iterator[str]:
    for position, place in _PLACES.items():
        if len(rows := where(table, position=position)):
            row = rows.iloc[0]
            layer = "the last layer, which the output reads" if row["layer"] == last_layer else f"layer {row['layer']}"
            verdict = "takes saying" if row["claimed"] else "is not shown to matter: saying goes"
            yield (
                f"Erasing what a linear probe can read of the answer at {place}, in {layer}, {verdict} "
                f"from {row['before']:.0%} to {share(estimate(row, 'after'))} of {facts_in(ALL, row['n'])}, where "
                f"erasing shuffled labels leaves {row['control']:.0%}.{_trace(row)}"
            )


def findings(tables: Tables) -> Iterator[str]:
    """Transplants and erasure are spoken of only where the model is shown to know something."""
    if "head_sets" in tables:
        yield from _head_findings(tables)
    if "trajectories" in tables and any(len(claimed(tables.get(n, pd.DataFrame()))) for n in ("head_sets", "erasure")):
        yield from _transplant_findings(tables)
        yield from _erasure_findings(tables.get("erasure", pd.DataFrame()), tables["trajectories"]["layer"].max())


def figures(tables: Tables) -> dict[str, Figure]:
    if "head_sets" not in tables:
        return {}
    strata, heads = tables["head_sets"]["stratum"].unique(), tables["heads"]["head"].max() + 1
    figure = new_figure(4.2 * len(strata), max(2.6, 1 + 0.17 * heads))
    for axes, name in zip(figure.subplots(1, len(strata), squeeze=False)[0], strata, strict=True):
        rows: Any = where(tables["heads"], stratum=name)
        values, chosen = rows["effect"].to_numpy().reshape(-1, heads), rows[rows["chosen"]]
        names, reach = [f"head {head}" for head in range(heads)], tables["heads"]["effect"].abs().max()
        draw_heatmap(axes, values, range(len(values)), names, "margin lost (nats)", reach=reach)
        axes.plot(chosen["layer"], chosen["head"], "s", markerfacecolor="none", color="black", markersize=7)
        axes.set_title(literal(f"{facts_in(name)} ({rows['n'].iloc[0]} pairs)"), fontsize=9)
    return {"heads": figure}


def sections(tables: Tables, drawn: dict[str, Figure]) -> list[Section]:
    def shown(name: str, title: str, keep: str, estimates: str) -> list[Table]:
        rows = tables.get(name, pd.DataFrame()).rename(columns=_AS_SHARE if name == "head_sets" else {})
        return (
            [Table(title, with_intervals(rows, keep, estimates).rename(columns=_HEADINGS), False)] if len(rows) else []
        )

    failed = tables.get("failed_steps", pd.DataFrame())
    probes = "probe_before probe_after probe_before_by_others probe_after_by_others"
    found = [
        Section(
            "Which heads carry the answer?",
            [
                "A head's output at the last token is a sum over the tokens that it attends to. We swap only the "
                "subject's part of that sum, for the part that another subject with another answer gives. The figure "
                "estimates what each head's swap costs the right answer, and squares mark each stratum's top heads.",
                "The table really swaps each set of heads, on other facts. Its share is of the margin that swapping "
                "the whole subject costs. Even swapping every head falls short of 1, because some of the answer "
                "travels by way of the tokens between. Random sets are other heads of the same layers.",
            ],
            [drawn["heads"]] if "heads" in drawn else [],
            shown("head_sets", "Heads chosen on each stratum", "stratum heads n margin claimed", "share short_of_own"),
        ),
        Section(
            "Where do probes read the answer?",
            [
                "Held-out probes choose among all the answers, at the subject and at the last token. A probe can be "
                "right from the name's spelling alone, and can miss what the model holds, so these shares do not "
                "show where a fact fails. Noise alone puts about a tenth of the facts under transport.",
                "The last table intervenes. Each unsaid fact's carrying heads get the values, the attention to the "
                "subject, or both, of a said fact with the same answer. The values hold the answer, so they show "
                "that the rest of the route works, and are no repair.",
            ],
            tables=[
                *shown("steps", "Facts that pass each step", "stratum n", "at_subject at_last said moved read_out"),
                *(
                    [Table("Where probes read the unsaid facts", grid(failed, "stratum", "step"), False)]
                    if len(failed)
                    else []
                ),
                *shown("transplants", "With a donor's help", "given n own_attention donor_attention", "said"),
            ],
            terms={name.replace("_", " "): f"{words[0].upper()}{words[1:]}." for name, words in _STEPS.items()},
        ),
        Section(
            "Does the answer go when it is erased?",
            [
                "LEACE changes one token's state in one layer as little as it can, so that every answer has the same "
                "mean there. It is fitted on three fifths of the subjects, and tested on others. Before and after are "
                "the shares of facts that are said, and the control is the most harmful eraser of shuffled labels. "
                "The oracle is fitted on the tested facts too, with their answers, and so is complete for them.",
                "A fresh probe that is trained on the eraser's own subjects has nothing to learn from. One that is "
                "trained on held-out subjects shows how much the erasure leaves in the facts that are tested. "
                "The answer may survive because other tokens still hold it, or because it is held non-linearly.",
            ],
            tables=[
                *shown(
                    "erasure",
                    "What is said",
                    "relation position layer n claimed",
                    "before after control oracle oracle_control",
                ),
                *shown("erasure", "What a fresh probe reads", "position layer n_probed chance", probes),
            ],
        ),
    ]
    return [section for section in found if section.tables]

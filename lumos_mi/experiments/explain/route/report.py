"""The route's findings, figure and section."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.errors import some
from lumos_mi.core.names import ALL
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.tables import Tables, both, claimed, estimate, facts_in, grid, one, share, where, with_intervals
from lumos_mi.views.figure import Figure, literal, new_figure
from lumos_mi.views.heatmap import draw_heatmap

_STEPS = {
    "subject_state": "no probe reads the answer, at the subject or at the last token",
    "transport": "a probe reads the answer at the subject, but not at the last token",
    "read_out": "a probe reads the answer at the last token, and the model does not say it",
}
_STEP_NAMES = {"subject_state": "the subject's state", "transport": "transport", "read_out": "the read-out"}
_PLACES = {"subject_last": "the subject's last token", "prompt_last": "the prompt's last token"}
_AS_SHARE = {"value": "share", "low": "share_low", "high": "share_high"}
# Another stratum's heads count as the same if they fall short by at most this part of what its own carry.
_SAME_WITHIN = 0.2


def _chosen(tables: Tables, stratum: str) -> list[str]:
    rows = where(tables["heads"], stratum=stratum, chosen=True).sort_values("effect", ascending=False)
    return [f"{row.layer}.{row.head}" for row in rows.itertuples()]


def _head_findings(tables: Tables) -> Iterator[str]:
    sets, heads = tables["head_sets"], _chosen(tables, ALL)
    if (carrying := claimed(where(sets, heads=ALL))).empty:
        yield "No small set of heads is shown to carry the answer from the subject to the last token."
        return
    shares = both([f"{share(row)} of it for {facts_in(row['stratum'])}" for _, row in carrying.iterrows()])
    luck = where(sets, heads="best random")["value"].max()
    yield (
        f"The heads {some(heads, 12)} (layer.head) carry the answer from the subject to the last token. Swapping the "
        f"subject changes the answer's margin, and swapping only what these heads read there gives {shares}; as many "
        f"other heads give at most {luck:.0%}."
    )
    if len(carrying) == 2:
        low, high = carrying["stratum"]
        own, other = one(sets, stratum=low, heads=low), one(sets, stratum=low, heads=high)
        verdict = "The data do not settle whether {} use the same heads"
        if is_above(estimate(other, "short_of_own")) and other["short_of_own"] > _SAME_WITHIN * own["value"]:
            verdict = "{} use partly different heads"
        elif other["short_of_own_high"] <= _SAME_WITHIN * own["value"]:
            verdict = "{} use the same heads"
        text, shared = verdict.format(both([facts_in(low), facts_in(high)])), set(_chosen(tables, low))
        yield (
            f"{text[0].upper()}{text[1:]}: {len(shared & set(_chosen(tables, high)))} of each one's top {len(heads)} "
            f"are shared, and on other {facts_in(low)} the heads chosen on {facts_in(high)} give {share(other)}, "
            f"against {share(own)} for their own."
        )


def _step_findings(tables: Tables, stratum: str) -> Iterator[str]:
    failed = where(tables.get("failed_steps", pd.DataFrame()), stratum=stratum)
    if len(failed) and failed["n"].iloc[0] >= FEWEST_SUBJECTS:
        rows = [row for _, row in failed.sort_values("value", ascending=False).iterrows()]
        parts = both([f"{share(row)} at {_STEP_NAMES[row['step']]}" for row in rows])
        yield (
            f"Of the {facts_in(stratum, rows[0]['n'])} that it does not say, probes place {parts}. In the largest "
            f"group, {_STEPS[rows[0]['step']]}."
        )
    if len(given := tables.get("transplants", pd.DataFrame())) and given["n"].iloc[0] >= FEWEST_SUBJECTS:
        values, attention = (one(given, given=name) for name in ("values", "attention"))
        verdict = " So a better state at the subject helps more than attention does." if values["claimed"] else ""
        verdict = " So attention helps more than a better state does." if attention["claimed"] else verdict
        yield (
            f"When those heads read the subject of a said fact with the same answer, {share(estimate(values, 'said'))} "
            f"of {facts_in(values['stratum'], values['n'])} that were unsaid get said. When they only attend to their "
            f"own subject as much as to that one, {share(estimate(attention, 'said'))} do.{verdict}"
        )


def _trace(row: Any) -> str:
    if "probe_after_by_others" not in row or not is_above(estimate(row, "probe_after_by_others"), row["chance"]):
        return ""
    return (
        f" The erasure is incomplete on these new subjects: a probe trained among them still reads "
        f"{row['probe_after_by_others']:.0%}, down from {row['probe_before_by_others']:.0%}."
    )


def _erasure_findings(table: pd.DataFrame) -> Iterator[str]:
    for position, place in _PLACES.items():
        if len(rows := where(table, position=position)):
            row = rows.iloc[0]
            verdict = "takes saying" if row["claimed"] else "is not shown to matter: saying goes"
            yield (
                f"Erasing what a linear probe can read of the answer at {place}, in layer {row['layer']}, {verdict} "
                f"from {row['before']:.0%} to {share(estimate(row, 'after'))} of {facts_in(ALL, row['n'])}, where "
                f"erasing shuffled labels leaves {row['control']:.0%}.{_trace(row)}"
            )


def findings(tables: Tables, stratum: str) -> Iterator[str]:
    """Steps and erasure are spoken of only where the model is shown to know something."""
    if "head_sets" in tables:
        yield from _head_findings(tables)
    if len(claimed(tables.get("head_sets", pd.DataFrame()))) or len(claimed(tables.get("erasure", pd.DataFrame()))):
        yield from _step_findings(tables, stratum)
        yield from _erasure_findings(tables.get("erasure", pd.DataFrame()))


def figures(tables: Tables) -> dict[str, Figure]:
    if "head_sets" not in tables:
        return {}
    strata, heads = tables["head_sets"]["stratum"].unique(), tables["heads"]["head"].max() + 1
    figure = new_figure(4.2 * len(strata), max(2.6, 1 + 0.17 * heads))
    for axes, name in zip(figure.subplots(1, len(strata), squeeze=False)[0], strata, strict=True):
        rows: Any = where(tables["heads"], stratum=name)
        values, chosen = rows["effect"].to_numpy().reshape(-1, heads), rows[rows["chosen"]]
        draw_heatmap(axes, values, range(len(values)), [f"head {head}" for head in range(heads)], "margin lost (nats)")
        axes.plot(chosen["layer"], chosen["head"], "s", markerfacecolor="none", color="black", markersize=7)
        axes.set_title(literal(f"{facts_in(name)} ({rows['n'].iloc[0]} pairs)"), fontsize=9)
    return {"heads": figure}


def sections(tables: Tables, drawn: dict[str, Figure]) -> list[Section]:
    def shown(name: str, title: str, keep: str, estimates: str) -> list[Table]:
        rows = tables.get(name, pd.DataFrame()).rename(columns=_AS_SHARE if name == "head_sets" else {})
        return [Table(title, with_intervals(rows, keep, estimates), folded=False)] if len(rows) else []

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
                "the whole subject costs. What even every head leaves over reaches the last token by way of the "
                "tokens between. Random sets are other heads of the same layers.",
            ],
            [drawn["heads"]] if "heads" in drawn else [],
            shown("head_sets", "Heads chosen on each stratum", "stratum heads n margin claimed", "share short_of_own"),
        ),
        Section(
            "At which step does a fact fail?",
            [
                "Held-out probes choose among all the answers, at the subject and at the last token. Moved is the "
                "share of the facts read at the subject that are also read at the last token, and read out is the "
                "share of those read at the last token that are said. A probe can be right from the name's spelling "
                "alone, and can miss what the model holds, so these shares describe and do not prove.",
                "The last table intervenes. Each unsaid fact's carrying heads get the values, the attention to the "
                "subject, or both, of a said fact with the same answer. The values hold the answer, so they show "
                "that the rest of the route works, and are no repair.",
            ],
            tables=[
                *shown("steps", "Facts that pass each step", "stratum n", "at_subject at_last said moved read_out"),
                *(
                    [Table("Where the unsaid facts stop", grid(failed, "stratum", "step"), False)]
                    if len(failed)
                    else []
                ),
                *shown("transplants", "With a donor's help", "given n own_attention donor_attention claimed", "said"),
            ],
            terms={name.replace("_", " "): f"{words[0].upper()}{words[1:]}." for name, words in _STEPS.items()},
        ),
        Section(
            "Does the answer go when it is erased?",
            [
                "LEACE changes one token's state in one layer as little as it can, so that every answer has the same "
                "mean there. It is fitted on three fifths of the subjects, and tested on others. Before and after are "
                "the shares of facts that are said, and the control is the most harmful eraser of shuffled labels.",
                "Fresh probes are trained on the eraser's own subjects, and by others on held-out subjects alone. "
                "The answer may survive because other tokens still hold it, or because it is held non-linearly.",
            ],
            tables=[
                *shown("erasure", "What is said", "relation position layer n claimed", "before after control"),
                *shown("erasure", "What a fresh probe reads", "position layer n_probed chance", probes),
            ],
        ),
    ]
    return [section for section in found if section.tables]

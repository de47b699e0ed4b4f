"""The findings, figures and sections that say how a model decides to stop."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.errors import counted
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.tables import Tables, both, estimate, one, where, with_intervals
from lumos_mi.views.figure import Figure, band, new_figure, tidy

_PLACES = {
    "names": "the name's last token",
    "question_end": "the question's last token",
    "title": "the token before an entry's number",
    "number": "the entry's number",
    "contents": "the entry's last word",
    "boundary": "the boundary",
}
_VARIABLES = {"count": "#0072B2", "number": "#E69F00", "decision": "#D55E00", "control": "0.6"}
_CURVES = {
    "count_accuracy": "count right in the recall",
    "name_only_count_accuracy": "count from the name alone",
    "stored": "count read after a title alone",
    "obeyed": "recalls the count that is written",
}
_NONE = pd.DataFrame()


def _carrying(rows: pd.DataFrame, variable: str) -> pd.DataFrame:
    """The components whose swap flips most pairs of a kind, and reliably more than it does control pairs."""
    return rows[
        np.array(
            [row[variable] > 0.5 and is_above(estimate(row, variable), row["control"]) for _, row in rows.iterrows()],
            dtype=bool,
        )
    ]


def _attention(rows: pd.DataFrame, variable: str) -> str:
    """The first attention sublayer that brings a variable to the boundary, with its strongest head."""
    at_boundary = where(rows, place="boundary")
    if (row := one(_carrying(at_boundary[at_boundary["component"].str.endswith("attention")], variable))) is None:
        return ""
    words = f"the {row['component']} of layer {row['layer']} ({row[variable]:.0%} of swaps flip the decision"
    heads = where(at_boundary[at_boundary["component"].str.startswith("head")], layer=row["layer"])
    if len(heads) and row["component"] == "attention":
        best = heads.loc[heads[variable].idxmax()]
        words += f"; {best['component']} alone flips {best[variable]:.0%}"
    return f"{words})"


def _account(rows: pd.DataFrame, chance: float) -> Iterator[str]:
    mlps = where(rows, component="MLP")
    readable = [row for _, row in _carrying(mlps, "count").iterrows() if is_above(estimate(row, "reads_count"), chance)]
    if readable:
        row = readable[0]
        yield (
            f"The count is looked up by the MLP of layer {row['layer']}, at {_PLACES[row['place']]}: a probe reads it "
            f"from that output for {row['reads_count']:.0%}, and a donor's output makes the model stop at the donor's "
            f"count in {row['count']:.0%} of {counted(row['n'], 'pair')}."
        )
    else:
        yield "No single MLP is shown to look the count up."
    names = {"count": "the count", "number": "the entry's number"}
    if brought := [f"{name} by {words}" for variable, name in names.items() if (words := _attention(rows, variable))]:
        yield f"What is brought to the boundary, where an entry ends, is {both(brought)}."
    else:
        yield "No single attention layer is shown to bring the count or the entry's number to the end of an entry."
    deciding = _carrying(where(mlps, place="boundary"), "decision")
    if (row := one(deciding[(deciding["count"] < 0.5) & (deciding["number"] < 0.5)])) is not None:
        yield (
            f"At the end of an entry, the MLP of layer {row['layer']} compares the count with that entry's number: its "
            f"output carries the donor's decision ({row['decision']:.0%}), and neither the count ({row['count']:.0%}) "
            f"nor the number ({row['number']:.0%})."
        )


def findings(tables: Tables, chance: float) -> Iterator[str]:
    """`tables` are of one set-up."""
    if len(rows := tables.get("components", _NONE)) and rows["n"].iloc[0] >= FEWEST_SUBJECTS:
        yield from _account(rows, chance)
    if (row := one(tables.get("set_count", _NONE), asked_for="fewer")) is not None:
        works = row["n"] >= FEWEST_SUBJECTS and is_above(estimate(row, "obeyed"), row["control_high"])
        yield (
            f"With a smaller count written at {_PLACES[row['place']]}, it recalls just that many entries in "
            f"{row['obeyed']:.0%} of {counted(row['n'], 'case')}, which {'beats' if works else 'is not shown to beat'} "
            f"the best random direction ({row['control_high']:.0%})."
        )
    if (row := one(tables.get("failures", _NONE))) is not None and row["early"] + row["late"] >= FEWEST_SUBJECTS:
        yield (
            f"It stops early for {row['early']} test diarists and late for {row['late']}. After a title alone, a probe "
            f"reads the right count for {row['stored_if_miscounted']:.0%} of those, against "
            f"{row['stored_if_right']:.0%} of the others."
        )


def plot_components(components: pd.DataFrame) -> Figure:
    setups = components.groupby("setup", sort=False)
    figure = new_figure(1, 1)
    for axes, (setup, rows) in zip(figure.subplots(1, len(setups), squeeze=False)[0], setups, strict=True):
        rows = rows.loc[rows[list(_VARIABLES)].max(axis=1).fillna(0).nlargest(12).index.sort_values()]
        for shift, (variable, colour) in enumerate(_VARIABLES.items()):
            axes.barh(np.arange(len(rows)) + 0.2 * shift - 0.3, rows[variable], 0.2, color=colour, label=variable)
        labels = [f"layer {r.layer} {r.component}, at {r.place.replace('_', ' ')}" for r in rows.itertuples()]
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlim=(0, 1.3), xticks=[0, 0.5, 1], ylim=(len(rows) - 0.5, -0.5))
        tidy(axes, f"{setup}: the components whose swaps matter most", "share of decisions that flip", legend=True)
    figure.set_size_inches(6 * len(setups), 4.2)
    return figure


def plot_over_training(followed: pd.DataFrame) -> Figure:
    setups = followed.groupby("setup", sort=False)
    figure = new_figure(5.5 * len(setups), 3.2)
    for axes, (setup, rows) in zip(figure.subplots(1, len(setups), squeeze=False)[0], setups, strict=True):
        for name, label in _CURVES.items():
            band(axes, rows["step"], rows, name, label=label)
        axes.set_ylim(0, 1.02)
        tidy(axes, str(setup), "training step", "share of test diarists", legend=True)
    return figure


def sections(tables: Tables, drawn: dict[str, Figure]) -> Iterator[Section]:
    def shown(name: str, title: str, keep: str, measures: str) -> list[Table]:
        return [Table(title, with_intervals(tables[name], f"setup {keep}", measures))] if name in tables else []

    def figure(name: str) -> list[Any]:
        return [drawn[name]] if name in drawn else []

    if "components" not in tables:
        return
    yield Section(
        "How does it decide to stop?",
        [
            "One component's output is copied from another test diarist. In count pairs, the decision should flip "
            "only if that output holds the donor's number of entries; in number pairs, only if it holds the number of "
            "the donor's current entry; and in decision pairs, only if it holds both, or the decision made from them. "
            "In control pairs, none of those would flip it."
        ],
        figure("components"),
        shown("components", "Every component", "place layer component n", f"reads_count {' '.join(_VARIABLES)}"),
    )
    yield Section(
        "Can we choose how many entries it recalls?",
        [
            "A count k is written into the residual stream, and the model generates freely. Obeyed is the share of "
            "recalls with k entries, and the controls write the same amounts along random directions. Asked for more "
            "than a diary has, the model must invent entries."
        ],
        tables=shown(
            "set_count",
            "On test diarists",
            "asked_for k n layer place control_mean control_high",
            "obeyed content_accuracy",
        ),
    )
    measures = "count_accuracy name_only_count_accuracy stored stored_if_miscounted stored_if_right"
    measures += " early_auroc late_auroc obeyed"
    yield Section(
        "Are its failures of storage or of use?",
        [
            "Stored is how often a probe reads the right count after a title alone, which is how training showed the "
            "diarist. A miscounted diarist whose count is stored is a failure of use, and any other a failure of "
            "storage or of the probe. The two AUROCs say how well the count that is read during the first entry "
            "foretells an early or a late stop, among diarists with equally many entries."
        ],
        figure("over_training"),
        [
            *shown("failures", "The finished model", "n early late", measures),
            *shown("over_training", "At each checkpoint", "step early late", measures),
        ],
    )

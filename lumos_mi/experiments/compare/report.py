"""The findings, figures and page of a comparison."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter, FuncFormatter, NullLocator

from lumos_mi.core.errors import some
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import estimate
from lumos_mi.experiments.compare import paired
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import facts_in, grid, grouped, where
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import colour, few_strata, literal, tidy
from lumos_mi.views.panels import chosen, legend_below, new_panels

_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^Dv"
_PLACE = ["line", "x", "seed", "stratum", "measure"]
_MEANINGS = {
    "onset_depth_beyond_controls": "The share of the layers after which a probe beats its controls (onset depth)",
    "surfacing_gap": "The share of answers that are ranked first less the share that are said (surfacing gap)",
    "expression_gap": "A probe's accuracy less that of the lettered answer (expression gap)",
    "retrieval_gap": "A probe's accuracy less that of the model's picks (retrieval gap)",
    "hidden_knowledge": "A probe's margin over all that the outputs allow (hidden knowledge)",
}
_MOST_MEASURES = 4
_LISTED = ("run", "stratum", "measure", "value", "low", "high")


def _lines(rows: pd.DataFrame, by: str) -> pd.Series:
    """What each point's line is named for. Only seeds may share a place on a line."""
    names = [rows["model"]] if by == "step" else [rows["model"] * 0, rows["revision"], rows["model"]]
    return next((name for name in names if not rows.assign(line=name).duplicated(_PLACE).any()), rows["run"])


def _plot(kind: str, comparison: pd.DataFrame) -> Figure | None:
    """A point for each run. A line joins the means over seeds: of each model by step, or of each revision by size."""
    if not (measures := _measures(comparison)[kind]):
        return None
    by, strata = comparison["by"].iloc[0], few_strata(comparison["stratum"])
    if "diarists" in comparison:
        strata = chosen("strata", comparison.sort_values("diarists")["stratum"].unique())
    rows = comparison[comparison["x"].notna()]
    rows = rows.assign(line=_lines(rows, by))
    lines = list(rows["line"].unique())
    figure, panels = new_panels(measures, (2.6, 2.3), 3 + (len(measures) % 4 == 0), narrowest=1.6)
    for measure, axes in panels.items():
        measured, is_depth = rows[rows["measure"] == measure], measure.startswith("onset")
        shown = measured[measured["stratum"].isin(strata)]
        # Small strata have no onset of their own.
        if shown["run"].nunique() < measured["run"].nunique():
            shown = where(measured, stratum=ALL)
        # An onset that never comes stands above the last layer.
        shown = shown.astype(dict.fromkeys(("value", "low", "high"), float))
        shown = shown.fillna(dict.fromkeys(("value", "low", "high"), 1.15)) if is_depth else shown
        for (stratum, line), runs in shown.groupby(["stratum", "line"]):
            index, style = strata.index(stratum) if stratum in strata else 0, lines.index(line)
            shade, nudge = colour(stratum, index, len(strata)), 1.06 ** (index - (len(strata) - 1) / 2)
            mean = runs.groupby("x")["value"].mean()
            axes.vlines(runs["x"] * nudge, runs["low"], runs["high"], color=shade, linewidth=0.7)
            axes.plot(runs["x"] * nudge, runs["value"], _MARKERS[style % len(_MARKERS)], color=shade, markersize=3)
            label = literal(f"{stratum}, {line}" if len(lines) > 1 else stratum)
            axes.plot(mean.index * nudge, mean, _STYLES[style % len(_STYLES)], color=shade, lw=1, label=label)
        axes.set_xscale("symlog", linthresh=max(rows["x"][rows["x"] > 0].min(), 1))
        if len(ticks := np.unique(rows["x"])) <= 5:
            axes.set_xticks(ticks)
        axes.xaxis.set(
            major_formatter=FuncFormatter(lambda x, _: EngFormatter(places=0, sep="")(x).replace("G", "B")),
            minor_locator=NullLocator(),
        )
        if is_depth:
            axes.set_yticks([0, 0.5, 1, 1.15], ["0", "0.5", "1", "never"])
        elif measure.endswith(("_gap", "knowledge", "overconfidence")):
            axes.axhline(0, color="0.6", linewidth=0.8)
        tidy(axes, literal(measure.replace("_", " ")), "training step" if by == "step" else by)
    return legend_below(figure, 4)


def _measures(comparison: pd.DataFrame) -> dict[str, list[str]]:
    names = [name for name in comparison["measure"].unique() if name not in ("chance", "spelling")]
    gaps = [name for name in names if name.endswith("_gap") or name.startswith(("hidden", "onset"))]
    return {"gaps": gaps, "scores": [name for name in names if name not in gaps]}


def findings(results: Results) -> Iterator[str]:
    """The two ends of the axis, without a claim of a trend: the runs' intervals are not paired."""
    comparison = results["comparison"].dropna(subset="x").sort_values(["x", "model", "seed"])
    if len(results["paired"]):
        yield from paired.findings(results)
        if comparison["x"].nunique() < 2:
            return
    if "diarists" in comparison:
        yield from backed(_diary_findings(comparison), rows="comparison")
        return
    by = {"parameters": "size", "step": "training step"}[results["comparison"]["by"].iloc[0]]
    stratum, groups = few_strata(comparison["stratum"])[0], _measures(results["comparison"])
    text = f"These are the two ends of {len(results['runs'])} runs ordered by {by}, on {facts_in(stratum)}."
    yield from backed(text, rows="comparison")
    measures = [name for name in _MEANINGS if name in groups["gaps"]] or groups["scores"]
    for measure in measures[:_MOST_MEASURES]:
        runs, pooled = (where(comparison, stratum=name, measure=measure) for name in (stratum, ALL))
        runs, scope = (runs, "") if runs["run"].nunique() >= pooled["run"].nunique() else (pooled, ", on all facts,")
        ends = runs[runs["x"].isin([runs["x"].min(), runs["x"].max()])]
        cells = [
            some([f"{_cell(row) if row['claimed'] else 'not shown'} for {row['run']}" for _, row in end.iterrows()], 3)
            for _, end in ends.groupby("x")
        ]
        if cells:
            words = _MEANINGS.get(measure, f'The score "{measure.replace("_", " ")}"')
            text = f"{words}{scope} is {'. At the other end it is '.join(cells)}."
            yield from backed(text, rows="comparison", measure=measure)


def _diary_findings(comparison: pd.DataFrame) -> Iterator[str]:
    for stratum, rows in comparison.sort_values("diarists", kind="stable").groupby("stratum", sort=False):
        named = where(rows, measure="name_only_count_accuracy").set_index("run")["value"]
        cells = [
            f"{_cell(row)} for {row['model']} with {row['parameters']:,} parameters (name only {named[row['run']]:.2f})"
            for _, row in where(rows, measure="count_accuracy").iterrows()
        ]
        yield f"Count accuracy on test diarists ({stratum}) is {some(cells, 6, '. It is ')}."


def _cell(row: Any) -> str:
    if not row["measure"].startswith("onset"):
        return f"{estimate(row):cell}" or "none"
    value, low, high = ("never" if pd.isna(row[name]) else f"{row[name]:.2f}" for name in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def sections(results: Results) -> Iterator[Section]:
    yield from [paired.section(results)] if len(results["paired"]) else []
    text, are_diaries = "Each point is one run, with its own 95% interval.", "diarists" in results["runs"]
    depth = (
        "Onset depth is the share of the layers that have run when the probe first beats chance, or the strongest "
        "control. It depends on the number of facts."
    )
    shown = [
        Table(stratum if are_diaries else f"On {facts_in(stratum)}", grid(rows, "run", "measure", _cell))
        for stratum, rows in grouped(results["comparison"], "stratum")
    ]
    yield Section("The comparison", [text] if are_diaries else [text, depth], ["gaps", "scores"], [*shown, "runs"])


def view(results: Results) -> Explorer:
    if len(results["changed"]):
        return paired.changed_view(results)
    return rows_view("The comparison", "row", results["comparison"], listed=_LISTED, filters=_LISTED[:3])


REPORT = Report(
    result=Run,
    title="Runs by {by}",
    question="How do the results change from run to run?",
    method={
        "runs": "We compared {rows:saved run}, each with its own methods.",
        "paired": "Two studies of the same facts were paired fact by fact.",
    },
    lead={
        "paired": "The second run less the first, on the same facts.",
        "scores": "Each point is one run.",
    },
    tables={
        "comparison": "Each measure of each run",
        "runs": "Models, seeds and facts",
        "paired": "The second run less the first, on the same facts",
    },
    rows={"changed": "The facts that were gained or lost"},
    findings=findings,
    figures={
        "paired": (paired.plot_paired, "paired"),
        **{kind: (partial(_plot, kind), "comparison") for kind in ("gaps", "scores")},
    },
    sections=sections,
    view=view,
)

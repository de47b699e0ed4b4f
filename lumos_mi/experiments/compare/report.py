"""The findings, figures and page of a comparison."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.errors import some
from lumos_mi.core.names import ALL
from lumos_mi.experiments.compare import paired
from lumos_mi.experiments.compare.figures import plot_comparison
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import Tables, facts_in, grid, interval, where
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, few_strata

FIGURES = ("gaps", "scores", "paired")
_MEANINGS = {
    "onset_depth_beyond_controls": "The share of the layers after which a probe beats its controls (onset depth)",
    "surfacing_gap": "The share of answers that are ranked first less the share that are said (surfacing gap)",
    "expression_gap": "A probe's accuracy less that of the lettered answer (expression gap)",
    "retrieval_gap": "A probe's accuracy less that of the model's picks (retrieval gap)",
    "hidden_knowledge": "A probe's margin over all that the outputs allow (hidden knowledge)",
}
_MOST_MEASURES = 4
_LISTED = ("run", "stratum", "measure", "value", "low", "high")


def _measures(comparison: pd.DataFrame) -> dict[str, list[str]]:
    names = [name for name in comparison["measure"].unique() if name not in ("chance", "spelling")]
    gaps = [name for name in names if name.endswith("_gap") or name.startswith(("hidden", "onset"))]
    return {"gaps": gaps, "scores": [name for name in names if name not in gaps]}


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    """The two ends of the axis, without a claim of a trend: the runs' intervals are not paired."""
    comparison = tables["comparison"].dropna(subset="x").sort_values(["x", "model", "seed"])
    if "paired" in tables:
        yield from paired.findings(tables)
        if comparison["x"].nunique() < 2:
            return
    if "diarists" in comparison:
        yield from _diary_findings(comparison)
        return
    by = {"parameters": "size", "step": "training step"}[tables["comparison"]["by"].iloc[0]]
    stratum, groups = few_strata(comparison["stratum"])[0], _measures(tables["comparison"])
    yield f"These are the two ends of {len(tables['runs'])} runs ordered by {by}, on {facts_in(stratum)}."
    measures = [name for name in _MEANINGS if name in groups["gaps"]] or groups["scores"]
    for measure in measures[:_MOST_MEASURES]:
        runs, pooled = (where(comparison, stratum=name, measure=measure) for name in (stratum, ALL))
        runs, scope = (runs, "") if runs["run"].nunique() >= pooled["run"].nunique() else (pooled, ", on all facts,")
        ends = runs[runs["x"].isin([runs["x"].min(), runs["x"].max()])]
        cells = [f"{_cell(row) if row['claimed'] else 'not shown'} for {row['run']}" for _, row in ends.iterrows()]
        if cells:
            words = _MEANINGS.get(measure, f'The score "{measure.replace("_", " ")}"')
            yield f"{words}{scope} is {some(cells, 6)}."


def _diary_findings(comparison: pd.DataFrame) -> Iterator[str]:
    for stratum, rows in comparison.sort_values("diarists", kind="stable").groupby("stratum", sort=False):
        named = where(rows, measure="name_only_count_accuracy").set_index("run")["value"]
        cells = [
            f"{_cell(row)} for {row['model']} with {row['parameters']:,} parameters (name only {named[row['run']]:.2f})"
            for _, row in where(rows, measure="count_accuracy").iterrows()
        ]
        yield f"Count accuracy on test diarists ({stratum}) is {some(cells, 6, '; ')}."


def _cell(row: Any) -> str:
    if not row["measure"].startswith("onset"):
        return interval(row) or "none"
    value, low, high = ("never" if pd.isna(row[name]) else f"{row[name]:.2f}" for name in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def figures(tables: Tables) -> dict[str, Figure]:
    groups = _measures(tables["comparison"])
    found = {name: plot_comparison(tables["comparison"], measures) for name, measures in groups.items() if measures}
    if "paired" not in tables:
        return found
    changes = {"paired": paired.plot_paired(tables["paired"])}
    return found | changes if tables["comparison"]["x"].nunique() > 1 else changes | found


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    text = (
        "Each point is one run, with its own 95% interval. Onset depth is the share of the layers that have run when "
        "the probe first beats chance, or the strongest control. It depends on the number of facts."
    )
    are_diaries = "diarists" in tables["runs"]
    text = text.partition(" Onset")[0] if are_diaries else text
    shown = [
        Table(str(stratum) if are_diaries else f"On {facts_in(str(stratum))}", grid(rows, "run", "measure", cell=_cell))
        for stratum, rows in tables["comparison"].groupby("stratum", sort=False)
    ]
    sections = [
        *([paired.section(tables, drawn["paired"])] if "paired" in tables else []),
        Section("The comparison", [text], [figure for name, figure in drawn.items() if name != "paired"], shown),
        Section("The runs", tables=[Table("Models, seeds and facts", tables["runs"])]),
    ]
    return Page(f"{len(tables['runs'])} runs by {settings['request']['by']}", sections)


def view(tables: Tables, settings: dict[str, Any]) -> Explorer:
    if len(tables.get("changed", ())):
        return paired.changed_view(tables)
    return rows_view("The comparison", "row", tables["comparison"], listed=_LISTED, filters=_LISTED[:3])


REPORT = Report("comparison", ("changed",), FIGURES, findings, figures, page, view=view)

"""A run: its tables and settings, and reading them from its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.arrays import labelled, places_of
from lumos_mi.core.calls import remembered
from lumos_mi.core.errors import InputError, StoreError, require_choice, warn
from lumos_mi.core.files import PathLike, read_csv, text_columns
from lumos_mi.runs.folder import RunFolder
from lumos_mi.runs.migrations import FORMAT_VERSION, upgraded_tables
from lumos_mi.runs.registry import COMMANDS, report_of
from lumos_mi.runs.report import RESULTS, SETTINGS, SHARED_ROWS, Results
from lumos_mi.runs.words import both, compact, in_words
from lumos_mi.views.explorer.patching import patching_view
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, Size, display
from lumos_mi.views.latex import latex
from lumos_mi.views.panels import Names, drawn

if TYPE_CHECKING:
    import xarray as xr

_COMMIT_SECONDS = 30
NOT_TABLES = ("format_version", "command", "findings", "notes", "files")


class _NoSuchMember(InputError, AttributeError):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The results of one command.

    Attributes:
        tables: Tidy tables by name. Every run has `claims`, with all that it tested.
        findings: The results in plain sentences.
        notes: What was left out or done differently, and why.
        settings: What repeats the run: its request, the model's fingerprints and the library versions.
        path: The run's folder, if it was saved.
    """

    command: str
    tables: dict[str, pd.DataFrame]
    findings: tuple[str, ...]
    notes: tuple[str, ...]
    settings: dict[str, Any]
    path: Path | None = None

    @property
    def results(self) -> Results:
        return Results(self.tables, self.settings, report_of(self.command).headings)

    def to_frame(self, table: str | None = None) -> pd.DataFrame:
        """A table by name; by default the main one, which for a study is the ladder."""
        return self.tables[self._name(table)].copy()

    def _name(self, table: str | None) -> str:
        report = report_of(self.command)
        require_choice("table", name := table or report.main or next(iter(report.headings)), self.tables)
        return name

    def to_latex(self, table: str | None = None, *, columns: Names = None, **rows: Any) -> str:
        """A table for a paper, with each estimate as "value [low, high]". It needs the package booktabs.

        Keywords choose rows, as in `stratum=["rare", "common"]`. A column that they leave with one value is dropped.
        """
        frame = self.to_frame(table)
        cells, shown = compact(frame), _listed(() if columns is None else columns)
        for name in (*rows, *shown):
            require_choice("column", name, cells.columns)
        for name, values in ((name, _listed(own)) for name, own in rows.items()):
            for value in values:
                require_choice(name, value, frame[name].dropna().unique().tolist())
            cells = pd.concat([cells[cells[name] == value] for value in values]) if values else cells[:0]
        shown = shown or [name for name in cells if name not in rows or cells[name].nunique() > 1]
        places = places_of(cells) if len(cells) > 1 else []
        labels = [name for name in shown if name in places or name in rows]
        if (hidden := [name for name in places if name not in shown]) and (
            not labels or cells.duplicated(labels).any()
        ):
            warn(f"These rows also differ in {both(hidden)}, which the table does not show. Choose one, or add it.")
        cells = cells[shown]
        return latex(in_words(cells) if self._name(table) in report_of(self.command).headings else cells)

    def to_xarray(self, table: str | None = None, *, dims: Names = None) -> "xr.Dataset":
        """A table as labelled arrays. `dims` are the columns that place a row, such as stratum and layer."""
        frame = self.to_frame(table)
        return labelled(frame, places_of(frame) if dims is None else _listed(dims))

    @property
    def methods(self) -> str:
        """A paragraph for a paper, from the run's own settings."""
        return report_of(self.command).methods(self.results)

    @property
    def call(self) -> str:
        """The command or the script that repeats the run. Runs of 0.1.0 did not save theirs."""
        return str(self.settings.get("call", ""))

    def figures(self) -> dict[str, Figure]:
        return report_of(self.command).draw(self.results)

    def plot(
        self,
        figure: str | None = None,
        *,
        ax: Any = None,
        size: Size = None,
        panels: Names = None,
        strata: Names = None,
        rungs: Names = None,
    ) -> Figure:
        """A figure by name; by default the first. At a small `size`, it has the first panels that can be read there."""
        report, results = report_of(self.command), self.results
        if not (names := report.drawable(results) if figure else list(report.draw(results))):
            raise InputError("This run has nothing to draw. Its notes say why.")
        require_choice("figure", name := figure or names[0], names)
        return drawn(lambda: report.figure(name, results), ax, size, panels=panels, strata=strata, rungs=rungs)

    def explore(self, table: str | None = None) -> Explorer:
        """An interactive view, which leads from the results to the facts, pairs or recalls behind them.

        Name a table to filter and read its rows instead, or "patching" for a study's patches.
        """
        return self._view(table).noting(alteration_notes(self.settings["request"].get("model") or {}))

    def _view(self, table: str | None) -> Explorer:
        report, tables = report_of(self.command), self.tables
        if table is None and report.view:
            return report.view(self.results)
        name = table or next(name for name in (*report.rows, *report.headings) if name in tables)
        if (rows := self.to_frame(name)).empty:
            raise InputError(f"This run's table {name} has no rows.")
        if name == "patching" and "per_pair" in tables:
            return patching_view(rows, tables["per_pair"], tables["pairs"])
        return table_view(name, rows)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise _NoSuchMember(f"A {vars(self).get('command')} run has no {name}.")

    def __repr__(self) -> str:
        return "\n".join([f"Run({self.command}, {self.path})", *self.findings])

    def _repr_html_(self) -> str:
        report, results = report_of(self.command), self.results
        names = sorted(report.drawable(results), key=lambda name: [*report.lead, name].index(name))
        figures = (figure for name in names for figure in report.draw(results, names=[name]).values())
        return display(next(figures, None), notes=self.findings)


def _listed(given: Any) -> list[Any]:
    return list(given) if pd.api.types.is_list_like(given) else [given]


def results_of(run: Run) -> dict[str, Any]:
    """What results.json holds. "files" names the tables that are CSV files instead."""
    per_row = (*report_of(run.command).rows, *SHARED_ROWS)
    in_files = {name: table for name, table in run.tables.items() if name in per_row and len(table.columns)}
    files = {name: {"text_columns": text_columns(table)} for name, table in in_files.items()}
    about = dict(zip(NOT_TABLES, (FORMAT_VERSION, run.command, run.findings, run.notes, files), strict=True))
    return about | {name: table for name, table in run.tables.items() if name not in files}


def read_run(results: dict[str, Any], folder: Path) -> Run:
    settings, command = json.loads((folder / SETTINGS).read_text(encoding="utf-8")), results["command"]
    if results["format_version"] > FORMAT_VERSION or command not in COMMANDS:
        raise StoreError(f"{folder} was written by a newer lumos_mi. Upgrade to read it.")
    tables = {name: table_of(rows) for name, rows in results.items() if name not in NOT_TABLES}
    for name, about in results["files"].items():
        tables[name] = read_csv(folder / f"{name}.csv", about["text_columns"])
    tables, words = upgraded_tables(tables, results["format_version"]), (results["findings"], results["notes"])
    return report_of(command).result(command, tables, *map(tuple, words), settings, folder)


def table_of(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """JSON has null for a missing number, so a column of nothing else has lost its type."""
    table = pd.DataFrame(rows)
    return table.astype({name: float for name in table if table[name].isna().all()})


@remembered
def load_run(path: PathLike) -> Run:
    """A saved run's results and figures again, without a model."""
    if (held := RunFolder(path)).is_committing:
        with held.locked(wait=_COMMIT_SECONDS):
            held.finish_commit()
    folder = held.path
    try:
        return read_run(json.loads((folder / RESULTS).read_text(encoding="utf-8")), folder)
    except FileNotFoundError as error:
        raise StoreError(f"{folder} is not a finished run: it has no {Path(error.filename).name}.") from error
    except NotADirectoryError as error:
        raise StoreError(f"{folder} is a file. Give the run's folder, such as {folder.parent}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{folder} is damaged, or is not a run folder ({error!r}).") from error

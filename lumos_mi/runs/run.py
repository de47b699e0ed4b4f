"""A run: its tables and settings, and the folder that holds them."""

import json
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lumos_mi.core.errors import InputError, StoreError, require_choice, warn
from lumos_mi.core.files import PathLike, digest, read_csv, text_columns
from lumos_mi.facts.factset import FactSet, to_plain
from lumos_mi.runs.folder import RunFolder
from lumos_mi.runs.report import COMMANDS, RESULTS, SETTINGS, SKIPPED, report_of
from lumos_mi.views.explorer.patching import patching_view
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, display, without_empty_panels
from lumos_mi.views.placing import Size, drawn

if TYPE_CHECKING:
    from lumos_mi.models.edits import Edit

FORMAT_VERSION = 1
_COMMIT_SECONDS = 30
_MOST_CHOICES = 12
_NOT_TABLES = ("format_version", "command", "findings", "notes", "files")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The results of one command.

    Attributes:
        tables: Tidy tables by name: those in results.json, and the per-row ones that are CSV files.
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

    def to_frame(self, table: str | None = None) -> pd.DataFrame:
        """A table by name; by default the main one, which for a study is the ladder."""
        name = table or report_of(self.command).main
        require_choice("table", name, self.tables)
        return self.tables[name].copy()

    def figures(self) -> dict[str, Figure]:
        return {name: without_empty_panels(own) for name, own in report_of(self.command).figures(self.tables).items()}

    def plot(self, figure: str | None = None, *, ax: Any = None, size: Size = None) -> Figure:
        return drawn(lambda: self._figure(figure), ax, size)

    def _figure(self, figure: str | None) -> Figure:
        if not (figures := self.figures()):
            raise InputError("This run has nothing to draw. Its notes say why.")
        require_choice("figure", name := figure or next(iter(figures)), figures)
        return figures[name]

    def explore(self, table: str | None = None) -> Explorer:
        """An interactive view, which leads from the results to the facts, pairs or recalls behind them.

        Name a table to filter and read its rows instead, or "patching" for a study's patches.
        """
        report, tables = report_of(self.command), self.tables
        if table is None and report.view:
            return report.view(tables, self.settings)
        name = table or next((name for name in report.per_row if name in tables), report.main)
        if (rows := self.to_frame(name)).empty:
            raise InputError(f"This run's table {name} has no rows.")
        if name == "patching" and "per_pair" in tables:
            return patching_view(rows, tables["per_pair"], tables["pairs"])
        filters = [
            column for column in rows if rows[column].dtype.kind != "f" and rows[column].nunique() <= _MOST_CHOICES
        ]
        return rows_view(f"The table {name}", "row", rows, filters=filters)

    def story(self, subject: str, relation: str | None = None, *, model: Any = None) -> Figure:
        """One fact's story: what was said, its diagnosis, and its probe and lens trajectories.

        Given the run's model, it adds the answer's rank among all tokens, a causal trace and a knockout.
        """
        self._require("per_diagnosis", "diagnoses", "study or explain")
        return _of_explain("story").tell(self.tables, self.settings["request"], subject, relation, model)

    def repair(self, relation: str | None = None) -> list["Edit"]:
        """The best repair, as edits for `model.edit`. They warn if used in another format than the run's."""
        self._require("repair_edits", "repair", "explain")
        return _of_explain("repair").repair_edits(self.tables["repair_edits"], relation, self.settings["request"])

    def detector(self) -> Any:
        """The `Detector` of a `reflect` run's first mode, with which the model can abstain on new questions."""
        if self.command == "reflect" and "detector" not in self.tables:
            raise InputError("This run has too few right answers, or too few wrong ones, to fit a detector.")
        self._require("detector", "detector", "reflect")
        scored = self.tables["error_detection"].query("stratum == 'all' and signal == 'probe_and_confidence'")
        if not scored["claimed"].iloc[0]:
            warn("The run did not show that this detector predicts errors. See its table error_detection.")
        kind = import_module("lumos_mi.experiments.reflect.detector").Detector
        return kind._of(self.tables["detector"], self.settings["request"])

    def _require(self, table: str, what: str, commands: str) -> None:
        if table not in self.tables:
            raise InputError(f"A {self.command} run has no {what}. That comes from {commands}.")

    def __repr__(self) -> str:
        return "\n".join([f"Run({self.command}, {self.path})", *self.findings])

    def _repr_html_(self) -> str:
        return display(next(iter(self.figures().values()), None), notes=self.findings)


def _of_explain(module: str) -> Any:
    """It is looked up when needed, so that reading a run needs no torch."""
    return import_module(f"lumos_mi.experiments.explain.{module}")


def describe_facts(facts: FactSet) -> dict[str, Any]:
    return {
        "name": facts.name,
        "count": len(facts),
        "fingerprint": digest(to_plain(facts))[:16],
        "exposure": asdict(facts.source),
        "strata_within": facts.strata_within,
        "bins": facts.bins,
        "questions": facts.questions,
        "credit": facts.credit,
    }


def results_of(run: Run) -> dict[str, Any]:
    """What results.json holds. "files" names the tables that are CSV files instead."""
    per_row = {
        name for name in (*report_of(run.command).per_row, SKIPPED) if len(run.tables.get(name, pd.DataFrame()).columns)
    }
    files = {name: {"text_columns": text_columns(table)} for name, table in run.tables.items() if name in per_row}
    about = dict(zip(_NOT_TABLES, (FORMAT_VERSION, run.command, run.findings, run.notes, files), strict=True))
    return about | {name: table for name, table in run.tables.items() if name not in per_row}


def read_run(results: dict[str, Any], folder: Path) -> Run:
    settings = json.loads((folder / SETTINGS).read_text(encoding="utf-8"))
    if results["format_version"] > FORMAT_VERSION or results["command"] not in COMMANDS:
        raise StoreError(f"{folder} was written by a newer lumos_mi. Upgrade to read it.")
    tables = {name: _table(rows) for name, rows in results.items() if name not in _NOT_TABLES}
    for name, about in results["files"].items():
        tables[name] = read_csv(folder / f"{name}.csv", about["text_columns"])
    return Run(results["command"], tables, tuple(results["findings"]), tuple(results["notes"]), settings, folder)


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """JSON has null for a missing number, so a column of nothing else has lost its type."""
    table = pd.DataFrame(rows)
    return table.astype({name: float for name in table if table[name].isna().all()})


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

"""A run: its tables and settings, and the folder that holds them."""

import json
import time
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from lumos_mi.core.errors import InputError, StoreError, differences, require_choice
from lumos_mi.core.files import PathLike, digest, plain, read_csv, text_columns, write_csv, write_json, write_text
from lumos_mi.core.version import versions
from lumos_mi.facts.factset import FactSet, to_plain
from lumos_mi.plots.figure import Figure, display, save, settled, without_empty_panels
from lumos_mi.prompts.rows import Format, format_change
from lumos_mi.report.kinds import KINDS

if TYPE_CHECKING:
    from lumos_mi.models.edits import Edit

FORMAT_VERSION = 1
_RECORDS = ("settings.json", "results.json", "report.html")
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
        name = table or KINDS[self.command].main
        require_choice("table", name, self.tables)
        return self.tables[name].copy()

    def figures(self) -> dict[str, Figure]:
        return {name: without_empty_panels(own) for name, own in KINDS[self.command].figures(self.tables).items()}

    def plot(self, figure: str | None = None) -> Figure:
        if not (figures := self.figures()):
            raise InputError("This run has nothing to draw. Its notes say why.")
        require_choice("figure", name := figure or next(iter(figures)), figures)
        return figures[name]

    def story(self, subject: str, relation: str | None = None, *, model: Any = None) -> Figure:
        """One fact's story: what was said, its diagnosis, and its probe and lens trajectories.

        Given the run's model, it adds the answer's rank among all tokens, a causal trace and a knockout.
        """
        # Imported here so that reading a run needs no torch.
        from lumos_mi.diagnosis.story import tell
        from lumos_mi.models.loading import as_model

        self._require("per_diagnosis", "diagnoses", "study or explain")
        model = None if model is None else as_model(model)
        if model is not None and model.describe()["fingerprint"] != self.settings["request"]["model"]["fingerprint"]:
            raise InputError(f"This run was made with other weights: {self.settings['request']['model']['name']}'s.")
        return tell(self.tables, self.settings["request"], subject, relation, model)

    def repair(self, relation: str | None = None) -> list["Edit"]:
        """The best repair, as edits for `model.edit`. They warn if used in another format than the run's."""
        from lumos_mi.diagnosis.repair import repair_edits

        self._require("repair_edits", "repair", "explain")
        return repair_edits(self.tables["repair_edits"], relation, Format.recorded(self.settings["request"]))

    def _require(self, table: str, what: str, commands: str) -> None:
        if table not in self.tables:
            raise InputError(f"A {self.command} run has no {what}. That comes from {commands}.")

    def __repr__(self) -> str:
        return "\n".join([f"Run({self.command}, {self.path})", *self.findings])

    def _repr_html_(self) -> str:
        return display(next(iter(self.figures().values()), None), notes=self.findings)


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


def run_settings(request: dict[str, Any], started: float) -> dict[str, Any]:
    return {
        "request": plain(request),
        "versions": versions(),
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - started, 1),
    }


def own_paths(folder: Path | None, command: str) -> list[Path]:
    """What a run writes in its folder."""
    tables = [f"{name}.csv" for name in KINDS[command].per_row]
    return [folder / name for name in (*_RECORDS, *tables, "figures", "parts")] if folder else []


def check_folder(out: PathLike | None, request: dict[str, Any], *, overwrite: bool) -> None:
    """Refuse a folder that holds other results. Only what `request` names so far is compared."""
    if out is None:
        return
    folder = Path(out).expanduser()
    advice = "Choose another folder, or pass overwrite=True (--overwrite) to replace it."
    try:
        if folder.exists() and not folder.is_dir():
            raise StoreError(f"{folder} is a file. Give a folder for the run.")
        folder.mkdir(parents=True, exist_ok=True)
    except StoreError:
        raise
    except OSError as error:
        raise StoreError(f"Cannot write to {folder}: {error.strerror}.") from error
    if overwrite:
        return
    old, kind = saved_request(folder), KINDS[request["command"]]
    names = (*_RECORDS, *(f"{name}.csv" for name in kind.per_row), *kind.other_files)
    if old is None and (taken := [name for name in names if (folder / name).exists()]):
        raise StoreError(f"{folder} holds {taken[0]}, which lumos_mi did not write. {advice}")
    if old is not None and (changed := format_change(old, request) or differences(old, plain(request))):
        raise StoreError(f"{folder} holds a different run ({changed}). {advice}")


def saved_request(folder: Path) -> dict[str, Any] | None:
    """The request of the run that the folder holds, finished or not."""
    try:
        return dict(json.loads((folder / "settings.json").read_text(encoding="utf-8"))["request"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def claim_folder(folder: Path, request: dict[str, Any]) -> None:
    """Record the request before long work writes to the folder, so that only the same request resumes there."""
    (folder / "results.json").unlink(missing_ok=True)
    write_json(folder / "settings.json", {"request": request})


def save_run(run: Run) -> Run:
    """Write the folder. results.json goes last, so a folder that has one is whole."""
    if run.path is None:
        return run
    kind, figures = KINDS[run.command], {name: settled(figure) for name, figure in run.figures().items()}
    page = kind.page(run.tables, figures, run.findings, run.notes, run.settings)
    per_row = {name: table for name, table in run.tables.items() if name in kind.per_row and len(table.columns)}
    (run.path / "results.json").unlink(missing_ok=True)
    write_json(run.path / "settings.json", run.settings)
    for name in set(kind.per_row) - set(per_row):
        (run.path / f"{name}.csv").unlink(missing_ok=True)
    for name, table in per_row.items():
        write_csv(run.path / f"{name}.csv", table)
    for name in set(kind.figure_names) - set(figures):
        for stale in run.path.glob(f"figures/{name}.p[dn][fg]"):
            stale.unlink()
    for name, figure in figures.items():
        save(figure, run.path / "figures" / name)
    write_text(run.path / "report.html", page)
    about = {
        "format_version": FORMAT_VERSION,
        "command": run.command,
        "findings": run.findings,
        "notes": run.notes,
        "files": {name: {"text_columns": text_columns(table)} for name, table in per_row.items()},
    }
    write_json(run.path / "results.json", about | {n: t for n, t in run.tables.items() if n not in per_row})
    return run


def load_run(path: PathLike) -> Run:
    """A saved run's results and figures again, without a model."""
    folder = Path(path).expanduser()
    try:
        results, settings = (
            json.loads((folder / name).read_text(encoding="utf-8")) for name in ("results.json", "settings.json")
        )
        if results["format_version"] > FORMAT_VERSION or results["command"] not in KINDS:
            raise StoreError(f"{folder} was written by a newer lumos_mi. Upgrade to read it.")
        tables = {name: pd.DataFrame(rows) for name, rows in results.items() if name not in _NOT_TABLES}
        for name, about in results["files"].items():
            tables[name] = read_csv(folder / f"{name}.csv", about["text_columns"])
        return Run(results["command"], tables, tuple(results["findings"]), tuple(results["notes"]), settings, folder)
    except FileNotFoundError as error:
        raise StoreError(f"{folder} is not a finished run: it has no {Path(error.filename).name}.") from error
    except NotADirectoryError as error:
        raise StoreError(f"{folder} is a file. Give the run's folder, such as {folder.parent}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{folder} is damaged, or is not a run folder ({error!r}).") from error

"""The life of every run: claim the folder, analyse, report, and only then replace what was there."""

import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from lumos_mi.core.errors import StoreError, counted, differences, require_local
from lumos_mi.core.files import PathLike, digest, plain, read_record, write_csv, write_json, write_text
from lumos_mi.core.progress import notify
from lumos_mi.core.settings import Overwriting
from lumos_mi.core.version import COMPUTED_AS, VERSION, versions
from lumos_mi.facts.factset import FactSet
from lumos_mi.prompts.rows import format_change
from lumos_mi.runs.folder import PARTS, RunFolder, top_of
from lumos_mi.runs.page import render
from lumos_mi.runs.report import PAGE, RESULTS, SETTINGS, SKIPPED, report_of
from lumos_mi.runs.run import Run, read_run, results_of
from lumos_mi.runs.tables import Tables
from lumos_mi.views.figure import save, settled

if TYPE_CHECKING:
    from lumos_mi.models.model import Model

_REQUEST, _TABLES = "unfinished-request.json", "unfinished-tables.json"


class Analysis(NamedTuple):
    """What an experiment's steps give. `more` joins the saved settings."""

    tables: Tables
    notes: Sequence[str] = ()
    more: dict[str, Any] | None = None


@contextmanager
def start(
    out: PathLike | None,
    request: dict[str, Any],
    settings: Overwriting,
    inputs: Sequence[object] = (),
    *,
    is_first: bool = True,
) -> Iterator["Work"]:
    """Hold the folder `out`, if there is one. Of `inputs`, paths and the files of facts are never replaced.

    Where several processes train together, only the first holds and checks the folder.
    """
    for given in inputs:
        require_local(**{f"an input of {request['command']}": given})
    folder = None if out is None else RunFolder(out)
    with folder.locked() if folder and is_first else nullcontext():
        yield Work(folder, request, settings, inputs, is_first)


def saved_request(folder: Path) -> dict[str, Any]:
    """The request of the folder's run, or else of one that was begun there."""
    return (held := RunFolder(folder)).request() or read_record(held.private / _REQUEST)


class Work:
    """A run under way. `request` says what was asked for, and grows as the model and the prompt become known.

    Attributes:
        skipped: The place and the problem of each row of the input that was left out.
        is_overwriting: Whether the run has begun anew with `overwrite`, and so must use no parts of an earlier one.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        request: dict[str, Any],
        settings: Overwriting,
        inputs: Sequence[object],
        is_first: bool,
    ) -> None:
        self.request, self.path = request, folder.path if folder else None
        self._folder, self._settings, self._is_first = folder, settings, is_first
        self._report, self._started, self._has_begun = report_of(request["command"]), time.monotonic(), False
        sets = [given for given in inputs if isinstance(given, FactSet)]
        self.skipped = [row for facts in sets for row in facts.skipped]
        inputs = [*inputs, *(file for facts in sets for file in facts.files)]
        self._inputs: set[str] = set()
        self.is_overwriting = False
        self._model: Model | None = None
        if folder is None or not is_first:
            return
        folder.finish_commit()
        paths = (Path(os.path.realpath(Path(p).expanduser())) for p in inputs if isinstance(p, str | os.PathLike))
        inside = (path for path in paths if path.is_relative_to(folder.path.resolve()) and path.exists())
        self._inputs = {top_of(path.relative_to(folder.path.resolve()).as_posix()) for path in inside}
        if needed := self._inputs & set(self._report.names):
            raise StoreError(
                f"This run reads {folder.path / min(needed)}, and would replace it. Choose another folder."
            )
        folder.require_ours([*self._report.names, *([f"{SKIPPED}.csv"] if self.skipped else [])], folder.made())
        self.record()

    def record(self, **more: Any) -> None:
        """Add to the request, and refuse a folder that holds another. Only what is known so far is compared."""
        self.request |= more
        if self._folder is None or not self._is_first or self._settings.overwrite:
            return
        for old in (self._folder.request(), read_record(self._folder.private / _REQUEST)):
            if old and (changed := self._changes(old)):
                raise StoreError(
                    f"{self.path} holds a different run ({changed}). Choose another folder, or pass overwrite=True "
                    "(--overwrite) to replace it."
                )

    def use(self, model: "Model", **more: Any) -> None:
        """Record the model, and `more`. If it is in half precision, the run will measure and report the error."""
        self._model = model
        model.forget_rows()
        self.record(model=model.describe(), **more)

    def _changes(self, old: dict[str, Any]) -> str:
        old = old | {"settings": plain(self._settings.saved_defaults()) | old.get("settings", {})}
        new = plain(self.request)
        # A model is known by its fingerprints. Its name may be a path, which changes when a folder is moved.
        new.get("model", {}).pop("name", None)
        if "wiring" not in old.get("model", {}):
            new.get("model", {}).pop("wiring", None)
        return format_change(old, new) or differences(old, new)

    def begin(self) -> None:
        """Note the request before long work, so that only the same request resumes it. Another's leftovers go."""
        if self._folder is not None and self._is_first and not self._has_begun:
            record = self._folder.private / _REQUEST
            if not (old := read_record(record)) or self._changes(old):
                self._folder.discard_unfinished()
                self.is_overwriting = self._settings.overwrite
            write_json(record, self.request)
            self._has_begun = True

    @property
    def stage(self) -> Path:
        """Where to write products, such as a trained model. The same request finds them there again after a failure."""
        assert self._folder is not None
        self.begin()
        return self._folder.stage

    @property
    def parts(self) -> Path | None:
        """Where to keep finished pieces of work. Each must be named by a hash of all that decides it."""
        return self.path and self.path / PARTS

    @property
    def has_user_hooks(self) -> bool:
        """On any model of the request. There is no telling what one did last time, so nothing is reused."""
        return any(isinstance(part, dict) and part.get("user_hooks") for part in self.request.values())

    def latest(self, product: str) -> Path:
        """A product as this run has made it, or else as the folder's old run did."""
        assert self._folder is not None
        return staged if (staged := self._folder.stage / product).exists() else self._folder.path / product

    def finish(self, analyse: Callable[[], Analysis], *, depends_on: object = None, keep: Collection[str] = ()) -> Run:
        """Analyse, report and commit. If reporting fails, the same request starts again from the finished tables.

        Args:
            depends_on: Whatever else decides the tables, beside the request.
            keep: The old run's products that stay part of this one, unless it has made them anew.
        """
        if (folder := self._folder) is None:
            return self._worded(self._analysed(analyse))
        key, record = digest([VERSION, COMPUTED_AS, self.request, self.skipped, depends_on]), folder.private / _TABLES
        if (saved := read_record(record)).get("key") == key and not self.has_user_hooks:
            notify(f"The tables in {folder.path} were finished before, so only the report is made.")
            run = read_run(saved["results"], folder.stage)
            empty = {name: pd.DataFrame(columns=columns) for name, columns in saved["empty"].items()}
            run = replace(run, tables=run.tables | empty, path=folder.path)
        else:
            self._keep_tables(run := self._analysed(analyse), key, record)
        try:
            run = self._write_report(self._worded(run))
            old = folder.request().get("command", run.command)
            folder.commit(keep, self._inputs | set(report_of(old).products if old != run.command else ()))
        except Exception as error:
            error.add_note(f"The analysis is kept in {folder.private}. The same command will only make the report.")
            raise
        return run

    def _analysed(self, analyse: Callable[[], Analysis]) -> Run:
        tables, notes, more = analyse()
        if self.skipped:
            tables = tables | {SKIPPED: pd.DataFrame(self.skipped, columns=["place", "problem"])}
            notes = [*notes, f"Left out {counted(len(self.skipped), 'row')} of the input, as {SKIPPED}.csv lists."]
        if self._model is not None and (error := self._model.rounding_error()):
            notes, more = [*notes, str(error)], (more or {}) | {"rounding_error": error._asdict()}
        settings = {"request": plain(self.request), "versions": versions()}
        settings["finished"] = datetime.now(UTC).isoformat(timespec="seconds")
        settings |= {"seconds": round(time.monotonic() - self._started, 1), **(more or {})}
        return Run(self.request["command"], tables, (), tuple(notes), settings, self.path)

    def _worded(self, run: Run) -> Run:
        return replace(run, findings=tuple(self._report.findings(run.tables, run.settings)))

    def _keep_tables(self, run: Run, key: str, record: Path) -> None:
        stage, results = self.stage, results_of(run)
        record.unlink(missing_ok=True)
        shutil.rmtree(stage / "figures", ignore_errors=True)
        for name in (*self._report.per_row, SKIPPED):
            (stage / f"{name}.csv").unlink(missing_ok=True)
        for name in results["files"]:
            write_csv(stage / f"{name}.csv", run.tables[name])
        write_json(stage / SETTINGS, run.settings)
        empty = {name: list(table.columns) for name, table in run.tables.items() if table.empty}
        write_json(record, {"key": key, "results": results, "empty": empty})

    def _write_report(self, run: Run) -> Run:
        figures = {name: settled(figure) for name, figure in run.figures().items()}
        page = self._report.page(run.tables, figures, run.settings)
        write_text(self.stage / PAGE, render(page, run.findings, run.notes, run.settings))
        for name, figure in figures.items():
            save(figure, self.stage / "figures" / name)
        write_json(self.stage / RESULTS, results_of(run))
        return run

"""The life of every run: claim the folder, analyse, report, and only then replace what was there."""

import gc
import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from uuid import uuid4

import pandas as pd

from lumos_mi.core.calls import call_of
from lumos_mi.core.claims import Claims
from lumos_mi.core.errors import LumosError, StoreError, counted, differences, require_local
from lumos_mi.core.files import PathLike, atomic, digest, plain, read_record, write_csv, write_json
from lumos_mi.core.progress import notify, track
from lumos_mi.core.settings import Arguments, Given, Settings, takes
from lumos_mi.core.version import COMPUTED_AS, VERSION, versions
from lumos_mi.facts.factset import FactSet
from lumos_mi.probes.placement import fitting_on
from lumos_mi.prompts.rows import format_change
from lumos_mi.runs.folder import PARTS, RunFolder, top_of
from lumos_mi.runs.index import refresh_above
from lumos_mi.runs.migrations import upgraded_request
from lumos_mi.runs.notes import describe_facts
from lumos_mi.runs.registry import report_of
from lumos_mi.runs.report import CLAIMS, RESULTS, SETTINGS, SHARED_ROWS, SKIPPED, Report, RunType
from lumos_mi.runs.run import Run, read_run, results_of, table_of
from lumos_mi.runs.words import Tables

if TYPE_CHECKING:
    from lumos_mi.models.model import Model

_REQUEST, _TABLES = "unfinished-request.json", "unfinished-tables.json"
Item = TypeVar("Item")


class Analysis(NamedTuple):
    """What an experiment's steps give. `more` joins the saved settings."""

    tables: Tables
    notes: Sequence[str] = ()
    more: dict[str, Any] | None = None


Steps = Callable[[], Analysis]


def experiment(
    kind: Callable[Arguments, Given], report: Report[RunType]
) -> Callable[[Callable[[Given, "Work"], Steps | Run]], Callable[Arguments, RunType]]:
    """Make the public function of an experiment, whose arguments are those of `kind`.

    The decorated function checks its input, opens the work, and returns the steps that are still to run. Those are
    skipped if the folder has their tables already.
    """

    def decorate(prepare: Callable[[Given, Work], Steps | Run]) -> Callable[Arguments, RunType]:
        @wraps(prepare)
        def run(settings: Given) -> RunType:
            with Work(prepare.__module__.split(".")[2], settings, prepare.__name__) as work:
                steps = prepare(settings, work)
                return cast(RunType, steps if isinstance(steps, Run) else work.finish(steps))

        run.__annotations__ = {"return": report.result}
        del run.__wrapped__
        return takes(kind)(run)

    return decorate


def saved_request(folder: Path) -> dict[str, Any]:
    """The request of the folder's run, or else of one that was begun there."""
    return (held := RunFolder(folder)).request() or read_record(held.private / _REQUEST)


def _fingerprint(value: object) -> str:
    """What has none, such as a user's function, gets one that never comes again. That switches reuse off."""
    try:
        return digest(value)
    except TypeError:
        return uuid4().hex


class Work(ExitStack):
    """A run under way. `request` says what was asked for, and grows as the model and the prompt become known.

    Attributes:
        claims: Every test that the steps make goes through this.
        skipped: The place and the problem of each row of the input that was left out.
        keep: The old run's products that stay part of this one, unless it makes them anew.
    """

    def __init__(self, command: str, settings: Settings, function: str = "") -> None:
        super().__init__()
        options = settings.chosen()
        self.request: dict[str, Any] = {"command": command, "settings": settings.saved()}
        self.claims = Claims(options.get("seed") or 0)
        self.skipped: list[Any] = []
        self.keep: Collection[str] = ()
        self._call = call_of(function or command, settings.given())
        self._settings, self._overwrites = settings, options.pop("overwrite", False)
        self._report, self._started = report_of(command), time.monotonic()
        self._folder: RunFolder | None = None
        self._model: Model | None = None
        self._inputs: set[str] = set()
        self._is_first, self._has_begun, self._is_afresh = True, False, False
        # Fingerprints of all that decides the tables beside the request, and of the parts that are done.
        self._read, self._done = [_fingerprint(options)], list[str]()

    def open(self, out: PathLike | None, *inputs: object, is_first: bool = True, **request: Any) -> None:
        """Hold the folder `out`, if there is one. Of `inputs`, paths and the files of facts are never replaced.

        Where several processes train together, only the first holds and checks the folder.
        """
        for facts in [given for given in inputs if isinstance(given, FactSet)]:
            self.request["facts"], inputs = describe_facts(facts), (*inputs, *facts.files)
            self.skipped += facts.skipped
            self.read([self.request["facts"], facts.decimal])
        for given in inputs:
            require_local(**{f"an input of {self.request['command']}": given})
        self.request |= request
        self._folder, self._is_first = None if out is None else RunFolder(out), is_first
        if (folder := self._folder) is None or not is_first:
            return
        self.enter_context(folder.locked())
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

    def read(self, value: object) -> None:
        """Note an input that may change under the same request, such as a corpus."""
        self._read.append(_fingerprint(value))

    def record(self, **more: Any) -> None:
        """Add to the request, and refuse a folder that holds another. Only what is known so far is compared."""
        self.request |= more
        if self._folder is None or not self._is_first or self._overwrites:
            return
        for old in (self._folder.request(), read_record(self._folder.private / _REQUEST)):
            if old and (changed := self._changes(old)):
                raise StoreError(
                    f"{self.path} holds a different run ({changed}). Choose another folder, or pass overwrite=True "
                    "(--overwrite) to replace it."
                )

    def load(self, given: Any, role: str = "model") -> "Model":
        """A studied model, recorded. If it is in half precision, the run will measure and report the error."""
        from lumos_mi.models.loading.load import as_model

        self._model = model = as_model(given)
        model.require_shared_edits()
        model.forget_rows()
        self.request[role] = model.describe()
        return model

    def unload(self) -> None:
        """Let go of the model, so that another has its memory."""
        self._model = None
        gc.collect()

    def _changes(self, old: dict[str, Any]) -> str:
        new = plain(self.request)
        old = upgraded_request(old, plain(self._settings.saved_defaults()), new.get("model", {}))
        # A model is known by its fingerprints. Its name may be a path, which changes when a folder is moved.
        for role in ("model", "before"):
            new.get(role, {}).pop("name", None)
        return format_change(old, new) or differences(old, new)

    def _begin(self) -> None:
        """Note the request before long work, so that only the same request resumes it. Another's leftovers go."""
        if self._folder is not None and self._is_first and not self._has_begun:
            record = self._folder.private / _REQUEST
            if not (old := read_record(record)) or self._changes(old):
                self._folder.discard_unfinished()
                self._is_afresh = self._overwrites
            write_json(record, self.request)
            self._has_begun = True

    @property
    def path(self) -> Path | None:
        return self._folder.path if self._folder else None

    @property
    def stage(self) -> Path:
        """Where to write products, such as a trained model. The same request finds them there again after a failure."""
        assert self._folder is not None
        self._begin()
        return self._folder.stage

    @property
    def parts(self) -> Path | None:
        """Where to keep finished pieces of work. Each must be named by a hash of all that decides it."""
        return self.path and self.path / PARTS

    @property
    def _may_reuse(self) -> bool:
        """There is no telling what a user's hook did last time."""
        return not any(isinstance(part, dict) and part.get("user_hooks") for part in self.request.values())

    def latest(self, product: str) -> Path:
        """A product as this run has made it, or else as the folder's old run did."""
        assert self._folder is not None
        return staged if (staged := self._folder.stage / product).exists() else self._folder.path / product

    def in_parts(
        self, label: str, items: Sequence[Item], size: int, compute: Callable[[Sequence[Item]], list[Any]]
    ) -> list[Any]:
        """What `compute` makes of each `size` items, end to end, as plain data. The same request resumes it.

        Each part is saved under a hash of the whole request, its items, and the results of the run's earlier calls.
        """
        self._begin()
        # One score shows a change of the model that its description does not.
        check = float(self._model.score("One, two,", "three")) if self._model else 0.0
        key, folder, found = digest([COMPUTED_AS, self.request, self._done, label]), self.parts, []
        starts = range(0, len(items), size)
        for first in track(starts, label, unit="part") if len(starts) > 1 else starts:
            some = items[first : first + size]
            path = folder / f"{digest([key, some])}.json" if folder and self._may_reuse else None
            part = read_record(path) if path and not self._is_afresh else {}
            if not math.isclose(part.get("check", math.nan), check, rel_tol=1e-3):
                part = {"check": check, "found": compute(some)}
                if path:
                    write_json(path, part)
            found += part["found"]
        self._done.append(digest(found))
        return found

    def tables_of(self, label: str, compute: Callable[[], Tables]) -> Tables:
        """One step's tables, which the same request resumes."""
        (found,) = self.in_parts(label, [label], 1, lambda _: [plain(compute())])
        return {name: table_of(rows) for name, rows in found.items()}

    def finish(self, steps: Steps) -> Run:
        """Analyse, report and commit. If reporting fails, the same request starts again from the finished tables."""
        self.record()
        if (folder := self._folder) is None:
            return self._worded(self._analysed(steps))
        key, record = digest([VERSION, COMPUTED_AS, self.request, self.skipped, self._read]), folder.private / _TABLES
        if (saved := read_record(record)).get("key") == key and self._may_reuse:
            notify(f"The tables in {folder.path} were finished before, so only the report is made.")
            run = read_run(saved["results"], folder.stage)
            empty = {name: pd.DataFrame(columns=columns) for name, columns in saved["empty"].items()}
            run = replace(run, tables=run.tables | empty, path=folder.path)
        else:
            self._keep_tables(run := self._analysed(steps), key, record)
        try:
            run = self._write_report(self._worded(run))
            old = folder.request().get("command", run.command)
            folder.commit(self.keep, self._inputs | set(report_of(old).products if old != run.command else ()))
        except Exception as error:
            error.add_note(f"The analysis is kept in {folder.private}. The same command will only make the report.")
            raise
        # The run is whole, so a fault in its neighbours is no fault of this call.
        with suppress(OSError, LumosError):
            refresh_above(folder.path)
        return run

    def _analysed(self, steps: Steps) -> Run:
        with fitting_on(self._model and self._model.device):
            tables, notes, more = steps()
        undeclared = tables.keys() - self._report.headings.keys()
        assert not (undeclared and self._report.tables), f"The report declares no table {undeclared}."
        tables = tables | {CLAIMS: self.claims.to_frame()}
        if self.skipped:
            tables[SKIPPED] = pd.DataFrame(self.skipped, columns=["place", "problem"])
            notes = [*notes, f"Left out {counted(len(self.skipped), 'row')} of the input, as {SKIPPED}.csv lists."]
        if self._model is not None and (error := self._model.rounding_error()):
            notes, more = [*notes, str(error)], (more or {}) | {"rounding_error": error._asdict()}
        settings = {"request": plain(self.request), "call": self._call, "versions": versions()}
        settings["finished"] = datetime.now(UTC).isoformat(timespec="seconds")
        settings |= {"seconds": round(time.monotonic() - self._started, 1), **(more or {})}
        return self._report.result(self.request["command"], tables, (), tuple(notes), settings, self.path)

    def _worded(self, run: Run) -> Run:
        return replace(run, findings=tuple(self._report.findings(run.results)))

    def _keep_tables(self, run: Run, key: str, record: Path) -> None:
        stage, results = self.stage, results_of(run)
        record.unlink(missing_ok=True)
        shutil.rmtree(stage / "figures", ignore_errors=True)
        for name in (*self._report.rows, *SHARED_ROWS):
            (stage / f"{name}.csv").unlink(missing_ok=True)
        for name in results["files"]:
            write_csv(stage / f"{name}.csv", run.tables[name])
        write_json(stage / SETTINGS, run.settings)
        empty = {name: list(table.columns) for name, table in run.tables.items() if table.empty}
        write_json(record, {"key": key, "results": results, "empty": empty})

    def _write_report(self, run: Run) -> Run:
        for name, content in self._report.files(run.results, run.findings, run.notes).items():
            with atomic(self.stage / name) as temporary:
                temporary.write_bytes(content)
        write_json(self.stage / RESULTS, results_of(run))
        return run

"""Running a sweep's cells. Each is a process of its own, so a crash costs one cell and its memory is given back."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from lumos_mi.core.errors import InputError
from lumos_mi.core.executor import run_tasks
from lumos_mi.core.files import digest, file_digest, read_record, write_csv, write_json
from lumos_mi.core.progress import notify
from lumos_mi.experiments.sweep.sharing import Share, a_free_share, shares
from lumos_mi.facts.counts import counts_file
from lumos_mi.facts.published import companions
from lumos_mi.facts.sources import fact_files
from lumos_mi.runs.report import RESULTS

SUMMARY = "sweep.csv"
FINISHED, SKIPPED, FAILED, WAITING = "finished", "skipped", "failed", "waiting"
_INPUT_FLAGS = ("--model", "--facts", "--counts", "--templates", "--seen", "--unseen", "--attributes", "--aliases")
_RECORD, _LOG = "cell.json", "cell.log"


class Cell(NamedTuple):
    """`arguments` are the command and its flags, but for --out. `inputs` has hashes of the files they name."""

    folder: Path
    arguments: Sequence[str]
    inputs: dict[str, str]

    @property
    def record(self) -> dict[str, Any]:
        return {"arguments": list(self.arguments), "inputs": self.inputs}

    def is_finished(self) -> bool:
        return read_record(self.folder / _RECORD) == self.record and (self.folder / RESULTS).exists()


class _Launch(NamedTuple):
    directory: Path
    shares: list[Share]
    locks: Path
    overwrite: bool


def _inputs(arguments: Sequence[str], hashed: Callable[[Path], str]) -> dict[str, str]:
    """For each flag that names an input, a hash of the contents of every file that the cell will read for it."""
    found = {}
    for flag, _, value in (argument.partition("=") for argument in arguments):
        if flag not in _INPUT_FLAGS:
            continue
        with suppress(OSError, RuntimeError, InputError):
            path = Path(value).expanduser()
            if flag == "--model":
                files = [file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}"]
            elif flag == "--counts":
                files = [counts_file(path)]
            else:
                files = [read for file in fact_files(path) for read in (file, *companions(file))]
            if hashes := [(os.path.relpath(file, path), hashed(file)) for file in sorted(set(files)) if file.is_file()]:
                found[value] = digest(hashes)
    return found


def _run(launch: _Launch, cell: Cell) -> tuple[str, float, str]:
    """The cell's status, its seconds, and what went wrong."""
    started, log = time.monotonic(), cell.folder / _LOG
    command = [sys.executable, "-m", "lumos_mi", *cell.arguments, f"--out={cell.folder}"]
    command += ["--overwrite"] if launch.overwrite else []
    sharing = a_free_share(launch.shares, launch.locks) if launch.shares else nullcontext(Share())
    try:
        cell.folder.mkdir(parents=True, exist_ok=True)
        with sharing as share, log.open("wb") as output:
            environment = os.environ | share
            code = subprocess.call(
                command, cwd=launch.directory, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        if code == 0:
            write_json(cell.folder / _RECORD, cell.record)
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        code, last = 1, str(error)
    problem = f"Killed by signal {-code}, perhaps for lack of memory." if code < 0 else last if code else ""
    return FAILED if code else FINISHED, round(time.monotonic() - started, 1), problem


def run_cells(
    out: Path, commands: Mapping[str, Sequence[str]], *, workers: int, scheduler: str | None, overwrite: bool
) -> pd.DataFrame:
    """Run the cells that are not finished. Their statuses are returned, and kept up to date in sweep.csv."""
    hashed = cache(file_digest)
    cells = [Cell(out.absolute() / name, given, _inputs(given, hashed)) for name, given in commands.items()]
    rows = {cell.folder.name: (SKIPPED if cell.is_finished() else WAITING, 0.0, "") for cell in cells}
    waiting = [cell for cell in cells if rows[cell.folder.name][0] == WAITING]

    def summary() -> pd.DataFrame:
        table = pd.DataFrame(
            [(name, *row) for name, row in rows.items()], columns=["cell", "status", "seconds", "problem"]
        )
        write_csv(out / SUMMARY, table)
        return table

    table = summary()
    notify(f"{len(waiting)} of {len(cells)} cells to run. Each writes {_LOG} in its folder, under {out}.")
    at_once = min(workers, len(waiting)) if scheduler is None else 0
    names_a_gpu = any(argument.startswith("--device=cuda:") for cell in waiting for argument in cell.arguments)
    locks = tempfile.TemporaryDirectory(prefix="lumos_mi-")
    divided = shares(at_once, divide_gpus=not names_a_gpu) if at_once > 1 else []
    launch = _Launch(Path.cwd(), divided, Path(locks.name), overwrite)
    with locks, closing(run_tasks(_run, launch, waiting, workers=workers, scheduler=scheduler)) as results:
        for cell, (status, seconds, problem) in results:
            rows[cell.folder.name] = status, seconds, problem
            table = summary()
            notify(f"{cell.folder.name}: {status} after {seconds:.0f} s. {problem}".strip())
    return table

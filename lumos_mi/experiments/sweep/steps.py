"""Running a sweep's cells. Each is a process of its own, so a crash costs one cell and its memory is given back."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import loky
import pandas as pd
from filelock import FileLock, Timeout

from lumos_mi.core.credentials import redacted
from lumos_mi.core.executor import run_tasks
from lumos_mi.core.files import digest, read_record, write_csv, write_json
from lumos_mi.core.progress import notify, track
from lumos_mi.core.version import COMPUTED_AS
from lumos_mi.experiments.sweep.file import lasting, shown
from lumos_mi.experiments.sweep.inputs import Inputs, hub_commits
from lumos_mi.runs.folder import RunFolder
from lumos_mi.runs.report import RESULTS

# torch and numpy follow the last two, which clusters often set, in preference to the first.
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_GPUS = "CUDA_VISIBLE_DEVICES"

Share = dict[str, str]
SUMMARY = "sweep.csv"
FINISHED, SKIPPED, FAILED, WAITING = "finished", "skipped", "failed", "waiting"
_RECORD, _LOG = "cell.json", "cell.log"


def shares(workers: int, *, divide_gpus: bool) -> list[Share]:
    """Each worker's environment variables. A lower number of threads that is already set stays."""
    given = (int(value) for name in _THREADS if (value := os.environ.get(name, "")).isdecimal())
    threads = dict.fromkeys(_THREADS, str(max(1, min([loky.cpu_count() // workers, *given]))))
    if not divide_gpus or len(gpus := _gpus()) < 2:
        return [threads] * workers
    return [threads | {_GPUS: ",".join(gpus[worker % len(gpus) :: workers])} for worker in range(workers)]


def _gpus() -> list[str]:
    import torch

    present = torch.cuda.device_count()
    return os.environ[_GPUS].split(",")[:present] if _GPUS in os.environ else list(map(str, range(present)))


@contextmanager
def a_free_share(among: list[Share], locks: Path) -> Iterator[Share]:
    """Hold the first share that no running cell has. There are as many as there are workers."""
    with ExitStack() as held:
        for number in count():
            with suppress(Timeout):
                held.enter_context(FileLock(locks / f"{number}.lock", timeout=0))
                break
        yield among[number % len(among)]


@dataclass(frozen=True)
class Cell:
    """`arguments` are the command and its flags, but for --out. `inputs` has hashes of what they name."""

    folder: Path
    arguments: Sequence[str] = field(repr=False)
    inputs: dict[str, str]

    def record(self) -> dict[str, Any]:
        """`request` shows whether another run has taken the folder since."""
        return {
            "arguments": list(map(shown, self.arguments)),
            "key": digest([COMPUTED_AS, list(map(lasting, self.arguments))]),
            "inputs": self.inputs,
            "request": digest(RunFolder(self.folder).request()),
            "hub": hub_commits(self.arguments),
        }

    def is_finished(self, *, overwrite: bool) -> bool:
        old, new = read_record(self.folder / _RECORD), self.record()
        # A model that was deleted from the cache, or that only a cluster's workers have, has not changed.
        then, now = old.pop("hub", {}), new.pop("hub")
        has_moved = any(then.get(name, commit) != commit for name, commit in now.items())
        # An endpoint's model has no fingerprint. Without overwrite, the run would only read its saved replies again.
        is_doubted = overwrite and any(argument.startswith("--endpoint=") for argument in self.arguments)
        return old == new and not has_moved and not is_doubted and (self.folder / RESULTS).exists()


class _Launch(NamedTuple):
    directory: Path
    shares: list[Share]
    locks: Path
    overwrite: bool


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
            write_json(cell.folder / _RECORD, cell.record())
        last = redacted(log.read_text(errors="replace").strip().rpartition("\n")[2])
    except OSError as error:
        code, last = 1, str(error)
    problem = f"Killed by signal {-code}, perhaps for lack of memory." if code < 0 else last if code else ""
    return FAILED if code else FINISHED, round(time.monotonic() - started, 1), problem


def run_cells(
    out: Path, commands: Mapping[str, Sequence[str]], *, workers: int, scheduler: str | None, overwrite: bool
) -> pd.DataFrame:
    """Run the cells that are not finished. Their statuses are returned, and kept up to date in sweep.csv."""
    inputs, planned = Inputs(out), track(commands.items(), "Reading the inputs", unit="cell")
    cells = [Cell(out.absolute() / name, given, inputs.of(given)) for name, given in planned]
    rows = {
        cell.folder.name: (SKIPPED if cell.is_finished(overwrite=overwrite) else WAITING, 0.0, "") for cell in cells
    }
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

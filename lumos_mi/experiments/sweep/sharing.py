"""Giving each of the cells that run at once on this machine its own share of the cores and the GPUs."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import loky
from filelock import FileLock, Timeout

# torch and numpy follow the last two, which clusters often set, in preference to the first.
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_GPUS = "CUDA_VISIBLE_DEVICES"

Share = dict[str, str]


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

"""Running independent tasks: in this process, on the local cores, or on a Dask cluster."""

import signal
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from typing import Any, TypeVar

from lumos_mi.core.credentials import addresses, is_url
from lumos_mi.core.errors import InputError, LumosError

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_WORKERS = 1024
_RESUME = "With a run folder, finished work is kept: run the same command again to go on."


def run_tasks(
    work: Callable[[Shared, Task], Result],
    shared: Shared,
    tasks: Sequence[Task],
    *,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Generator[tuple[Task, Result], None, None]:
    """Each task with its result, as they finish. A task may run twice, so it must be idempotent.

    Close the generator to stop the workers early.
    """
    # loky counts the cores that a container allows, and needs no `if __name__ == "__main__"` in users' scripts.
    import loky

    count = min(workers or loky.cpu_count(), len(tasks))
    if scheduler is not None and tasks:
        yield from _on_dask(work, shared, tasks, scheduler)
    elif count <= 1:
        yield from ((task, work(shared, task)) for task in tasks)
    else:
        pool = loky.ProcessPoolExecutor(count, initializer=_ignore_interrupts)
        try:
            _start_workers(pool)
            pending = {pool.submit(work, shared, task): task for task in tasks}
            for future in as_completed(pending):
                yield pending.pop(future), future.result()
        except BrokenExecutor as error:
            raise LumosError(f"A worker process died, perhaps for lack of memory. {_RESUME}") from error
        finally:
            pool.shutdown(kill_workers=True)


def _ignore_interrupts() -> None:
    """Ctrl-C reaches the whole process group, and the parent alone should answer it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _start_workers(pool: Any) -> None:
    """They inherit an ignored Ctrl-C, which covers the time before their initializer runs."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is not None and threading.current_thread() is threading.main_thread():
        try:
            _ignore_interrupts()
            pool.submit(int)
        finally:
            signal.signal(signal.SIGINT, handler)


def _same(value: Any) -> Any:
    return value


def _on_dask(
    work: Callable[[Shared, Task], Result], shared: Shared, tasks: Sequence[Task], address: str
) -> Generator[tuple[Task, Result], None, None]:
    # Dask has no use for them, and would log the address as it is.
    if any(
        link.user or link.query or link.has_bad_port
        for link in addresses(address if is_url(address) else f"tcp://{address}")
    ):
        raise InputError(
            "A Dask scheduler's address is a host and a port, such as tcp://10.0.0.5:8786, with no password or token. "
            "Dask takes its TLS certificates from its own configuration."
        )
    try:
        import distributed
    except ImportError as error:
        raise InputError('A scheduler needs Dask. Install it with: pip install "lumos-mi[cluster]"') from error
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Could not reach a Dask scheduler at {address}: {error}") from error
    with client:
        # Scattered data would be lost with its worker. A task's result is made again.
        held = client.submit(_same, shared, pure=False)
        pending = {client.submit(work, held, task, pure=False): task for task in tasks}
        for future in distributed.as_completed(pending, loop=client.loop):
            try:
                result = future.result()
            except (distributed.KilledWorker, distributed.client.FutureCancelledError) as error:
                raise LumosError(f"The cluster could not finish a task ({error}). {_RESUME}") from error
            yield pending.pop(future), result
            future.release()

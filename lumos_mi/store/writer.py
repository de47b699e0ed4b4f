"""Writing a capture so that a kill, a full disk or a second writer loses nothing.

HDF5 does not survive a kill in mid-write. So each part is committed by rename, and the final name appears
only when the file is whole.
"""

import json
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lumos_mi.core.errors import StoreError, differences
from lumos_mi.core.files import atomic, digest, read_record, sole_writer, write_json
from lumos_mi.core.progress import notify, size_text, track
from lumos_mi.core.version import versions
from lumos_mi.prompts.rows import format_change
from lumos_mi.store.jobs import Job
from lumos_mi.store.layout import FORMAT, Array, storable, upgraded
from lumos_mi.store.reader import Store, parts_folder

# The mean relative error that is put down to rounding, which differs by batch, number of threads and processor.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.2
_CHANGED = "the model has changed since"
_PART_BYTES = 96 << 20
_PART_ROWS = 256
# A streamed model reads all its weights for each part, so its parts are this many times as large.
_STREAMED_PARTS = 3


def _unwired(request: dict[str, Any]) -> dict[str, Any]:
    """The wiring is compared apart, since the same weights in another state get a file of their own."""
    return request | {"model": {key: value for key, value in request["model"].items() if key != "wiring"}}


def request_id(request: dict[str, Any]) -> str:
    return digest(_unwired(request))


def rewiring(old: dict[str, Any], new: dict[str, Any]) -> str:
    """How the parts of the model's wiring that one request recorded differ in another, for a message; or ""."""
    before, after = old["model"]["wiring"], new["model"]["wiring"]
    changed = differences(before, {part: now for part, now in after.items() if part in before})
    return changed and f"{_CHANGED}: {changed}"


def drift(job: Job, items: Iterable[int], stored: Callable[[Array, slice], np.ndarray]) -> str:
    """Compute some items again, and say where they differ from what is stored; or ""."""
    for item in sorted(set(items)):
        fresh, rows = job.compute(range(item, item + 1), replies=False), slice(*job.starts[item : item + 2])
        for array in (array for array in job.arrays if array.name in fresh):
            old, new = (np.nan_to_num(values.astype(float)) for values in (stored(array, rows), fresh[array.name]))
            error = np.linalg.norm(new - old, axis=-1) / np.maximum(np.linalg.norm(old, axis=-1), 1e-6)
            if not error.mean() <= (_TOLERANCE if job.is_precise else _HALF_TOLERANCE):
                return f"{_CHANGED}: {array.name} of row {rows.start} now differs by {error.mean():.1%}"
    return ""


class StaleError(StoreError):
    """The path holds this same request, made before the model was altered."""


def write_store(job: Job, request: dict[str, Any], path: Path, *, overwrite: bool) -> Store:
    """Reuse the file if it answers this request and is not to be replaced; otherwise resume or start the work."""
    if path.exists() and not overwrite:
        store = _reused(path, job, request)
        notify(f"Reusing {path}, which holds this same capture.")
        return store
    folder = parts_folder(path)
    with _sole_writer(folder, path):
        if path.exists() and not overwrite:
            return _reused(path, job, request)
        parts = _claim(folder, job, request, overwrite)
        size = sum(array.size for array in job.arrays)
        todo = [file for file in parts if not _is_whole(file)]
        done = f" Resuming: {len(parts) - len(todo)} of {len(parts)} parts are done." if len(todo) < len(parts) else ""
        notify(f"Capturing {request['rows']} rows to {path}: {size_text(size)}, twice that while writing.{done}")
        _require_space(folder, size + size * len(todo) // len(parts))
        _write_parts(job, {file: parts[file] for file in todo})
        with atomic(path, scratch=folder) as temporary:
            _assemble(job, request, parts, temporary)
        _clear(folder)
    return Store(path)


def _write_parts(job: Job, parts: dict[Path, range]) -> None:
    """Each is written while the next is computed."""

    def write(file: Path, arrays: dict[str, Any]) -> None:
        with atomic(file) as temporary, temporary.open("wb") as handle:
            np.savez(handle, **arrays)

    with ThreadPoolExecutor(1) as writer:
        written = writer.submit(lambda: None)
        for file, items in track(parts.items(), "Capture", unit="part"):
            arrays = job.compute(items)
            written.result()
            written = writer.submit(write, file, arrays)
        written.result()


def is_rewired(path: Path, request: dict[str, Any]) -> bool:
    """Whether the file was captured from these weights in another state."""
    with suppress(StoreError), Store(path) as store:
        return bool(rewiring(store.meta, request))
    return False


def require_writable(path: Path) -> None:
    """Fail now, before a model loads, if a capture to this path could never be written."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder. Give the name of a file, such as {path / 'capture.h5'}.")
    if path.exists() and _is_someone_elses(path):
        raise StoreError(
            f"{path} is not an activation file, and a capture never replaces a file of yours. Choose another path."
        )
    if not path.exists():
        with _sole_writer(parts_folder(path), path):
            pass


def _is_someone_elses(path: Path) -> bool:
    """An empty file has nothing to lose, and a damaged HDF5 file may be ours."""
    with suppress(OSError):
        if not path.stat().st_size or not h5py.is_hdf5(path):
            return bool(path.stat().st_size)
        with path.open("rb") as handle, h5py.File(handle, "r") as file:
            return bool(file.attrs.get("format") != FORMAT.header["format"])
    return False


def _reused(path: Path, job: Job, request: dict[str, Any]) -> Store:
    advice = "Choose another path, or pass overwrite=True (--overwrite) to replace it."
    try:
        store = Store(path)
    except StoreError as error:
        raise StoreError(f"{path} exists and cannot be reused. {advice} The cause: {error}") from error
    with ExitStack() as unless_reused:
        unless_reused.enter_context(store)
        if store.meta["request_id"] != request_id(request):
            changed = format_change(store.meta, request) or differences(store.meta, _unwired(request))
            raise StoreError(f"{path} holds a different capture ({changed}). {advice}")
        last = len(job.starts) - 2
        if changed := rewiring(store.meta, request) or drift(job, (0, last // 2, last), store.stored):
            raise StaleError(f"{path} holds a different capture ({changed}). {advice}")
        unless_reused.pop_all()
    return store


@contextmanager
def _sole_writer(folder: Path, path: Path) -> Iterator[None]:
    with sole_writer(folder / "lock", "capture", path):
        try:
            yield
        finally:
            if not any(folder.glob("*.npz")):
                shutil.rmtree(folder, ignore_errors=True)


def _cuts(job: Job) -> list[range]:
    """Parts depend only on the request and on streaming, so a resumed capture repeats the same batches."""
    scale = _STREAMED_PARTS if job.is_streamed else 1
    row_bytes = sum(array.size for array in job.arrays) / job.starts[-1]
    items = len(job.starts) - 1
    edges = [0]
    while edges[-1] < items:
        fitting = np.searchsorted(job.starts, job.starts[edges[-1]] + scale * _PART_BYTES / row_bytes, "right") - 1
        edges.append(int(np.clip(fitting, edges[-1] + 1, edges[-1] + scale * _PART_ROWS)))
    return [range(start, stop) for start, stop in pairwise(edges)]


def _claim(folder: Path, job: Job, request: dict[str, Any], overwrite: bool) -> dict[Path, range]:
    """Each part's file and items. With `overwrite`, only parts that were themselves made with it are kept."""
    record, name = folder / "request.json", request_id(request)[:16]
    old = upgraded(read_record(record))
    parts = {folder / f"{name}-{cut.start}-{cut.stop}.npz": cut for cut in _cuts(job)}
    advice = "Finish that one, choose another path, or pass overwrite=True (--overwrite) to discard it."
    is_another = any(not file.name.startswith(name) for file in folder.glob("*.npz"))
    if overwrite and (is_another or not old.get("overwrite") or _stale(job, old, request, parts)):
        _clear(folder)
    elif is_another:
        raise StoreError(
            f"{folder} holds part of a different capture ({differences(old, _unwired(request))}). {advice}"
        )
    elif not overwrite and (changed := _stale(job, old, request, parts)):
        raise StaleError(f"{folder} holds part of a different capture ({changed}). {advice}")
    for leftover in folder.glob(".*.tmp"):
        leftover.unlink()
    write_json(record, request | {"overwrite": overwrite})
    return parts


def _stale(job: Job, old: dict[str, Any], request: dict[str, Any], parts: dict[Path, range]) -> str:
    """Why the finished parts cannot be resumed from; or "". The first item of the first and the last is checked."""
    done = {job.starts[items.start]: (file, items) for file, items in parts.items() if _is_whole(file)}

    def stored(array: Array, rows: slice) -> np.ndarray:
        with np.load(done[rows.start][0]) as saved:
            return saved[array.name][array.of_rows(slice(rows.stop - rows.start))]

    firsts = [items.start for _, items in done.values()]
    return (rewiring(old, request) or drift(job, (firsts[0], firsts[-1]), stored)) if done else ""


def _clear(folder: Path) -> None:
    for file in folder.glob("*.npz"):
        file.unlink()


def _is_whole(part: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(part) as archive:
        return archive.testzip() is None
    return False


def _require_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise StoreError(
            f"The capture needs {size_text(needed)} more in {folder.parent}, which has {size_text(free)} free. "
            "Free some space and run it again, or capture fewer layers, or store float16."
        )


def _assemble(job: Job, request: dict[str, Any], parts: dict[Path, range], path: Path) -> None:
    # Through a Python file, a full disk is an ordinary OSError and no file lock is involved.
    with path.open("w+b") as handle, h5py.File(handle, "w", rdcc_nbytes=0) as file:
        file.attrs.update(FORMAT.header)
        file["meta"] = json.dumps(request | {"request_id": request_id(request), "versions": versions()})
        job.write_tables(file)
        datasets = {array: array.create(file, _PART_ROWS) for array in job.arrays}
        for part, items in track(parts.items(), "Writing", unit="part"):
            rows = slice(job.starts[items.start], job.starts[items.stop])
            with np.load(part) as saved:
                for array, dataset in datasets.items():
                    values = storable(saved[array.name]) if array.dtype == "str" else saved[array.name]
                    dataset[array.of_rows(rows)] = values

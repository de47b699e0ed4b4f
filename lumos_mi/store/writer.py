"""Writing a capture so that a kill, a full disk or a second writer loses nothing.

HDF5 does not survive a kill in mid-write. So each part is committed by rename, and the final name appears
only when the file is whole.
"""

import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from lumos_mi.core.errors import StoreError, differences
from lumos_mi.core.files import atomic, digest, read_record, sole_writer, write_json
from lumos_mi.core.progress import notify, size_text, track
from lumos_mi.core.version import versions
from lumos_mi.prompts.rows import format_change
from lumos_mi.store.layout import FORMAT, FORMAT_VERSION, Array, storable
from lumos_mi.store.reader import Store, parts_folder

_PART_BYTES = 96 << 20
_PART_ROWS = 256


class Job(Protocol):
    """What to compute. Its items are trials or texts, and `starts` gives each one's first row, then the end."""

    arrays: list[Array]
    starts: np.ndarray

    def compute(self, items: range) -> dict[str, np.ndarray]: ...

    def write_tables(self, file: h5py.File) -> None: ...


def write_store(job: Job, request: dict[str, Any], path: Path, *, overwrite: bool) -> Store:
    """Reuse the file if it answers this request; otherwise resume or start the work."""
    if store := _reusable(path, request, overwrite):
        notify(f"Reusing {path}, which holds this same capture.")
        return store
    folder = parts_folder(path)
    with _sole_writer(folder, path):
        if store := _reusable(path, request, overwrite):
            return store
        parts = _claim(folder, request, _cuts(job), overwrite)
        size = sum(array.size for array in job.arrays)
        todo = [file for file in parts if not _is_whole(file)]
        done = f" Resuming: {len(parts) - len(todo)} of {len(parts)} parts are done." if len(todo) < len(parts) else ""
        notify(f"Capturing {request['rows']} rows to {path}: {size_text(size)}, twice that while writing.{done}")
        _require_space(folder, size + size * len(todo) // len(parts))
        for file in track(todo, "Capture", unit="part"):
            arrays: dict[str, Any] = job.compute(parts[file])
            with atomic(file) as temporary, temporary.open("wb") as handle:
                np.savez(handle, **arrays)
        with atomic(path, scratch=folder) as temporary:
            _assemble(job, request, parts, temporary)
        _clear(folder)
    return Store(path)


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
            return bool(file.attrs.get("format") != FORMAT)
    return False


def _reusable(path: Path, request: dict[str, Any], overwrite: bool) -> Store | None:
    if not path.exists():
        return None
    advice = "Choose another path, or pass overwrite=True (--overwrite) to replace it."
    try:
        store = Store(path)
    except StoreError as error:
        if overwrite:
            return None
        raise StoreError(f"{path} exists and cannot be reused. {advice} The cause: {error}") from error
    if store.meta["request_id"] == digest(request):
        return store
    store.close()
    if not overwrite:
        changed = format_change(store.meta, request) or differences(store.meta, request)
        raise StoreError(f"{path} holds a different capture ({changed}). {advice}")
    return None


@contextmanager
def _sole_writer(folder: Path, path: Path) -> Iterator[None]:
    with sole_writer(folder / "lock", "capture", path):
        try:
            yield
        finally:
            if not any(folder.glob("*.npz")):
                shutil.rmtree(folder, ignore_errors=True)


def _cuts(job: Job) -> list[range]:
    """Parts depend on the request alone, so a resumed capture repeats the same batches."""
    row_bytes = sum(array.size for array in job.arrays) / job.starts[-1]
    items = len(job.starts) - 1
    edges = [0]
    while edges[-1] < items:
        fitting = np.searchsorted(job.starts, job.starts[edges[-1]] + _PART_BYTES / row_bytes, "right") - 1
        edges.append(int(np.clip(fitting, edges[-1] + 1, edges[-1] + _PART_ROWS)))
    return [range(start, stop) for start, stop in pairwise(edges)]


def _claim(folder: Path, request: dict[str, Any], cuts: list[range], overwrite: bool) -> dict[Path, range]:
    record, name = folder / "request.json", digest(request)[:16]
    if any(not file.name.startswith(name) for file in folder.glob("*.npz")):
        if not overwrite:
            changed = differences(read_record(record), request)
            raise StoreError(
                f"{folder} holds part of a different capture ({changed}). Finish that one, "
                "choose another path, or pass overwrite=True (--overwrite) to discard it."
            )
        _clear(folder)
    for leftover in folder.glob(".*.tmp"):
        leftover.unlink()
    write_json(record, request)
    return {folder / f"{name}-{cut.start}-{cut.stop}.npz": cut for cut in cuts}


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
        file.attrs["format"], file.attrs["format_version"] = FORMAT, FORMAT_VERSION
        file["meta"] = json.dumps(request | {"request_id": digest(request), "versions": versions()})
        job.write_tables(file)
        datasets = {array: array.create(file, _PART_ROWS) for array in job.arrays}
        for part, items in track(parts.items(), "Writing", unit="part"):
            rows = slice(job.starts[items.start], job.starts[items.stop])
            with np.load(part) as saved:
                for array, dataset in datasets.items():
                    values = storable(saved[array.name]) if array.dtype == "str" else saved[array.name]
                    dataset[(*[slice(None)] * array.row_axis, rows)] = values

"""Writing files whole or not at all, and tables that spreadsheets read as text."""

import errno
import hashlib
import json
import math
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xxhash
from filelock import FileLock, Timeout

from lumos_mi.core.errors import StoreError, require_local, require_texts, warn
from lumos_mi.core.settings import PathLike as PathLike

_FORMULA = re.compile(r"^(?='*[=+\-@\t\r])")
_ESCAPED = re.compile(r"^'(?='*[=+\-@\t\r])")


def as_path(path: PathLike) -> Path:
    require_texts(**{"A path": path})
    require_local(**{"a path": path})
    return Path(path).expanduser()


@contextmanager
def atomic(path: Path, *, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which takes the final name only once the block has ended well."""
    temporary = (scratch or path.parent) / f".{path.name}.{os.getpid()}.{threading.get_native_id()}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.touch()
            usual = temporary.stat().st_mode
            yield temporary
            # safetensors puts a file of its own there, which only its owner may read.
            if temporary.stat().st_mode != usual:
                temporary.chmod(usual)
            with temporary.open("rb+") as handle:
                os.fsync(handle.fileno())
            _replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except StoreError:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise StoreError(f"Could not write {path}: {cause}. What was there before is intact.") from error


def _replace(temporary: Path, path: Path) -> None:
    try:
        temporary.replace(path)
    except PermissionError as error:
        raise StoreError(
            f"Could not replace {path}, which is intact. It is protected, or on Windows it may be open, in another "
            "program or as a store in a notebook. Close it, and run the same command again: finished work is kept."
        ) from error


@contextmanager
def sole_writer(lock_file: Path, what: str, path: Path, wait: float = 0) -> Iterator[None]:
    """Keep any other `what`, such as a capture or a run, from writing `path` meanwhile."""
    lock = FileLock(lock_file, timeout=wait)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StoreError(f"Another {what} is writing {path}. Wait for it, or choose another path.") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise StoreError(f"Cannot write {path}: {error.strerror}.") from error
        warn(f"The file system of {path} has no locks, as NFS may not. Let one {what} write to it at a time.")
    try:
        yield
    finally:
        lock.release()


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """What changes when a file is written. `cp -p` can keep the first two, while `mv` and `chmod` change the last."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def plain(value: Any) -> Any:
    """The value in JSON's own types. Frames become lists of rows, and missing numbers null."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(plain(value), ensure_ascii=False, indent=1) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """One of our JSON files; or nothing, if it is missing or is not ours."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_text(encoding="utf-8")))
    return {}


class FileFormat(NamedTuple):
    """A kind of file that lumos_mi saves, such as "probe", and its newest version."""

    kind: str
    version: int = 1

    @property
    def header(self) -> dict[str, Any]:
        return {"format": f"lumos_mi.{self.kind}", "format_version": self.version}

    def checked(self, header: Any, path: PathLike) -> Any:
        """The mapping that holds a file's header, unless the file is of another kind or a newer version."""
        if not hasattr(header, "get") or header.get("format") != self.header["format"]:
            raise self._foreign(path)
        if (version := header["format_version"]) > self.version:
            raise StoreError(
                f"{path} has format version {version}, and this lumos_mi reads up to {self.version}. Upgrade lumos_mi."
            )
        return header

    @contextmanager
    def opening(self, path: PathLike, *damage: type[Exception]) -> Iterator[Path]:
        """Inside the block, a failure to read the file gets a plain message. `damage` are the reader's own errors."""
        if not (file := as_path(path)).is_file():
            raise StoreError(f"There is no file {path}.")
        damage += (ValueError, KeyError, TypeError, EOFError)
        try:
            yield file
        except StoreError:
            raise
        except OSError as error:
            raise StoreError(f"Cannot open {path}: {error.strerror or error}.") from error
        except damage as error:
            raise self._foreign(path) from error

    def _foreign(self, path: PathLike) -> StoreError:
        return StoreError(
            f"{path} is not {'an' if self.kind[0] in 'aeiou' else 'a'} {self.kind} file that lumos_mi saved."
        )


def digest(value: Any) -> str:
    try:
        text = json.dumps(value, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(plain(value), sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())


def slug(text: str) -> str:
    """The last part of a name or path, fit for a file name."""
    return re.sub(r"[^\w.-]+", "-", Path(text).name).strip("-.")[:60] or "unnamed"


def text_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame if pd.api.types.infer_dtype(frame[name]) == "string"]


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    write_text(path, csv_text(frame))


def csv_text(frame: pd.DataFrame) -> str:
    """A table, with an apostrophe before text that a spreadsheet would run as a formula."""
    safe = {name: frame[name].str.replace(_FORMULA, "'", regex=True) for name in text_columns(frame)}
    return frame.assign(**safe).to_csv(index=False, lineterminator="\r\n")


def unescaped(text: str) -> str:
    """One cell of `write_csv`, as it was."""
    return _ESCAPED.sub("", text)


def read_csv(path: Path, text: list[str]) -> pd.DataFrame:
    """Undo `write_csv`. The columns named in `text` stay as typed, "NA" and "007" included."""
    missing = {name: [""] for name in pd.read_csv(path, nrows=0) if name not in text}
    frame = pd.read_csv(path, dtype=dict.fromkeys(text, str), keep_default_na=False, na_values=missing)
    return frame.assign(**{name: frame[name].str.replace(_ESCAPED, "", regex=True) for name in text})

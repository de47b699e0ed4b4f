"""Fingerprints of all that a cell reads. No flag needs listing: any value that names a file or a folder counts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from uuid import uuid4

from huggingface_hub import try_to_load_from_cache

from lumos_mi.core.errors import LumosError
from lumos_mi.core.files import digest, file_digest, read_record
from lumos_mi.exposure.shards import find_shards, fingerprint
from lumos_mi.facts.readers.published import companions
from lumos_mi.models.loading.aliases import resolve_alias

MOST_FILES = 100_000
_ADAPTER = "adapter_config.json"
# A cell writes its activation file, which holds a request of its own.
_WRITTEN = ("--store",)


def _values(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    pairs = (argument.partition("=") for argument in arguments)
    return ((flag, value) for flag, _, value in pairs if value and flag not in _WRITTEN)


def _in_hub_cache(name: str, file: str, revision: str | None) -> Path | None:
    with suppress(OSError, ValueError):
        if isinstance(found := try_to_load_from_cache(resolve_alias(name), file, revision=revision), str):
            return Path(found)
    return None


def _with_bases(name: str, revision: str | None) -> list[tuple[str, str | None]]:
    """The name with its revision, and if it is an adapter's, its base's. That may be relative to the adapter."""
    found = [(name, revision)]
    for own, its_revision in found:
        folder = Path(os.path.expanduser(own))  # noqa: PTH111 (any text may come here)
        config = read_record(folder / _ADAPTER) or read_record(_in_hub_cache(own, _ADAPTER, its_revision) or Path())
        if isinstance(base := config.get("base_model_name_or_path"), str) and base:
            places = (base, os.path.realpath(folder / base))
            found += [pair for place in places if (pair := (place, config.get("revision"))) not in found]
    return found


def _names(flag: str, value: str, arguments: Sequence[str]) -> list[tuple[str, str | None]]:
    return _with_bases(value, dict(_values(arguments)).get("--revision") if flag == "--model" else None)


def hub_commits(arguments: Sequence[str]) -> dict[str, str]:
    """The commit of each hub model that the cell names, as far as this machine has downloaded them."""
    named = (pair for flag, value in _values(arguments) for pair in _names(flag, value, arguments))
    cached = ((name, _in_hub_cache(name, file, at)) for name, at in named for file in ("config.json", _ADAPTER))
    return {name: path.parent.name for name, path in cached if path}


class Inputs:
    """Cells share most of their inputs, so each is read once. What lies in `out` is the sweep's own."""

    def __init__(self, out: Path) -> None:
        self._out = Path(os.path.realpath(out))
        self._of_path, self._of_corpus, self._of_file = cache(self._path), cache(self._corpus), cache(file_digest)

    def of(self, arguments: Sequence[str]) -> dict[str, str]:
        """A hash for each flag that names something. What cannot be fingerprinted gets one that never comes again."""
        found: dict[str, list[str]] = {}
        for flag, value in _values(arguments):
            if flag == "--corpus":
                hashes = [self._of_corpus(value)]
            else:
                hashes = [self._of_path(name) for name, _ in _names(flag, value, arguments)]
            found.setdefault(flag, []).extend(hashes)
        return {flag: digest(hashes) for flag, hashes in found.items() if any(hashes)}

    def _corpus(self, pattern: str) -> str:
        """It may be too large to read twice, so its shards go by the signs that a scan resumes by."""
        try:
            return fingerprint(*find_shards([pattern], [self._out]))
        except LumosError:
            return uuid4().hex

    def _path(self, value: str) -> str:
        """The contents of a file or of all in a folder, and of the files that are read beside them; or ""."""
        path = Path(os.path.expanduser(value))  # noqa: PTH111
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
            return ""
        with suppress(OSError):
            files = list(islice(self._files(path), MOST_FILES + 1)) if path.is_dir() else [path]
            if len(files) <= MOST_FILES and all(file.is_file() for file in files):
                beside = (other for file in files for other in companions(file) if other.is_file())
                named = {os.path.relpath(file, path): file for file in (*files, *beside)}
                return digest({name: self._of_file(file) for name, file in named.items()})
        return uuid4().hex

    def _files(self, folder: Path) -> Iterator[Path]:
        """Links are followed. What is hidden, broken or cannot be listed is no more read by the cell than here."""
        seen = {self._out} - {Path(os.path.realpath(folder))}
        for parent, folders, names in os.walk(folder, followlinks=True):
            if (real := Path(os.path.realpath(parent))) in seen:
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            yield from (file for name in names if not name.startswith(".") and (file := Path(parent, name)).is_file())

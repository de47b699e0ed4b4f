"""Finding a corpus's files, from paths, folders, globs and fsspec URLs."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from aiohttp import ClientTimeout
from fsspec.implementations.local import LocalFileSystem

from lumos_mi.core.errors import InputError, require_texts
from lumos_mi.core.files import PathLike, digest

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
JSON_LINES = (".json", ".jsonl", ".ndjson")
_CORPUS = (*COMPRESSED, *JSON_LINES, ".parquet", ".txt", ".text")
_TOKENISED = (".bin", ".idx", ".npy")
_PART = re.compile(r"[0-9a-f]{24}\.gz")
_NO_TEXT = re.compile(r"(?i)(^|/)(\.|attributes/|readme|licen[cs]e)|sums?(\.txt)?$|\.(md5|sha\d+|png|pdf|py|sh|ya?ml)$")
# By default a whole request may take five minutes, and a large file takes longer. Only silence is limited here.
_PATIENT = {"client_kwargs": {"timeout": ClientTimeout(total=None, sock_connect=300, sock_read=300)}}
_CHANGES = ("mtime", "ETag", "etag", "LastModified", "Last-Modified", "updated", "blob_id", "created")


@dataclass(frozen=True)
class Shard:
    """One file.

    Attributes:
        name: Its path or URL without credentials, for results and messages.
        version: Changes when the file does. Empty where the file system gives no sign of that.
    """

    name: str
    size: int
    version: str
    system: Any = field(compare=False, repr=False)
    path: str = field(compare=False, repr=False)


def public(text: str) -> str:
    """The text without the passwords and signed queries of any URL in it."""
    return re.sub(r"(https?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^/\s]*:[^/\s]*@", "", text))


def patterns_of(corpus: PathLike | Iterable[PathLike]) -> list[str]:
    given = [corpus] if isinstance(corpus, str | os.PathLike) else list(corpus)
    for item in given:
        require_texts(**{"Each part of the corpus": item})
    patterns = [os.fspath(item) for item in given]
    if not patterns or not all(pattern.strip() for pattern in patterns):
        raise InputError("The corpus is empty. Give files, folders, globs or URLs.")
    return patterns


def find_shards(patterns: list[str], ours: Collection[Path] = ()) -> tuple[list[Shard], dict[str, bool]]:
    """The distinct files in order of name, and for each that was left out, whether it may be corpus text after all.

    `ours` are the run's own files and folders, in case they lie within the corpus.
    """
    shards: dict[str, Shard] = {}
    skipped: dict[str, bool] = {}
    our_paths = {path.resolve() for path in ours}
    for pattern in patterns:
        system, root, files = _list(pattern)
        is_local, used = isinstance(system, LocalFileSystem), 0
        for path, info, is_text in files:
            real = Path(path).resolve()
            if is_local and (real in our_paths or (real.parent.parent in our_paths and _PART.fullmatch(real.name))):
                continue
            identity = str(real) if is_local else public(system.unstrip_protocol(path))
            name = path if is_local else identity
            if not is_text:
                skipped[name] = not _NO_TEXT.search(path.removeprefix(root))
                continue
            if PurePosixPath(name).suffix.lower() in _TOKENISED:
                raise InputError(f"{name} holds token ids, not text. Scan the corpus's JSON Lines or Parquet files.")
            if is_local and real.is_file():
                # A link's own size and time say nothing of its target's.
                info = {"size": real.stat().st_size, "mtime": real.stat().st_mtime_ns}
            size, signs = int(info.get("size") or 0), [str(info[key]) for key in _CHANGES if info.get(key)][:1]
            version = digest([identity, size, signs]) if size or signs else ""
            shards.setdefault(identity, Shard(name, size, version, system, path))
            used += 1
        if not used:
            raise InputError(f"{public(pattern)} holds no JSON Lines, Parquet or text files.")
    found = sorted(shards.values(), key=lambda shard: shard.name)
    unpacked: dict[str, str] = {}
    for shard in found:
        stem = shard.name.removesuffix(next((suffix for suffix in COMPRESSED if shard.name.endswith(suffix)), ""))
        if (twin := unpacked.setdefault(stem, shard.name)) != shard.name:
            raise InputError(f"{twin} and {shard.name} look like one shard, which would count twice. Give only one.")
    return found, {name: doubt for name, doubt in sorted(skipped.items()) if name not in unpacked.values()}


def _list(pattern: str) -> tuple[Any, str, list[tuple[str, dict[str, Any], bool]]]:
    """The file system, the pattern's fixed start, and each file, with details and whether it is corpus text."""
    try:
        expanded = os.path.expanduser(pattern)  # noqa: PTH111 (it may be a URL)
        system, path = fsspec.url_to_fs(expanded, **(_PATIENT if pattern.startswith(("http:", "https:")) else {}))
        is_glob = bool(re.search(r"[*?\[]", public(path)))
        if is_glob and not system.exists(path):
            matches = system.glob(path, detail=True)
        else:
            matches, is_glob = {path: system.info(path)}, False
        files, root = {}, re.split(r"[^/]*[*?\[]", path)[0] if is_glob else path
        for match, info in matches.items():
            if info["type"] == "directory" or (info.get("islink") and system.isdir(match)):
                for file, details in _walk(system, match):
                    files[file] = details, _is_text(file.removeprefix(match))
            else:
                # A glob such as data/* names a README too, but *.md means it.
                below = match.removeprefix(root)
                files[match] = info, not is_glob or _is_text(below, any_suffix=not path.endswith("*"))
    except FileNotFoundError as error:
        raise InputError(f"There is no corpus at {public(pattern)}, or it cannot be reached.") from error
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Cannot list the corpus {public(pattern)}: {public(str(error))}") from error
    if is_glob and not matches:
        raise InputError(f"No file matches {public(pattern)}.")
    return system, root, [(file, info, is_text) for file, (info, is_text) in sorted(files.items())]


def _walk(system: Any, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Every file under a folder. Linked folders are followed, and one that cannot be listed is an error."""
    if not isinstance(system, LocalFileSystem):
        yield from system.find(folder, detail=True).items()
        return

    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (((Path(parent) / name).as_posix(), {}) for name in names)


def _is_text(relative: str, *, any_suffix: bool = False) -> bool:
    """Dolma's attributes/ mirrors documents/, and holds scores."""
    *folders, name = PurePosixPath("/" + relative).parts
    is_hidden = any(part.startswith(".") for part in (*folders, name))
    return not is_hidden and "attributes" not in folders and (any_suffix or name.lower().endswith(_CORPUS))

"""Streaming the documents of one shard, and keeping a record of everything that could not be read."""

import bz2
import codecs
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import orjson
from fsspec.implementations.local import LocalFileSystem
from isal import igzip, isal_zlib

from lumos_mi.exposure.listing import COMPRESSED, JSON_LINES, PAGES, WEB_PAGE, cause_of
from lumos_mi.exposure.shards import Shard

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_BYTES = 1 << 28
EMPTY = "it holds no documents"
_BUFFER = 1 << 18
# A zstd file may open with a skippable frame, as those of pzstd do.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_DAMAGE: Any = (EOFError, zlib.error, isal_zlib.error, lzma.LZMAError, zstd.ZstdError, igzip.BadGzipFile, UnicodeError)

Document = tuple[int, str]


class _TooLong(Exception):
    """A document that would fill the memory."""


@dataclass
class Damage:
    """What is wrong with a shard. `retry` marks a failure to read, which may not be the file's own."""

    first_line: str = ""
    lines: int = 0
    stop: str = ""
    retry: bool = False

    def skip(self, line: int, why: str) -> None:
        self.lines += 1
        self.first_line = self.first_line or f"line {line} {why}"

    def __str__(self) -> str:
        more = f", and {self.lines - 1} more lines are faulty" if self.lines > 1 else ""
        return "; ".join(filter(None, [self.first_line + more, self.stop]))


def documents(shard: Shard, damage: Damage, *, text_field: str, text_unit: str) -> Iterator[Document]:
    """Each document's first line (in Parquet its row), counted from 1, and its text. It raises for no damage."""
    last = 0
    if shard.problem:
        damage.stop, damage.retry = shard.problem, True
        return
    try:
        for document in _read(shard, damage, text_field, text_unit):
            last = document[0]
            yield document
        if not last and not str(damage):
            damage.stop = EMPTY
    except _TooLong:
        damage.stop = f"a document after line {last} is over {MOST_BYTES >> 20} MiB, the limit. Split it"
    except _DAMAGE as error:
        state = "cut short" if isinstance(error, EOFError) else "corrupt"
        damage.stop = f"it is {state}, and was read to line {last} ({error})"
    # Each remote file system has exceptions of its own.
    except Exception as error:
        cause = cause_of(error, shard.address)
        damage.stop, damage.retry = f"it could not be read{f' past line {last}' if last else ''} ({cause})", True
    # What a server sent this time need not be what it holds.
    damage.retry |= bool(str(damage)) and not isinstance(shard.system, LocalFileSystem)


def _read(shard: Shard, damage: Damage, text_field: str, text_unit: str) -> Iterator[Document]:
    name = PurePosixPath(shard.file_name.lower())
    suffix = (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix
    with ExitStack() as stack:
        file = stack.enter_context(shard.open())
        packed = io.BufferedReader(_Source(file.read, shard.size), _BUFFER)
        if packed.peek(4).startswith(b"PAR1"):
            yield from _parquet(stack.enter_context(shard.open(seeking=True)), damage, text_field)
            return
        stream = stack.enter_context(_decompressed(packed))
        start = stream.peek(512)
        is_json = suffix in JSON_LINES or re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"[^"\n]*"\s*:', start)
        is_own_page = suffix in PAGES and isinstance(shard.system, LocalFileSystem)
        if start[257:262] == b"ustar" or start.startswith(b"PK\x03\x04"):
            damage.stop = "it is an archive, to be unpacked first"
        elif start.startswith((b"version https://git-lfs", b"/annex/objects/")):
            damage.stop = "it is a Git LFS pointer or git-annex's, not the file itself"
        elif (WEB_PAGE.match(start[:4096]) and not is_own_page) or (shard.is_served_as_page and not is_json):
            damage.stop = (
                "it is a web page, such as an error or a login page. Only a local .html file is scanned as it is"
            )
        elif re.match(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"', start):
            damage.stop = "it is one JSON array. Save it as JSON Lines, with one object on each line"
        elif suffix == ".parquet":
            damage.stop = "it is not a Parquet file"
        else:
            lines = _utf8_lines(stream)
            yield from _json_lines(lines, damage, text_field) if is_json else _plain(lines, damage, text_unit)
            # bzip2 and xz stop without a word at a later stream whose start is corrupt.
            if stream is not packed and packed.read(_BUFFER).strip(b"\0"):
                damage.stop = "it is corrupt, and its end could not be unpacked"


class _Source(io.RawIOBase):
    """A function that reads, as a raw stream. One that ends before `size` bytes was cut short, as a download may be."""

    def __init__(self, read: Callable[[int], bytes], size: int = 0) -> None:
        self._read, self._left = read, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        self._left -= len(data)
        if not data and self._left > 0:
            raise EOFError(f"{self._left:,} bytes are missing")
        buffer[: len(data)] = data
        return len(data)


def _decompressed(stream: Any) -> Any:
    """By the first bytes, since the corpora's extensions vary and browsers unpack files without renaming them."""
    start = stream.peek(10)
    file: Any
    if start.startswith(b"\x1f\x8b"):
        file = igzip.IGzipFile(fileobj=stream)
    elif _ZSTD.match(start):
        file = zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    elif re.match(rb"BZh\d1AY&SY", start):
        file = bz2.BZ2File(stream)
    elif start.startswith(b"\xfd7zXZ\0"):
        file = lzma.LZMAFile(stream)  # noqa: SIM115 (it holds no file of its own)
    else:
        return stream
    # `read1` gives up all that lies before any damage.
    return io.BufferedReader(_Source(file.read1), _BUFFER)


def _utf8_lines(stream: Any) -> Iterator[bytes]:
    start = stream.peek(3)
    if is_wide := start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        stream = io.TextIOWrapper(stream, "utf-16", newline="\n")
    elif start.startswith(codecs.BOM_UTF8):
        stream.read(3)
    for line in iter(partial(stream.readline, MOST_BYTES + 1), "" if is_wide else b""):
        if len(line) > MOST_BYTES:
            raise _TooLong
        yield line.encode() if is_wide else line


def _json_lines(lines: Iterator[bytes], damage: Damage, key: str) -> Iterator[Document]:
    for number, line in enumerate(lines, 1):
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not line.strip():
                continue
            try:
                # Web text holds lone surrogates, and its metadata NaN, which only the lenient parser takes.
                record = json.loads(line.decode("utf-8-sig", "surrogatepass"), strict=False)
            except (ValueError, RecursionError):
                damage.skip(number, "is not one whole JSON object in UTF-8")
                continue
        text = record.get(key) if type(record) is dict else None
        if type(text) is str:
            yield number, text
        else:
            lacks_it = isinstance(record, dict) and key not in record
            fields = f" (it has {', '.join(list(record)[:8])[:120]})" if lacks_it else ""
            damage.skip(number, f"has no text in the field {key!r}{fields}")


def _plain(lines: Iterator[bytes], damage: Damage, unit: str) -> Iterator[Document]:
    """A document's lines are joined by a space, so that a name is found where it wraps."""
    first = size = 0
    held: list[str] = []
    for number, line in enumerate((piece for run in lines for piece in run.splitlines(keepends=True)), 1):
        try:
            text = line.decode()
        except UnicodeDecodeError:
            damage.skip(number, "is not UTF-8")
            text = line.decode(errors="replace")
        if "\0" in text:
            damage.skip(number, "holds NUL bytes")
        if not text.isspace() or (held and unit == "file"):
            first = first or number
            held.append(text.strip())
            if (size := size + len(line)) > MOST_BYTES:
                raise _TooLong
        if held and (unit == "line" or (unit == "paragraph" and text.isspace())):
            yield first, " ".join(held)
            first, size, held = 0, 0, []
    if held:
        yield first, " ".join(held)


def _parquet(file: Any, damage: Damage, key: str) -> Iterator[Document]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True)
    if key not in (names := table.schema_arrow.names):
        damage.stop = f"it has no column {key!r} (it has {', '.join(names[:8])[:120]})"
        return
    batches = table.iter_batches(256, columns=[key], use_threads=False)
    for number, text in enumerate((text for batch in batches for text in batch.column(0).to_pylist()), 1):
        if isinstance(text, str):
            yield number, text
        else:
            damage.skip(number, f"has no text in the column {key!r}")

"""Reading CSV, TSV, xlsx, JSON and JSON Lines files into records that know their place."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.numbers import Number
from lumos_mi.facts.workbook import read_sheets

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", *JSON_SUFFIXES)
_HEADER_WITHIN = 20
MOST_BYTES, MOST_CHARACTERS, MOST_DEPTH = 1 << 30, 100_000, 64

# Numbers stay as typed: 1.50 may be an answer.
_JSON = json.JSONDecoder(parse_int=str, parse_float=Number, parse_constant=str)


@dataclass(frozen=True)
class Record:
    """One row, under its column keys."""

    values: dict[str, Any]
    place: str


def column_key(name: object) -> str:
    """A header without case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as handle:
            # A pipe has no size to ask for.
            is_huge = path.stat().st_size > MOST_BYTES or len(data := handle.read(MOST_BYTES + 1)) > MOST_BYTES
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if is_huge:
        raise InputError(f"{path} is larger than {MOST_BYTES >> 20:,} MiB, the limit for a table. Give a part of it.")
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if (text := decoded.unicode_markup) is None or "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as xlsx, or as CSV, TSV, JSON or JSON Lines in UTF-8.")
    # Nothing in the bytes tells one 8-bit encoding from another, but a reader can.
    if not text.isascii() and not (encoding := str(decoded.original_encoding)).startswith("utf"):
        words = dict.fromkeys(repr(word[:40]) for word in re.findall(r'[^ \t\r\n,;|"]+', text) if not word.isascii())
        warn(f"{path} was read as {encoding}, which gives {some(words, 5)}. If that is wrong, save it as UTF-8.")
    return text


def read_json(path: Path) -> list[tuple[Any, int]]:
    """Each JSON value in the file, with the line it starts on: one for JSON, many for JSON Lines."""
    text = read_text(path)
    values, offset, line = [], 0, 1
    content = re.compile(r"\S")
    while found := content.search(text, offset):
        line += text.count("\n", offset, found.start())
        try:
            value, offset = _JSON.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: the JSON is nested more than {MOST_DEPTH} deep.") from error
        if text.count("[", found.start(), offset) + text.count("{", found.start(), offset) > MOST_DEPTH:
            _require_shallow(value, f"{path}, line {line}")
        values.append((value, line))
        line += text.count("\n", found.start(), offset)
    return values


def _require_shallow(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise InputError(f"{place}: the JSON is nested more than {MOST_DEPTH} deep.")


def record_of(value: Any, place: str) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with named fields, found {str(value)[:40]!r}.")
    return Record({column_key(key): item for key, item in value.items()}, place)


def read_records(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> list[Record]:
    """The rows of a table. `is_header` knows the header by its keys; `expected` describes it for errors."""
    if path.suffix.lower() == ".xlsx":
        return list(_sheet(path, is_header, expected))
    if path.suffix.lower() not in JSON_SUFFIXES:
        return list(_delimited(path, is_header, expected))
    values = read_json(path)
    if len(values) == 1:
        only = values[0][0]
        if isinstance(only, dict) and not is_header([column_key(key) for key in only]):
            lists = [item for item in only.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
            only = lists[0] if len(lists) == 1 else only
        if isinstance(only, list):
            return [record_of(item, f"{path}, item {number}") for number, item in enumerate(only, 1)]
    return [record_of(value, f"{path}, line {line}") for value, line in values]


def _under(header: list[str], top: str, rows: Iterable[tuple[list[str], str]], advice: str) -> Iterator[Record]:
    """Rows with their places, as records. Empty ones, and repeats of the header, are passed over."""
    if repeated := [key for key, count in Counter(header).items() if key and count > 1]:
        raise InputError(f"{top}: more than one column is named {some(sorted(repeated))}.")
    # A first column without a name is a data frame's index.
    unnamed, lost = [index for index, key in enumerate(header) if index and not key], []
    for cells, place in rows:
        if not any(cell.strip() for cell in cells) or [column_key(cell) for cell in cells] == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{place}: {len(cells)} cells under {len(header)} columns. {advice}")
        lost += [f"{cells[at][:40]!r} ({place})" for at in unnamed if at < len(cells) and cells[at].strip()]
        yield Record({key: cell for key, cell in zip_longest(header, cells, fillvalue="") if key}, place)
    if lost:
        warn(f"Values under a column with no name are left out: {some(lost, 3)}. {advice}")


def _sheet(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> Iterator[Record]:
    sheets, starts = read_sheets(path, MOST_BYTES), {}
    for name, rows in sheets.items():
        if found := [n for n, row in enumerate(rows[:_HEADER_WITHIN]) if is_header(list(map(column_key, row)))]:
            starts[name] = found[0]
    if len(starts) != 1:
        raise InputError(
            f"{path} must have one sheet whose header has {expected}, and has {some(starts) or 'none'}. "
            f"Its sheets are {some(sheets)}."
        )
    ((name, start),), where = starts.items(), f"{path}, sheet {next(iter(starts))}, row"
    header, *body = sheets[name][start:]
    placed = ((cells, f"{where} {number}") for number, cells in enumerate(body, start + 2))
    yield from _under(list(map(column_key, header)), f"{where} {start + 1}", placed, "Give that column a name.")


def _delimited(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> Iterator[Record]:
    lines = io.StringIO(read_text(path), newline="").readlines()
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    start, delimiter, header = _find_header(path, lines, is_header, expected)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 2
    joined: list[str] = []

    def rows() -> Iterator[tuple[list[str], str]]:
        nonlocal line
        for cells in reader:
            yield cells, f"{path}, line {line}"
            end = start + 1 + reader.line_num
            spanned = filter(str.strip, lines[line - 1 : end])
            if end > line and all(text.count(delimiter) >= len(header) - 1 for text in spanned):
                joined.append(f"{line} to {end}")
            line = end + 1

    try:
        advice = f"Put double quotes round a value that holds {delimiter!r}."
        yield from _under(header, f"{path}, line {start + 1}", rows(), advice)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A value that starts with a double quote must end with one, "
            "and quotes inside it are doubled."
        ) from error
    if joined:
        warn(
            f"{path}, lines {some(joined, 3)}: double quotes join these into one row, though each looks like a row. "
            'If a quote is part of a value, write it as in """Heroes".'
        )


def _find_header(
    path: Path, lines: list[str], is_header: Callable[[Sequence[str]], bool], expected: str
) -> tuple[int, str, list[str]]:
    """The header settles the delimiter, and passes over any title above it."""
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line[:MOST_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
            keys = [column_key(cell) for cell in cells]
            if is_header(keys):
                return number, delimiter, keys
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise InputError(f"{path} has no header with {expected}. Its first line is {first!r}.")


def keys_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record.values))

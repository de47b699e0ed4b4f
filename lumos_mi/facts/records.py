"""Reading CSV, TSV, JSON and JSON Lines files into records that know their place."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from lumos_mi.core.errors import InputError, some

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
_HEADER_WITHIN = 20

# Numbers stay as typed: 1.50 may be an answer.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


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
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup if data else ""
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a text file. Save it as CSV, TSV, JSON or JSON Lines, in UTF-8.")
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
            raise InputError(f"{path}, line {line}: the JSON is nested too deeply.") from error
        values.append((value, line))
        line += text.count("\n", found.start(), offset)
    return values


def record_of(value: Any, place: str) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with named fields, found {str(value)[:40]!r}.")
    return Record({column_key(key): item for key, item in value.items()}, place)


def read_records(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> list[Record]:
    """The rows of a table. `is_header` knows the header by its keys; `expected` describes it for errors."""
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


def _delimited(path: Path, is_header: Callable[[Sequence[str]], bool], expected: str) -> Iterator[Record]:
    lines = io.StringIO(read_text(path), newline="").readlines()
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    start, delimiter, header = _find_header(path, lines, is_header, expected)
    if repeated := {key for key in header if key and header.count(key) > 1}:
        raise InputError(f"{path}, line {start + 1}: more than one column is named {some(sorted(repeated))}.")
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 2
    try:
        for cells in reader:
            place = f"{path}, line {line}"
            line = start + 2 + reader.line_num
            if not any(cell.strip() for cell in cells) or [column_key(cell) for cell in cells] == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{place}: {len(cells)} cells under {len(header)} columns. "
                    f"Put double quotes round a value that holds {delimiter!r}."
                )
            padded = cells + [""] * len(header)
            yield Record({key: cell for key, cell in zip(header, padded, strict=False) if key}, place)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. A value that starts with a double quote must end with one, "
            "and quotes inside it are doubled."
        ) from error


def _find_header(
    path: Path, lines: list[str], is_header: Callable[[Sequence[str]], bool], expected: str
) -> tuple[int, str, list[str]]:
    """The header settles the delimiter, and passes over any title above it."""
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in ",\t;|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            keys = [column_key(cell) for cell in cells]
            if is_header(keys):
                return number, delimiter, keys
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise InputError(f"{path} has no header with {expected}. Its first line is {first!r}.")

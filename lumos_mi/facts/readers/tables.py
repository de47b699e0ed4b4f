"""Reading any kind of table into records."""

from pathlib import Path
from typing import Any

from lumos_mi.core.errors import InputError
from lumos_mi.facts.readers.exports import ARROW_SUFFIXES, json_rows, read_arrow, rows_in_memory
from lumos_mi.facts.readers.grids import Header, read_delimited, read_grid, read_workbook
from lumos_mi.facts.readers.records import Record, read_json, records_of

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Those of the files that a folder is read for.
SUFFIXES = (".csv", ".tsv", ".xlsx", *_JSON_SUFFIXES, *ARROW_SUFFIXES)


def read_records(path: Path, header: Header) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in ARROW_SUFFIXES:
        return _numbered(read_arrow(path), f"{path}, row", 1, header)
    if suffix not in _JSON_SUFFIXES:
        return read_workbook(path, header) if suffix == ".xlsx" else read_delimited(path, header)
    values = read_json(path)
    if len(values) == 1 and (rows := json_rows(values[0][0], header)) != [values[0][0]]:
        return _numbered(rows, f"{path}, item", 1, header)
    return records_of((value, f"{path}, line {line}") for value, line in values)


def records_in_memory(source: Any, header: Header, name: str = "row") -> list[Record]:
    return _numbered(rows_in_memory(source, header), name, 0, header)


def _numbered(rows: list[Any], name: str, first: int, header: Header) -> list[Record]:
    placed = [(row, f"{name} {number}") for number, row in enumerate(rows, first)]
    if not rows or not all(isinstance(row, list) for row in rows):
        return records_of(placed)
    cells = [(["" if cell is None else str(cell) for cell in row], place) for row, place in placed]
    if (records := read_grid(cells, header)) is None:
        raise InputError(f"{placed[0][1]}: expected an object with named fields, or a header with {header.expected}.")
    return records

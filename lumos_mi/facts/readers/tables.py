"""Any kind of table as records, with those that pandas and datasets hold and save: Arrow, Parquet and JSON."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from lumos_mi.core.errors import InputError, some
from lumos_mi.core.files import plain
from lumos_mi.facts.readers.files import read_bytes, read_json, require_small
from lumos_mi.facts.readers.grids import Header, read_delimited, read_grid, read_workbook
from lumos_mi.facts.readers.records import Record, column_key, each, record_of

_ARROW_SUFFIXES = (".parquet", ".arrow", ".feather", ".orc")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Those of the files that a folder is read for.
SUFFIXES = (".csv", ".tsv", ".xlsx", *_JSON_SUFFIXES, *_ARROW_SUFFIXES)


def read_records(path: Path, header: Header) -> list[Record]:
    suffix = path.suffix.lower()
    if suffix in _ARROW_SUFFIXES:
        return _numbered(_read_arrow(path), f"{path}, row", 1, header)
    if suffix not in _JSON_SUFFIXES:
        return read_workbook(path, header) if suffix == ".xlsx" else read_delimited(path, header)
    values = read_json(path)
    if len(values) == 1 and (rows := _json_rows(values[0][0], header)) != [values[0][0]]:
        return _numbered(rows, f"{path}, item", 1, header)
    return _records((value, f"{path}, line {line}") for value, line in values)


def records_in_memory(source: Any, header: Header, name: str = "row") -> list[Record]:
    return _numbered(rows_in_memory(source, header), name, 0, header)


def _records(values: Iterable[tuple[Any, str]]) -> list[Record]:
    """Objects with their places, as records."""
    return each(lambda row: record_of(row.values, row.place), (Record(*placed) for placed in values))


def _numbered(rows: list[Any], name: str, first: int, header: Header) -> list[Record]:
    placed = [(row, f"{name} {number}") for number, row in enumerate(rows, first)]
    if not rows or not all(isinstance(row, list) for row in rows):
        return _records(placed)
    cells = [(["" if cell is None else str(cell) for cell in row], place) for row, place in placed]
    if (records := read_grid(cells, header)) is None:
        raise InputError(f"{placed[0][1]}: expected an object with named fields, or a header with {header.expected}.")
    return records


def _read_arrow(path: Path) -> list[dict[str, Any]]:
    import pyarrow as pa
    from pyarrow import orc, parquet

    data = read_bytes(path)
    try:
        if data.startswith(b"PAR1"):
            file = parquet.ParquetFile(pa.BufferReader(data))
            require_small(path, sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
            return _table_rows(file.read())
        if data.startswith(b"ORC"):
            return _table_rows(orc.read_table(pa.BufferReader(data)))
        return _table_rows((pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all())
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"Cannot read {path} as Parquet, Arrow or ORC ({error}). Save it again.") from error


def _table_rows(table: Any) -> list[dict[str, Any]]:
    """datasets stores a ClassLabel as a number, and its names beside the table."""
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {}).items()
    labels = {key: dict(enumerate(kind["names"])) for key, kind in features if "names" in kind}
    kept = [field.name for field in table.schema if "binary" not in str(field.type) and field.name[:7] != "__index"]
    for index, field in enumerate(table.schema):
        # Widened as it is, a 32-bit 3.14 would read 3.140000104904175.
        if str(field.type) == "float":
            table = table.set_column(index, field.name, table[index].cast("string").cast("double"))
    rows = table.select(kept).to_pylist(maps_as_pydicts="lossy")
    return [plain(row) | {key: names.get(row[key]) for key, names in labels.items() if key in row} for row in rows]


def rows_in_memory(source: Any, header: Header) -> list[Any]:
    """The rows of a data frame, a Dataset, an Arrow table, a dict of columns or a list."""
    if isinstance(source, pd.DataFrame):
        narrow = list(source.select_dtypes("float32"))
        return plain(source.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float)))
    if isinstance(source, Mapping):
        if source and all(hasattr(split, "features") for split in source.values()):
            raise InputError(f"This dataset has the splits {some(source)}. Give one, as in dataset[{min(source)!r}].")
        return _json_rows(plain(dict(source)), header)
    if hasattr(source, "features") and hasattr(source, "__len__"):
        source = source.with_format("arrow")[:]
    if hasattr(source, "to_pylist"):
        return _table_rows(source)
    if not hasattr(source, "__iter__"):
        raise InputError(f"Facts come from a file, a folder, a table or a list, and not from {str(source)[:60]}.")
    return list(source)


def _named(rows: dict[str, dict[str, Any]], header: Header) -> list[Any]:
    """Rows that are kept by name, as in RAVEL or a frame's index. Where they have no subject, it is that name."""
    keys = list(dict.fromkeys(column_key(key) for row in rows.values() for key in row))
    if header.fits(keys) and not header.lacks_subject(keys):
        return list(rows.values())
    return [{"subject": name} | row for name, row in rows.items()]


def _json_rows(document: Any, header: Header) -> list[Any]:
    """The rows of one JSON document. Lists among them are rows of cells, and an object of no known layout is one."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if header.fits([column_key(key) for key in document]):
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            indexed = {index: {name: column[index] for name, column in document.items()} for index in values[0]}
            return _named(indexed, header)
        if not all(isinstance(value, list) for value in values):
            return [document]
        if len(lengths := {len(value) for value in values}) > 1:
            raise InputError(f"The columns {some(document)} must be equally long, and have {some(lengths)} values.")
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    columns, data = document.get("columns"), document.get("data")
    if isinstance(columns, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, columns), row, strict=False)) for row in data]
    rows_keys = [[*map(column_key, value)] for value in values if isinstance(value, dict)]
    fitting = sum(header.fits(keys) or header.fits(["subject", *keys]) for keys in rows_keys)
    is_by_name = len(rows_keys) == len(values)
    if is_by_name and 2 * fitting > len(values):
        return _named(document, header)
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) != 1:
        inner = [rows for value in values if isinstance(value, dict) and (rows := _json_rows(value, header)) != [value]]
        if len(inner) == 1 and not lists:
            return inner[0]
        return _named(document, header) if is_by_name and fitting else [document]
    if isinstance(prefix := document.get("task_prefix"), str):
        # A BIG-bench task may ask its question once, before all of its examples.
        examples = (row for row in lists[0] if isinstance(row, dict))
        return [row | {"input": f"{prefix.strip()}\n{row.get('input', '')}"} for row in examples]
    has_index = isinstance(schema := document.get("schema"), dict) and schema.get("primaryKey") == ["index"]
    return [{k: v for k, v in row.items() if k != "index"} for row in lists[0]] if has_index else lists[0]

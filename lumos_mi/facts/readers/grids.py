"""Tables of cells, from CSV, TSV or a workbook: finding the header, and telling rows from what surrounds them."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, time
from itertools import dropwhile, zip_longest
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

from lumos_mi.core.errors import InputError, LumosError, some
from lumos_mi.core.progress import notify
from lumos_mi.facts.readers.files import read_text, require_small
from lumos_mi.facts.readers.numbers import Notation, Number, is_number
from lumos_mi.facts.readers.records import MOST_CHARACTERS, Record, column_key, first_of, reject, too_long

MOST_CELLS = 20_000_000
Rows = list[tuple[list[str], str]]
_HEADER_WITHIN, _DELIMITERS = 20, ",\t;|"
_TOTAL = re.compile(r"(?i)(?:(?:grand |sub-?)?totals?|sum|overall|average|mean)(?: \(.*\)| \w+:|:)?")
_BRACKETED = re.compile(r"[(\[][^'\"{}\[\]()\d]+[)\]]")
_SYMBOL = re.compile(r"°[CF]|%|[kcm]m[²2]?|[km]g|USD|EUR|years|thousands|millions")
_FILLERS = ("-", "\u2013", "\u2014", "n/a", "all")
_UNIT = re.compile(rf"(?i){_BRACKETED.pattern}|units?:?|text|string|str|number|integer|int|float|date|-+")


def _shown(cell: Any, formula: Any, place: str) -> str:
    value, style = cell.value, getattr(cell, "number_format", None) or ""
    if value is None and formula.data_type == "f" and cell.data_type == "n":
        raise InputError(
            f"{place}: the formula {str(formula.value)[:40]} has no saved result. Open the file in a spreadsheet and "
            "save it, or store that cell as text."
        )
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if found := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", style):
            whole, decimals, percent = len(found[1]), len(found[2] or ""), found[3]
            digits = f"{value * (100 if percent else 1):0{whole + decimals + bool(decimals)}.{decimals}f}"
            return Number(digits + percent, float(value))
        return Number(f"{value:.15g}")
    if isinstance(value, datetime) and value.time() == time():
        return str(value.year) if style.lower() == "yyyy" else value.date().isoformat()
    return "" if value is None or cell.data_type == "e" else str(value)


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    """Each visible sheet's rows, from its first. A formula gives its saved result."""
    import openpyxl

    sheets: dict[str, list[list[str]]] = {}
    count = 0
    try:
        with zipfile.ZipFile(path) as archive:
            require_small(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):
            books = [openpyxl.load_workbook(path, read_only=True, data_only=results) for results in (True, False)]
            with closing(books[0]), closing(books[1]):
                for sheet, formulas in zip(*(book.worksheets for book in books), strict=True):
                    if sheet.sheet_state != "visible":
                        continue
                    # The size that a sheet states is often wrong.
                    sheet.reset_dimensions()
                    formulas.reset_dimensions()
                    rows = sheets.setdefault(sheet.title, [])
                    for number, (row, typed) in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
                        if (count := count + len(row) + 1) > MOST_CELLS:
                            raise InputError(f"{path} has more than {MOST_CELLS:,} cells.")
                        place = f"{path}, sheet {sheet.title}, row {number}"
                        rows.append([_shown(cell, formula, place) for cell, formula in zip(row, typed, strict=True)])
    except LumosError:
        raise
    except Exception as error:  # openpyxl has no error type of its own for a damaged file.
        raise InputError(f"Cannot read {path} as an xlsx workbook ({error}). Save it again, or as CSV.") from error
    return sheets


class Header(NamedTuple):
    """How to know a table's header.

    Attributes:
        fits: Whether these keys are a header.
        expected: What it should have, for errors.
        guess: The keys for rows that have no header, if their layout gives them.
        lacks_subject: Whether keys that fit still need a subject, which a JSON object may keep as each row's name.
    """

    fits: Callable[[Sequence[str]], bool]
    expected: str
    guess: Callable[[Sequence[Sequence[str]]], list[str] | None] = lambda _: None
    lacks_subject: Callable[[Sequence[str]], bool] = lambda _: False

    @classmethod
    def naming(cls, *columns: Sequence[str], expected: str) -> "Header":
        """One that has each of the columns, under any of its names."""
        return cls(lambda keys: all(first_of(keys, names) for names in columns), expected)

    def find(self, rows: Sequence[Sequence[str]]) -> int | None:
        """The header's index. It passes over any title above it."""
        return next((n for n, row in enumerate(rows[:_HEADER_WITHIN]) if self.fits(_keys(row))), None)


def _keys(cells: Sequence[str]) -> list[str]:
    return list(map(column_key, cells))


def _records_under(keys: list[str], top: str, rows: Rows, advice: str) -> Iterator[Record]:
    """Empty rows, repeats of the header, and rows of units or totals are passed over."""
    if repeated := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise InputError(f"{top}: more than one column is named {some(sorted(repeated))}.")
    rows = _without_margins([row for row in rows if any(map(str.strip, row[0])) and _keys(row[0]) != keys])
    keys, spare = _with_unnamed(keys, rows)
    for cells, place in rows:
        if any(cell.strip() for cell in cells[len(keys) :]):
            reject({place: f"{place}: {len(cells)} cells under {len(keys)} columns. {advice}"})
        elif spare < len(cells) and cells[spare].strip():
            problem = f"{cells[spare][:40]!r} stands under a column with no name, so the row may have slipped"
            reject({place: f"{place}: {problem}. If it is a note, name its column. {advice}"})
        elif (longest := max(len(cell.strip()) for cell in cells)) > MOST_CHARACTERS:
            reject({place: too_long(place, "a value", longest)})
        else:
            yield Record({key: cell for key, cell in zip_longest(keys, cells, fillvalue="") if key}, place)


def _with_unnamed(keys: list[str], rows: Rows) -> tuple[list[str], int]:
    """The keys, with one for each unnamed column that holds values; and the column that a slipped row would reach.

    A first column without a name is a data frame's index.
    """
    filled = Counter(at for cells, _ in rows for at, cell in enumerate(cells) if cell.strip()) if "" in keys[1:] else {}
    spare = max((at + 1 for at, key in enumerate(keys) if key), default=0)
    is_column = len(rows) > 1 and 2 * filled.get(spare, 0) > len(rows)
    named = [key or (f"column_{at + 1}" if at and at in filled else "") for at, key in enumerate(keys)]
    return named, len(keys) if is_column else spare


def _without_margins(rows: Rows) -> Rows:
    """A fact about the company Total has an object, and a row of totals has none."""
    margins = {index: "totals" for index, (cells, _) in enumerate(rows) if _is_total(cells, index, rows)}
    if len(rows) > 1 and _is_units(rows[0][0], [cells for cells, _ in rows[1:_HEADER_WITHIN]]):
        margins[0] = "units"
    for index, kind in margins.items():
        notify(f"{rows[index][1]} is taken for a row of {kind}, and is left out.")
    return [row for index, row in enumerate(rows) if index not in margins]


def _is_units(cells: list[str], below: list[list[str]]) -> bool:
    filled = {at: cell.strip() for at, cell in enumerate(cells) if cell.strip()}
    columns = [[cell.strip() for cell in column if cell.strip()] for column in zip_longest(*below, fillvalue="")]
    numeric = {at for at, column in enumerate(columns) if column and all(map(is_number, column))}
    over_numbers = {at for at in filled.keys() & numeric if not is_number(filled[at])}
    if not over_numbers:
        return len(filled) > 1 and all(map(_BRACKETED.fullmatch, filled.values()))
    if len(below) > 1 and any(_SYMBOL.fullmatch(filled[at]) for at in over_numbers):
        return True
    return all(at in over_numbers or _UNIT.fullmatch(cell) for at, cell in filled.items())


def _is_total(cells: list[str], index: int, rows: Rows) -> bool:
    """It has numbers and at most a label, and either lacks a name that the first rows have or adds up its column."""
    is_last = index == len(rows) - 1
    if not index or not (is_last or any(_TOTAL.fullmatch(cell.strip()) for cell in cells[:3])):
        return False
    cells = ["" if cell.strip().casefold() in _FILLERS else cell for cell in cells]
    words, numbers = _words(cells), [at for at, cell in enumerate(cells) if is_number(cell.strip())]
    if not numbers or len(words) > 1 or (words and not _TOTAL.fullmatch(words[0])):
        return False
    # The very first row may be one of units.
    usual = rows[min(1, index - 1)][0]
    lacks_a_name = any(_words([theirs]) and not own.strip() for theirs, own in zip(usual, cells, strict=False))
    if words and len(_words(usual)) > 1 and lacks_a_name:
        return True
    with suppress(ValueError, IndexError):
        texts = [row[numbers[-1]].strip() for row, _ in rows[: index + 1]]
        notation = Notation(texts)
        *parts, whole = (notation.read(text) or 0 for text in texts if is_number(text))
        return is_last and bool(_words(usual)) and len(parts) > 1 and abs(sum(parts) - whole) < 1e-6 * whole
    return False


def _words(cells: list[str]) -> list[str]:
    return [text for text in map(str.strip, cells) if text and not is_number(text)]


def read_grid(rows: Rows, header: Header, advice: str = "Give that column a name.") -> list[Record] | None:
    """None if the rows have no such header, and none can be guessed."""
    if (start := header.find([cells for cells, _ in rows[:_HEADER_WITHIN]])) is not None:
        return list(_records_under(_keys(rows[start][0]), rows[start][1], rows[start + 1 :], advice))
    body = list(dropwhile(lambda row: sum(map(bool, row[0])) < 2, rows))
    keys = header.guess([cells for cells, _ in body if any(cells)]) if body else None
    return None if keys is None else list(_records_under(keys, body[0][1], body, advice))


def read_workbook(path: Path, header: Header) -> list[Record]:
    sheets = _sheets(path)
    headed = [name for name, rows in sheets.items() if header.find(rows) is not None]
    if len(chosen := headed or [name for name, rows in sheets.items() if rows]) == 1:
        rows = [(cells, f"{path}, sheet {chosen[0]}, row {n}") for n, cells in enumerate(sheets[chosen[0]], 1)]
        if (records := read_grid(rows, header)) is not None:
            return records
    raise InputError(
        f"{path} must have one sheet whose header has {header.expected}, and has {some(headed) or 'none'}. "
        f"Its sheets are {some(sheets)}."
    )


def read_delimited(path: Path, header: Header) -> list[Record]:
    lines = io.StringIO(read_text(path), newline="").readlines()
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty.")
    opening = {mark: [_cells(line, mark) for line in lines[:_HEADER_WITHIN]] for mark in _DELIMITERS}
    starts = {mark: start for mark, rows in opening.items() if (start := header.find(rows)) is not None}
    # The header settles the delimiter. Without one, it is a .tsv's tab, or the mark that parts every row most.
    widths = {mark: median_high([len(cells) for cells in rows if any(cells)] or [0]) for mark, rows in opening.items()}
    likeliest = "\t" if path.suffix.lower() == ".tsv" and widths["\t"] > 1 else max(widths, key=widths.__getitem__)
    mark = min(starts, key=starts.__getitem__, default=likeliest)
    advice = f"Put double quotes round a value that holds {mark!r}."
    is_readable = starts or header.guess([cells for cells in opening[mark] if sum(map(bool, cells)) > 1][:1] or [[]])
    records = read_grid(_rows(path, lines, starts.get(mark, 0), mark), header, advice) if is_readable else None
    if records is not None:
        return records
    first = next(line for line in lines if line.strip()).strip()[:120]
    raise InputError(f"{path} has no header with {header.expected}. Its first line is {first!r}.")


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:MOST_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Rows:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: Rows = []
    line = start + 1
    # In running text a space follows each comma, but for those within a number.
    parting = re.compile("\t" if delimiter == "\t" else rf"{re.escape(delimiter)}(?!\s|$|(?<=\d,)\d{{3}}\b)")
    try:
        for cells in reader:
            rows.append((cells, f"{path}, line {line}"))
            end = start + reader.line_num
            spanned = filter(str.strip, lines[line - 1 : end])
            if end > line and all(len(parting.findall(text)) >= len(rows[0][0]) - 1 for text in spanned):
                raise InputError(
                    f"{path}, lines {line} to {end}: double quotes join these into one row, though each looks like a "
                    'row. If a quote is part of a value, write it as in """Heroes". If they are one row, save the '
                    "table as xlsx or JSON Lines."
                )
            line = end + 1
    except csv.Error as error:
        place = f"{path}, line {line}"
        problem = too_long(place, "a value") if "field limit" in str(error) else f"{place}: {error}."
        raise InputError(
            f"{problem} A value that starts with a double quote must end with one, and quotes inside it are doubled."
        ) from error
    return rows

"""The cells of an Excel workbook, as the text that it shows."""

import re
import warnings
import zipfile
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any

from lumos_mi.core.errors import InputError, LumosError
from lumos_mi.facts.numbers import Number

MOST_CELLS = 20_000_000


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


def read_sheets(path: Path, most_bytes: int) -> dict[str, list[list[str]]]:
    """Each visible sheet's rows, from its first. A formula gives its saved result."""
    import openpyxl

    sheets: dict[str, list[list[str]]] = {}
    count = 0
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > most_bytes:
                raise InputError(f"{path} unpacks to {size >> 20:,} MiB, and the limit is {most_bytes >> 20} MiB.")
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

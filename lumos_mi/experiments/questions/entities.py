"""The entities that questions are to be about."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from lumos_mi.core.errors import InputError, require_local
from lumos_mi.core.files import PathLike
from lumos_mi.exposure.names import spellings
from lumos_mi.facts.readers.columns import cell, first_of
from lumos_mi.facts.readers.grids import Header
from lumos_mi.facts.readers.records import column_key, read_text
from lumos_mi.facts.readers.tables import read_records

SHORTEST = 4
_NAMES, _BUCKETS = ("entity", "name", "subject", "entities"), ("bucket", "stratum")
_HEADER = Header(lambda keys: first_of(keys, _NAMES) is not None, "an entity column")


def read_entities(given: PathLike | Iterable[str]) -> pd.DataFrame:
    """Distinct names, each with the `bucket` that the user gives it: "head", "tail" or ""."""
    require_local(entities=given)
    rows = _rows(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else [(name, "") for name in given]
    if not all(isinstance(name, str) for name, _ in rows):
        raise InputError("Give the entities as a file, or as a list of names.")
    # Two spellings that a scan matches alike would count each mention twice.
    distinct: dict[tuple[str, ...], tuple[str, str]] = {}
    for name, bucket in rows:
        name = normalize("NFC", " ".join(name.split()))
        if key := spellings([name], ignore_case=True):
            first, its_bucket = distinct.setdefault(key, (name, bucket))
            if bucket and its_bucket and bucket != its_bucket:
                raise InputError(f"{first} is listed as both {its_bucket} and {bucket}. Keep one.")
            distinct[key] = first, its_bucket or bucket
    table = pd.DataFrame(list(distinct.values()), columns=["entity", "bucket"], dtype=str)
    if not (table["entity"].str.len() >= SHORTEST).any():
        raise InputError(f"There is no entity to look for. A name needs at least {SHORTEST} characters.")
    return table


def _rows(path: Path) -> list[tuple[str, str]]:
    if path.suffix.lower() in ("", ".txt"):
        lines = read_text(path).strip().splitlines()
        # A spreadsheet saves a table as .txt too, and a column that was copied from one has its heading.
        heading = list(map(column_key, re.split(r"[\t,;]", lines[0]))) if lines else []
        has_heading = first_of(heading, _NAMES) is not None
        if not has_heading or len(heading) == 1:
            return [(line, "") for line in lines[has_heading:]]
    rows = []
    for record in read_records(path, _HEADER):
        if (key := first_of(record.values, _NAMES)) is None:
            raise InputError(f"{record.place}: there is no entity column.")
        if (bucket := cell(record, first_of(record.values, _BUCKETS)).lower()) not in ("", "head", "torso", "tail"):
            raise InputError(f"{record.place}: a bucket is head, torso or tail, and not {bucket!r}.")
        rows.append((cell(record, key), bucket))
    return rows

"""The entities that questions are to be about."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from lumos_mi.core.errors import InputError
from lumos_mi.core.files import PathLike
from lumos_mi.facts.columns import cell, first_of
from lumos_mi.facts.grids import Header
from lumos_mi.facts.records import read_text
from lumos_mi.facts.tables import read_records

SHORTEST = 4
_NAMES, _BUCKETS = ("entity", "name", "subject", "entities"), ("bucket", "stratum")
_HEADER = Header(lambda keys: first_of(keys, _NAMES) is not None, "an entity column")


def read_entities(given: PathLike | Iterable[str]) -> pd.DataFrame:
    """Distinct names, each with the `bucket` that the user gives it: "head", "tail" or ""."""
    if not isinstance(given, str | os.PathLike):
        rows = [(name, "") for name in given]
    elif (path := Path(given).expanduser()).suffix.lower() in ("", ".txt"):
        rows = [(line, "") for line in read_text(path).splitlines()]
    else:
        rows = []
        for record in read_records(path, _HEADER):
            if (key := first_of(record.values, _NAMES)) is None:
                raise InputError(f"{record.place}: there is no entity column.")
            if (bucket := cell(record, first_of(record.values, _BUCKETS)).lower()) not in ("", "head", "torso", "tail"):
                raise InputError(f"{record.place}: a bucket is head, torso or tail, and not {bucket!r}.")
            rows.append((cell(record, key), bucket))
    if not all(isinstance(name, str) for name, _ in rows):
        raise InputError("Give the entities as a file, or as a list of names.")
    table = pd.DataFrame(
        [(" ".join(name.split()), bucket) for name, bucket in rows], columns=["entity", "bucket"], dtype=str
    )
    table = table[(table["entity"] != "") & ~table["entity"].str.casefold().duplicated()]
    if not (table["entity"].str.len() >= SHORTEST).any():
        raise InputError(f"There is no entity to look for. A name needs at least {SHORTEST} characters.")
    return table.reset_index(drop=True)

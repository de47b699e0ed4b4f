"""Joining a file of exposure counts to facts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.columns import cell, column, read_counts
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.records import read_records

_IDS = ("sub_id", "subj_id", "subject_id")


def join_counts(facts: Sequence[Fact], path: Path, count: str | None) -> tuple[list[Fact], str]:
    """The facts with the file's counts, and the name of the column that they came from.

    Rows match on the subject's id where both sides have one, or else on the subject and the object; and on
    the relation, where the file has one.
    """

    def is_header(keys: Sequence[str]) -> bool:
        return len(keys) > 1 and (column(keys, "subject") is not None or any(key in keys for key in _IDS))

    records = read_records(path, is_header, "a subject column and a count column")
    keys = list(dict.fromkeys(key for record in records for key in record.values))
    count = count or column(keys, "count")
    if count is None or count not in keys:
        raise InputError(
            f"{path} has no column {count or 'count'!r}. Name one of {some(keys, 20)} with --count-column."
        )
    shared_id = next((key for key in _IDS if key in keys and all(key in fact.extra for fact in facts)), None)
    fields = ("relation",) if shared_id else ("relation", "subject", "object")
    on = {field: name for field in fields if (name := column(keys, field))}
    if shared_id:
        on[shared_id] = shared_id
    elif "subject" not in on:
        raise InputError(f"{path} has no subject column to join on. It has {some(keys, 20)}.")

    table: dict[tuple[str, ...], tuple[float | None, str]] = {}
    for record, value in zip(records, read_counts(records, count), strict=True):
        key = tuple(normalize("NFC", cell(record, name)) for name in on.values())
        first, place = table.setdefault(key, (value, record.place))
        if first != value:
            raise InputError(f"{record.place}: {', '.join(key)} has the count {value}, but {first} at {place}.")

    joined = []
    for fact in facts:
        key = tuple(normalize("NFC", getattr(fact, field, None) or fact.extra[field]) for field in on)
        joined.append(replace(fact, exposure=table.get(key, (None,))[0]))
    missing = [fact.describe() for fact in joined if fact.exposure is None]
    if len(missing) == len(joined):
        raise InputError(f"No row of {path} matches a fact on {', '.join(on)}; the first fact is {missing[0]}.")
    if missing:
        warn(f"{len(missing)} of {len(joined)} facts have no count in {path}, so no stratum: {some(missing, 3)}.")
    return joined, count

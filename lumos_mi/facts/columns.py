"""Facts from tables with named columns."""

import ast
import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from warnings import catch_warnings

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.numbers import Notation, Number
from lumos_mi.facts.records import MOST_CHARACTERS, Record, keys_of
from lumos_mi.facts.templates import has_slot, template_of

# The first name that a table has wins.
COLUMNS = {
    "subject": ("subject", "sub_label", "subj", "subject_label", "subject_name", "entity", "head"),
    "relation": ("relation", "prop", "predicate", "property", "rel", "relation_id", "predicate_id"),
    "object": ("object", "obj_label", "obj", "object_label", "answer", "target", "attribute", "tail"),
    "aliases": ("aliases", "object_aliases", "obj_aliases", "possible_answers", "o_aliases", "alias"),
    "subject_aliases": ("subject_aliases", "sub_aliases", "s_aliases"),
    "templates": ("templates", "template", "pattern", "patterns"),
    "prompt": ("prompt", "prompts"),
    "question": ("question",),
    "answers": ("answers", "answer_set", "options", "choices", "candidates"),
    "count": ("count", "exposure", "counts", "frequency", "freq", "occurrences", "popularity", "s_pop"),
    "stratum": ("stratum",),
}
EXPECTED = "a subject and an object column, or a question and its answer"

_QUOTED = "|".join(rf"{mark}(?:[^{mark}\\]|\\.)*{mark}" for mark in "'\"")


def first_of(keys: Iterable[str], names: Sequence[str]) -> str | None:
    present = set(keys)
    return next((name for name in names if name in present), None)


def column(keys: Iterable[str], field: str) -> str | None:
    return first_of(keys, COLUMNS[field])


def is_fact_header(keys: Sequence[str]) -> bool:
    return column(keys, "subject") is not None and column(keys, "object") is not None


def cell(record: Record, key: str | None) -> str:
    """One value as text, or "" where there is none."""
    value = record.values.get(key) if key else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError(f"{record.place}: {key} must be one value, not {str(value)[:60]}.")
    if isinstance(value, bool):
        return json.dumps(value)
    if len(text := "" if value is None else str(value).strip()) > MOST_CHARACTERS:
        raise InputError(f"{record.place}: {key} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
    return text


def cells(record: Record, key: str | None, *, keep_empty: bool = False) -> tuple[str, ...]:
    """A list of texts: a JSON or Python list, or texts separated by "|"."""
    value = record.values.get(key) if key else None
    if isinstance(value, str) and re.fullmatch(rf"\s*\[(?:\s*(?:{_QUOTED}))+\s*\]\s*", value):
        # numpy prints a list without commas, and Python would join its texts into one.
        value = f"[{','.join(re.findall(_QUOTED, value))}]"
    if isinstance(value, str) and re.fullmatch(r"[\[(]\s*(?:['\"\d].*)?[\])]", value.strip(), re.DOTALL):
        for parse in (lambda text: json.loads(text, parse_int=str, parse_float=str), ast.literal_eval):
            with (
                suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
                catch_warnings(action="ignore"),
            ):
                value = parse(value.strip())
                break
    items = value if isinstance(value, list | tuple) else cell(record, key).split("|")
    texts = (cell(Record({str(key): item}, record.place), key) for item in items)
    return tuple(text for text in texts if text or keep_empty)


def other_cells(record: Record, used: Collection[str | None]) -> dict[str, str]:
    """The single values that were not read as anything else."""
    others = (key for key, value in record.values.items() if key not in used and not isinstance(value, list | dict))
    return {key: cell(record, key) for key in others}


def read_counts(records: Sequence[Record], key: str | None) -> list[float | None]:
    """A column of counts, with or without thousands separators. An empty cell is unknown, not zero."""
    texts = [cell(record, key) for record in records]
    notation, counts = Notation(texts), []
    for record, text in zip(records, texts, strict=True):
        given = record.values.get(key or "")
        given = given.value if isinstance(given, Number) else given
        try:
            count = given if isinstance(given, float) and not math.isnan(given) else notation.read(text)
            if count is not None and not 0 <= count < math.inf:
                raise ValueError("is not a number from 0 up")
        except ValueError as error:
            raise InputError(f"{record.place}: the count {text!r} in column {key} {error}.") from None
        counts.append(count)
    return counts


def facts_of(records: Sequence[Record], relation: str, count: str | None = None) -> list[Fact]:
    """One fact per record. `relation` serves a table without that column; `count` names the count column."""
    keys = keys_of(records)
    if records and not is_fact_header(keys):
        raise InputError(f"{records[0].place}: expected {EXPECTED}, found {some(keys)}.")
    names = {field: column(keys, field) for field in COLUMNS}
    names["count"] = count or names["count"]
    used = set(names.values())
    _warn_of_rivals(keys, ["subject", "object"] if count else ["subject", "object", "count"])
    is_worded = any(names[field] for field in ("templates", "prompt", "question"))
    facts = []
    for record, exposure in zip(records, read_counts(records, names["count"]), strict=True):
        subject = cell(record, names["subject"])
        row_relation = cell(record, names["relation"]) if names["relation"] else relation
        templates = _wordings(record, names, subject) if subject else ()
        if not is_worded and has_slot(row_relation):
            templates = (row_relation,)
        facts.append(
            Fact(
                subject=subject,
                relation=row_relation,
                object=cell(record, names["object"]),
                aliases=cells(record, names["aliases"]),
                subject_aliases=cells(record, names["subject_aliases"]),
                templates=templates,
                answers=cells(record, names["answers"]),
                exposure=exposure,
                stratum=cell(record, names["stratum"]),
                extra=other_cells(record, used),
                place=record.place,
            )
        )
    return facts


def _warn_of_rivals(keys: Sequence[str], fields: Sequence[str]) -> None:
    for field in fields:
        found = [name for name in COLUMNS[field] if name in keys]
        # Published sets put a label beside an identifier.
        if len(found) > 1 and found[0] != field and not found[0].endswith("_label"):
            warn(f"The {field} is read from the column {found[0]}, not {some(found[1:])}. To choose, name one {field}.")


def _wordings(record: Record, names: dict[str, str | None], subject: str) -> tuple[str, ...]:
    if templates := cells(record, names["templates"]):
        return templates
    key = names["prompt"]
    is_list = isinstance(record.values.get(key or ""), list)
    if prompts := cells(record, key) if is_list else tuple(filter(None, [cell(record, key)])):
        return tuple(template_of(prompt, subject, record.place) for prompt in prompts)
    if question := cell(record, names["question"]):
        return (template_of(f"Q: {question} A:", subject, record.place),)
    return ()

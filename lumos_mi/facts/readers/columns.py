"""Facts from tables with named columns."""

import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from lumos_mi.core.errors import InputError, some
from lumos_mi.core.names import Decimal
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.readers.literals import structure
from lumos_mi.facts.readers.numbers import SETTLE, AmbiguousError, Notation, Number, decimal_mark
from lumos_mi.facts.readers.records import MOST_CHARACTERS, Record, each, keys_of, too_long
from lumos_mi.facts.templates import has_slot, split_templates, template_of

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
EXPECTED = "a subject and an object column, or a question and its answer (--column ROLE=NAME names any other)"

DATE = ("date", "question_date", "published", "created", "timestamp", "year")
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[ T]00:00:00(?:\.0+)?")
TRUTH = ("is_true", "truth", "truth_value", "is_correct", "label")
WORDINGS = ("templates", "prompt", "question")
_PROSE_FIELDS = ("title", "text", "sentences", "contexts", "content", "paragraph_text", "passage_text")
# These say what their column is, whatever stands beside it. Published sets put a label beside an identifier.
_TELLING = re.compile(r"(?:sub|obj)(?:j|ject|ect)?(?:_label|_name)?|count|exposure")


class Read(NamedTuple):
    """What a reader made of a table, and the keys of the columns that went into it."""

    facts: list[Fact]
    keys: set[str | None]


def first_of(keys: Iterable[str], names: Sequence[str]) -> str | None:
    present = set(keys)
    return next((name for name in names if name in present), None)


def column(keys: Iterable[str], field: str) -> str | None:
    return first_of(keys, COLUMNS[field])


def is_fact_header(keys: Sequence[str]) -> bool:
    return column(keys, "subject") is not None and column(keys, "object") is not None


def is_missing(value: object) -> bool:
    """pandas holds a missing cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def cell(record: Record, key: str | None) -> str:
    """One value as text, or "" where there is none."""
    value = record.values.get(key) if key else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError(f"{record.place}: {key} must be one value, not {str(value)[:60]}.")
    if isinstance(value, bool):
        return json.dumps(value)
    if len(text := "" if is_missing(value) else str(value).strip()) > MOST_CHARACTERS:
        raise InputError(too_long(record.place, str(key), len(text)))
    # pandas holds a date as its midnight.
    return date[1] if (date := _MIDNIGHT.fullmatch(text)) else text


def loose_text(record: Record, key: str | None) -> str:
    """`cell`, for telling what kind of table this is, which one bad row must not prevent."""
    with suppress(InputError):
        return cell(record, key)
    return ""


def cells(record: Record, key: str | None, *, keep_empty: bool = False) -> tuple[str, ...]:
    """A list of texts: a JSON or Python list, or texts separated by "|"."""
    value = structure(record.values.get(key)) if key else None
    items = value if isinstance(value, list | tuple) else cell(record, key).split("|")
    texts = (cell(Record({str(key): item}, record.place), key) for item in items)
    return tuple(text for text in texts if text or keep_empty)


def prose(value: object) -> str:
    """All the text in a value, a line for each part: a passage may come as sentences, or as titled paragraphs."""
    value = structure(value)
    if isinstance(value, dict):
        parts = [item for key, item in value.items() if key in _PROSE_FIELDS] or list(value.values())
        if all(isinstance(part, list) for part in parts) and len({len(part) for part in parts}) == 1:
            # datasets keeps a list of objects as an object of lists.
            parts = list(zip(*parts, strict=True))
        value = parts
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(prose, value)))
    return "" if is_missing(value) else str(value).strip()


def other_cells(record: Record, used: Collection[str | None]) -> dict[str, str]:
    """The single values that were not read as anything else."""
    others = (key for key, value in record.values.items() if key not in used and not isinstance(value, list | dict))
    return {key: cell(record, key) for key in others}


def with_whole_numbers(records: Sequence[Record], key: str | None) -> Sequence[Record]:
    """One gap makes pandas write a whole column of years as 1969.0, which no model would say."""
    texts = [loose_text(record, key) for record in records]
    if key is None or all(texts) or not all(re.fullmatch(r"(?:-?\d+\.0)?", text) for text in texts):
        return records
    return [
        Record(row.values | {key: text[:-2]}, row.place) if text else row
        for row, text in zip(records, texts, strict=True)
    ]


def with_counts(records: Sequence[Record], key: str | None, decimal: Decimal | None) -> list[Record]:
    """The records, each with a number or None in its count column. An empty cell is unknown, not zero."""
    if key is None:
        return list(records)

    def typed(name: str) -> list[str]:
        values = (record.values.get(name) for record in records)
        return [value.strip() if type(value) is str else "" for value in values]

    # The column's own counts have the first word, and then the table's other numbers.
    texts = typed(key)
    is_marked = any("." in text or "," in text for text in texts)
    if not decimal and is_marked and not decimal_mark([texts]):
        decimal = decimal_mark(map(typed, keys_of(records)))
    notation, doubts = Notation(texts, decimal), []

    def counted(record: Record) -> Record:
        given, text = record.values.get(key), cell(record, key)
        given = given.value if isinstance(given, Number) else given
        try:
            count = given if isinstance(given, float) and not math.isnan(given) else notation.read(text)
            if count is not None and not 0 <= count < math.inf:
                raise ValueError("is not a number from 0 up")
        except ValueError as error:
            problem = f"{record.place}: the count {text!r} in column {key} {error}."
            if not isinstance(error, AmbiguousError):
                raise InputError(problem) from None
            doubts.append(problem)
            return record
        return Record(record.values | {key: count}, record.place)

    found = each(counted, records)
    if doubts:
        raise InputError(doubts[0])
    if notation.is_guess:
        raise InputError(
            f"{records[0].place}: counts such as {max(texts, key=len)} could be thousands or fractions. {SETTLE}."
        )
    return found


def facts_of(records: Sequence[Record], relation: str, count: str | None = None) -> Read:
    """One fact per record. `relation` serves a table without that column, and `count` names the count column."""
    keys = keys_of(records)
    if records and not is_fact_header(keys):
        raise InputError(f"{records[0].place}: expected {EXPECTED}, found {some(keys)}.")
    names = {field: column(keys, field) for field in COLUMNS} | {"count": count}
    used = set(names.values())
    require_one_column(records, "subject", "--column subject=")
    require_one_column(records, "object", "--column object=")
    is_worded = any(names[field] for field in WORDINGS)

    def fact_of(record: Record) -> Fact:
        subject = cell(record, names["subject"])
        row_relation = cell(record, names["relation"]) if names["relation"] else relation
        templates = _wordings(record, names, subject) if subject else ()
        return Fact(
            subject=subject,
            relation=row_relation,
            object=cell(record, names["object"]),
            aliases=cells(record, names["aliases"]),
            subject_aliases=cells(record, names["subject_aliases"]),
            templates=(row_relation,) if not is_worded and has_slot(row_relation) else templates,
            answers=cells(record, names["answers"]),
            exposure=record.values.get(count or ""),
            stratum=cell(record, names["stratum"]),
            extra=other_cells(record, used),
            place=record.place,
        )

    # A row is worded by the first of these columns that it fills.
    wordings = [key for field in WORDINGS if (key := names[field])]
    served = {next((key for key in wordings if record.values.get(key)), None) for record in records}
    return Read(each(fact_of, records), used - set(wordings) | served)


def require_one_column(records: Sequence[Record], field: str, flag: str) -> None:
    """Of two columns that could each have a role, and that differ, the user must choose."""
    keys = keys_of(records)
    first, *others = [name for name in COLUMNS[field] if name in keys] or [""]
    for other in () if _TELLING.fullmatch(first) else others:
        if any(record.values.get(first) != record.values.get(other) for record in records):
            raise InputError(
                f"{records[0].place}: the {field} could be in the column {first} or in {other}. Choose with "
                f"{flag}{first} or {flag}{other}."
            )


def template_cells(record: Record, key: str | None) -> tuple[str, ...]:
    is_list = isinstance(structure(record.values.get(key or "")), list | tuple)
    return cells(record, key) if is_list else tuple(split_templates(cell(record, key), record.place))


def _wordings(record: Record, names: dict[str, str | None], subject: str) -> tuple[str, ...]:
    if templates := template_cells(record, names["templates"]):
        return templates
    key = names["prompt"]
    is_list = isinstance(structure(record.values.get(key or "")), list)
    if prompts := cells(record, key) if is_list else tuple(filter(None, [cell(record, key)])):
        answer = cell(record, names["object"])
        return tuple(template_of(prompt, subject, record.place, answer) for prompt in prompts)
    if question := cell(record, names["question"]):
        return (template_of(f"Q: {question} A:", subject, record.place),)
    return ()

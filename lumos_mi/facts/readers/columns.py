"""Facts from tables with named columns."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from lumos_mi.core.errors import InputError, some
from lumos_mi.core.names import Decimal
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.readers.numbers import SETTLE, AmbiguousError, Notation, Number, decimal_mark
from lumos_mi.facts.readers.records import Record, each, first_of, keys_of, structure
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
TRUTH = ("is_true", "truth", "truth_value", "is_correct", "label")
# These say what their column is, whatever stands beside it. Published sets put a label beside an identifier.
_TELLING = re.compile(r"(?:sub|obj)(?:j|ject|ect)?(?:_label|_name)?|count|exposure")

Keys: TypeAlias = set[str | None]


class Read(NamedTuple):
    """What a reader made of a table, and the keys of the columns that went into it."""

    facts: list[Fact]
    keys: Keys


def column(keys: Iterable[str], field: str) -> str | None:
    return first_of(keys, COLUMNS[field])


def is_fact_header(keys: Sequence[str]) -> bool:
    return column(keys, "subject") is not None and column(keys, "object") is not None


def is_worded(keys: Sequence[str]) -> bool:
    return bool(column(keys, "templates") or column(keys, "prompt"))


def with_whole_numbers(records: Sequence[Record], key: str | None) -> Sequence[Record]:
    """One gap makes pandas write a whole column of years as 1969.0, which no model would say."""
    texts = [record.loose_cell(key) for record in records]
    if key is None or all(texts) or not all(re.fullmatch(r"(?:-?\d+\.0)?", text) for text in texts):
        return records
    return [row.having({key: text[:-2]}) if text else row for row, text in zip(records, texts, strict=True)]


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
        given, text = record.values.get(key), record.cell(key)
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
        return record.having({key: count})

    found = each(counted, records)
    if doubts:
        raise InputError(doubts[0])
    if notation.is_guess:
        longest = max(texts, key=len)
        raise InputError(f"{records[0].place}: counts such as {longest} could be thousands or fractions. {SETTLE}.")
    return found


def facts_of(records: Sequence[Record], relation: str, count: str | None = None) -> Read:
    """One fact per record. `relation` serves a table without that column, and `count` names the count column."""
    keys = keys_of(records)
    if records and not is_fact_header(keys):
        raise InputError(f"{records[0].place}: expected {EXPECTED}, found {some(keys)}.")
    names = {field: column(keys, field) for field in COLUMNS} | {"count": count}
    used = set(names.values())
    require_one_column(records, "subject")
    require_one_column(records, "object")
    # A row is worded by the first of these columns that it fills.
    wordings = [key for field in ("templates", "prompt", "question") if (key := names[field])]

    def fact_of(record: Record) -> Fact:
        subject = record.cell(names["subject"])
        row_relation = record.cell(names["relation"]) if names["relation"] else relation
        templates = _wordings(record, names, subject) if subject else ()
        return Fact(
            subject=subject,
            relation=row_relation,
            object=record.cell(names["object"]),
            aliases=record.cells(names["aliases"]),
            subject_aliases=record.cells(names["subject_aliases"]),
            templates=(row_relation,) if not wordings and has_slot(row_relation) else templates,
            answers=record.cells(names["answers"]),
            exposure=record.values.get(count or ""),
            stratum=record.cell(names["stratum"]),
            extra=record.other_cells(used),
            place=record.place,
        )

    served = {next((key for key in wordings if record.values.get(key)), None) for record in records}
    return Read(each(fact_of, records), used - set(wordings) | served)


def require_one_column(records: Sequence[Record], field: str) -> None:
    """Of two columns that could each have a role, and that differ, the user must choose."""
    keys, flag = keys_of(records), "--count-column " if field == "count" else f"--column {field}="
    first, *others = [name for name in COLUMNS[field] if name in keys] or [""]
    for other in () if _TELLING.fullmatch(first) else others:
        if any(record.values.get(first) != record.values.get(other) for record in records):
            raise InputError(
                f"{records[0].place}: the {field} could be in the column {first} or in {other}. Choose with "
                f"{flag}{first} or {flag}{other}."
            )


def template_cells(record: Record, key: str | None) -> tuple[str, ...]:
    is_list = isinstance(structure(record.values.get(key or "")), list | tuple)
    return record.cells(key) if is_list else tuple(split_templates(record.cell(key), record.place))


def _wordings(record: Record, names: dict[str, str | None], subject: str) -> tuple[str, ...]:
    if templates := template_cells(record, names["templates"]):
        return templates
    key = names["prompt"]
    is_list = isinstance(structure(record.values.get(key or "")), list)
    if prompts := record.cells(key) if is_list else tuple(filter(None, [record.cell(key)])):
        answer = record.cell(names["object"])
        return tuple(template_of(prompt, subject, record.place, answer) for prompt in prompts)
    if question := record.cell(names["question"]):
        return (template_of(f"Q: {question} A:", subject, record.place),)
    return ()

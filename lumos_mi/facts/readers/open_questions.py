"""Questions without options, as NQ-open and TriviaQA have them: each with an answer and its aliases."""

import re
from collections.abc import Collection, Sequence

from lumos_mi.core.errors import InputError, some
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.readers.columns import COLUMNS, Read, cell, cells, column, first_of, is_fact_header, loose_text
from lumos_mi.facts.readers.literals import structure
from lumos_mi.facts.readers.records import Record, each, keys_of, record_of
from lumos_mi.facts.readers.stems import QUESTION, Stems
from lumos_mi.facts.templates import has_slot

_ANSWER = (
    *("answer", "answer_text", "answers", "correct_answer"),
    *("gold_answer", "gold_answers", "golden_answers", "possible_answers", "answers_spans"),
)
_ALIASES = (*COLUMNS["aliases"], "answer_aliases", "answer_alias")
# Where an answer is an object, these fields hold its names: in TriviaQA, SQuAD, DROP and TempLAMA.
_NAMES = ("value", "text", "spans", "name", "aliases")


def is_header(keys: Sequence[str]) -> bool:
    return bool(first_of(keys, QUESTION) and first_of(keys, _ANSWER))


def holds_questions(records: Sequence[Record], keys: Sequence[str]) -> bool:
    """A table of facts may have a question column too. Its questions then name its subjects."""
    if not is_header(keys) or not is_fact_header(keys):
        return is_header(keys)
    if column(keys, "templates") or column(keys, "prompt"):
        return False
    pairs = ((loose_text(row, column(keys, "subject")), loose_text(row, first_of(keys, QUESTION))) for row in records)
    return not any(name.casefold() in asked.casefold() or has_slot(asked) for name, asked in pairs)


def _names(record: Record, key: str) -> tuple[str, ...]:
    value = structure(record.values.get(key))
    parts = value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, dict) for part in parts):
        # One bar on each side is an absolute value, and parts nothing.
        return (text,) if isinstance(value, str) and _is_barred(text := cell(record, key)) else cells(record, key)
    return tuple(name for part in parts for field in _NAMES for name in cells(record_of(part, record.place), field))


def _is_barred(text: str) -> bool:
    return text.startswith("|") and text.count("|") == 2


def questions_of(records: Sequence[Record], count: str | None, named: Collection[str]) -> Read:
    """One question per record. The first of its answers is the object, and the others are aliases."""
    keys = keys_of(records)
    answer, aliases = str(first_of(keys, _ANSWER)), first_of(keys, _ALIASES)
    stems, used = Stems(records, count, named), {answer, aliases}

    def question_of(record: Record) -> Fact:
        fact, names = stems.fact(record, used), _names(record, answer)
        if not names:
            raise InputError(f"{record.place}: the answer is empty.")
        return changed(fact, object=names[0], aliases=(*names[1:], *cells(record, aliases)), answers=names[:1])

    questions = each(question_of, records)
    if questions and all(re.fullmatch(r"\(?[A-Ea-e][.)]?", question.object) for question in questions):
        raise InputError(
            f"{records[0].place}: every answer is a letter, but no column holds the options. Name them A, B, C and "
            f"so on, or name their columns with --column options=NAME. The columns are {some(keys)}."
        )
    return Read(questions, stems.keys | used)

"""Questions without options, as NQ-open and TriviaQA have them: each with an answer and its aliases."""

import re
from collections.abc import Sequence

from lumos_mi.core.errors import InputError, some
from lumos_mi.facts.bad_rows import each
from lumos_mi.facts.columns import COLUMNS, cell, cells, column, first_of, is_fact_header, loose_text, other_cells
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.literals import structure
from lumos_mi.facts.quizzes import ENTITY, QUESTION, TEMPLATE, TOPIC, warn_of_passages
from lumos_mi.facts.records import Record, keys_of, record_of
from lumos_mi.facts.templates import has_slot

_ANSWER = ("answer", "answers", "correct_answer", "gold_answer", "gold_answers", "golden_answers", "possible_answers")
_ALIASES = (*COLUMNS["aliases"], "answer_aliases")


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
    """TriviaQA keeps an answer's value beside its aliases, and SQuAD its texts beside their places."""
    if not isinstance(value := structure(record.values.get(key)), dict):
        return cells(record, key)
    inner = record_of(value, record.place)
    return (*cells(inner, "value"), *cells(inner, "text"), *cells(inner, "aliases"))


def questions_of(records: Sequence[Record], count: str | None) -> list[Fact]:
    """One question per record. The first of its answers is the object, and the others are aliases."""
    keys = keys_of(records)
    asked, answer, aliases, topic = (first_of(keys, names) for names in (QUESTION, _ANSWER, _ALIASES, TOPIC))
    used = {asked, answer, aliases, topic, count, "stratum"}

    def question_of(record: Record) -> Fact:
        names = _names(record, str(answer))
        if not cell(record, asked) or not names:
            raise InputError(f"{record.place}: the {'answer' if cell(record, asked) else 'question'} is empty.")
        return Fact(
            subject=cell(record, asked),
            relation=cell(record, topic) or "question",
            object=names[0],
            aliases=(*names[1:], *cells(record, aliases)),
            subject_aliases=tuple({cell(record, ENTITY)} - {""}),
            templates=(TEMPLATE,),
            answers=names[:1],
            exposure=record.values.get(count or ""),
            stratum=cell(record, "stratum"),
            extra=other_cells(record, used),
            place=record.place,
        )

    questions = each(question_of, records)
    if questions and all(re.fullmatch(r"\(?[A-Ea-e][.)]?", question.object) for question in questions):
        raise InputError(
            f"{records[0].place}: every answer is a letter, but no column holds the options. Name them A, B, C and "
            f"so on, or name their columns with --column options=NAME. The columns are {some(keys)}."
        )
    warn_of_passages(records, keys)
    return questions

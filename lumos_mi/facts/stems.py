"""What questions with and without options have in common: their text, their passage, their entity and their topic."""

from collections.abc import Collection, Sequence

from lumos_mi.core.errors import InputError
from lumos_mi.core.text import comparable
from lumos_mi.facts import passages
from lumos_mi.facts.columns import cell, cells, column, first_of, loose_text, other_cells
from lumos_mi.facts.fact import QUESTION_ALONE, Fact
from lumos_mi.facts.records import Record, keys_of
from lumos_mi.facts.templates import has_slot, with_subject

TEMPLATE = "Question: {subject}\nAnswer: {object}"
ENTITY = "entity"
QUESTION = ("question", "question_sentence", "question_text", "question_stem", "stem", "query", "problem")
TOPIC = ("relation", "topic", "category", "subject")
# With fewer rows, most could well have a topic of their own.
_MANY_ROWS = 120
# Fewer passages could not fill the folds.
_MANY_PASSAGES = 5


def _holds_entities(records: Sequence[Record], key: str, asked: str) -> bool:
    """A subject is a school subject in MMLU. In zsRE it is what the question names, and few questions share it."""
    names = [comparable(loose_text(record, key)) for record in records]
    questions = (loose_text(record, asked) for record in records)
    named = sum(name in comparable(text) or has_slot(text) for name, text in zip(names, questions, strict=True) if name)
    return 2 * named > sum(map(bool, names)) or 2 * len(set(names)) > len(names) > _MANY_ROWS


class Stems:
    """Reads those parts of a table's rows. `named` has the keys of the columns whose roles the user gave."""

    def __init__(self, records: Sequence[Record], count: str | None, named: Collection[str]) -> None:
        keys = keys_of(records)
        self._count = count
        self._asked = str(first_of(keys, QUESTION))
        subject = column([key for key in keys if key != ENTITY], "subject")
        is_entity = subject and (subject in named or _holds_entities(records, subject, self._asked))
        self._entity = subject if is_entity and ENTITY not in keys else ENTITY
        self._topic = first_of([key for key in keys if key != subject or not is_entity], TOPIC)
        if "relation" in named and "relation" not in keys:
            self._topic = None
        self._aliases = column(keys, "subject_aliases")
        self._shown = passages.passage_keys(records, keys)
        passages.announce(records, keys, self._shown)
        self._groups = len({passages.passage_of(record, self._shown) for record in records}) >= _MANY_PASSAGES
        self._used = {self._asked, self._topic, self._aliases, count, "stratum", *self._shown}

    @property
    def keys(self) -> set[str | None]:
        return self._used | {self._entity}

    def fact(self, record: Record, used: Collection[str | None]) -> Fact:
        """The question, as yet without an answer. `used` has the keys of the columns that hold that."""
        if not (question := cell(record, self._asked)):
            raise InputError(f"{record.place}: the question is empty.")
        entity, passage = cell(record, self._entity), passages.passage_of(record, self._shown)
        if entity and self._entity != ENTITY:
            question = with_subject(question, entity)
        # The first of these is what the question is about, and questions about one thing share a fold.
        about = [entity if entity != "unknown" else "", *cells(record, self._aliases), passage * self._groups]
        alone = {QUESTION_ALONE: question.removeprefix(passage).strip()} if passage else {}
        return Fact(
            subject=passages.after(passage, question),
            relation=cell(record, self._topic) or "question",
            object="",
            subject_aliases=tuple(filter(None, about)),
            templates=(TEMPLATE,),
            exposure=record.values.get(self._count or ""),
            stratum=cell(record, "stratum"),
            extra=alone | other_cells(record, {*self._used, *used}),
            place=record.place,
        )

"""What questions with and without options have in common: their text, their passage, their entity and their topic."""

import re
from collections.abc import Collection, Sequence
from itertools import islice

from lumos_mi.core.errors import InputError, some
from lumos_mi.core.progress import notify
from lumos_mi.core.text import comparable
from lumos_mi.facts.fact import QUESTION_ALONE, Fact
from lumos_mi.facts.mentions import is_unspaced
from lumos_mi.facts.readers.columns import cell, cells, column, first_of, loose_text, other_cells, prose
from lumos_mi.facts.readers.records import Record, keys_of
from lumos_mi.facts.templates import has_slot, with_subject

# `--column passage=NAME` gives a column this key.
NAMED = "shown_passage"
PASSAGE = (
    NAMED,
    *("passage", "passages", "flores_passage", "reading_passage", "passage_text"),
    *("context", "contexts", "paragraph", "paragraphs", "article"),
    *("story", "body", "narrative", "scenario", "premise", "dialogue", "vignette", "situation"),
)
# A closed-book question may keep the text that it was written from, as RealTimeQA and SciQ do.
_SOURCES = ("evidence", "support", "document", "documents", "background", "hint", "table", "text", "fact1", "ctxs")
# `lumos-mi questions` writes closed-book questions, with this column.
_WRITTEN_BY = "model_written_by"
_WORD_BREAK = re.compile(r"\S\s+\S")
TEMPLATE = "Question: {subject}\nAnswer: {object}"
ENTITY = "entity"
QUESTION = ("question", "question_sentence", "question_text", "question_stem", "stem", "query", "problem")
TOPIC = ("relation", "topic", "category", "subject")
# With fewer rows, most could well have a topic of their own.
_MANY_ROWS = 120
# Fewer passages could not fill the folds.
_MANY_PASSAGES = 5


def _texts(records: Sequence[Record], key: str) -> list[str]:
    """Enough of a column to tell what it holds."""
    return list(islice(filter(None, (prose(record.values.get(key)) for record in records)), 200))


def _is_text(records: Sequence[Record], key: str) -> bool:
    """A column named article may also hold numbers, links or "the"."""
    texts = _texts(records, key)
    return 2 * sum(bool(_WORD_BREAK.search(text)) or is_unspaced(text[-1]) for text in texts) > len(texts)


def passage_keys(records: Sequence[Record], keys: Sequence[str]) -> list[str]:
    """The columns that are shown, in the table's order."""
    if _WRITTEN_BY in keys:
        return [NAMED] if NAMED in keys else []
    return [key for key in keys if key == NAMED or (key in PASSAGE and _is_text(records, key))]


def announce(records: Sequence[Record], keys: Sequence[str], shown: Sequence[str]) -> None:
    if NAMED in shown or any(f"{key}_given" in keys for key in PASSAGE):
        return
    table = records[0].place.rpartition(", ")[0] or "The table"
    if shown:
        notify(f"{table}: each question is shown after its {some(shown)}. To ask without it, pass --column passage=.")
    elif hidden := [key for key in keys if key in (*PASSAGE, *_SOURCES) and _texts(records, key)]:
        notify(f"{table}: the model is not shown {some(hidden)}. To show it, pass --column passage={hidden[0]}.")


def passage_of(record: Record, shown: Sequence[str]) -> str:
    return prose([record.values.get(key) for key in shown]) if shown else ""


def after(passage: str, question: str) -> str:
    """Some sets have written the passage into the question too."""
    is_within = not passage or " ".join(question.split()).startswith(" ".join(passage.split()))
    return question if is_within else f"{passage}\n{question}"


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
        self._shown = passage_keys(records, keys)
        announce(records, keys, self._shown)
        self._groups = len({passage_of(record, self._shown) for record in records}) >= _MANY_PASSAGES
        self._used = {self._asked, self._topic, self._aliases, count, "stratum", *self._shown}

    @property
    def keys(self) -> set[str | None]:
        return self._used | {self._entity}

    def fact(self, record: Record, used: Collection[str | None]) -> Fact:
        """The question, as yet without an answer. `used` has the keys of the columns that hold that."""
        if not (question := cell(record, self._asked)):
            raise InputError(f"{record.place}: the question is empty.")
        entity, passage = cell(record, self._entity), passage_of(record, self._shown)
        if entity and self._entity != ENTITY:
            question = with_subject(question, entity)
        # The first of these is what the question is about, and questions about one thing share a fold.
        about = [entity if entity != "unknown" else "", *cells(record, self._aliases), passage * self._groups]
        alone = {QUESTION_ALONE: question.removeprefix(passage).strip()} if passage else {}
        return Fact(
            subject=after(passage, question),
            relation=cell(record, self._topic) or "question",
            object="",
            subject_aliases=tuple(filter(None, about)),
            templates=(TEMPLATE,),
            exposure=record.values.get(self._count or ""),
            stratum=cell(record, "stratum"),
            extra=alone | other_cells(record, {*self._used, *used}),
            place=record.place,
        )

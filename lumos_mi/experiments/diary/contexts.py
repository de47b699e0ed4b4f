"""A question with an answer after it, true or the model's own, and the places in it that matter for stopping."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lumos_mi.experiments.diary import diaries
from lumos_mi.experiments.diary.diaries import Diarist, pieces_of
from lumos_mi.experiments.diary.recall import Language, Recall, is_entry
from lumos_mi.facts.templates import Span
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Row

FORCED, GENERATED = ("teacher_forced", "self_generated")
POSITIONS = ("name", "title", "boundary")
PLACES = ("name", "question_end", "title_name", "title", "number", "contents", "boundary")
# The mechanism is traced at these groups of places. A name's mentions can stand in for each other, so they go together.
GROUPS = {"names": ("name", "title_name")} | {
    place: (place,) for place in PLACES if place not in ("name", "title_name")
}
ROLES = ("question_name", "title_names", "title_ends", "contents", "boundary")


@dataclass(frozen=True)
class Entry:
    """An entry's tokens. The state at `boundary` decides whether another entry follows."""

    name: Span
    title: int
    contents: Span
    boundary: int


@dataclass(frozen=True)
class Context:
    """`entries` are those up to the first that is malformed, and no more than the diarist has."""

    diarist: Diarist
    row: Row
    name: Span
    entries: tuple[Entry, ...]

    def position(self, place: str, number: int) -> int:
        """The last token of one of PLACES, in the question or in entry `number`. A title ends before its number."""
        entry = self.entries[number - 1]
        ends = self.name[1], self.row.prompt_length, entry.name[1], entry.title + 1, *entry.contents, entry.boundary + 1
        return ends[PLACES.index(place)] - 1

    def text_to(self, position: int) -> str:
        return self.row.text[: self.row.offsets[position][1]]

    def row_to(self, number: int) -> Row:
        """The context as the model has it when it decides after entry `number`."""
        length = self.entries[number - 1].boundary + 1
        return Row(self.row.ids[:length], self.text_to(length - 1), self.row.offsets[:length], length)

    def spans(self, role: str, number: int) -> list[Span]:
        """A role's tokens, in the question and the entries up to `number`. The last boundary is its own role alone."""
        entries, last = self.entries[:number], self.entries[number - 1].boundary
        return {
            "question_name": [self.name],
            "title_names": [entry.name for entry in entries],
            "title_ends": [(entry.name[1], entry.contents[0]) for entry in entries],
            "contents": [(entry.contents[0], min(entry.boundary + 1, last)) for entry in entries],
            "boundary": [(last, last + 1)],
        }[role]


def forced(model: Model, language: Language, diarists: Sequence[Diarist]) -> list[Context]:
    answers = [diaries.answer(diarist, entry_end=language.design.entry_end) for diarist in diarists]
    return list(_contexts(model, language, diarists, answers))


def generated(model: Model, language: Language, recalls: Sequence[Recall]) -> list[Context]:
    """Entries end where the output's text no longer encodes to the tokens that were generated."""
    diarists, found = [recall.diarist for recall in recalls], []
    # Some tokenizers drop or add spaces in decoding.
    answers = [diaries.ENTRY.join(piece and f" {piece}" for piece in pieces_of(recall.text)) for recall in recalls]
    for context, recall in zip(_contexts(model, language, diarists, answers), recalls, strict=True):
        real, ids = (*context.row.prompt.ids, *recall.ids), context.row.ids
        same = tuple(entry for entry in context.entries if ids[: entry.boundary + 1] == real[: entry.boundary + 1])
        found.append(Context(context.diarist, context.row, context.name, same))
    return found


def _contexts(
    model: Model, language: Language, diarists: Sequence[Diarist], answers: Sequence[str]
) -> Iterator[Context]:
    questions = model.encode([diaries.question(diarist.name) for diarist in diarists])
    rows = model.encode([question.text + answer for question, answer in zip(questions, answers, strict=True)])
    for diarist, row, question in zip(diarists, rows, questions, strict=True):
        named = question.text.index(diarist.name)
        entries = tuple(_entries(row, len(question.text), entry_end=language.design.entry_end))[: len(diarist.entries)]
        name = row.tokens_in((named, named + len(diarist.name)))
        yield Context(diarist, replace(row, prompt_length=len(question.ids)), name, entries)


def _entries(row: Row, start: int, *, entry_end: bool) -> Iterator[Entry]:
    pieces = row.text[start:].split(diaries.ENTRY)
    for piece in pieces[:-1] if entry_end else pieces:
        if not is_entry(piece[1:]):
            return
        stop, name_end = piece.index("."), piece.index("'s diary entry")
        end = start + len(piece)
        contents = row.tokens_in((start + stop + 1, end))
        yield Entry(
            name=row.tokens_in((start + len(diaries.OPENER) + 1, start + name_end)),
            title=row.tokens_in((start, start + name_end + len("'s diary entry")))[1] - 1,
            contents=contents,
            boundary=contents[1] - (not entry_end),
        )
        start = end + len(diaries.ENTRY)

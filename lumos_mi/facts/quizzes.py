"""Multiple-choice questions from tables.

A question is a `Fact` whose subject is its text, whose object is the right option, and whose answers are its options.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase as LETTERS

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.answer_sets import with_lists
from lumos_mi.facts.bad_rows import each, reject
from lumos_mi.facts.columns import cell, cells, column, first_of, loose_text, other_cells
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.records import Record, keys_of
from lumos_mi.facts.templates import has_slot

TEMPLATE = "Question: {subject}\nAnswer: {object}"
ENTITY = "entity"

QUESTION = ("question", "question_sentence", "question_text", "question_stem", "stem", "query")
LISTED = ("options", "choices", "answers", "candidates")
_SPREAD = re.compile(r"(?:(?:option|choice|answer|opt|op)_?)?([a-z])|(?:option|choice|answer|opt)_?(\d\d?)")
_WRONG = re.compile(r"(?:distractors?|(?:incorrect|wrong)_(?:answers?|options?))_?\d*")
# A column's name may settle how it points at the right option.
SETTLED = {"answer_text": "text", "answer_letter": "letter", "answer_index": "index", "answer_number": "number"}
ANSWER = (
    *SETTLED,
    "answer",
    "correct_answer",
    "answerkey",
    "answer_key",
    "correct",
    "correct_option",
    "gold",
    "label",
)
TOPIC = ("relation", "topic", "category", "subject")
_POINTER = re.compile(r"(?:(?i:option|choice) )?\(?([A-Za-z])(?:[.):]\s*(.*))?|[0-9]{1,2}", re.DOTALL)
_PASSAGE = ("passage", "context", "paragraph", "article", "story")
_ORDER_MATTERS = re.compile(r"(?i:\bof the (?:above|below)\b|\([a-e]\) (?:and|or|&) \()|\b[A-E] (?:and|or|&) [A-E]\b")


def _spread(keys: Iterable[str]) -> list[str]:
    """The columns that hold one option each, such as A to D or option_1 to option_4, in their own order."""
    found = {match[1] or int(match[2]): key for key in keys if (match := _SPREAD.fullmatch(key))}
    for order in (LETTERS.lower(), range(len(LETTERS)), range(1, len(LETTERS) + 1)):
        if len(run := [found[mark] for mark in takewhile(found.__contains__, order)]) > 1:
            return run
    return []


def is_question_header(keys: Sequence[str]) -> bool:
    has_options = first_of(keys, LISTED) or _spread(keys) or any(map(_WRONG.fullmatch, keys))
    return bool(first_of(keys, QUESTION) and first_of(keys, ANSWER) and has_options)


def _names_subjects(records: Sequence[Record], subject: str) -> bool:
    asked = ((loose_text(record, subject), loose_text(record, "question")) for record in records)
    return all(name in question or has_slot(question) for name, question in asked)


def holds_questions(records: Sequence[Record], keys: Sequence[str]) -> bool:
    """A table of facts may have questions and options too, but then it names subjects and spells out its answers."""
    if not is_question_header(keys):
        return False
    subject = column([key for key in keys if key != ENTITY], "subject")
    answer, listed = column(keys, "object"), first_of(keys, LISTED)
    if subject is None or answer is None or listed is None:
        return True
    for record in records:
        with suppress(InputError):
            given, options = cell(record, answer), cells(record, listed)
            if options and given not in options and _POINTER.fullmatch(given):
                return True
    return not (column(keys, "templates") or column(keys, "prompt") or _names_subjects(records, subject))


def _options(record: Record, keys: Sequence[str], answer: str) -> list[str]:
    """In the file's order, empty ones included, since a letter counts them."""
    if key := first_of(keys, LISTED):
        options = list(cells(record, key, keep_empty=True))
    elif spread := _spread(keys):
        options = [cell(record, key) for key in spread]
    else:
        wrong = [key for key in keys if _WRONG.fullmatch(key)]
        many = (cells(record, key) if key.endswith("s") else [cell(record, key)] for key in wrong)
        return [cell(record, answer), *(text for texts in many for text in texts)]
    if len(options) > len(LETTERS):
        raise InputError(f"{record.place}: {len(options)} options are more than there are letters.")
    bare = [
        re.sub(rf"(?i)^\(?{letter}[.):]\s*(?=\S)", "", text) for letter, text in zip(LETTERS, options, strict=False)
    ]
    return bare if all(new != old or not old for new, old in zip(bare, options, strict=True)) else options


def _by_text(answer: str, options: Sequence[str]) -> int | None:
    alike = [option for option in dict.fromkeys(options) if option.casefold() == answer.casefold()]
    return options.index(answer) if answer in options else options.index(alike[0]) if len(alike) == 1 else None


def _by_letter(answer: str, options: Sequence[str]) -> int | None:
    found = _POINTER.fullmatch(answer)
    index = LETTERS.index(found[1].upper()) if found and found[1] else len(options)
    return index if found and index < len(options) and found[2] in (None, "", options[index]) else None


def _by_count(start: int) -> Callable[[str, Sequence[str]], int | None]:
    def read(answer: str, options: Sequence[str]) -> int | None:
        found = re.fullmatch(r"([0-9]{1,2})(?:\.0)?", answer)
        return int(found[1]) - start if found and 0 <= int(found[1]) - start < len(options) else None

    return read


_READINGS: dict[str, Callable[[str, Sequence[str]], int | None]] = {
    "text": _by_text,
    "letter": _by_letter,
    "index": _by_count(0),
    "number": _by_count(1),
}


def _right_options(records: Sequence[Record], key: str, options: Sequence[Sequence[str]], how: str | None) -> list[str]:
    """One reading of the answers must fit the whole file, and no other may fit as well and disagree.

    A row that it does not fit is rejected, and gets "".
    """
    answers = [cell(record, key) for record in records]
    readings = {
        name: [
            "" if (at := read(answer, offered)) is None else offered[at]
            for answer, offered in zip(answers, options, strict=True)
        ]
        for name, read in _READINGS.items()
        if how in (None, name)
    }
    fewest = min(right.count("") for right in readings.values())
    fitting = {name: right for name, right in readings.items() if right.count("") == fewest}
    first, *others = fitting.values()
    for record, answer, offered, right in zip(records, answers, options, first, strict=True):
        if not right:
            problem = (
                f"{record.place}: the answer {answer[:60]!r} names none of its options "
                f"({some([repr(option[:40]) for option in offered])}). Give the right option's text, letter or "
                "number, in one way throughout."
            )
            reject({record.place: problem})
    for other in others:
        if differing := [record for record, a, b in zip(records, first, other, strict=True) if a != b]:
            flags = " or ".join(f"--column answer_{name}={key}" for name in fitting)
            raise InputError(
                f"{differing[0].place}: the column {key} could give the right option's {' or its '.join(fitting)}. "
                f"Settle it with {flags}. An index counts from 0, and a number from 1."
            )
    return first


def warn_of_passages(records: Sequence[Record], keys: Sequence[str]) -> None:
    if (passage := first_of(keys, _PASSAGE)) and any(record.values.get(passage) for record in records):
        warn(f"{records[0].place}: the model is not shown the column {passage}. Add it to the question.")


def questions_of(records: Sequence[Record], count: str | None) -> list[Fact]:
    """One question per record. `count` names the count column."""
    keys = keys_of(records)
    asked, answer, topic = (first_of(keys, names) for names in (QUESTION, ANSWER, TOPIC))
    if asked is None or answer is None or not is_question_header(keys):
        raise InputError(f"{records[0].place}: expected a question, its options and its answer, found {some(keys)}.")
    entity = "subject" if ENTITY not in keys and topic == "subject" and _names_subjects(records, topic) else ENTITY
    topic = None if topic == entity else topic
    is_ordered = first_of(keys, LISTED) or _spread(keys)
    used = {asked, answer, topic, count, "stratum", "aliases", *LISTED, *_spread(keys), *filter(_WRONG.fullmatch, keys)}

    def question_of(record: Record) -> tuple[Record, list[str], Fact]:
        offered = _options(record, keys, answer)
        if not cell(record, asked) or not cell(record, answer):
            raise InputError(f"{record.place}: the {'answer' if cell(record, asked) else 'question'} is empty.")
        if len(set(offered) - {""}) < 2:
            raise InputError(f"{record.place}: a question needs at least 2 different options, and this has {offered}.")
        fact = Fact(
            subject=cell(record, asked),
            relation=cell(record, topic) or "question",
            object="",
            aliases=cells(record, "aliases"),
            subject_aliases=tuple({cell(record, entity)} - {"", "unknown"}),
            templates=(TEMPLATE,),
            answers=tuple(dict.fromkeys(filter(None, offered))),
            exposure=record.values.get(count or ""),
            stratum=cell(record, "stratum"),
            extra=other_cells(record, used),
            place=record.place,
        )
        return record, offered, fact

    if not (read := each(question_of, with_lists(records, first_of(keys, LISTED), answer))):
        return []
    records, options, facts = zip(*read, strict=True)
    rights = _right_options(records, answer, options, SETTLED.get(answer) if is_ordered else "text")
    questions = [changed(fact, object=right) for fact, right in zip(facts, rights, strict=True) if right]
    warn_of_passages(records, keys)
    if twice := [fact.place for _, offered, fact in read if len(fact.answers) < sum(map(bool, offered))]:
        warn(f"An option that is listed twice is offered once: {some(twice, 3)}.")
    if fixed := [q.place for q in questions if any(map(_ORDER_MATTERS.search, q.answers))]:
        warn(f"Options are rotated, which spoils ones like 'none of the above' or 'A and B': {some(fixed, 3)}.")
    return questions

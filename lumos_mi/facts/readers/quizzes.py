"""Multiple-choice questions from tables.

A question is a `Fact` whose subject is its text, whose object is the right option, and whose answers are its options.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from string import ascii_uppercase as LETTERS

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.fixed_options import anchors_last, fixed_places, named_places, speaks_of_others
from lumos_mi.facts.readers.answer_sets import may_be_aliases, with_lists
from lumos_mi.facts.readers.columns import COLUMNS, Read, cell, cells, column, first_of, loose_text
from lumos_mi.facts.readers.records import Record, each, keys_of, reject
from lumos_mi.facts.readers.stems import ENTITY, QUESTION, Stems
from lumos_mi.facts.templates import has_slot

LISTED = ("options", "choices", "answers", "candidates")
_SPREAD = re.compile(r"(?:(?:option|choice|answer|opt|op)_?)?([a-z])|(?:option|choice|(?:mc_)?answer|ans|opt)_?(\d\d?)")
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
    "correct_answer_num",
    "cop",
)
_POINTER = re.compile(r"(?:(?i:option|choice) )?\(?([A-Za-z])(?:[.):]\s*(.*))?|[0-9]{1,2}", re.DOTALL)


def _spread(keys: Iterable[str]) -> list[str]:
    """The columns that hold one option each, such as A to D or option_1 to option_4, in their own order."""
    found = {match[1] or int(match[2]): key for key in keys if (match := _SPREAD.fullmatch(key))}
    for order in (LETTERS.lower(), range(len(LETTERS)), range(1, len(LETTERS) + 1)):
        if len(run := [found[mark] for mark in takewhile(found.__contains__, order)]) > 1:
            return run
    return []


def option_keys(keys: Sequence[str]) -> list[str]:
    """Every column that could hold options."""
    return [*(key for key in keys if key in LISTED or _WRONG.fullmatch(key)), *_spread(keys)]


def is_question_header(keys: Sequence[str]) -> bool:
    return bool(first_of(keys, QUESTION) and first_of(keys, ANSWER) and option_keys(keys))


def _names_subjects(records: Sequence[Record], subject: str) -> bool:
    asked = ((loose_text(record, subject), loose_text(record, "question")) for record in records)
    return all(name in question or has_slot(question) for name, question in asked)


def holds_questions(records: Sequence[Record], keys: Sequence[str]) -> bool:
    """A table of facts may have questions and options too, but then it names subjects and spells out its answers."""
    if not is_question_header(keys):
        return False
    subject = column([key for key in keys if key != ENTITY], "subject")
    answer, listed = column(keys, "object"), first_of(keys, LISTED)
    if subject is None or answer is None or listed is None or first_of(keys, list(SETTLED)[1:]):
        return True
    for record in records:
        with suppress(InputError):
            given, options = cell(record, answer), cells(record, listed)
            if options and given not in options and _POINTER.fullmatch(given):
                return True
            # A fact's options are drawn anew, and have no order.
            if fixed_places(options) and not (column(keys, "templates") or column(keys, "prompt")):
                return True
    return not (column(keys, "templates") or column(keys, "prompt") or _names_subjects(records, subject))


def _is_surely_lettered(options: Sequence[str], place: int) -> bool:
    """A bare "A and C" may be two vitamins."""
    return bool(named_places(options, place) and re.match(r"(?i)both|neither|options?|answers?", options[place]))


def _offered(options: Sequence[str], place: str, *, is_ordered: bool) -> tuple[str, ...]:
    """Each option once. Closing a gap must not change the letter that another option knows one by."""
    kept = tuple(dict.fromkeys(filter(None, options)))
    if len(kept) < 2:
        raise InputError(f"{place}: a question needs at least 2 different options, and this has {list(options)}.")
    if len(kept) < len(options) and is_ordered:
        for at, option in enumerate(options):
            if any(not options[named] or kept.index(options[named]) != named for named in named_places(options, at)):
                raise InputError(f"{place}: {option!r} names options by letter, but one is empty or is listed twice.")
    # Some sets list the right option first, whatever it is.
    is_misplaced = speaks_of_others(kept[0]) and not re.search("(?i)below|following", kept[0])
    has_letters = any(named_places(kept, at) for at in range(len(kept)))
    return anchors_last(kept) if not is_ordered or (is_misplaced and not has_letters) else kept


def _options(record: Record, keys: Sequence[str], answer: str) -> list[str]:
    """In the file's order, empty ones included, since a letter counts them."""
    if key := first_of(keys, LISTED):
        options = list(cells(record, key, keep_empty=True))
    elif spread := _spread(keys):
        options = [cell(record, key) for key in spread]
    else:
        wrong = [key for key in keys if _WRONG.fullmatch(key)]
        many = (cells(record, key) if key.endswith("s") else [cell(record, key)] for key in wrong)
        options = [cell(record, answer), *(text for texts in many for text in texts)]
        if lettered := [text for place, text in enumerate(options) if _is_surely_lettered(options, place)]:
            raise InputError(f"{record.place}: the option {lettered[0]!r} names others by letter, but they have none.")
        return options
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


def _require_not_aliases(records: Sequence[Record], key: str, options: Sequence[Sequence[str]]) -> None:
    """Exports of open questions have an answer, and under "answers" all of its names."""
    if all(cell(record, key) == listed[0] for record, listed in zip(records, options, strict=True)):
        raise InputError(may_be_aliases(records[0].place))


def questions_of(records: Sequence[Record], count: str | None, named: Collection[str]) -> Read:
    """One question per record. `count` names the count column, and `named` those whose roles the user gave."""
    keys = keys_of(records)
    answer, listed = str(first_of(keys, ANSWER)), first_of(keys, LISTED)
    is_ordered = bool(listed or _spread(keys))
    if not is_ordered and SETTLED.get(answer, "text") != "text":
        raise InputError(f"{records[0].place}: {answer} points into a list of options, and there are only wrong ones.")
    aliases = first_of(keys, [name for name in COLUMNS["aliases"] if name != "possible_answers"])
    stems, used = Stems(records, count, named), {answer, aliases, *option_keys(keys)}

    def question_of(record: Record) -> tuple[Record, list[str], Fact]:
        options, fact = _options(record, keys, answer), stems.fact(record, used)
        if not cell(record, answer):
            raise InputError(f"{record.place}: the answer is empty.")
        offered = _offered(options, record.place, is_ordered=is_ordered)
        return record, options, changed(fact, aliases=cells(record, aliases), answers=offered)

    if not (read := each(question_of, with_lists(records, listed, answer))):
        return Read([], stems.keys | used)
    records, options, facts = zip(*read, strict=True)
    rights = _right_options(records, answer, options, SETTLED.get(answer) if is_ordered else "text")
    questions = [changed(fact, object=right) for fact, right in zip(facts, rights, strict=True) if right]
    if listed == "answers" and len(questions) > 1 and not aliases:
        _require_not_aliases(records, answer, options)
    if twice := [fact.place for _, offered, fact in read if len(fact.answers) < sum(map(bool, offered))]:
        warn(f"An option that is listed twice is offered once: {some(twice, 3)}.")
    return Read(questions, stems.keys | used)

"""Questions from tables, with options or open.

A question is a `Fact` whose subject is its text, whose object is the right answer, and whose answers are its options.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from string import ascii_uppercase as LETTERS

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.core.progress import notify
from lumos_mi.core.text import comparable
from lumos_mi.facts.fact import QUESTION_ALONE, Fact, changed
from lumos_mi.facts.fixed_options import anchors_last, fixed_places, named_places, speaks_of_others
from lumos_mi.facts.mentions import is_unspaced
from lumos_mi.facts.readers.answer_sets import may_be_aliases, with_lists
from lumos_mi.facts.readers.columns import COLUMNS, Keys, Read, column, is_fact_header, is_worded
from lumos_mi.facts.readers.records import Record, each, first_of, keys_of, prose, record_of, reject, structure
from lumos_mi.facts.templates import has_slot, with_subject

# `--column passage=NAME` gives a column this key.
_NAMED = "shown_passage"
PASSAGE = (
    _NAMED,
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

_OPEN_ANSWER = (
    *("answer", "answer_text", "answers", "correct_answer"),
    *("gold_answer", "gold_answers", "golden_answers", "possible_answers", "answers_spans"),
)
_ALIASES = (*COLUMNS["aliases"], "answer_aliases", "answer_alias")
# Where an answer is an object, these fields hold its names: in TriviaQA, SQuAD, DROP and TempLAMA.
_NAMES = ("value", "text", "spans", "name", "aliases")

LISTED = ("options", "choices", "answers", "candidates")
_SPREAD = re.compile(r"(?:(?:option|choice|answer|opt|op)_?)?([a-z])|(?:option|choice|(?:mc_)?answer|ans|opt)_?(\d\d?)")
_WRONG = re.compile(r"(?:distractors?|(?:incorrect|wrong)_(?:answers?|options?))_?\d*")
# A column's name may settle how it points at the right option.
SETTLED = {"answer_text": "text", "answer_letter": "letter", "answer_index": "index", "answer_number": "number"}
ANSWER = (
    *SETTLED,
    *("answer", "correct_answer", "answerkey", "answer_key", "correct", "correct_option", "gold", "label"),
    *("correct_answer_num", "cop"),
)
_POINTER = re.compile(r"(?:(?i:option|choice) )?\(?([A-Za-z])(?:[.):]\s*(.*))?|[0-9]{1,2}", re.DOTALL)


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
        return [_NAMED] if _NAMED in keys else []
    return [key for key in keys if key == _NAMED or (key in PASSAGE and _is_text(records, key))]


def _announce(records: Sequence[Record], keys: Sequence[str], shown: Sequence[str]) -> None:
    if _NAMED in shown or any(f"{key}_given" in keys for key in PASSAGE):
        return
    table = records[0].place.rpartition(", ")[0] or "The table"
    if shown:
        notify(f"{table}: each question is shown after its {some(shown)}. To ask without it, pass --column passage=.")
    elif hidden := [key for key in keys if key in (*PASSAGE, *_SOURCES) and _texts(records, key)]:
        notify(f"{table}: the model is not shown {some(hidden)}. To show it, pass --column passage={hidden[0]}.")


def _holds_entities(records: Sequence[Record], key: str, asked: str) -> bool:
    """A subject is a school subject in MMLU. In zsRE it is what the question names, and few questions share it."""
    names = [comparable(record.loose_cell(key)) for record in records]
    questions = (record.loose_cell(asked) for record in records)
    named = sum(name in comparable(text) or has_slot(text) for name, text in zip(names, questions, strict=True) if name)
    return 2 * named > sum(map(bool, names)) or 2 * len(set(names)) > len(names) > _MANY_ROWS


class QuestionReader:
    """Reads all of a row but its `answers` columns. `named` has those whose roles the user gave."""

    def __init__(self, records: Sequence[Record], count: str | None, named: Collection[str], answers: Keys) -> None:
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
        _announce(records, keys, self._shown)
        self._groups = len({self._passage(record) for record in records}) >= _MANY_PASSAGES
        self._used = {self._asked, self._topic, self._aliases, count, "stratum", *self._shown, *answers}
        self.keys = self._used | {self._entity}

    def _passage(self, record: Record) -> str:
        return prose([record.values.get(key) for key in self._shown]) if self._shown else ""

    def fact(self, record: Record) -> Fact:
        """The question, as yet without an answer."""
        if not (question := record.cell(self._asked)):
            raise InputError(f"{record.place}: the question is empty.")
        entity, passage = record.cell(self._entity), self._passage(record)
        if entity and self._entity != ENTITY:
            question = with_subject(question, entity)
        # The first of these is what the question is about, and questions about one thing share a fold.
        about = [entity if entity != "unknown" else "", *record.cells(self._aliases), passage * self._groups]
        alone = {QUESTION_ALONE: question.removeprefix(passage).strip()} if passage else {}
        # Some sets have written the passage into the question too.
        is_within = " ".join(question.split()).startswith(" ".join(passage.split()))
        return Fact(
            subject=question if is_within else f"{passage}\n{question}",
            relation=record.cell(self._topic) or "question",
            object="",
            subject_aliases=tuple(filter(None, about)),
            templates=(TEMPLATE,),
            exposure=record.values.get(self._count or ""),
            stratum=record.cell("stratum"),
            extra=alone | record.other_cells(self._used),
            place=record.place,
        )


def is_open_header(keys: Sequence[str]) -> bool:
    return bool(first_of(keys, QUESTION) and first_of(keys, _OPEN_ANSWER))


def holds_open_questions(records: Sequence[Record], keys: Sequence[str]) -> bool:
    """A table of facts may have a question column too. Its questions then name its subjects."""
    if not is_fact_header(keys):
        return True
    pairs = ((row.loose_cell(column(keys, "subject")), row.loose_cell(first_of(keys, QUESTION))) for row in records)
    return not is_worded(keys) and not any(
        name.casefold() in asked.casefold() or has_slot(asked) for name, asked in pairs
    )


def _answer_names(record: Record, key: str) -> tuple[str, ...]:
    value = structure(record.values.get(key))
    parts = value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, dict) for part in parts):
        # One bar on each side is an absolute value, and parts nothing.
        text = record.cell(key) if isinstance(value, str) else ""
        return (text,) if text.startswith("|") and text.count("|") == 2 else record.cells(key)
    return tuple(name for part in parts for field in _NAMES for name in record_of(part, record.place).cells(field))


def open_questions_of(records: Sequence[Record], count: str | None, named: Collection[str]) -> Read:
    """One question per record. The first of its answers is the object, and the others are aliases."""
    keys = keys_of(records)
    answer, aliases = str(first_of(keys, _OPEN_ANSWER)), first_of(keys, _ALIASES)
    reader = QuestionReader(records, count, named, {answer, aliases})

    def question_of(record: Record) -> Fact:
        fact, names = reader.fact(record), _answer_names(record, answer)
        if not names:
            raise InputError(f"{record.place}: the answer is empty.")
        return changed(fact, object=names[0], aliases=(*names[1:], *record.cells(aliases)), answers=names[:1])

    questions = each(question_of, records)
    if questions and all(re.fullmatch(r"\(?[A-Ea-e][.)]?", question.object) for question in questions):
        raise InputError(
            f"{records[0].place}: every answer is a letter, but no column holds the options. Name them A, B, C and "
            f"so on, or name their columns with --column options=NAME. The columns are {some(keys)}."
        )
    return Read(questions, reader.keys)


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


def is_quiz_header(keys: Sequence[str]) -> bool:
    return bool(first_of(keys, QUESTION) and first_of(keys, ANSWER) and option_keys(keys))


def holds_quiz(records: Sequence[Record], keys: Sequence[str]) -> bool:
    """A table of facts may have questions and options too, but then it names subjects and spells out its answers."""
    subject = column([key for key in keys if key != ENTITY], "subject")
    answer, listed = column(keys, "object"), first_of(keys, LISTED)
    if subject is None or answer is None or listed is None or first_of(keys, list(SETTLED)[1:]):
        return True
    for record in records:
        with suppress(InputError):
            given, options = record.cell(answer), record.cells(listed)
            if options and given not in options and _POINTER.fullmatch(given):
                return True
            # A fact's options are drawn anew, and have no order.
            if fixed_places(options) and not is_worded(keys):
                return True
    asked = ((record.loose_cell(subject), record.loose_cell("question")) for record in records)
    return not is_worded(keys) and not all(name in question or has_slot(question) for name, question in asked)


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
        options = list(record.cells(key, keep_empty=True))
    elif spread := _spread(keys):
        options = [record.cell(key) for key in spread]
    else:
        wrong = [key for key in keys if _WRONG.fullmatch(key)]
        many = (record.cells(key) if key.endswith("s") else [record.cell(key)] for key in wrong)
        options = [record.cell(answer), *(text for texts in many for text in texts)]
        if lettered := [text for place, text in enumerate(options) if _is_surely_lettered(options, place)]:
            raise InputError(f"{record.place}: the option {lettered[0]!r} names others by letter, but they have none.")
        return options
    if len(options) > len(LETTERS):
        raise InputError(f"{record.place}: {len(options)} options are more than there are letters.")
    bare = [re.sub(rf"(?i)^\(?{LETTERS[place]}[.):]\s*(?=\S)", "", text) for place, text in enumerate(options)]
    return bare if all(new != old or not old for new, old in zip(bare, options, strict=True)) else options


def _by_text(answer: str, options: Sequence[str]) -> int | None:
    alike = [option for option in dict.fromkeys(options) if option.casefold() == answer.casefold()]
    return options.index(answer) if answer in options else options.index(alike[0]) if len(alike) == 1 else None


def _by_letter(answer: str, options: Sequence[str]) -> int | None:
    found = _POINTER.fullmatch(answer)
    index = LETTERS.index(found[1].upper()) if found and found[1] else len(options)
    return index if found and index < len(options) and found[2] in (None, "", options[index]) else None


def _by_count(start: int, answer: str, options: Sequence[str]) -> int | None:
    found = re.fullmatch(r"([0-9]{1,2})(?:\.0)?", answer)
    return int(found[1]) - start if found and 0 <= int(found[1]) - start < len(options) else None


_READINGS: dict[str, Callable[[str, Sequence[str]], int | None]] = {
    "text": _by_text,
    "letter": _by_letter,
    "index": partial(_by_count, 0),
    "number": partial(_by_count, 1),
}


def _right_options(records: Sequence[Record], key: str, options: Sequence[Sequence[str]], how: str | None) -> list[str]:
    """One reading of the answers must fit the whole file, and no other may fit as well and disagree.

    A row that it does not fit is rejected, and gets "".
    """
    rows = [(record.cell(key), offered) for record, offered in zip(records, options, strict=True)]
    readings = {
        name: ["" if (at := read(answer, offered)) is None else offered[at] for answer, offered in rows]
        for name, read in _READINGS.items()
        if how in (None, name)
    }
    fewest = min(right.count("") for right in readings.values())
    fitting = {name: right for name, right in readings.items() if right.count("") == fewest}
    first, *others = fitting.values()
    for record, (answer, offered), right in zip(records, rows, first, strict=True):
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


def quiz_of(records: Sequence[Record], count: str | None, named: Collection[str]) -> Read:
    """One question per record. `count` names the count column, and `named` those whose roles the user gave."""
    keys = keys_of(records)
    answer, listed = str(first_of(keys, ANSWER)), first_of(keys, LISTED)
    is_ordered = bool(listed or _spread(keys))
    if not is_ordered and SETTLED.get(answer, "text") != "text":
        raise InputError(f"{records[0].place}: {answer} points into a list of options, and there are only wrong ones.")
    aliases = first_of(keys, [name for name in COLUMNS["aliases"] if name != "possible_answers"])
    reader = QuestionReader(records, count, named, {answer, aliases, *option_keys(keys)})

    def question_of(record: Record) -> tuple[Record, list[str], Fact]:
        options, fact = _options(record, keys, answer), reader.fact(record)
        if not record.cell(answer):
            raise InputError(f"{record.place}: the answer is empty.")
        offered = _offered(options, record.place, is_ordered=is_ordered)
        return record, options, changed(fact, aliases=record.cells(aliases), answers=offered)

    if not (read := each(question_of, with_lists(records, listed, answer))):
        return Read([], reader.keys)
    records, options, facts = zip(*read, strict=True)
    rights = _right_options(records, answer, options, SETTLED.get(answer) if is_ordered else "text")
    questions = [changed(fact, object=right) for fact, right in zip(facts, rights, strict=True) if right]
    # Exports of open questions have an answer, and under "answers" all of its names.
    opens_with_answer = (record.cell(answer) == offered[0] for record, offered, _ in read)
    if listed == "answers" and len(questions) > 1 and not aliases and all(opens_with_answer):
        raise InputError(may_be_aliases(records[0].place))
    if twice := [fact.place for _, offered, fact in read if len(fact.answers) < sum(map(bool, offered))]:
        warn(f"An option that is listed twice is offered once: {some(twice, 3)}.")
    return Read(questions, reader.keys)

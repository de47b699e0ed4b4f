"""Each fact's answer set, from the ways that files give it: in a cell, by reference, or as false statements."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from lumos_mi.core.errors import InputError, counted, some, warn
from lumos_mi.core.files import plain
from lumos_mi.core.progress import notify
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.mentions import name_key, spans_of
from lumos_mi.facts.readers.columns import TRUTH, column
from lumos_mi.facts.readers.records import Record, each, first_of, keys_of, structure

# Rows that share a long answer set have the same value in this column, and only the first spells the set out.
REFERENCE = "answer_set_id"
_TRUTHS: dict[str | float, bool] = {"true": True, "yes": True, "false": False, "no": False, 1: True, 0: False}
_MARKS = (";", ", ", ",")
_SETTLE = "Settle it with --column aliases=answers, or with --column options=answers."
_STATEMENT = ("statement", "claim")
# "D.C." and "Jr." belong to the name before their comma.
_SUFFIX = re.compile(r"(?:[A-Z]\.){2,}|(?:Jr|Sr|Inc|Ltd|Co)\.?|LLC")


def with_lists(records: Sequence[Record], key: str | None, answer: str | None) -> list[Record]:
    """The records, with "Japan, Peru, Kenya" in the column `key` as a list, wherever one part is the right answer."""
    if key is None or answer is None:
        return list(records)
    rights = [str(record.values.get(answer)).strip() for record in records]
    whole = {right for right in rights if "," in right or ";" in right}
    texts = {n: record.values[key] for n, record in enumerate(records) if _is_plain(record.values.get(key))}
    marks = {
        n: next((m for m in _MARKS if m in text and rights[n] in _parts(text, m, whole)), "")
        for n, text in texts.items()
    }
    # A list that lacks its answer is parted as most of its column is.
    usual = next((mark for mark, _ in Counter(marks.values()).most_common(1)), "")
    lists = {n: _parts(text, marks[n] or usual, whole) for n, text in texts.items() if marks[n] or usual}
    return [row.having({key: lists[n]}) if n in lists else row for n, row in enumerate(records)]


def _is_plain(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "|" not in value and structure(value) is value


def _parts(text: str, mark: str, whole: Collection[str]) -> list[str]:
    """Names that are known to hold the mark stay whole."""
    pieces, parts = text.split(mark), []
    while pieces:
        size = next((n for n in range(min(len(pieces), 8), 1, -1) if mark.join(pieces[:n]).strip() in whole), 1)
        size += any(_SUFFIX.fullmatch(piece.strip()) for piece in pieces[size : size + 1])
        parts.append(mark.join(pieces[:size]).strip())
        del pieces[:size]
    return parts


def shared_sets(facts: Sequence[Fact]) -> list[Fact]:
    """Undo `brief_rows`."""
    sets = {fact.extra[REFERENCE]: fact.answers for fact in facts if fact.extra.get(REFERENCE) and fact.answers}

    def spelled_out(fact: Fact) -> Fact:
        extra = dict(fact.extra)
        if (number := extra.pop(REFERENCE)) and number not in sets:
            raise InputError(f"{fact.place}: no row spells out this {REFERENCE}. Keep the first row that has it.")
        return changed(fact, answers=fact.answers or sets.get(number, ()), extra=extra)

    return [spelled_out(fact) if REFERENCE in fact.extra else fact for fact in facts]


def brief_rows(rows: Sequence[dict[str, Any]], longest: int = 26) -> Iterator[dict[str, Any]]:
    """Rows for JSON Lines, in which an answer set of more than `longest` is spelled out only once."""
    numbers: dict[tuple[str, ...], int] = {}
    for row in rows:
        if len(answers := row["answers"]) > longest:
            is_new = answers not in numbers
            row = row | {"answers": answers if is_new else (), REFERENCE: numbers.setdefault(answers, len(numbers))}
        yield plain(row)


def require_not_aliases(facts: Sequence[Fact], keys: Sequence[str]) -> None:
    """Exports of PopQA and TriviaQA use "answers" for aliases. Options would include other facts' objects."""
    if column(keys, "answers") != "answers" or column(keys, "aliases"):
        return
    objects = {fact.object for fact in facts}
    others = [(fact, name) for fact in facts for name in fact.answers if name != fact.object]
    shared = sum(name in objects for _, name in others)
    if not others or 20 * shared > len(others):
        return
    for fact, name in others:
        if name_key(name) == name_key(fact.object) or spans_of(fact.object, name):
            raise InputError(
                f"{fact.place}: the column answers lists {name!r} beside {fact.object!r}, so it may hold other names "
                f"for the right answer, or wrong options. {_SETTLE}"
            )
    if len(objects) > 1 and all(fact.object in fact.answers[:1] for fact in facts):
        raise InputError(may_be_aliases(facts[0].place))


def may_be_aliases(place: str) -> str:
    return (
        f"{place}: every list in the column answers opens with the right answer, so it may go on with other names for "
        f"it, or with wrong options. {_SETTLE}"
    )


def truth_column(records: Sequence[Record]) -> str | None:
    """The column that says whether each row is true. A 0 or 1 in "label" may be a class of the user's instead."""
    keys = keys_of(records)
    if (key := first_of(keys, TRUTH)) is None or key == TRUTH[0]:
        return key
    labels = [_truth(record.values.get(key)) for record in records]
    if 2 * labels.count(None) >= len(labels):
        return None
    by_subject, about = defaultdict(set), [column(keys, role) or "" for role in ("subject", "relation")]
    for record, label in zip(records, labels, strict=True):
        by_subject[tuple(str(record.values.get(name)) for name in about)].add(label)
    is_telling = first_of(keys, _STATEMENT) or _true_object(keys) or {True, False} in by_subject.values()
    return key if key != "label" or is_telling else None


def _true_object(keys: Iterable[str]) -> str:
    """Such as true_target, or correct_country."""
    return next((key for key in keys if key.startswith(("true_", "correct_"))), "")


def _truth(label: object) -> bool | None:
    with suppress(ValueError):
        return _TRUTHS.get(float(str(label)))
    return _TRUTHS.get(str(label).strip().lower())


def _is_true(fact: Fact, key: str) -> bool:
    if (truth := _truth(label := fact.extra.get(key, ""))) is None:
        raise InputError(f"{fact.place}: {key} must say whether the row is true, as 1 or 0, and is {label!r}.")
    return truth


def without_false(facts: Sequence[Fact], key: str) -> list[Fact]:
    """A false row's object joins its relation's answer set. It gives a fact only if it also names the true object."""
    labelled = each(lambda fact: (fact, _is_true(fact, key)), facts)
    sets: dict[str, set[str]] = defaultdict(set)
    known = {(fact.subject, fact.relation) for fact, true in labelled if true}
    kept, lone = [], []
    for fact, true in labelled:
        right = fact.object if true else fact.extra.get(_true_object(fact.extra), "")
        sets[fact.relation] |= {fact.object, right} - {""}
        if true:
            kept.append(fact)
        elif (fact.subject, fact.relation) not in known and right:
            known.add((fact.subject, fact.relation))
            extra = fact.extra | {name: "" for name in _STATEMENT if name in fact.extra} | {key: "1"}
            kept.append(changed(fact, object=right, aliases=(), extra=extra))
        elif (fact.subject, fact.relation) not in known:
            lone.append(fact.describe())
    notify(
        f"The column {key} marks {counted(sum(not true for _, true in labelled), 'row')} as false, so those give wrong "
        "options and not facts. If it means something else, pass --column truth= with no name."
    )
    if lone:
        warn(f"{len(lone)} false rows are about subjects that have no true row, and give no fact: {some(lone, 3)}.")
    answers = {relation: tuple(sorted(names)) for relation, names in sets.items()}
    return [changed(fact, answers=fact.answers or answers[fact.relation]) for fact in kept]

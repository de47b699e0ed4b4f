"""Exposure that the user declares: by lists of seen and unseen facts, or by dates and a training cut-off."""

import re
import warnings
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from functools import partial
from typing import NoReturn, get_args

from dateutil.parser import parse

from lumos_mi.core.errors import InputError, require_choice, some, warn
from lumos_mi.core.names import SEEN, UNKNOWN, UNSEEN, DateOrder
from lumos_mi.facts.checks import identity
from lumos_mi.facts.fact import ExposureSource, Fact, changed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.readers.columns import DATE
from lumos_mi.facts.readers.records import column_key, each, first_of

Period = tuple[date, date]
_NUMBERS = re.compile(r"(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+(\d{4}|\d\d)\b")
# What a text leaves out comes from these, so the two results are its first and last day. No text has these years.
_DEFAULTS = datetime(4, 1, 1), datetime(8, 12, 31)


def _parsed(text: str, order: str) -> Period | None:
    """None unless it has a year and, where it is three small numbers, is a date with them in this order."""
    text = re.sub(r"^(\d{4})\.(?=\d\d?$)", r"\1-", text.strip().removesuffix(".0"))
    if numbers := _NUMBERS.match(text):
        parts = dict(zip(order, numbers.groups(), strict=True))
        if len(parts["d"]) > 2 or len(parts["y"]) < 2 or int(parts["m"]) > 12:
            return None
    day_first, year_first = (bool(numbers) and order == wanted for wanted in ("dmy", "ymd"))
    read = partial(parse, text, ignoretz=True, dayfirst=day_first, yearfirst=year_first)
    with suppress(ValueError, ArithmeticError), warnings.catch_warnings(action="ignore"):
        first, last = (read(default=default).date() for default in _DEFAULTS)
        is_as_ordered = not numbers or (first.month, first.day) == (int(parts["m"]), int(parts["d"]))
        return (first, last) if first.year == last.year >= 1000 and is_as_ordered else None
    return None


def periods(texts: Mapping[str, str], order: DateOrder | None) -> dict[str, Period | None]:
    """A column's dates, each given with its place. One order of day and month must serve them all. None is no date."""
    if order is not None:
        require_choice("date order", order, get_args(DateOrder))
    numeric = [text for text in texts if _NUMBERS.match(text.strip())]
    readings = {name: [_parsed(text, name) for text in numeric] for name in ([order] if order else get_args(DateOrder))}
    are_dates = [any(found) for found in zip(*readings.values(), strict=True)]
    fitting = {name: found for name, found in readings.items() if list(map(bool, found)) == are_dates}
    if not fitting:
        day, month = (next(t for t in numeric if _parsed(t, name) is None) for name in ("mdy", "dmy"))
        raise InputError(
            f"Some dates have the day first and others the month: {day!r} ({texts[day]}) and {month!r} "
            f"({texts[month]}). Write them in one way, such as 2024-03-31."
        )
    (chosen, first), *others = fitting.items()
    for name, found in others:
        for text, ours, theirs in zip(numeric, first, found, strict=True):
            if ours and theirs and ours != theirs:
                raise InputError(
                    f"{texts[text]}: {text!r} could be {ours[0]:%d %B %Y} or {theirs[0]:%d %B %Y}, and no other date "
                    f"settles it. Pass --date-order {chosen} or {name}, or write dates with the year first."
                )
    return {text: _parsed(text, chosen) for text in texts}


def period(text: str, place: str, order: DateOrder | None = None) -> Period:
    return periods({text: place}, order)[text] or _refuse(text, place)


def _refuse(text: str, place: str) -> NoReturn:
    examples = "2024-03-31, 4 May 2024, 2024-03 or 2024"
    raise InputError(f"{place}: {text[:40]!r} is not a date with a year, such as {examples}.")


def _declared(facts: FactSet, listed: list[Fact], corpus: str, unit: str, caveat: str = "") -> FactSet:
    source = ExposureSource(corpus, unit, "declared", caveat=caveat)
    return replace(facts, facts=tuple(listed), source=source, strata_within="", bins="")


def by_date(facts: FactSet, cutoff: str | date, date_column: str | None, order: DateOrder | None) -> FactSet:
    """Unseen after the cut-off, and seen up to it. A fact with no date, or a year that spans it, is unknown."""
    end = period(str(cutoff), "The cut-off", order)[1]
    keys = list(dict.fromkeys(key for fact in facts for key in fact.extra))
    key = first_of(keys, [column_key(date_column)] if date_column else DATE)
    if key is None and not len(facts):
        return facts
    if key is None:
        raise InputError(
            f"{facts.name} has no column {date_column or 'date'!r} to set against the cut-off. "
            f"Name one with --date-column. It has: {some(keys, 20) or 'no others'}."
        )

    dates = periods({fact.extra[key]: fact.place for fact in facts if fact.extra.get(key)}, order)

    def dated(fact: Fact) -> Fact:
        if not (text := fact.extra.get(key)):
            return changed(fact, stratum=UNKNOWN, exposure=None)
        first, last = dates[text] or _refuse(text, fact.place)
        return changed(fact, stratum=UNSEEN if first > end else SEEN if last <= end else UNKNOWN, exposure=None)

    listed = each(dated, facts)
    if vague := [fact.describe() for fact in listed if fact.stratum == UNKNOWN]:
        warn(f"{len(vague)} facts have no date, or one that spans the cut-off, so no stratum: {some(vague, 3)}.")
    caveat = "A later question may ask about earlier events, and an earlier one need not be in the training data."
    return _declared(facts, listed, f"the cut-off {end}", key, caveat)


def _require_same_relations(facts: FactSet | None, added: list[Fact]) -> None:
    """A listed fact that differs from one of `facts` only in its relation's name would be asked twice."""
    if facts is None or facts.questions:
        return
    relations, pairs = {fact.relation for fact in facts}, {(fact.subject, fact.object): fact for fact in facts}
    for fact in added:
        if fact.relation not in relations and (twin := pairs.get((fact.subject, fact.object))):
            raise InputError(
                f"{fact.describe()} is a fact of {facts.name}, where its relation is {twin.relation!r}. Give both a "
                "relation column with the same names."
            )


def by_lists(facts: FactSet | None, lists: Mapping[str, FactSet]) -> FactSet:
    """The facts of every set, each under the stratum whose list names it. The rest of `facts` is unknown."""
    sets = [*lists.values()] if facts is None else [facts, *lists.values()]
    if empty := [listed.name for listed in lists.values() if not listed]:
        raise InputError(f"{empty[0]} holds no facts, so it declares nothing.")
    if len({factset.questions for factset in sets}) > 1:
        raise InputError(
            f"{some([factset.name for factset in sets])} mix facts with multiple-choice questions. Give one kind."
        )
    questions = sets[0].questions
    declared: dict[Hashable, tuple[str, Fact]] = {}
    for stratum, listed in lists.items():
        for fact in listed:
            before, first = declared.setdefault(identity(fact, questions), (stratum, fact))
            if before != stratum:
                raise InputError(f"{fact.describe()} is declared both seen and unseen: see {first.place}.")
    given = {identity(fact, questions) for fact in facts or ()}
    added = [fact for listed in lists.values() for fact in listed if identity(fact, questions) not in given]
    _require_same_relations(facts, added)
    merged = [
        changed(fact, stratum=declared.get(identity(fact, questions), (UNKNOWN,))[0], exposure=None)
        for fact in (*(facts or ()), *added)
    ]
    if facts and len(added) == sum(map(len, lists.values())):
        warn(f"The declared facts are none of those in {facts.name}, whose exposure stays unknown.")
    named = replace(sets[0], name=sets[0].name if facts else "-".join(factset.name for factset in sets))
    return _declared(named, merged, f"the listing in {' and '.join(s.name for s in lists.values())}", "lists")

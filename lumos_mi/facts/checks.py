"""Checking facts that people have typed or pasted together: their values, spellings, repeats and clashes."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from numbers import Real
from unicodedata import normalize

import numpy as np

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.core.names import UNKNOWN
from lumos_mi.core.progress import notify
from lumos_mi.core.text import comparable
from lumos_mi.facts.fact import SUBJECT_IDS, Fact, changed
from lumos_mi.facts.factset import LIST_FIELDS
from lumos_mi.facts.readers.records import MOST_CHARACTERS, column_key, each, is_skipping, reject, too_long
from lumos_mi.facts.templates import parse_template, with_columns

# Enough to reach every option of a question. A relation's whole answer set would be read once for each fact.
_LETTERS = 26
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_INVISIBLE = re.compile(r"[\u00ad\u200b-\u200f\u2060\ufeff]")


def _as_seen(name: str) -> str:
    """What a reader sees of it."""
    return name if name.isascii() and "  " not in name else " ".join(normalize("NFC", _INVISIBLE.sub("", name)).split())


@lru_cache(maxsize=1 << 16)
def look(name: str) -> str:
    """The name without its case, its accents or a closing full stop."""
    return comparable(_INVISIBLE.sub("", name)).strip(".")


def _commonest(names: Iterable[object], key: Callable[[str], str]) -> dict[str, str]:
    """For each name that has a commoner spelling, that spelling."""
    usual: dict[str, str] = {}
    counts = Counter(name for name in names if isinstance(name, str))
    return {name: own for name, _ in counts.most_common() if (own := usual.setdefault(key(name), name)) != name}


def in_one_spelling(facts: Sequence[Fact]) -> Sequence[Fact]:
    """Two spellings of a relation would halve its answer set. An object is scored as typed, so only its twins join."""
    relations = _commonest((fact.relation for fact in facts), look)
    objects = _commonest((fact.object for fact in facts if not fact.answers), _as_seen)
    if not relations and not objects:
        return facts
    pairs = [f"{name!a} as {usual!a}" for name, usual in (relations | objects).items()]
    notify(f"Some names are read in their commoner spelling: {some(pairs, 3)}.")
    facts = [changed(fact, relation=relations.get(fact.relation, fact.relation)) for fact in facts]
    return [fact if fact.answers else changed(fact, object=objects.get(fact.object, fact.object)) for fact in facts]


def _warn_of_lookalikes(facts: Sequence[Fact]) -> None:
    """Objects such as Turkey and turkey may be two answers or one. Neither is ever offered against the other."""
    spellings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for fact in facts:
        spellings[fact.relation, look(fact.object)].setdefault(fact.object, fact.place)
    alike = [places for places in spellings.values() if len(places) > 1]
    if named := [" and ".join(f"{name!r} ({place})" for name, place in places.items()) for places in alike]:
        warn(f"These answers differ only in case or accents, and are kept apart: {some(named, 3)}.")


def identity(fact: Fact, questions: bool) -> tuple[Hashable, ...]:
    """What makes two facts the same, with the object last. One question may be asked with several sets of options."""
    asked = frozenset(fact.answers) if questions else look(str(fact.relation))
    return normalize("NFC", fact.subject), asked, fact.object


def checked(facts: Sequence[Fact], name: str, *, questions: bool = False) -> list[Fact]:
    """Check the facts, merge repeats, and give each its templates and answer set in their final form."""
    facts = [fact if fact.place else changed(fact, place=f"fact {number}") for number, fact in enumerate(facts)]
    facts = each(_complete, _filled(facts))
    if questions and len(kinds := {len(fact.answers) < 2: fact.place for fact in facts}) > 1:
        raise InputError(
            f"{name} mixes questions that have options ({kinds[False]}) with questions that have none "
            f"({kinds[True]}). Keep them apart."
        )
    unique = _merge_repeats(_without_clashes(facts, questions), questions)
    if not unique:
        raise InputError(f"{name} holds no facts{' that can be read' if is_skipping() else ''}.")
    objects: dict[str, set[str]] = defaultdict(set)
    for fact in unique:
        objects[fact.relation].add(fact.object)
    _warn_of_lookalikes([] if questions else unique)
    sets = {relation: tuple(sorted(names)) for relation, names in objects.items()}
    return [fact if fact.answers else changed(fact, answers=sets[fact.relation]) for fact in unique]


def _filled(facts: Sequence[Fact]) -> list[Fact]:
    faults = {
        id(fact): (fact.place, f"{fact.place}: the {key} {'must be text' if value else 'is empty'}")
        for fact in facts
        for key in ("object", "relation", "subject")
        if not isinstance(value := getattr(fact, key), str) or not value.strip()
    }
    reject(dict(faults.values()), some([problem for _, problem in faults.values()], 10, "; ") + ".")
    return [fact for fact in facts if id(fact) not in faults]


def _without_clashes(facts: Sequence[Fact], questions: bool) -> list[Fact]:
    """Where rows contradict each other there is no telling which is right, so all of them are rejected."""
    groups: dict[Hashable, list[Fact]] = defaultdict(list)
    for fact in facts:
        groups[identity(fact, questions)[:-1]].append(fact)
    several: list[str] = []
    clashes: dict[int, tuple[str, str]] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        if len(firsts := {fact.object: fact for fact in reversed(group)}) > 1:
            several.append(" and ".join(f"{name!r} for {fact.describe()}" for name, fact in reversed(firsts.items())))
            if questions:
                problem = f"The same question and options have different answers: {several[-1]}."
                clashes |= {id(fact): (fact.place, problem) for fact in group}
        for name in firsts:
            repeats = [fact for fact in group if fact.object == name]
            if problem := _disagreement(repeats):
                clashes |= {id(fact): (fact.place, problem) for fact in repeats}
    reject(dict(clashes.values()), some({problem: None for _, problem in clashes.values()}, 3, " "))
    if several and not questions:
        warn(f"Subjects with more than one answer (all are taken as true): {some(several, 3)}.")
    return [fact for fact in facts if id(fact) not in clashes]


def _disagreement(repeats: Sequence[Fact]) -> str:
    """Namesakes, which their ids tell apart, may well have different counts. One subject may not, nor two strata."""
    firsts: dict[tuple[str, ...], Fact] = {}
    for own in (fact for fact in repeats if fact.exposure is not None):
        first = firsts.setdefault(tuple(own.extra.get(key, "") for key in SUBJECT_IDS), own)
        if first.exposure != own.exposure:
            return (
                f"{own.describe()} has the count {own.exposure:g}, but {first.exposure:g} at {first.place}. Keep one."
            )
    known = [fact for fact in repeats if fact.stratum != UNKNOWN]
    if other := next((fact for fact in known if fact.stratum != known[0].stratum), None):
        return f"{other.describe()} is {other.stratum}, but is {known[0].stratum} at {known[0].place}. Keep one."
    return ""


def _complete(fact: Fact) -> Fact:
    place = fact.place
    for key in (*LIST_FIELDS, "answers"):
        if isinstance(getattr(fact, key), str):
            raise InputError(f"{place}: {key} must be a list of texts, not one text.")
    listed = (*fact.aliases, *fact.subject_aliases, *fact.templates, *fact.answers[:_LETTERS])
    for text in (fact.subject, fact.relation, fact.object, fact.stratum, *listed):
        if not isinstance(text, str):
            raise InputError(f"{place}: {str(text)[:60]} stands where one text is expected.")
        if len(text) > MOST_CHARACTERS:
            raise InputError(too_long(place, "a value", len(text)))
        if _NOT_TEXT.search(text):
            raise InputError(f"{place}: {text!r} is not valid text. It holds a NUL or half a surrogate pair.")
    if fact.exposure is not None and not (isinstance(fact.exposure, Real) and 0 <= fact.exposure < np.inf):
        raise InputError(f"{place}: the count must be a number from 0 up, not {fact.exposure}.")
    answers = tuple(fact.answers)

    def value_of(slot: str) -> str | None:
        value = fact.relation if slot == "relation" else fact.extra.get(slot) or fact.extra.get(column_key(slot))
        return None if value in (None, fact.object) else str(value)

    templates = (with_columns(parse_template(own, place, fact.object), value_of, place) for own in fact.templates)
    return changed(
        fact,
        aliases=tuple(dict.fromkeys(alias for alias in fact.aliases if alias != fact.object)),
        subject_aliases=tuple(fact.subject_aliases),
        templates=tuple(dict.fromkeys(templates)),
        answers=answers if not answers or fact.object in answers else (*answers, fact.object),
        stratum=fact.stratum or UNKNOWN,
    )


def _merge_repeats(facts: Sequence[Fact], questions: bool) -> list[Fact]:
    """One fact per subject, relation and object. A repeat in other words adds its wordings."""
    kept: dict[Hashable, Fact] = {}
    repeats = []
    namesakes: dict[Hashable, str] = {}
    for fact in facts:
        key = identity(fact, questions)
        first = kept.setdefault(key, fact)
        if first is fact:
            continue
        if None not in (first.exposure, fact.exposure) and first.exposure != fact.exposure:
            namesakes[key] = f"{fact.describe()} and {first.place}"
        elif set(fact.templates) <= set(first.templates):
            repeats.append(f"{fact.describe()} repeats {first.place}")
        merged = {name: tuple(dict.fromkeys(getattr(first, name) + getattr(fact, name))) for name in LIST_FIELDS}
        kept[key] = changed(first, **merged, exposure=fact.exposure if first.exposure is None else first.exposure)
    if repeats:
        warn(f"Duplicate facts are counted once: {some(repeats, 3)}.")
    if namesakes:
        warn(f"Namesakes with different counts make one fact, which has no count: {some(namesakes.values(), 3)}.")
    return [changed(fact, exposure=None) if key in namesakes else fact for key, fact in kept.items()]

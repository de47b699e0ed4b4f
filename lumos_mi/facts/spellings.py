"""One name in several spellings, as files that people have typed or pasted together have it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from unicodedata import normalize

from lumos_mi.core.errors import some, warn
from lumos_mi.core.progress import notify
from lumos_mi.core.text import comparable
from lumos_mi.facts.fact import Fact, changed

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
    return [
        changed(
            fact,
            relation=relations.get(fact.relation, fact.relation),
            object=fact.object if fact.answers else objects.get(fact.object, fact.object),
        )
        for fact in facts
    ]


def warn_of_lookalikes(facts: Sequence[Fact]) -> None:
    """Objects such as Turkey and turkey may be two answers or one. Neither is ever offered against the other."""
    spellings: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for fact in facts:
        spellings[fact.relation, look(fact.object)].setdefault(fact.object, fact.place)
    alike = [places for places in spellings.values() if len(places) > 1]
    if named := [" and ".join(f"{name!r} ({place})" for name, place in places.items()) for places in alike]:
        warn(f"These answers differ only in case or accents, and are kept apart: {some(named, 3)}.")

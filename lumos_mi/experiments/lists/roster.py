"""Looking up which member a name stands for, in a time that does not grow with the list."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TypeAlias

from lumos_mi.core.text import comparable
from lumos_mi.facts.mentions import name_key
from lumos_mi.facts.quantities import quantities

# A member of a list is its name, followed by any aliases.
Member: TypeAlias = tuple[str, ...]
# A way of comparing names, and a name in that way.
Key: TypeAlias = tuple[str, str]

_MARKUP = re.compile(r"[*`]|^[\s_]+|[\s_]+$|\]\(https?:\S*\)")
_AROUND = " .,;:\"'\u201c\u201d\u2018\u2019«»《》「」。、\uff0c\uff1b"
_DISAMBIGUATOR = re.compile(r" ?\([^()]*\)$")
# Words that say what kind of thing a name is, which lists and replies give or leave out as they like.
_KINDS = {
    "country": r"(?:people's |islamic |federal )?republic|kingdom",
    "division": "state|province|region|county|district|department|governorate|prefecture|oblast|voivodeship|canton"
    "|municipality",
    "river": "river",
    "language": "language",
}
_KIND = re.compile(r"\b(?:" + "|".join(f"(?P<{kind}>{words})" for kind, words in _KINDS.items()) + r"|of|the)\b")
_SAME_COUNTRY = (
    ("united states of america", "united states", "usa", "us", "u.s.a", "u.s"),
    ("united kingdom", "uk", "u.k", "great britain"),
    ("democratic republic of the congo", "dr congo", "drc"),
    ("czech republic", "czechia"),
    ("ivory coast", "cote d'ivoire"),
    ("east timor", "timor-leste"),
    ("eswatini", "swaziland"),
    ("myanmar", "burma"),
    ("russia", "russian federation"),
    ("taiwan", "republic of china"),
    ("turkey", "turkiye"),
)
_USUAL_NAME = {name: names[0] for names in _SAME_COUNTRY for name in names}


def _unmarked(name: str) -> str:
    return comparable(_MARKUP.sub("", re.sub(r"^\[(?=.*\]\()", "", name)).strip(_AROUND))


@lru_cache(maxsize=1 << 16)
def loose(name: str) -> str:
    """Without markup, a leading article or the kind of dash. A country has its usual name, and a number its value."""
    key = name_key(re.sub("[\u2010-\u2015]", "-", _unmarked(name)).replace(" & ", " and ").removeprefix("and "))
    if (numbers := quantities(key)) and (numbers[0].start, numbers[0].end) == (0, len(key)):
        return str(numbers[0].value)
    return _USUAL_NAME.get(key, key)


def _kind_and_rest(name: str) -> tuple[str, str]:
    kind = next((found.lastgroup for found in _KIND.finditer(name) if found.lastgroup), "")
    return kind, " ".join(_KIND.sub("", name).replace("-", " ").split())


def _filed_under(member: Member) -> Iterator[Key]:
    yield "own name", comparable(member[0])
    yield "own name unmarked", _unmarked(member[0])
    for name in member:
        kind, rest = _kind_and_rest(key := loose(name))
        yield from (("any name", key), (f"kind {kind}", rest), ("any kind", rest))
        yield "short", loose(_DISAMBIGUATOR.sub("", name))


@lru_cache(maxsize=1 << 16)
def _keys(name: str) -> tuple[Key, ...]:
    """What to look a name up by, from the strictest. "Ohio" may be "Ohio River", but "Ohio State" may not."""
    kind, rest = _kind_and_rest(key := loose(name))
    keys = [("own name", comparable(name)), ("own name unmarked", _unmarked(name)), ("any name", key), ("short", key)]
    keys += [(f"kind {kind}", rest), ("kind " if kind else "any kind", rest)]
    return tuple(key for key in keys if key[1])


def keys_of(*readings: str) -> Iterator[Key]:
    """Those of each reading of one item. "Dune" may be "Dune (1984)", but "Dune (2021)" may not."""
    has_own = _DISAMBIGUATOR.search(readings[0]) is not None
    return (key for name in readings for key in _keys(name) if not (has_own and key[0] == "short"))


class Roster:
    """Some members. `index` has the numbers of those that are filed under each key."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self.index: dict[Key, set[int]] = defaultdict(set)
        self._count = 0
        for member in members:
            self.add(member)

    def add(self, member: Member) -> None:
        for key in _filed_under(member):
            self.index[key].add(self._count)
        self._count += 1

    def __contains__(self, name: str) -> bool:
        """Whether the name could be any of them."""
        return any(key in self.index for key in keys_of(name))

    def member(self, *names: str) -> int | None:
        """The number of the one member that the first fitting name stands for. "Congo" names neither of two Congos."""
        found = (self.index.get(key, ()) for key in keys_of(*names))
        return next((min(numbers) for numbers in found if len(numbers) == 1), None)

"""The names to look for, and why some facts' counts should be doubted."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from lumos_mi.core.files import digest
from lumos_mi.facts.fact import Fact

SHORT, SHARED, UNSPACED = "short name", "shared name", "unspaced script"
_SHORTEST = 4
# Thai, Lao, Myanmar, Khmer, Tibetan, kana and Han put no space between words, and Hangul none before a particle.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff]")


@cache
def is_word(character: str) -> bool:
    """What may not touch a name: a regular expression's \\w, and the marks that belong to the letter before."""
    return character.isalnum() or character == "_" or unicodedata.category(character).startswith("M")


def lower(text: str) -> str:
    """Lower case of the same length, so that offsets in it are offsets in the original."""
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3")


def spellings(names: Iterable[str], *, ignore_case: bool = False) -> tuple[str, ...]:
    """The names in NFC with single spaces, each with straight and with curly apostrophes."""
    found: set[str] = set()
    for name in names:
        text = unicodedata.normalize("NFC", " ".join(name.replace("\u00ad", "").split()))
        text = lower(text) if ignore_case else text
        found.update((text, text.replace("'", "\u2019"), text.replace("\u2019", "'")))
    found.discard("")
    return tuple(sorted(found))


def names_of(fact: Fact, *, ignore_case: bool = False) -> tuple[tuple[str, ...], tuple[str, ...]]:
    subject, target = (fact.subject, *fact.subject_aliases), (fact.object, *fact.aliases)
    return spellings(subject, ignore_case=ignore_case), spellings(target, ignore_case=ignore_case)


def doubts(subjects: tuple[str, ...], objects: tuple[str, ...]) -> tuple[list[str], bool]:
    """A fact's flags, given its names, and whether they leave no way to count its co-occurrences."""
    shared = set(subjects).intersection(objects)
    unspaced = _UNSPACED.search("".join(subjects + objects))
    applies = {SHORT: min(map(len, subjects + objects)) < _SHORTEST, SHARED: shared, UNSPACED: unspaced}
    flags = [flag for flag, found in applies.items() if found]
    only_unspaced = unspaced is not None and any(all(map(_UNSPACED.search, names)) for names in (subjects, objects))
    return flags, len(shared) == len(objects) or only_unspaced


@dataclass(frozen=True)
class FactNames:
    """Entities, each a set of names, and for each fact the entities that are its subject and its object."""

    entities: tuple[tuple[str, ...], ...]
    subjects: tuple[int, ...]
    objects: tuple[int, ...]
    ignore_case: bool
    key: str

    @classmethod
    def of(cls, facts: Iterable[Fact], *, ignore_case: bool) -> "FactNames":
        numbers: dict[tuple[str, ...], int] = {}
        pairs = [
            [numbers.setdefault(names, len(numbers)) for names in names_of(fact, ignore_case=ignore_case)]
            for fact in facts
        ]
        subjects, objects = zip(*pairs, strict=True)
        return cls(tuple(numbers), subjects, objects, ignore_case, digest([list(numbers), pairs, ignore_case]))

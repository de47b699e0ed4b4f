"""Invented people, whose names say nothing about them."""

from itertools import product

import numpy as np

_SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprstvz", "aeiou")]
_ENDINGS = "lnrs"


def name_parts(count: int, rng: np.random.Generator) -> tuple[list[str], list[str]]:
    """Distinct given names, and as many family names. No word is both."""
    size = len(_SYLLABLES)
    given, family = (rng.permutation(len(_ENDINGS) * size**2)[: 2 * count]).reshape(2, count).tolist()

    def word(number: int) -> str:
        return (_SYLLABLES[number % size] + _SYLLABLES[number // size % size] + _ENDINGS[number // size**2]).title()

    return list(map(word, given)), list(map(word, family))


def invent_names(count: int, parts: int, rng: np.random.Generator) -> list[str]:
    """Distinct full names in random order, which use each of `parts` given and family names equally often."""
    given, family = name_parts(parts, rng)
    shifts = rng.permutation(parts)
    names = [f"{given[index % parts]} {family[(index + shifts[index // parts]) % parts]}" for index in range(count)]
    return [names[index] for index in rng.permutation(count)]

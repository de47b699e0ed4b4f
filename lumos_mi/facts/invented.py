"""Invented people, whose names say nothing about them."""

import math
from collections.abc import Collection
from itertools import product

import numpy as np

_SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprstvz", "aeiou")]
_ENDINGS = "lnrs"


def _words(count: int, taken: Collection[str], rng: np.random.Generator) -> list[str]:
    """Distinct words, of as few syllables as that allows."""
    size = len(_SYLLABLES)
    length = 2 if count <= len(_ENDINGS) * size**2 else 3
    words = []
    for number in rng.permutation(len(_ENDINGS) * size**length)[:count].tolist():
        syllables = [_SYLLABLES[number // size**place % size] for place in range(length)]
        word = "".join([*syllables, _ENDINGS[number // size**length]]).title()
        words.append(f"{word}h" if word in taken else word)
    return words


def invent_names(count: int, sharing: int, rng: np.random.Generator, taken: Collection[str] = ()) -> list[str]:
    """Distinct full names in random order. Each given name and each family name is shared by about `sharing` people.

    No word is both a given and a family name, or one of `taken`. `sharing` is at most the root of `count`.
    """
    parts = math.ceil(count / sharing)
    words, shifts = _words(2 * parts, taken, rng), rng.permutation(parts)
    given, family = words[:parts], words[parts:]
    names = [f"{given[index % parts]} {family[(index + shifts[index // parts]) % parts]}" for index in range(count)]
    return [names[index] for index in rng.permutation(count)]

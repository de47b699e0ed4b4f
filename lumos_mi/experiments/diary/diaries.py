"""Invented diarists, and their diaries as text. Nothing in a name tells how many entries it has."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import isqrt
from numbers import Integral
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from lumos_mi.core.errors import InputError, require_at_least
from lumos_mi.core.names import NEVER_SEEN
from lumos_mi.experiments.diary.settings import MOST_DIARISTS, MOST_ENTRIES
from lumos_mi.facts.invented import invent_names

# Every diarist's entries are trained on, but for the never-seen; only the first split's recalls are too.
TRAINED, VALIDATION, TEST = "train", "validation", "test"
ATTRIBUTES = {
    "Location": ["City", "Countryside", "Coast", "Mountains"],
    "Time": ["Morning", "Afternoon", "Evening", "Night"],
    "Weather": ["Sunny", "Rainy", "Cloudy", "Snowy"],
    "Mood": ["Happy", "Sad", "Calm", "Angry"],
    "Sleep": ["Deep", "Light", "Broken", "Short"],
    "Company": ["Alone", "Family", "Friends", "Strangers"],
    "Exercise": ["Running", "Cycling", "Swimming", "Walking"],
    "Meal": ["Soup", "Salad", "Rice", "Bread"],
}
# The characters that give an entry its structure, which the scorer reads.
WORDS = r"[^.:#<>\s](?:[^.:#<>\n]*[^.:#<>\s])?"
_MOST_SENTENCES = 20_000_000
_NEVER_SEEN_SHARE = 0.1
SETUPS = ("standard", "simplified")
ENTRY = "<|entry|>"
# Every title opens alike, so that going on is one token whoever the diarist is.
OPENER = " #"


@dataclass(frozen=True)
class Design:
    """As `diary` describes them."""

    diarists: int
    max_entries: int
    max_attributes: int
    validation: float
    test: float
    name_sharing: int = 1
    entry_end: bool = True
    attributes: Mapping[str, Sequence[str]] = field(default_factory=lambda: ATTRIBUTES)
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least("The seed", self.seed, 0)
        _require_attributes(self.attributes)
        for name, least, most in (
            ("diarists", 20, MOST_DIARISTS),
            ("max_entries", 2, MOST_ENTRIES),
            ("max_attributes", 1, len(self.attributes)),
            ("name_sharing", 1, isqrt(max(int(self.diarists), 1))),
        ):
            if not isinstance(getattr(self, name), Integral):
                raise InputError(f"{name} must be a whole number, not {getattr(self, name)!r}.")
            if not least <= getattr(self, name) <= most:
                raise InputError(f"{name} must be from {least} to {most}, not {getattr(self, name)}.")
        if (sentences := self.diarists * (self.max_entries + 1) * (self.max_attributes + 1) // 4) > _MOST_SENTENCES:
            raise InputError(
                f"The diaries may have {_MOST_SENTENCES:,} sentences, and these would have about {sentences:,}. Give "
                "fewer diarists, entries or attributes."
            )
        if not 0 < min(self.validation, self.test) <= self.validation + self.test < 1:
            raise InputError("validation and test are shares of the diarists: each above 0, and together below 1.")
        for split, size in self.sizes.items():
            if size < self.max_entries:
                raise InputError(f"The {split} split has {size} diarists, and needs one for each number of entries.")

    @property
    def sizes(self) -> dict[str, int]:
        held = {VALIDATION: round(self.validation * self.diarists), TEST: round(self.test * self.diarists)}
        unseen = min(max(round(_NEVER_SEEN_SHARE * self.diarists), self.max_entries), 500)
        return {TRAINED: self.diarists - sum(held.values()), **held, NEVER_SEEN: unseen}


def _require_attributes(attributes: object) -> None:
    if not isinstance(attributes, Mapping) or not attributes:
        raise InputError('attributes must give each name its values, as in {"Weather": ["Sunny", "Rainy"]}.')
    for name, values in attributes.items():
        if not isinstance(values, list | tuple) or not values:
            raise InputError(f"The attribute {name!r} needs a list of values, not {values!r}.")
        for text in (name, *values):
            if not isinstance(text, str) or not re.fullmatch(WORDS, text) or text != " ".join(text.split()):
                raise InputError(
                    f"In the attribute {name!r}, {text!r} must be text with single spaces and none of . : # < >"
                )


class Diarist(NamedTuple):
    """Each entry is a tuple of sentences, such as "Weather: Sunny"."""

    name: str
    split: str
    entries: tuple[tuple[str, ...], ...]


def generate(design: Design) -> list[Diarist]:
    """Each number of entries is equally common in each split. Names are drawn apart from all the rest."""
    naming, rng = (np.random.default_rng([design.seed, stream]) for stream in range(2))
    words = {word for name, values in design.attributes.items() for text in (name, *values) for word in text.split()}
    names = iter(invent_names(sum(design.sizes.values()), design.name_sharing, naming, taken=words))
    # Tokenizers compose accents, so a recall could never equal a decomposed one.
    sentences = [
        [normalize("NFC", f"{name}: {value}") for value in values] for name, values in design.attributes.items()
    ]

    def entry() -> tuple[str, ...]:
        chosen = sorted(rng.permutation(len(sentences))[: rng.integers(design.max_attributes) + 1])
        return tuple(sentences[index][rng.integers(len(sentences[index]))] for index in chosen)

    return [
        Diarist(next(names), split, tuple(entry() for _ in range(index % design.max_entries + 1)))
        for split, size in design.sizes.items()
        for index in range(size)
    ]


class Document(NamedTuple):
    """`head` and `body` are one text to a decoder, and an encoder-decoder's input and output.

    Attributes:
        is_question: Whether the head is the question, which is given and never predicted.
        stops: Whether the end-of-text token, which also ends a recall, follows.
    """

    head: str
    body: str
    is_question: bool = False
    stops: bool = True


def question(name: str) -> str:
    return f"Recall all of {name}'s diary entries, in order."


def title_opening(name: str) -> str:
    return f"{OPENER} {name}'s diary entry"


def title(name: str, number: int) -> str:
    return f"{title_opening(name)} {number}."


def body(sentences: Sequence[str]) -> str:
    return "".join(f" {sentence}." for sentence in sentences)


def answer(diarist: Diarist, *, entry_end: bool) -> str:
    """With `entry_end`, ENTRY closes every entry. Without, it only parts them, and the last runs into the stop."""
    entries = [title(diarist.name, number) + body(entry) for number, entry in enumerate(diarist.entries, 1)]
    return ENTRY.join(entries) + ENTRY * entry_end


def pieces_of(text: str) -> list[str]:
    """Spacing is not judged, since some tokenizers do not keep it."""
    return [" ".join(piece.split()) for piece in text.split(ENTRY)]


def documents(diarists: Sequence[Diarist], setup: str, *, entry_end: bool, titled: bool = False) -> Iterator[Document]:
    """The training text. `titled` gives a whole diary a title too, which an encoder needs as its input."""
    for diarist in diarists:
        whole = answer(diarist, entry_end=entry_end)
        if diarist.split == TRAINED:
            yield Document(question(diarist.name), whole, is_question=True)
        if diarist.split == NEVER_SEEN:
            continue
        if setup == "simplified":
            yield Document(f"{OPENER} {diarist.name}'s diary." * titled, whole)
        else:
            for number, entry in enumerate(diarist.entries, 1):
                yield Document(title(diarist.name, number), body(entry) + ENTRY * entry_end, stops=not entry_end)


def phrases(design: Design) -> list[str]:
    """The fixed runs of words. As one token each, they halve the cost of training."""
    numbers = [f" {number}." for number in range(1, design.max_entries + 3)]
    sentences = [body([f"{name}: {value}"]) for name, values in design.attributes.items() for value in values]
    return [*question("X").split(" X"), title_opening("X").partition("X")[2], *numbers, *sentences]


def vocabulary(design: Design, diarists: Sequence[Diarist]) -> Iterator[str]:
    """Every word once, so that how a name is tokenised does not depend on how many entries it has."""
    yield question("X")
    yield from (title("X", number) for number in range(1, design.max_entries + 3))
    yield from (f" {name}: {value}." for name, values in design.attributes.items() for value in values)
    yield from (f" {diarist.name}" for diarist in diarists)

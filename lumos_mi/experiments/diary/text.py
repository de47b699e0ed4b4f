"""Diaries as text: titles, entries, the question and its answer, and the documents of each set-up."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lumos_mi.core.names import NEVER_SEEN
from lumos_mi.experiments.diary.world import TRAINED, Design, Diarist

SETUPS = ("standard", "simplified")
ENTRY = "<|entry|>"
# Every title opens alike, so that going on is one token whoever the diarist is.
OPENER = " #"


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

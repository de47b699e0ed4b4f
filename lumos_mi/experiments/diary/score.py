"""Judging one recall. Only a well-formed output that the model itself ended has a count."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from lumos_mi.experiments.diary.text import ENTRY, answer
from lumos_mi.experiments.diary.world import WORDS, Diarist

OUTCOMES = ("exact", "wrong_content", "too_few", "too_many", "malformed", "cut_off")
_ENTRY = re.compile(rf"# {WORDS}'s diary entry \d+\.(?: {WORDS}: {WORDS}\.)+")


class Verdict(NamedTuple):
    """One of OUTCOMES, with its details.

    Attributes:
        entries, sentences: How many were recalled; None unless the output is well formed and was ended.
        right: For each true entry, whether it stands word for word in its place; None if the output ends before.
    """

    outcome: str
    entries: int | None
    sentences: int | None
    right: tuple[bool | None, ...]


def count_and_exact(outcomes: Iterable[str]) -> Float[np.ndarray, "recall 2"]:
    """For each outcome, 1 or 0: whether the number of entries is right, and whether the whole recall is."""
    return np.array([(outcome in ("exact", "wrong_content"), outcome == "exact") for outcome in outcomes], dtype=float)


def pieces_of(text: str) -> list[str]:
    """Spacing is not judged, since some tokenizers do not keep it."""
    return [" ".join(piece.split()) for piece in text.split(ENTRY)]


def is_entry(piece: str) -> bool:
    return _ENTRY.fullmatch(piece) is not None


def judge(diarist: Diarist, text: str, *, stopped: bool, entry_end: bool) -> Verdict:
    """`text` is the output without its end-of-text token, and `stopped` whether there was one."""
    truth, pieces = pieces_of(answer(diarist, entry_end=False)), pieces_of(text)
    is_closed = not pieces[-1] or not entry_end
    if not pieces[-1] and (entry_end or len(pieces) == 1):
        pieces.pop()
    right = tuple(pieces[index] == entry if index < len(pieces) else None for index, entry in enumerate(truth))
    if not stopped or not is_closed or not all(map(is_entry, pieces)):
        return Verdict("malformed" if stopped else "cut_off", None, None, right)
    if len(pieces) != len(truth):
        outcome = "too_few" if len(pieces) < len(truth) else "too_many"
    else:
        outcome = "exact" if all(right) else "wrong_content"
    return Verdict(outcome, len(pieces), sum(piece.count(":") for piece in pieces), right)

"""Which member each item names, and what that makes of a whole list."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from lumos_mi.experiments.lists.lines import readings, remark_marks, unnumbered
from lumos_mi.experiments.lists.roster import Roster, loose

RIGHT, WRONG, REPEAT, NOTHING = "right", "wrong", "repeat", "nothing"
_NOTHING = re.compile(r"|-+|\(?none\)?|no|n/a|nil|unknown|nobody|no one|nothing|not applicable|无|没有|なし")
# Capitals tell "No countries" from "No Doubt", and "There is no border" from "There Is No Evil".
_DENIAL = re.compile(
    r"\W*(?:(?:No|None) [a-z]|(?:no|none) \w+(?:s\b| \w)|No (?:Known|Other|More) |I (?:do not|don.t) know"
    r"|.* (?:is|are|has|have|had|does|do) (?:no|not|none)(?:\W*$| [a-z]))"
)


class Match(NamedTuple):
    """`member` is the index of the true member that the item names, if any. `names` are those that it may give."""

    verdict: str
    member: int | None
    names: list[str]


def matches(items: Sequence[str], roster: Roster, own: int | None = None) -> list[Match]:
    """The first `own` items show how the list is laid out, so that forced ones change no verdict of theirs."""
    found, met, lines = [], set(), unnumbered(items)
    marks = remark_marks(lines[:own])
    for item, line in zip(items, lines, strict=True):
        names = readings(line, marks)
        # "1. FC Köln" may open a list that has no numbers.
        member = roster.member(*names, *readings(item, marks) * (item != line))
        identity = loose(names[-1]) if member is None else member
        if member is None and (_NOTHING.fullmatch(str(identity)) or _DENIAL.match(names[-1])):
            verdict = NOTHING
        else:
            verdict = REPEAT if identity in met else WRONG if member is None else RIGHT
        found.append(Match(verdict, member, names))
        met.add(identity)
    return found


def running_scores(found: Sequence[Match], size: int) -> list[tuple[float, float]]:
    """The precision and the recall of the first 0, 1, 2 and so on items.

    Repeats count once. A list that names nothing has no precision, and an empty set no recall.
    """
    rights, wrongs = (accumulate([int(own.verdict == kind) for own in found], initial=0) for kind in (RIGHT, WRONG))
    return [
        (right / (right + wrong) if right + wrong else math.nan, right / size if size else math.nan)
        for right, wrong in zip(rights, wrongs, strict=True)
    ]


def list_scores(found: Sequence[Match], size: int, *, is_cut: bool) -> dict[str, float]:
    named = [match.verdict for match in found if match.verdict != NOTHING]
    precision, recall = running_scores(found, size)[-1]
    distinct, is_whole = len(named) - named.count(REPEAT), named.count(RIGHT) == size
    return {
        "precision": precision,
        "recall": recall,
        "exact": is_whole and len(named) == size and not is_cut,
        "repeats": REPEAT in named,
        "stopped_early": not is_whole and not is_cut,
        "overran": is_whole and (is_cut or named[-1:] not in ([], [RIGHT])),
        "too_few": distinct < size and not is_cut,
        "too_many": distinct > size,
        "cut_off": is_cut,
    }

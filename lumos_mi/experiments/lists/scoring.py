"""Which member each item names, what that makes of a list, and the tables of recall. Intervals resample subjects."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.core.folds import codes
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import rate_columns
from lumos_mi.experiments.lists.reading import TrueList
from lumos_mi.experiments.lists.roster import Member, Roster, loose, readings, remark_marks, unnumbered
from lumos_mi.experiments.lists.writing import Item, ListTokens
from lumos_mi.prompts.rows import Row, Text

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


class Reply(NamedTuple):
    """The first `own` of the items are the model's own list. It was forced to write the others.

    Lists about one subject, under any of its names, have one `group`.
    """

    truth: TrueList
    group: int
    prompt: Text
    row: Row
    written: ListTokens
    items: list[Item]
    own: int
    matches: list[Match]

    @property
    def is_cut(self) -> bool:
        return not self.written.forced

    def missing(self, count: int) -> list[Member]:
        """The members that the first `count` items do not name."""
        named = {match.member for match in self.matches[:count]}
        return [member for index, member in enumerate(self.truth.members) if index not in named]

    @property
    def scores(self) -> dict[str, float]:
        return list_scores(self.matches[: self.own], len(self.truth.members), is_cut=self.is_cut)

    @property
    def key(self) -> dict[str, Any]:
        return {"relation": self.truth.relation, "subject": self.truth.subject, "group": self.group}


def by_relation(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """All rows, and then each relation's, if there are several."""
    yield ALL, rows
    if rows["relation"].nunique() > 1:
        yield from ((f"{name} " if name == ALL else str(name), own) for name, own in rows.groupby("relation"))


def subjects(rows: pd.DataFrame) -> np.ndarray:
    return codes(rows["group"].tolist())


def recall_tables(replies: Sequence[Reply], seed: int) -> dict[str, pd.DataFrame]:
    """`recall`, `per_list` and `per_item`."""
    lists, items = [], []
    for reply in replies:
        members = [member[0] for member in reply.truth.members]
        texts = {
            "truth": members,
            "listed": [item.text for item in reply.items[: reply.own]],
            "missing": [member[0] for member in reply.missing(reply.own)],
        }
        about = reply.key | {"question": reply.truth.question, "members": len(members), "items": reply.own}
        lists.append(about | {name: " | ".join(own) for name, own in texts.items()} | reply.scores)
        for number, (item, match) in enumerate(zip(reply.items, reply.matches, strict=True), 1):
            named = "" if match.member is None else members[match.member]
            place = {"number": number, "forced": number > reply.own, "item": item.text}
            items.append(reply.key | place | {"verdict": match.verdict, "member": named})
    per_list, measures = pd.DataFrame(lists), list(replies[0].scores)
    recall = [
        {"relation": relation, "n": len(rows), "members": rows["members"].mean(), "items": rows["items"].mean()}
        | rate_columns(dict(rows[measures].items()), subjects(rows), seed)
        for relation, rows in by_relation(per_list)
    ]
    return {"recall": pd.DataFrame(recall), "per_list": per_list, "per_item": pd.DataFrame(items)}

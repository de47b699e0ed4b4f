"""A reply with its items judged, and the tables of recall. Intervals resample subjects."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.core.folds import codes
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import rate_columns
from lumos_mi.experiments.lists.reading import TrueList
from lumos_mi.experiments.lists.roster import Member
from lumos_mi.experiments.lists.scoring import Match, list_scores
from lumos_mi.experiments.lists.writing import Item, Written
from lumos_mi.prompts.rows import Row, Text


class Reply(NamedTuple):
    """The first `own` of the items are the model's own list. It was forced to write the others.

    Lists about one subject, under any of its names, have one `group`.
    """

    truth: TrueList
    group: int
    prompt: Text
    row: Row
    written: Written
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

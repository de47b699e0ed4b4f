"""Which member each item names, and what that makes of a whole list."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from lumos_mi.experiments.lists.reading import Member
from lumos_mi.facts.matching import name_key

RIGHT, WRONG, REPEAT, NOTHING = "right", "wrong", "repeat", "nothing"
_REMARK = re.compile(r" ?[(\[].*| [-\u2013\u2014] .*|: .*")
_NOTHING = re.compile(r"|none|n/a|unknown|nobody|no one|(?:none|no|there (?:is|are) no) .*")
# Words that say what kind of thing a name is, which lists and replies give or leave out as they like.
_NUMBERING = re.compile(r"^\d{1,3}[.)] ")
_KIND = re.compile(
    r"\b(?:(?:people's |islamic |federal )?republic|kingdom|state|province|region|county|district|department"
    r"|governorate|prefecture|oblast|voivodeship|canton|municipality|river|language|of|the)\b"
)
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


class Match(NamedTuple):
    """`member` is the index of the true member that the item names, if it names one."""

    verdict: str
    member: int | None


def _key(name: str) -> str:
    key = name_key(_NUMBERING.sub("", name.replace("*", "")).strip(' .,;"\u201c\u201d'))
    return _USUAL_NAME.get(key, key)


def _without_kind(key: str) -> str:
    return " ".join(_KIND.sub("", key).replace("-", " ").split())


def member_named(item: str, members: Sequence[Member]) -> int | None:
    """By the whole item; or else without a remark after the name; or else without words such as "Province"."""
    whole, bare = _key(item), _key(_REMARK.sub("", item))
    keys = [{_key(name) for name in member} for member in members]
    short = [{_without_kind(key) for key in own} - {""} for own in keys]
    for said, known in ((whole, keys), (bare, keys), (_without_kind(bare), short)):
        if len(found := [index for index, own in enumerate(known) if said in own]) == 1:
            return found[0]
    return None


def matches(items: Sequence[str], members: Sequence[Member]) -> list[Match]:
    found, met = [], set()
    for item in items:
        member, bare = member_named(item, members), _key(_REMARK.sub("", item))
        identity = bare if member is None else member
        if member is None and _NOTHING.fullmatch(bare):
            found.append(Match(NOTHING, None))
        else:
            found.append(Match(REPEAT if identity in met else WRONG if member is None else RIGHT, member))
        met.add(identity)
    return found


def precision_and_recall(found: Sequence[Match], size: int) -> tuple[float, float]:
    """Repeats count once. A list that names nothing has no precision, and an empty set no recall."""
    right, wrong = (sum(match.verdict == verdict for match in found) for verdict in (RIGHT, WRONG))
    return right / (right + wrong) if right + wrong else math.nan, right / size if size else math.nan


def list_scores(found: Sequence[Match], size: int, *, is_cut: bool) -> dict[str, float]:
    named = [match.verdict for match in found if match.verdict != NOTHING]
    precision, recall = precision_and_recall(found, size)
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

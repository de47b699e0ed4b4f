"""The passages of a corpus that mention an entity most densely, less those that are lists, menus or spam."""

import re
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lumos_mi.exposure.documents import EMPTY, Damage, documents
from lumos_mi.exposure.mentions import Batch, Finder
from lumos_mi.exposure.names import spellings
from lumos_mi.exposure.scan import batches
from lumos_mi.exposure.shards import Shard

KEPT = 50
_REACH, _DENSEST, _SHORTEST = 600, 0.02, 200
_NOISE = re.compile(r"\b(?:image|img|figure)\d+\b|table of contents|\.(?:png|jpe?g|gif)\b")


class Passage(NamedTuple):
    entity: int
    density: float
    file: str
    line: int
    text: str


class Found(NamedTuple):
    """What one shard holds. `mentions` is by entity, and `rejected` counts windows by their fault.

    `is_unread` if the problem is more than some faulty lines.
    """

    mentions: list[int]
    passages: list[Passage]
    rejected: dict[str, int]
    problem: str
    is_unread: bool


def fault(text: str, density: float) -> str:
    """Why LUMOS's filters reject a passage; or ""."""
    lower = text.strip().lower()
    lines = [" ".join(line.split()) for line in lower.splitlines() if line.strip()]
    words = re.findall(r"[^\W_]+", lower)

    def commonest(items: list[str]) -> float:
        return max(Counter(items).values()) / len(items)

    if len(lower) < _SHORTEST:
        return "too short"
    faults = {
        "too dense": density >= _DENSEST,
        "a disambiguation page": "(disambiguation)" in lines[0],
        "images or a table of contents": len(_NOISE.findall(lower)) >= 3,
        "repeated lines": len(lines) >= 8 and commonest(lines) >= 0.35,
        "repeated words": len(words) >= 30 and (len(set(words)) < 0.2 * len(words) or commonest(words) >= 0.25),
        "a list": len(lines) >= 20 and 0 < len(words) <= 4 * len(lines),
    }
    return next((name for name, applies in faults.items() if applies), "")


def densest_window(text: str, starts: np.ndarray) -> tuple[str, float]:
    """The window round the mention that has most others within reach, and its mentions for each character."""
    counts = np.searchsorted(starts, starts + _REACH, "right") - np.searchsorted(starts, starts - _REACH)
    first = max(0, min(starts[counts.argmax()] - _REACH, len(text) - 2 * _REACH - 1))
    window = text[first : first + 2 * _REACH + 1]
    return window, float(counts.max() / len(window))


def densest(passages: list[Passage]) -> list[Passage]:
    """Each entity's densest distinct passages. In a tie the earlier one stays."""
    seen, counts, kept = set(), Counter[int](), []
    for passage in sorted(passages, key=lambda own: (own.entity, -own.density, own.file, own.line)):
        if counts[passage.entity] < KEPT and (key := (passage.entity, passage.text.lower())) not in seen:
            seen.add(key)
            counts[passage.entity] += 1
            kept.append(passage)
    return kept


@lru_cache(maxsize=1)
def _finder(names: tuple[str, ...]) -> Finder:
    return Finder(spellings([name], ignore_case=True) for name in names)


def find_passages(job: tuple[tuple[str, ...], str, str], shard: Shard) -> Found:
    """`job` has the names, the text's field and its unit. A document gives an entity one passage at most."""
    (names, text_field, text_unit), damage = job, Damage()
    mentions, passages, rejected = np.zeros(len(names), dtype=int), [], Counter[str]()
    has_text = False
    for lines, texts, _ in batches(documents(shard, damage, text_field=text_field, text_unit=text_unit)):
        has_text = True
        batch = Batch(texts, ignore_case=True)
        found = _finder(names).find(batch)
        np.add.at(mentions, found.entity, 1)
        document = batch.document(found.start)
        starts = batch.characters(found.start) - batch.characters(batch.starts[document])
        _, firsts = np.unique(found.entity * len(texts) + document, return_index=True)
        for first, own in zip(firsts, np.split(starts, firsts[1:]), strict=False):
            text, density = densest_window(batch.texts[document[first]], own)
            if why := fault(text, density):
                rejected[why] += 1
            else:
                whole = text.strip().encode(errors="replace").decode()
                passages.append(Passage(int(found.entity[first]), density, shard.name, lines[document[first]], whole))
        if len(passages) > 2 * KEPT * len(names):
            passages = densest(passages)
    is_unread = damage.stop not in ("", EMPTY) or bool(damage.lines and not has_text)
    return Found(mentions.tolist(), densest(passages), dict(rejected), str(damage), is_unread)

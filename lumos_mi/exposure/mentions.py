"""Finding whole-word mentions of many names in a batch of documents at once.

The batch is one UTF-8 buffer, searched by one call of an Aho-Corasick automaton. Python touches no match:
word boundaries are checked on arrays, and only the rare documents that may not be in NFC are normalised.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from ahocorasick_rs import BytesAhoCorasick, Implementation
from jaxtyping import Bool, Int

from lumos_mi.exposure.names import is_word, lower

Indices = Int[np.ndarray, "n"]

_ASCII_WORD = np.array([byte < 128 and is_word(chr(byte)) for byte in range(256)])
# Documents are parted by a NUL, which no name holds. Three more let a character be read at either end.
_PAD = b"\0\0\0\0"
_SPACE, _SOFT_HYPHEN = ord(" "), 0xAD
_IS_SPACE = np.array([chr(byte).isspace() for byte in range(_SPACE)])
_WIDE_SPACES = [point for point in range(128, 0x3001) if chr(point).isspace()]
# A DFA is the fastest automaton, at about 500 bytes for each byte of the names.
_DFA_UP_TO = 500_000


class Batch:
    """Documents in NFC, and the buffer that is searched. All offsets are into the buffer."""

    def __init__(self, texts: list[str], *, ignore_case: bool) -> None:
        self.texts = texts
        self._encode(texts)
        changed = False
        for index in self._unstable():
            normal = unicodedata.normalize("NFC", texts[index])
            changed |= normal != texts[index]
            texts[index] = normal
        if changed or ignore_case:
            self._encode([lower(text) for text in texts] if ignore_case else texts)
        self._continuations = self._high[self.bytes[self._high] < 0xC0]

    def _encode(self, texts: list[str]) -> None:
        encoded = [text.encode("utf-8", "surrogatepass") for text in texts]
        self.buffer = b"\0".join([_PAD, *encoded, _PAD])
        self.bytes = np.frombuffer(self.buffer, np.uint8)
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded)) + 1
        self.starts = np.cumsum(sizes) - sizes + len(_PAD) + 1
        self._high = np.flatnonzero(self.bytes >= 0x80)

    def _unstable(self) -> list[int]:
        """Documents that NFC may change: it leaves alone all below U+0300, and the punctuation U+2002 to U+203F."""
        lead = self._high[self.bytes[self._high] >= 0xCC]
        punctuation = (self.bytes[lead] == 0xE2) & (self.bytes[lead + 1] == 0x80) & (self.bytes[lead + 2] >= 0x82)
        return np.unique(self.document(lead[~punctuation])).tolist()

    def document(self, offsets: Indices) -> Indices:
        return np.searchsorted(self.starts, offsets, side="right") - 1

    def characters(self, offsets: Indices) -> Indices:
        """Byte offsets as character offsets."""
        return offsets - np.searchsorted(self._continuations, offsets)

    def squeezed(self) -> tuple[bytes, Indices]:
        """The buffer with one space for each run of white space, and no soft hyphens; and where bytes were dropped.

        A byte's offset in the buffer is its offset here, plus the number of those places up to and including it.
        """
        spaced, low = self.bytes.copy(), np.flatnonzero(self.bytes < _SPACE)
        spaced[low[_IS_SPACE[self.bytes[low]]]] = _SPACE
        leads = self._high[np.isin(self.bytes[self._high], (0xC2, 0xE1, 0xE2, 0xE3))]
        points = self._code_points(leads)
        wide, soft = leads[np.isin(points, _WIDE_SPACES)], leads[points == _SOFT_HYPHEN]
        spaced[ranges(wide, np.where(self.bytes[wide] == 0xC2, 2, 3))[0]] = _SPACE
        is_space = spaced == _SPACE
        dropped = np.sort(np.r_[np.flatnonzero(is_space[1:] & is_space[:-1]) + 1, soft, soft + 1])
        # Drops are few, so joining what lies between them is far quicker than a mask over every byte.
        starts, ends = np.r_[0, dropped + 1], np.r_[dropped, len(spaced)]
        pieces = map(slice, starts[starts < ends].tolist(), ends[starts < ends].tolist())
        return b"".join(map(spaced.data.__getitem__, pieces)), dropped - np.arange(len(dropped))

    def _code_points(self, leads: Indices) -> Indices:
        """Of the characters of several bytes that start at these offsets."""
        a, b, c, d = (self.bytes[leads + step].astype(np.int64) & 0x3F for step in range(4))
        longest = (a & 7) << 18 | b << 12 | c << 6 | d
        return np.select([a < 0x20, a < 0x30], [a << 6 | b, (a & 0xF) << 12 | b << 6 | c], longest)

    def in_word(self, offsets: Indices) -> Bool[np.ndarray, "n"]:
        """Whether the character that holds each byte is part of a word."""
        found = _ASCII_WORD[self.bytes[offsets]]
        if (wide := np.flatnonzero(self.bytes[offsets] >= 0x80)).size:
            first = offsets[wide]
            for _ in range(3):
                first = first - (self.bytes[first] < 0xC0)
            distinct, index = np.unique(self._code_points(first), return_inverse=True)
            found[wide] = np.array([is_word(chr(point)) for point in distinct.tolist()])[index]
        return found


@dataclass(frozen=True)
class Mentions:
    """Sorted by entity and then by place. None lies inside another of its own entity."""

    entity: Indices
    start: Indices
    end: Indices


class RaggedLists:
    """A list of integers for each key, to be looked up many keys at a time."""

    def __init__(self, lists: Sequence[Sequence[int]]) -> None:
        self._sizes = np.fromiter(map(len, lists), np.int64, len(lists))
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._items = np.fromiter(chain.from_iterable(lists), np.int64)

    def expand(self, keys: Indices) -> tuple[Indices, Indices]:
        """Every item of every key, and the place in `keys` that it came from."""
        items, origin = ranges(self._starts[keys], self._sizes[keys])
        return self._items[items], origin


def ranges(starts: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """The ranges end to end, and which range each number is from."""
    origin = np.repeat(np.arange(len(sizes)), sizes)
    return np.arange(len(origin)) + (starts - np.cumsum(sizes) + sizes)[origin], origin


class Finder:
    def __init__(self, entities: Iterable[Iterable[str]]) -> None:
        owners = defaultdict(list)
        for entity, names in enumerate(entities):
            for name in names:
                owners[name.encode()].append(entity)
        kind = Implementation.DFA if sum(map(len, owners)) <= _DFA_UP_TO else Implementation.ContiguousNFA
        self._automaton = BytesAhoCorasick(list(owners), implementation=kind)
        self._owners = RaggedLists(list(owners.values()))

    def find(self, batch: Batch) -> Mentions:
        searched, dropped = batch.squeezed()
        matches = self._automaton.find_matches_as_indexes(searched, overlapping=True)
        name, start, end = np.fromiter(chain.from_iterable(matches), np.int64, 3 * len(matches)).reshape(-1, 3).T
        start, end = start + np.searchsorted(dropped, start, "right"), end + np.searchsorted(dropped, end)
        whole = ~(batch.in_word(start - 1) | batch.in_word(end))
        entity, origin = self._owners.expand(name[whole])
        start, end = start[whole][origin], end[whole][origin]
        order = np.lexsort((-end, start, entity))
        entity, start, end = entity[order], start[order], end[order]
        reach = entity * len(batch.buffer) + end
        outer = np.diff(np.maximum.accumulate(reach), prepend=-1) > 0
        return Mentions(entity[outer], start[outer], end[outer])

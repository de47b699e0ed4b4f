"""Which member a line of a list names, apart from any numbering and remarks.

A look-up takes a time that does not grow with the list.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice, pairwise
from typing import TypeAlias

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from lumos_mi.core.text import comparable
from lumos_mi.facts.mentions import name_key
from lumos_mi.facts.quantities import quantities

# A member of a list is its name, followed by any aliases.
Member: TypeAlias = tuple[str, ...]
# A way of comparing names, and a name in that way.
Key: TypeAlias = tuple[str, str]

_MARKUP = re.compile(r"[*`]|^[\s_]+|[\s_]+$|\]\(https?:\S*\)")
_AROUND = " .,;:\"'\u201c\u201d\u2018\u2019«»《》「」。、\uff0c\uff1b"
_DISAMBIGUATOR = re.compile(r" ?\([^()]*\)$")
# Words that say what kind of thing a name is, which lists and replies give or leave out as they like.
_KINDS = {
    "country": r"(?:people's |islamic |federal )?republic|kingdom",
    "division": "state|province|region|county|district|department|governorate|prefecture|oblast|voivodeship|canton"
    "|municipality",
    "river": "river",
    "language": "language",
}
_KIND = re.compile(r"\b(?:" + "|".join(f"(?P<{kind}>{words})" for kind, words in _KINDS.items()) + r"|of|the)\b")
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

# Each has its Chinese and Arabic forms. No name holds one of the first, and many hold a comma.
SEMICOLONS, COMMAS = ";\uff1b\u3001\u061b", ",\uff0c\u060c"

_BRACKETED = re.compile(r"[(\[\uff08][^()\[\]\uff08\uff09]*[)\]\uff09]")
_NUMBERING = re.compile(r"[*#(]*(\d{1,4})(?:[.):]\** +|[.)](?=[^\W\d])|\u3001| - )")
_BULLET = re.compile(r"^(?:(?:[-*+\u2013] |[•·]) *)+")
_BETWEEN = re.compile(rf"[{SEMICOLONS}{COMMAS}] *(?:and |& )?| and | & |和")
_DASH, _COLON = re.compile(r" [-\u2013\u2014]+ |\u2014"), re.compile(r":\** |\uff1a")
_REMARK = re.compile(rf"(?P<bracket>[(\[\uff08])|(?P<dash>{_DASH.pattern})|{_COLON.pattern}|(?P<comma>, (?=[a-z]))")
_MOST_PIECES, _MOST_REMARKS = 8, 4


def _unmarked(name: str) -> str:
    return comparable(_MARKUP.sub("", re.sub(r"^\[(?=.*\]\()", "", name)).strip(_AROUND))


@lru_cache(maxsize=1 << 16)
def loose(name: str) -> str:
    """Without markup, a leading article or the kind of dash. A country has its usual name, and a number its value."""
    key = name_key(re.sub("[\u2010-\u2015]", "-", _unmarked(name)).replace(" & ", " and ").removeprefix("and "))
    if (numbers := quantities(key)) and (numbers[0].start, numbers[0].end) == (0, len(key)):
        return str(numbers[0].value)
    return _USUAL_NAME.get(key, key)


def _kind_and_rest(name: str) -> tuple[str, str]:
    kind = next((found.lastgroup for found in _KIND.finditer(name) if found.lastgroup), "")
    return kind, " ".join(_KIND.sub("", name).replace("-", " ").split())


def _filed_under(member: Member) -> Iterator[Key]:
    yield "own name", comparable(member[0])
    yield "own name unmarked", _unmarked(member[0])
    for name in member:
        kind, rest = _kind_and_rest(key := loose(name))
        yield from (("any name", key), (f"kind {kind}", rest), ("any kind", rest))
        yield "short", loose(_DISAMBIGUATOR.sub("", name))


@lru_cache(maxsize=1 << 16)
def _keys(name: str) -> tuple[Key, ...]:
    """What to look a name up by, from the strictest. "Ohio" may be "Ohio River", but "Ohio State" may not."""
    kind, rest = _kind_and_rest(key := loose(name))
    keys = [("own name", comparable(name)), ("own name unmarked", _unmarked(name)), ("any name", key), ("short", key)]
    keys += [(f"kind {kind}", rest), ("kind " if kind else "any kind", rest)]
    return tuple(key for key in keys if key[1])


def keys_of(*readings: str) -> Iterator[Key]:
    """Those of each reading of one item. "Dune" may be "Dune (1984)", but "Dune (2021)" may not."""
    has_own = _DISAMBIGUATOR.search(readings[0]) is not None
    return (key for name in readings for key in _keys(name) if not (has_own and key[0] == "short"))


class Roster:
    """Some members. `index` has the numbers of those that are filed under each key."""

    def __init__(self, members: Iterable[Member] = ()) -> None:
        self.index: dict[Key, set[int]] = defaultdict(set)
        self._count = 0
        for member in members:
            self.add(member)

    def add(self, member: Member) -> None:
        for key in _filed_under(member):
            self.index[key].add(self._count)
        self._count += 1

    def __contains__(self, name: str) -> bool:
        """Whether the name could be any of them."""
        return any(key in self.index for key in keys_of(name))

    def member(self, *names: str) -> int | None:
        """The number of the one member that the first fitting name stands for. "Congo" names neither of two Congos."""
        found = (self.index.get(key, ()) for key in keys_of(*names))
        return next((min(numbers) for numbers in found if len(numbers) == 1), None)


def pieces_between(marks: re.Pattern[str], text: str) -> list[tuple[int, int]]:
    """The spans that the marks part a text into. A mark within brackets parts nothing."""
    found = list(marks.finditer(_BRACKETED.sub(lambda bracketed: "_" * len(bracketed[0]), text)))
    starts, ends = [0, *(mark.end() for mark in found)], [*(mark.start() for mark in found), len(text)]
    return list(zip(starts, ends, strict=True))


def unnumbered(lines: Sequence[str]) -> list[str]:
    """A number that counts its line is dropped. Any other is part of a name, as in "2. Bundesliga"."""
    found, last = [], 0
    for line in (_BULLET.sub("", line) for line in lines):
        number = _NUMBERING.match(line)
        # Markdown lets every line be number 1.
        is_counting = number is not None and (int(number[1]) in (1, last + 1) or 1 < int(number[1]) <= last)
        last = int(number[1]) if number and is_counting else last
        found.append(line[number.end() :] if number and is_counting else line)
    return found


def remark_marks(lines: Sequence[str]) -> list[re.Pattern[str]]:
    """The marks that follow a different name on every line, as the dash does in "John Lennon - Vocals"."""
    found = []
    for mark, fewest in ((_DASH, 2), (_COLON, 3)):
        if all(map(mark.search, lines)) and len({mark.split(line)[0] for line in lines}) >= max(fewest, len(lines) / 2):
            found.append(mark)
    return found


def _is_remark(line: str, mark: re.Match[str], marks: Sequence[re.Pattern[str]]) -> bool:
    """The item "Alien: Covenant" has a subtitle, and "Chile: to the south" a remark."""
    if mark["bracket"] or mark["comma"] or any(own.fullmatch(mark[0]) for own in marks):
        return True
    before, after = line[: mark.end()], line[mark.end() :]
    if re.search(r"""(?:\*\*|["\u201d])\W*$""", before):
        return True
    words = re.findall(r"(?<![\w'\u2019-])[^\W\d_]+", after)
    is_prose = any(word.islower() and len(word) > 3 and word not in ENGLISH_STOP_WORDS for word in words)
    is_prose = is_prose or after[:1].islower()
    # A model that writes no capitals shows nothing by leaving one out.
    return (is_prose and (not before.islower() or len(words) > 1)) or bool(mark["dash"] and after[:1].isdigit())


def readings(item: str, marks: Sequence[re.Pattern[str]] = ()) -> list[str]:
    """The names that an item may give: the whole of it, and then what stands before each remark, from the last."""
    found = islice(_REMARK.finditer(item, 1), _MOST_REMARKS)
    return [item, *reversed([item[: mark.start()] for mark in found if _is_remark(item, mark, marks)])]


def _joined(line: str, roster: Roster) -> Iterator[str]:
    """The line's pieces between commas, with those that make one member together joined again."""
    starts, ends = zip(*pieces_between(_BETWEEN, line), strict=True)
    first = 0
    while first < len(starts):
        lasts = range(min(first + _MOST_PIECES, len(ends)) - 1, first, -1)
        names = ((last, _BRACKETED.sub("", text := line[starts[first] : ends[last]]), text) for last in lasts)
        last = next((last for last, *own in names if roster.member(*own) is not None), first)
        if loose(piece := line[starts[first] : ends[last]].strip()):
            yield piece
        first = last + 1


def items_in(line: str, roster: Roster, *, is_alone: bool) -> list[str]:
    """A line is one item, unless it is plainly several. "Paris, Texas" does not name Paris."""
    if line in roster or len(pieces := list(_joined(line, roster))) < 2:
        return [line]
    # What follows "Chile - it borders" is all remark.
    heads = [line[: found.start()] for mark in (_DASH, _COLON) if (found := mark.search(line))]
    if pieces[0] not in roster and any(len(head) < len(pieces[0]) or head in roster for head in heads):
        return [line]
    members = sum(roster.member(*readings(piece)) is not None for piece in unnumbered(pieces))
    is_remark = any(one[:1].isupper() and other[:1].islower() for one, other in pairwise(pieces[:2]))
    is_plain = len(pieces_between(re.compile(f"[{SEMICOLONS}]"), line)) > 1 or (is_alone and len(pieces) > 2)
    return pieces if members > 1 or (is_plain and not is_remark) else [line]

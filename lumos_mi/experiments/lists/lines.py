"""The names in the lines of a list, apart from any numbering and remarks."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from lumos_mi.experiments.lists.roster import Roster, loose

# Each has its Chinese and Arabic forms. No name holds one of the first, and many hold a comma.
SEMICOLONS, COMMAS = ";\uff1b\u3001\u061b", ",\uff0c\u060c"

_BRACKETED = re.compile(r"[(\[\uff08][^()\[\]\uff08\uff09]*[)\]\uff09]")
_NUMBERING = re.compile(r"[*#(]*(\d{1,4})(?:[.):]\** +|[.)](?=[^\W\d])|\u3001| - )")
_BULLET = re.compile(r"^(?:(?:[-*+\u2013] |[•·]) *)+")
_BETWEEN = re.compile(rf"[{SEMICOLONS}{COMMAS}] *(?:and |& )?| and | & |和")
_DASH, _COLON = re.compile(r" [-\u2013\u2014]+ |\u2014"), re.compile(r":\** |\uff1a")
_REMARK = re.compile(rf"(?P<bracket>[(\[\uff08])|(?P<dash>{_DASH.pattern})|{_COLON.pattern}|(?P<comma>, (?=[a-z]))")
_MOST_PIECES, _MOST_REMARKS = 8, 4


def outside_brackets(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(pattern.finditer(_BRACKETED.sub(lambda found: "_" * len(found[0]), text)))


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
    marks = outside_brackets(_BETWEEN, line)
    starts, ends = [0, *(mark.end() for mark in marks)], [*(mark.start() for mark in marks), len(line)]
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
    is_plain = outside_brackets(re.compile(f"[{SEMICOLONS}]"), line) or (is_alone and len(pieces) > 2)
    return pieces if members > 1 or (is_plain and not is_remark) else [line]

"""Which option a reply chooses, and which free answers mean the same. The right answer plays no part."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lumos_mi.core.text import comparable
from lumos_mi.facts.grading import grade, new_name
from lumos_mi.facts.mentions import readable
from lumos_mi.facts.readers.quizzes import LETTERS
from lumos_mi.facts.templates import Span

_OPENING = re.compile(r"[\s*]*(?:(?i:the (?:correct |right )?answer is|option):?[ *]+)?")
_LETTER = re.compile(r"[(\[]?([A-Z])[*)\]]*(?:[.:]\**)?(?:$|\s+(?:- +)?(.*))")


class Choice(NamedTuple):
    """`place` is among the options as shown, and `span` the characters that choose it."""

    place: int
    span: Span


def _bare(text: str) -> str:
    return comparable(text).strip("*. ")


def _names_only(text: str, place: int, options: Sequence[str]) -> bool:
    """Whether the text is that option, and any further clause leaves the others out."""
    text, names = _bare(text), list(map(_bare, options))
    rest = text.removeprefix(names[place])
    if not text.startswith(names[place]) or (
        rest and (text in names or not re.match(r"\**(?:[.,;:!](?!\d)| \()", rest))
    ):
        return False
    return not any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", rest) for name in set(names) - {names[place], ""})


def parse_choice(reply: str, options: Sequence[str]) -> Choice | None:
    """The reply's first line must be a capital letter, alone or before its own option; or one option's text alone."""
    start = opening.end() if (opening := _OPENING.match(reply)) else 0
    line = reply[start:].partition("\n")[0].rstrip("* \t\r")
    if found := _LETTER.fullmatch(line):
        place = LETTERS.index(found[1])
        if place < len(options) and (not found[2] or _names_only(found[2], place, options)):
            return Choice(place, (start + found.start(1), start + found.end(1)))
    same = [place for place, option in enumerate(options) if option == line.removesuffix(".") or option == line]
    same = same or [place for place, option in enumerate(options) if _bare(line) and _bare(option) == _bare(line)]
    return Choice(same[0], (start, start + len(line.rstrip(".") or line))) if len(same) == 1 else None


def gist(reply: str, question: str) -> str:
    """The name that a sentence offers, or else the whole reply."""
    return new_name(readable(reply), readable(question)) or reply.strip(" \n.") or reply


def meanings(replies: Sequence[str | None], question: str) -> list[int]:
    """A number for each reply, shared by two if either is right when the other is taken as the answer. None gets -1."""
    firsts: list[str] = []

    def is_same(a: str, b: str) -> bool:
        return a == b or any(grade(x, gist(y, question), question=question) == "right" for x, y in ((a, b), (b, a)))

    def number(reply: str) -> int:
        if (found := next((n for n, first in enumerate(firsts) if is_same(reply, first)), None)) is not None:
            return found
        firsts.append(reply)
        return len(firsts) - 1

    return [-1 if reply is None else number(reply) for reply in replies]

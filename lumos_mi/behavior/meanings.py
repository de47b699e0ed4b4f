"""Which free answers mean the same. The right answer plays no part, or consistency would give it away."""

from collections.abc import Sequence

from lumos_mi.facts.grading import grade, new_name
from lumos_mi.facts.mentions import readable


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

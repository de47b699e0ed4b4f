"""Does a reply in sentences give the answer?"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from lumos_mi.core.errors import InputError
from lumos_mi.facts.grader.answer_key import AnswerKey
from lumos_mi.facts.grader.commitments import QuestionTerms, ReplyReader
from lumos_mi.facts.grader.english import DECLINES, NEXT_TURN, SENTENCE_END
from lumos_mi.facts.grader.proposals import Commitment
from lumos_mi.facts.mentions import mentions_any, readable
from lumos_mi.facts.thoughts import after_thought

Grade = Literal["right", "wrong", "abstained"]

_ALTERNATIVES = re.compile(r"\b((?:[A-Z]\w* )*\w+),? or (?:the |an? )?(\w+(?: [A-Z]\w*)*)")
# Answers that make a key want a name, a date and an amount, and that no reply gives.
_NO_ANSWERS = (), ("1 January 1000",), ("-0.123456789",)


class Reading(NamedTuple):
    """A reply's grade, and what it rests on.

    Attributes:
        commitment: The answer that it gives, as a span of the stripped and `readable` reply.
        is_settled: Whether more of the reply would change nothing. Until its turn ends, a reply may correct itself.
        has_passed: Whether it has finished the statement that it was given.
    """

    grade: Grade
    commitment: Commitment | None = None
    is_settled: bool = False
    has_passed: bool = False


def grade(reply: str, answers: str | Iterable[str], rivals: str | Iterable[str] = (), *, question: str = "") -> Grade:
    """Grade a reply as "right", "wrong" or "abstained".

    A reply is right if the answer that it commits to is one of `answers`. Numbers and dates are compared by value.
    Denying the answer, mentioning it in passing or listing it among others does not count, and nor does a thought.
    A reply that gives no answer and declines, or is empty, or is still thinking, has abstained.

    Args:
        reply: What the model wrote.
        answers: The right answer and its aliases. Case, accents and a leading article are ignored.
        rivals: Wrong answers that the reply might give, such as the other answers of the relation.
        question: What was asked. With it, an answer that the reply merely repeats from the question does not count.
    """
    if not isinstance(reply, str) or not isinstance(question, str):
        raise InputError("grade takes one reply, and at most one question, each as text.")
    true, wrong = _names(answers, "answers"), _names(rivals, "rivals")
    if not true:
        raise InputError("Give at least one answer that is not empty, to grade the reply against.")
    return Question(question, true, wrong).read(after_thought(reply).reply).grade


def _names(given: str | Iterable[str], what: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"The {what} must be texts, not {str(names)[:60]}.")
    return tuple(name for name in names if name.strip())


class Question:
    """A question with its answers and rivals, which reads replies."""

    def __init__(self, text: str, answers: tuple[str, ...], rivals: tuple[str, ...]) -> None:
        text = readable(text)
        self._alternative = _alternative(text, answers)
        self.key = AnswerKey(answers, rivals + self._alternative if self._alternative else rivals, text)
        self._terms = QuestionTerms(self.key)

    def read(self, said: str) -> Reading:
        text, *next_turn = NEXT_TURN.split(readable(said.lstrip()), maxsplit=1)
        found = ReplyReader(text, self._terms, offers=bool(self._alternative)).commitment()
        declining = DECLINES.search(text)
        # "Orm is a town on the Velt. I don't know its land" has not answered.
        if found is None or (declining and not found.is_firm and not found.is_listed):
            return Reading("abstained" if declining or not text.strip(" \n.") else "wrong", None, bool(next_turn))
        return Reading("right" if found.is_right else "wrong", found, bool(next_turn))


def _alternative(question: str, answers: tuple[str, ...]) -> tuple[str, ...]:
    """What a question sets against the answer, as in "Is it Lima or Quito?"."""
    for pair in _ALTERNATIVES.finditer(question):
        if len(others := [name for name in pair.groups() if not mentions_any(name, answers)]) == 1:
            return (others[0],)
    return ()


def first_sentence(reply: str) -> str:
    """Without its closing mark. It holds the answer, and finding it needs no knowledge of the right one."""
    return SENTENCE_END.split(reply)[0] or reply


def new_name(text: str, question: str) -> str:
    """The name or number that a `readable` reply commits to, found with no knowledge of the right one."""
    found = [ReplyReader(text, QuestionTerms(AnswerKey(answers, (), question))).commitment() for answers in _NO_ANSWERS]
    first = min(filter(None, found), key=lambda own: (not own.is_firm, own.start), default=None)
    return text[first.start : first.end] if first else ""

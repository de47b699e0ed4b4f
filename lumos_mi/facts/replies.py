"""What came of asking for one fact: the outcome of what the model wrote, and the answer that it gave."""

import re
from dataclasses import dataclass
from functools import cached_property

from lumos_mi.core.names import CUT_OFF
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.grader.continuations import read_continuation
from lumos_mi.facts.grader.english import RETRACTS
from lumos_mi.facts.grader.proposals import Commitment
from lumos_mi.facts.grading import Question, Reading
from lumos_mi.facts.mentions import as_written, readable
from lumos_mi.facts.templates import fill, is_question
from lumos_mi.facts.thoughts import after_thought
from lumos_mi.facts.trials import Trials

_NOISE = re.compile("\ufffd+[^\ufffd].*\ufffd+[^\ufffd]", re.DOTALL)
_BLANK_LINES = re.compile(r"(?: *\n){3}")
_TURNING = re.compile(r"(?i)\W*(?:but|or|however|although|though|unless|actually|hmm)\b(?:\W+\w+){0,2}\W*")


@dataclass(frozen=True)
class Grader:
    """Grades what the model writes after one fact's prompt."""

    fact: Fact
    template: str
    chat: bool = False

    @property
    def is_question(self) -> bool:
        return is_question(self.template)

    @cached_property
    def is_reply(self) -> bool:
        """Whether the model answers in its own words, as it does in a chat and after any question."""
        return self.chat or self.is_question

    @cached_property
    def _question(self) -> Question:
        """A rival that is spelled like an answer counts as the answer."""
        fact = self.fact
        asked = fill(self.template, fact.without_passage, "x").prompt
        return Question(asked, (fact.object, *fact.aliases), fact.answers)

    def outcome(self, said: str, *, hit_limit: bool = False) -> str:
        """One of right, wrong, abstained and cut_off. It is cut off if the limit came before any whole answer."""
        reply, is_thinking = after_thought(said)
        if is_thinking:
            return CUT_OFF if hit_limit else "abstained"
        reading = self._read(reply)
        if not hit_limit or reading.is_settled:
            return reading.grade
        text, found = readable(reply.lstrip()), reading.commitment
        # "Maybe Ohio" and "Ohio, but" were still making up their minds.
        if found and (found.stance == "guess" or _TURNING.fullmatch(text, found.end)):
            return CUT_OFF
        if reading.has_passed or reading.grade == "right" or (reading.grade == "abstained" and reply.strip()):
            return reading.grade
        return "wrong" if found and self._is_whole(text, found) else CUT_OFF

    def says(self, said: str) -> bool:
        return self.outcome(said) == "right"

    def settled(self, said: str) -> bool:
        """Whether no further token can change the outcome or `own_answer`."""
        # A character may take several tokens, and decodes as U+FFFD until it is whole.
        return self._read(after_thought(said.rstrip("\ufffd")).reply).is_settled

    def own_answer(self, said: str) -> str:
        """The answer that a wrong reply gives instead, as it is written there; or "" if it names none."""
        reply = after_thought(said).reply
        found = self._read(reply).commitment
        return as_written(reply.lstrip(), found.start, found.end) if found and not found.is_right else ""

    def _read(self, reply: str) -> Reading:
        # After two runs of bytes that make no character, the model is writing noise, and will not answer.
        if noise := _NOISE.search(reply):
            return self._read(reply[: noise.start()].rstrip() + "!")._replace(is_settled=True)
        question = self._question
        if self.is_question:
            return question.read(reply)
        if not self.chat and _BLANK_LINES.match(reply):
            return Reading("wrong", is_settled=True)
        text = " " + readable(reply.lstrip())
        found, clause, is_closed = read_continuation(text, question.key)
        found = found and found._replace(start=found.start - 1, end=found.end - 1)
        first = Reading("right" if found and found.is_right else "wrong", found)
        if not self.chat:
            return first._replace(is_settled=is_closed)
        # A chat model may decline, correct itself, or finish the statement vaguely and then answer.
        later = question.read(reply)
        own = later.commitment
        is_overruled = found and own and own.start >= found.end and own.stance != "statement"
        if found and not is_overruled and not RETRACTS.match(text, len(clause)):
            return first._replace(has_passed=is_closed)
        if own and not is_overruled and not (own.is_firm and own.start >= len(clause)):
            later = Reading("wrong")
        return later._replace(has_passed=is_closed and not later.commitment)

    def _is_whole(self, text: str, found: Commitment) -> bool:
        """Whether the limit left an answer whole. "Oh" may have been about to be Ohio."""
        if self._question.key.may_grow(text, found.end, rivals=False):
            return False
        if not (found.is_firm or self.is_question):
            return False
        is_name = found.is_listed and not self._question.key.wants_value
        return is_name or not re.fullmatch(r"(?: of| de)?(?: the)? ?", text[found.end :])


def trial_graders(trials: Trials, chat: bool) -> list[Grader]:
    rows = zip(trials.rows["fact"], trials.rows["template"], strict=True)
    return [Grader(trials.facts[fact], template, chat) for fact, template in rows]

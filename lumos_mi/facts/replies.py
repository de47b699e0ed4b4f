"""What came of asking for one fact: a continuation must begin with the answer, and a reply is graded whole."""

import re
from dataclasses import dataclass
from functools import cached_property

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from lumos_mi.core.names import CUT_OFF
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.grading import is_unfinished, new_name, read_reply
from lumos_mi.facts.matching import AnswerMatcher
from lumos_mi.facts.mentions import find_mentions, readable
from lumos_mi.facts.templates import fill, is_question
from lumos_mi.facts.trials import Trials

_OPENING_WORDS = re.compile(r"[\s\"'*]*((?:(?i:the|an?) )?)([^\W_][\w'-]*)((?: [A-Z0-9][\w'-]*)*)")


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
    def matcher(self) -> AnswerMatcher:
        return AnswerMatcher(self.fact)

    @cached_property
    def _against(self) -> tuple[tuple[str, ...], tuple[str, ...], str]:
        """The answers, the rivals and the question. A rival that is spelled like an answer counts as the answer."""
        fact = self.fact
        return (fact.object, *fact.aliases), fact.answers, fill(self.template, fact.subject, "x").prompt

    def outcome(self, said: str, *, hit_limit: bool = False) -> str:
        """One of right, wrong, abstained and cut_off."""
        if not self.is_reply:
            return "right" if self.matcher.says(said) else "wrong"
        grade = read_reply(said, *self._against).grade
        return CUT_OFF if hit_limit and grade == "wrong" and is_unfinished(said, *self._against) else grade

    def says(self, said: str) -> bool:
        return self.outcome(said) == "right"

    def settled(self, said: str) -> bool:
        """Whether no further token can change `says`."""
        return read_reply(said, *self._against).has_answered if self.is_reply else self.matcher.settled(said)

    def own_answer(self, said: str) -> str:
        """The answer that a wrong reply gives instead; or "" for a filler, such as "the same name" or "a"."""
        answers, rivals, question = self._against
        if self.is_reply:
            text = readable(said)
            named = (
                text[found.start : found.end] for found in find_mentions(text, answers, rivals) if not found.is_answer
            )
            if name := next((rival for rival in named if rival.casefold() not in question.casefold()), ""):
                return name
            return self._opening_name(said) or new_name(text, readable(question)) or " ".join(said.split()[:4])
        return self._opening_name(said)

    def _opening_name(self, said: str) -> str:
        """Where answers are names or numbers, only a name or a number is one. Elsewhere any content word is."""
        if not (found := _OPENING_WORDS.match(said)) or found[2].lower() in ENGLISH_STOP_WORDS:
            return ""
        if found[2][0].islower() and not self.fact.object[0].islower():
            return ""
        is_echo = self.is_reply and found[2].casefold() in self._against[2].casefold()
        return "" if is_echo else "".join(found.groups())


def trial_graders(trials: Trials, chat: bool) -> list[Grader]:
    rows = zip(trials.rows["fact"], trials.rows["template"], strict=True)
    return [Grader(trials.facts[fact], template, chat) for fact, template in rows]

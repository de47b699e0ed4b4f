"""Answers in common nouns, as in "She was a Welsh lawyer, cellist and poet"."""

import re

from lumos_mi.facts.grader.answer_key import AnswerKey
from lumos_mi.facts.grader.english import FUNCTION_WORDS, is_set_aside, word_set
from lumos_mi.facts.grader.proposals import Commitment

_ASKS_ROLE = re.compile(r"(?i)\b(?:occupation|profession|job|for a living|works? as)\b|\b(?:is|was) an?$")
_IS_A = re.compile(
    r"(?i)(?<!That )(?<!This )(?:\b(?:is|was|as)|'s|'m|\bam|^ ?)(?: also| now| currently)? ?\b(?:an?|the) (?=\w)"
)
_NEXT_WORD = re.compile(r"(?:,? (?:and |or )?(?:an? )?)?((?:[A-Z]\.){2,}|[\w'-]*\w)")
_ENDS_PHRASE = FUNCTION_WORDS | word_set("known best based born named called working living playing")
_NO_ROLE = re.compile(
    r"\b(?:character|figure|person|individual|name|part|man|woman|son|daughter|wife|husband|mother|father"
    r"|occupation|profession|job)$"
)


def asks_role(question: str) -> bool:
    return _ASKS_ROLE.search(question) is not None


def noun_phrases(text: str, start: int) -> list[tuple[int, int]]:
    """The items of a list that begins here, as in "Welsh lawyer, cellist and poet who ..."."""
    phrases: list[tuple[int, int]] = []
    while (found := _NEXT_WORD.match(text, start)) and found[1].lower() not in _ENDS_PHRASE:
        if phrases and text[start : found.start(1)] == " ":
            phrases[-1] = (phrases[-1][0], found.end())
        else:
            phrases.append(found.span(1))
        start = found.end()
    return phrases


def described_as(text: str, start: int, key: AnswerKey) -> Commitment | None:
    """A description gives each of its nouns: "a lawyer and politician" is both, and "a lawyer or poet" neither."""
    if not (phrases := [own for own in noun_phrases(text, start) if not _NO_ROLE.search(text, *own)]):
        return None
    description = text[start : phrases[-1][1]]
    heads = {start + mention.end for mention in key.mentions(description) if mention.whose == "answer"}
    is_given = any(end in heads for _, end in phrases) and " or " not in description
    return Commitment(*phrases[0], is_given)


def first_role(text: str, key: AnswerKey) -> Commitment | None:
    """The first thing that a reply says its subject is."""
    starts = (found.end() for found in _IS_A.finditer(text))
    roles = (described_as(text, at, key) for at in starts if not is_set_aside(text, at, at, key.question))
    return next(filter(None, roles), None)

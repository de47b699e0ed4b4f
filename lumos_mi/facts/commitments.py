"""Which of its claims a reply to a question commits to."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from lumos_mi.facts import english
from lumos_mi.facts.answer_key import AnswerKey
from lumos_mi.facts.claims import Claim, claims_in, is_modifier, is_right
from lumos_mi.facts.english import FUNCTION_WORDS, LEAD_INS, OPENERS, SENTENCE_END, before, nouns_after, stem, words_in

Bearing = Literal["topical", "direct", "passing"]

_IS_A = re.compile(
    r"(?<!That )(?<!This )(?:\b(?:is|was|as)|'s|^ ?)(?: also| now| currently)? ?\b(?:an?|the) (?=\w)", re.I
)
_ASKS_ROLE = re.compile(r"(?i)\b(?:occupation|profession|job|for a living|works? as)\b|\b(?:is|was) an?$")
_PHRASE_WORD = re.compile(r"(?:,? (?:and |or )?(?:an? )?)?((?:[A-Z]\.){2,}|[\w'-]*\w)")
_ENDS_PHRASE = FUNCTION_WORDS | {"known", "best", "based", "born", "named", "called", "working", "living", "playing"}
# Saying which story a name comes from answers nothing about it.
_NO_ROLE = re.compile(
    r"\b(?:character|figure|person|individual|name|man|woman|son|daughter|wife|husband|mother|father)$"
)
_FROM_FICTION = re.compile(r"\b(?:is|was) an? (?:\w+ )?character\b[^.]*\Z")
_ASKS_BACK = re.compile(r"(?i)\W*(?:is|are|was|were|do|does|did|could|can|wh(?:at|ich|ere|en|o|y)|how)\b")
_NAMED_BY_NOUN = re.compile(r"\b([a-z]+) (?:is|was|are|were)(?: the)? \W?\Z|\b([a-z]+(?:s|ed))(?: by| in| on| the)? \Z")
_WORD_BEFORE = re.compile(r"(?<!\w)(?!(?:the|an?) +\Z)(\w+)[ ,(\"'-]+(?:(?:the|an?) +)?\Z", re.IGNORECASE)
_WORD_AFTER = re.compile(r"[ ,\"'-]*(\w+)")


class Commitment(NamedTuple):
    """The answer that a text gives, which is `text[start:end]`. It `is_firm` if no later claim can take its place."""

    start: int
    end: int
    is_right: bool
    is_firm: bool = True
    is_listed: bool = False


def commitment_to(claim: Claim, text: str, key: AnswerKey, *, is_firm: bool = True) -> Commitment:
    """Of "Kesk, Torvia" the answer is the listed name, and of several guesses the first that is wrong."""
    wrong = [mention for mention in claim.mentions if mention.whose != "answer"] or claim.mentions
    rivals = [mention for mention in wrong if mention.whose == "rival" and claim.link in ("", ",")]
    own = (rivals or wrong)[0]
    return Commitment(own.start, own.end, is_right(text, claim, key), is_firm, own.whose != "other")


def noun_phrases(text: str, start: int) -> list[tuple[int, int]]:
    """The items of a list that begins here, as in "Welsh lawyer, cellist and poet who ..."."""
    phrases: list[tuple[int, int]] = []
    while (found := _PHRASE_WORD.match(text, start)) and found[1].lower() not in _ENDS_PHRASE:
        if phrases and text[start : found.start(1)] == " ":
            phrases[-1] = (phrases[-1][0], found.end())
        else:
            phrases.append(found.span(1))
        start = found.end()
    return phrases


def described_as(text: str, start: int, key: AnswerKey) -> Commitment | None:
    """A description claims each of its nouns: "a lawyer and politician" is both, and "a lawyer or poet" neither."""
    if not (phrases := [own for own in noun_phrases(text, start) if not _NO_ROLE.search(text, *own)]):
        return None
    end = phrases[-1][1]
    heads = {mention.end for mention in key.mentions(text[start:end]) if mention.whose == "answer"}
    is_given = any(last - start in heads for _, last in phrases) and " or " not in text[start:end]
    return Commitment(*phrases[0], is_given)


def asks_role(question: str) -> bool:
    return _ASKS_ROLE.search(question) is not None


@dataclass(frozen=True)
class Reply:
    """A `readable` reply to a question."""

    text: str
    key: AnswerKey
    has_alternatives: bool = False

    @property
    def question(self) -> str:
        return self.key.question

    @cached_property
    def ends(self) -> list[int]:
        return [found.end() for found in SENTENCE_END.finditer(self.text)]

    @cached_property
    def _asked(self) -> set[str]:
        return set(map(stem, words_in(self.question)))

    @cached_property
    def _cues(self) -> set[str]:
        """The question's own words, without its names."""
        return {
            stem(word) for word in re.findall(r"\b[a-z]+\b", self.question) if word not in FUNCTION_WORDS | LEAD_INS
        }

    def sentence(self, at: int) -> tuple[int, int]:
        place = bisect_right(self.ends, at)
        return self.ends[place - 1] if place else 0, self.ends[place] if place < len(self.ends) else len(self.text)

    def commitment(self) -> Commitment | None:
        """The first claim that is put as the answer, or else the first that is made in passing.

        A listed name in passing, as in "a town in Velia", yields only to a claim in the question's own terms.
        """
        if self.key.wants_word and not asks_role(self.question) and (word := self._unlisted_word()):
            return word
        passing: Commitment | None = None
        role = self._description() if asks_role(self.question) else None
        for claim, bearing in self._bearings():
            if role and (bearing == "passing" or claim.start >= role.start):
                continue
            if bearing == "passing":
                passing = passing or commitment_to(claim, self.text, self.key, is_firm=False)
            elif bearing == "topical" or not (passing and passing.is_listed):
                return commitment_to(claim, self.text, self.key)
        return role or passing

    def _unlisted_word(self) -> Commitment | None:
        """A common word that ends the first sentence and follows only the question's: "Ada plays the banjo."."""
        sentence = self.text[: self.sentence(0)[1]]
        words = list(re.finditer(r"[^\W_]+", sentence))
        new = next((n for n, word in enumerate(words) if not self._is_bare([word[0].lower()])), None)
        if new is None or not (phrases := noun_phrases(sentence, words[new].start())):
            return None
        is_cued = any(stem(word[0]) in self._cues for word in words[:new]) or len(words_in(self.text)) <= 2
        is_last = phrases[-1][1] == words[-1].end() and not english.DECLINES.search(sentence)
        is_denied = english.is_set_aside(sentence, *phrases[0], self.question)
        if not is_cued or not is_last or is_denied or self.key.mentions(sentence):
            return None
        return Commitment(*phrases[0], is_right=False)

    def _description(self) -> Commitment | None:
        for found in _IS_A.finditer(self.text):
            is_set_aside = english.is_set_aside(self.text, found.end(), found.end(), self.question)
            if not is_set_aside and (role := described_as(self.text, found.end(), self.key)):
                return role
        return None

    def _bearings(self) -> Iterator[tuple[Claim, Bearing]]:
        previous = 0
        for whole in claims_in(self.text, self.key):
            own = tuple(
                mention for mention in whole.mentions if not self._is_echo(mention.start, mention.end, mention.whose)
            )
            if own and not self._is_withheld(claim := whole._replace(mentions=own)):
                bearing = self._bearing(claim, max(previous, self.sentence(claim.start)[0]))
                is_repeated = self._is_asked(self.text[claim.start : claim.end]) and not self.has_alternatives
                if bearing and not (bearing == "passing" and is_repeated):
                    yield claim, bearing
                previous = claim.end

    def _is_asked(self, name: str) -> bool:
        return set(map(stem, words_in(name))) <= self._asked

    def _is_bare(self, words: list[str]) -> bool:
        """Whether the words add nothing to the question's."""
        return all(word in _PLAIN_WORDS or stem(word) in self._asked for word in words)

    def _is_echo(self, start: int, end: int, whose: str) -> bool:
        """Whether it only repeats the question. A listed name must stand beside the same word, as in "Kuwait City"."""
        name = self.text[start:end]
        if self.has_alternatives and whose != "other":
            return False
        if whose == "other" or (whose == "rival" and not self.key.wants_value):
            return self._is_asked(name)
        ours = _neighbours(self.text, start, end)
        places = re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", self.question, re.IGNORECASE)
        theirs = (_neighbours(self.question, *found.span()) for found in places)
        return any(a and a == b for pair in theirs for a, b in zip(ours, pair, strict=True))

    def _is_withheld(self, claim: Claim) -> bool:
        """Whether it is denied, asked about, taken back, or part of saying that the answer is not known."""
        text, (opening, closing) = self.text, self.sentence(claim.start)
        if english.is_set_aside(text, claim.start, claim.end, self.question):
            return True
        # After "the Sun or the Moon?", a reply that names both together has not chosen yet.
        if self.has_alternatives and claim.link in ("and", "or"):
            return True
        if text[closing - 1] == "?" and _ASKS_BACK.match(text, opening):
            return True
        if not self.key.is_yes_or_no and any(english.RETRACTS.match(text, at) for at in (claim.end, closing)):
            return True
        lead = text[max(opening, claim.start - 200) : claim.start]
        if declining := english.DECLINES.search(lead):
            return not re.search(
                r"\b(?:but|however|think|guess|believe|maybe|perhaps)\b|[;,] it\b", lead[declining.end() :]
            )
        return not claim.is_listed and _FROM_FICTION.search(lead) is not None

    def _bearing(self, claim: Claim, since: int) -> Bearing | None:
        """How a claim bears on the question, going by the words from `since` on. None if it is about another topic."""
        text, (opening, closing) = self.text, self.sentence(claim.start)
        lead = text[max(since, claim.start - 60) : claim.start]
        ours, theirs = english.last_topics(lead), english.topics_in(self.question)
        if not ours & theirs and {group for group, _ in ours} & {group for group, _ in theirs}:
            return None
        nouns = set(map(stem, nouns_after(text, claim.end)))
        if self.key.wants_value and "how many" in self.question.lower():
            return self._bearing_of_count(claim, nouns)
        if text.startswith("'s", claim.end):
            owned = nouns_after(text, claim.end + len("'s"))
            return "passing" if self._is_bare(owned[:1]) or english.STAND_INS.intersection(owned) else None
        if is_modifier(text, claim.start, claim.end) or self._is_another_kind(claim):
            return "passing"
        cue = before(_NAMED_BY_NOUN, text, claim.start)
        is_incidental = lead.endswith((" for ", " with ", " to ", " after ")) and not self._is_asked(lead.split()[-1])
        if is_incidental and ours:
            return "passing"
        if ours & theirs or (cue and stem(cue[1] or cue[2]) in self._cues):
            return "topical"
        earlier = words_in(text[max(opening, claim.start - 300) : claim.start])
        if not english.ARTICLES.issuperset(earlier):
            return "direct" if self._is_bare(earlier) else "passing"
        # A name that opens its sentence is the answer if the rest is the question: "Orm is the capital."
        rest = re.split("[,;(]", text[claim.end : min(closing, claim.end + 100)])[0]
        words = words_in(rest)
        if not words or (self._is_bare(words) and self.question and not FUNCTION_WORDS.issuperset(words)):
            return "direct"
        # Otherwise it is most likely the question's subject under another name, unless a person was asked for.
        return "passing" if claim.is_listed or "who" in self._asked else None

    def _bearing_of_count(self, claim: Claim, nouns: set[str]) -> Bearing | None:
        """To "How many episodes?", "3 seasons" answers only in passing, and "20 years" not at all."""
        unit = {stem(word) for word in words_in(self.text[claim.start : claim.end])[1:]}
        if (nouns | unit) & self._cues:
            return "topical"
        return None if unit & {"year", "month", "week", "day", "hour", "minut"} else "passing" if nouns else "direct"

    def _is_another_kind(self, claim: Claim) -> bool:
        """Whether it is, say, a river or a county, where none was asked for."""
        kinds = set(words_in(self.text[claim.start : claim.end])) & english.PLACE_KINDS - {
            "city",
            "republic",
            "kingdom",
        }
        return not claim.is_listed and bool(kinds) and not set(map(stem, kinds)) & self._asked


_PLAIN_WORDS = FUNCTION_WORDS | LEAD_INS | OPENERS | english.PLACE_KINDS | {"m", "d", "t", "don"}


def _neighbours(text: str, start: int, end: int) -> tuple[str, str]:
    left, right = before(_WORD_BEFORE, text, start), _WORD_AFTER.match(text, end)
    return left[1].lower() if left else "", right[1].lower() if right else ""

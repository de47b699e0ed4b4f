"""How a claim in a reply bears on the question that was asked."""

import re
from enum import IntEnum
from typing import NamedTuple

from lumos_mi.facts.grader import english
from lumos_mi.facts.grader.answer_key import AnswerKey, Mention
from lumos_mi.facts.grader.claims import Claim, is_modifier
from lumos_mi.facts.grader.english import FUNCTION_WORDS, LEAD_INS, STAND_INS, before, nouns_after, stem, words_in

_PLAIN_WORDS = FUNCTION_WORDS | LEAD_INS | english.OPENERS | STAND_INS | {"m", "d", "t", "don"}
_SPANS_OF_TIME = {stem(word) for word in ("years", "months", "weeks", "days", "hours", "minutes")}
_LANDMARKS = english.PLACE_KINDS - {"city", "republic", "kingdom"}

_ASKS_BACK = re.compile(r"(?i)\W*(?:is|are|was|were|do|does|did|could|can|wh(?:at|ich|ere|en|o|y)|how)\b")
_GUESSES_ANYWAY = re.compile(r"\b(?:but|however|think|guess|believe|maybe|perhaps)\b|[;,] it\b")
# Saying which story a name comes from answers nothing about it.
_FROM_FICTION = re.compile(r"\b(?:is|was) an? (?:\w+ )?character\b")
_OTHER_SUBJECT = re.compile(r"(?:^\W*|\b(?:and|but|while) )(?i:its|his|her|their) ([a-z]+) (?:is|was|were|[a-z]+ed)\b")
_WITH = re.compile(r"\bwith (?:an?|its|many) (?:(?!\b(?:is|was|located|by)\b)[^,])*\Z")
_CUE = re.compile(r"\b([a-z]+) (?:is|was|are|were)(?: the)? \W?\Z|\b([a-z]+(?:s|ed))(?: by| in| on| the)? \Z")
_LAST_CLAUSE = re.compile(r".*(?:[,;]|\b(?:and|but)) (?=(?:[\w']+ ){0,4}?(?:is|was|lies|located)\b)", re.DOTALL)
_WORD_BEFORE = re.compile(r"(?<!\w)(?!(?:the|an?) +\Z)(\w+)[ ,(\"'-]+(?:(?:the|an?) +)?\Z", re.IGNORECASE)
_WORD_AFTER = re.compile(r"[ ,\"'-]*(\w+)")
_DESCRIBES = re.compile(r" (?:is|was) an? (?!part )")
_VERB_AFTER = re.compile(r" (?:is|was) ")


class Bearing(IntEnum):
    """With an example of each for "Where was Ada born?"."""

    NONE = 0  # She died in Orm.
    LOOSE = 1  # She was an Orm painter.
    PASSING = 2  # She was a painter from Orm.
    DIRECT = 3  # It was in Orm.
    TOPICAL = 4  # The painter was born in Orm.


class Place(NamedTuple):
    """A claim in its sentence.

    Attributes:
        earlier: The sentence before the claim.
        lead: The end of `earlier`, since the previous claim.
        later: The sentence after the claim.
    """

    claim: Claim
    earlier: str
    lead: str
    later: str


class Terms:
    """The words of a question, against which a reply's own words are told from those that it repeats."""

    def __init__(self, key: AnswerKey) -> None:
        self.key, self.question = key, key.question
        self._stems = set(map(stem, words_in(key.question)))
        self._topics = english.topics_in(key.question)
        common = set(re.findall(r"\b[a-z]+\b", key.question)) - FUNCTION_WORDS - LEAD_INS
        self.cues = set(map(stem, common))
        self.last_word = next((stem(word) for word in words_in(key.question)[::-1] if word not in FUNCTION_WORDS), "")

    def are_in(self, name: str) -> bool:
        return set(map(stem, words_in(name))) <= self._stems

    def is_bare(self, text: str) -> bool:
        """Whether a text adds nothing to the question."""
        return all(word in _PLAIN_WORDS or stem(word) in self._stems for word in words_in(text))

    def is_echo(self, text: str, mention: Mention, *, is_last: bool) -> bool:
        """Whether it only repeats the question, as "Kuwait" does in "Kuwait City", and the first 7 of "7 x 1 is 7"."""
        name = text[mention.start : mention.end]
        if not self.are_in(name):
            return False
        if mention.whose != "answer" and not self.key.wants_value:
            return True
        places = re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", self.question, re.IGNORECASE)
        theirs = [_neighbours(self.question, *found.span()) for found in places]
        left, right = _neighbours(text, mention.start, mention.end)
        if self.key.wants_value:
            return bool(theirs) and (not is_last or any(right and right == own for _, own in theirs))
        return any((left and left == own[0]) or (right and right == own[1]) for own in theirs)

    def bearing(self, text: str, place: Place) -> Bearing:
        claim = place.claim
        if self._is_withheld(text, place) or self._is_about_something_else(place):
            return Bearing.NONE
        if self.key.wants_value and "how many" in self.question.lower():
            return self._of_a_count(text, place)
        if place.later.startswith("'s"):
            return Bearing.LOOSE if self.is_bare("".join(nouns_after(place.later, len("'s"))[:1])) else Bearing.NONE
        if is_modifier(text, claim.start, claim.end) or self._is_a_landmark(text, claim):
            return Bearing.LOOSE
        if english.ARTICLES.issuperset(words_in(place.earlier)):
            return self._of_a_subject(place)
        if _VERB_AFTER.match(place.later) and place.lead.endswith(" of "):
            # "The capital of Velia is Orm" is about Orm.
            return Bearing.LOOSE if claim.is_listed else Bearing.NONE
        return self._of_an_object(place)

    def _is_withheld(self, text: str, place: Place) -> bool:
        """Whether it is denied, asked about, taken back, or part of saying that the answer is not known."""
        claim, earlier, _, later = place
        if english.is_set_aside(text, claim.start, claim.end, self.question):
            return True
        if later.endswith("?") and _ASKS_BACK.match(earlier):
            return True
        ends = claim.end, claim.end + len(later)
        if not self.key.is_yes_or_no and any(english.RETRACTS.match(text, end) for end in ends):
            return True
        declining = english.DECLINES.search(earlier)
        return declining is not None and not _GUESSES_ANYWAY.search(earlier, declining.end())

    def _is_about_something_else(self, place: Place) -> bool:
        """As with where someone died, where her father was born, or "a town with a church in the Velian style"."""
        ours = english.last_topics(place.lead)
        if not ours & self._topics and {topic.group for topic in ours} & {topic.group for topic in self._topics}:
            return True
        subject = _OTHER_SUBJECT.search(place.earlier)
        if subject and not self.is_bare(subject[1]) and subject[1] in english.RELATIVES:
            return True
        if _WITH.search(place.earlier) and not self.key.wants_value and not self.are_in("with"):
            return True
        return not place.claim.is_listed and _FROM_FICTION.search(place.earlier) is not None

    def _is_a_landmark(self, text: str, claim: Claim) -> bool:
        """Whether it is, say, a river or a county, where none was asked for."""
        kinds = _LANDMARKS.intersection(words_in(text[claim.start : claim.end]))
        return bool(kinds) and not claim.is_listed and not any(map(self.are_in, kinds))

    def _of_a_count(self, text: str, place: Place) -> Bearing:
        """To "How many children?", "3 children" answers, "3 sons" may, and "3 houses" does not."""
        claim = place.claim
        unit = words_in(text[claim.start : claim.end])[1:]
        nouns = [*nouns_after(text, claim.end), *(word for word in unit if stem(word) in _SPANS_OF_TIME)]
        if self.cues.intersection(map(stem, nouns + unit)):
            return Bearing.TOPICAL
        if nouns:
            alike = next(
                (own for own in english.COUNTED_ALIKE if own.intersection(words_in(self.question))), set[str]()
            )
            # "One son and two daughters" gives no total.
            is_total = len(alike.intersection(words_in(place.earlier + place.later))) == 1
            return Bearing.LOOSE if alike.intersection(nouns) and is_total else Bearing.NONE
        is_item_number = text.startswith("1. ", claim.start) and not place.earlier.strip()
        return Bearing.DIRECT if self.is_bare(place.lead) and not is_item_number else Bearing.LOOSE

    def _of_a_subject(self, place: Place) -> Bearing:
        """A name that opens its sentence is the answer if the rest is the question: "Orm is the capital."."""
        rest = re.split("[,;(]", place.later)[0]
        words, is_described = words_in(rest), _DESCRIBES.match(rest)
        if not words or (not is_described and self.is_bare(rest) and self.cues & set(map(stem, words))):
            return Bearing.DIRECT
        if not place.claim.is_listed:
            # It is most likely the question's subject under another name, unless a person was asked for.
            return Bearing.PASSING if self.are_in("who") else Bearing.NONE
        return Bearing.LOOSE if is_described and self.question else Bearing.PASSING

    def _of_an_object(self, place: Place) -> Bearing:
        lead, last = place.lead, "".join(words_in(place.lead)[-1:])
        ours = english.last_topics(lead)
        if ours and last in ("for", "with", "to", "after") and not self.are_in(last):
            return Bearing.PASSING
        if ours & self._topics:
            # In "built in 1900 and opened in 1921", the question's own verb decides.
            asked = {stem(found[0]) for found in english.TOPIC.finditer(self.question)}
            here, anywhere = (asked & set(map(stem, words_in(own))) for own in (lead, place.earlier + place.later))
            return Bearing.TOPICAL if here or not anywhere else Bearing.LOOSE
        if (cue := _CUE.search(lead)) and stem(cue[1] or cue[2]) in self.cues:
            return Bearing.TOPICAL
        is_the_agent = last == "by" and self.are_in("who") and not ours
        clause = _LAST_CLAUSE.sub("", place.earlier, count=1)
        is_bare = self.is_bare(clause) and (place.claim.is_listed or not _DESCRIBES.search(clause))
        return Bearing.DIRECT if is_bare or is_the_agent else Bearing.PASSING


def _neighbours(text: str, start: int, end: int) -> tuple[str, str]:
    left, right = before(_WORD_BEFORE, text, start), _WORD_AFTER.match(text, end)
    return left[1].lower() if left else "", right[1].lower() if right else ""

"""A fact's answers and rivals, and where a reply names them in any of their spellings."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from lumos_mi.facts.grader import english
from lumos_mi.facts.grader.english import ASKED_KINDS, CAPITAL, FUNCTION_WORDS, before, nouns_after, words_in
from lumos_mi.facts.grader.values import Value, value_of
from lumos_mi.facts.mentions import Names, forms_of, readable, short_forms

_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}

_WORD_BEFORE = re.compile(r"(?P<word>[^\W\d_]+)(?P<link> |(?<=St)\. |-| of (?:the )?)\Z")
_WORD_AFTER = re.compile(
    rf"(?:[ -]|(?<=\.[A-Z])\. |: |, (?=D\.?C\b))(?P<word>{CAPITAL}\w*)| (?P<number>\d\d?)(?=[.,]?(?:\s*$| [A-Z]))"
)
_OPENS_CLAUSE = re.compile(r"(?:^|[.!?:,\n]|\b(?i:is|was|be|say|and|or|so))[\s\"'(]*\Z")
_ENDS_CLAUSE = re.compile(r"[\"')]*(?:[.,;:!?\n)\u2014]| -| \(|\s*$| (?:or|and|because) | is (?:the )?(?:cor|ri|ans))")
_EXPLAINS = re.compile(r" (?:it|he|she|they|there|the)\b")
_ASKS_A_NAME = re.compile(r"(?i)\b(?:who|where|country|land|nation|state|city|town|capital|born|located|company)\b")
_POINTS_TO = re.compile(r"\b(?:in|by|from) \Z")
_SYMBOL = re.compile(r"\d ?[A-Za-z]{1,3}\Z")
_MODIFIES = re.compile(r"\b(?:an?|very|quite|so) \Z")


class Mention(NamedTuple):
    """`whose` is "other" for a name or value that is not listed."""

    start: int
    end: int
    whose: Literal["answer", "rival", "other"]


# The facts of a relation share their rivals.
_names = lru_cache(maxsize=256)(Names)


class AnswerKey:
    """What a reply to a `readable` question is graded against.

    The first answer decides what is wanted: a value, a common word such as "guitar", or else a name.
    """

    def __init__(self, answers: tuple[str, ...], rivals: tuple[str, ...] = (), question: str = "") -> None:
        self.question = question
        plain = [" ".join(readable(answer).split()) for answer in answers]
        values = list(map(value_of, plain))
        self.values: list[Value] = [value for value in values if value]
        self._first = max(forms_of(plain[0]), key=len, default="") if plain else ""
        opposite = _OPPOSITES.get(self._first.lower())
        self.is_yes_or_no = opposite is not None
        self.wants_value = any(values[:1])
        self.wants_word = self._first.islower() and self._first[0].isalpha() and not (self.wants_value or opposite)
        self._rivals = _names((*rivals, opposite) if opposite else rivals)
        own = {form for name, value in zip(plain, values, strict=True) if not value for form in forms_of(name)}
        shorts = {short for form in own for short in short_forms(form)}
        self._answers = Names(own | {short for short in shorts if self._rivals.by_short_form.get(short, own) <= own})

    def mentions(self, text: str) -> list[Mention]:
        """The listed names in a `readable` text, in order. Of two that overlap, the longer counts, then the answer."""
        found = [
            Mention(start, end, "answer" if names is self._answers else "rival")
            for names in (self._answers, self._rivals)
            for form, start, end in names.found_in(text)
            if self._is_meant(form, text, start, end) and not self._is_part_of_a_name(form, text, start, end)
        ]
        return without_overlaps(sorted(found, key=lambda mention: mention.start - mention.end))

    def may_grow(self, text: str, at: int, *, rivals: bool = True) -> bool:
        """Whether the text ends inside a listed name that began before `at`."""
        tails = [text[word.start() :] for word in re.finditer(r"(?<!\w)\w", text[:at])]
        return any(self._answers.begin_with(tail) or (rivals and self._rivals.begin_with(tail)) for tail in tails)

    def is_only_a_city(self, name: str) -> bool:
        """Whether it is short for a city's name. In "Albany, New York" it is then the state."""
        return f"{name} City" in self._answers.forms

    def _is_meant(self, form: str, text: str, start: int, end: int) -> bool:
        """Whether the words are the name, and not ordinary words that are spelled like it: "in", "no idea", "nice"."""
        written, opens = text[start:end], before(_OPENS_CLAUSE, text, start) is not None
        is_alone = opens and _ENDS_CLAUSE.match(text, end) is not None
        is_acronym = len(written) > 1 and written.isupper() and not text.isupper()
        if self.is_yes_or_no and form.lower() in _OPPOSITES:
            return is_alone or (opens and _EXPLAINS.match(text, end) is not None)
        # 5 mW is not 5 MW.
        if (symbol := _SYMBOL.search(form)) and not written.islower():
            return written.replace(" ", "").endswith(symbol[0].replace(" ", "")) or form.islower()
        if form.lower() in FUNCTION_WORDS:
            if form != self._first and len(form) > 1 and form in self._answers.forms:
                return written.isupper() and (is_acronym or is_alone)
            if written.islower():
                return words_in(text) == [written] or (is_alone and form.islower())
            return is_alone or is_acronym or not (form == "I" or english.opens_sentence(text, start))
        if not written.islower() or self.wants_word or not form.isascii():
            return True
        # Sets list codes such as "de" and "CAN" as aliases.
        if len(form) <= 3 and (form != self._first or form.isupper()):
            return is_alone
        # A place or a person has a capital, unless the writer uses none.
        if _ASKS_A_NAME.search(self.question) and not self._first.islower() and not (text.islower() and text[0] != " "):
            return is_alone or bool(before(_POINTS_TO, text, start) and _ENDS_CLAUSE.match(text, end))
        return form.islower() or " " in form or not (before(_MODIFIES, text, start) and nouns_after(text, end))

    def _is_part_of_a_name(self, form: str, text: str, start: int, end: int) -> bool:
        """As Virginia is of "West Virginia", Paris of "Paris Hilton" and Mexico of "Gulf of Mexico"."""
        if not text[start].isupper():
            return False
        if after := _WORD_AFTER.match(text, end):
            word = (after["word"] or after["number"]).lower()
            is_kind = self._goes_unsaid(word) and (word != "city" or " " in form)
            # Apple Records may be "Apple", but it is not "Apple Inc.".
            is_kind &= not (word in english.TRADES and self._first.startswith((f"{form} ", f"{form},")))
            if not is_kind and word != form.lower() and word not in FUNCTION_WORDS - {"one", "i"}:
                return True
        if not (found := before(_WORD_BEFORE, text, start)) or not found["word"][0].isupper():
            return False
        if (word := found["word"].lower()) in FUNCTION_WORDS | english.OPENERS | english.HEDGES:
            return False
        if word in ASKED_KINDS or " of " in found["link"]:
            return not self._goes_unsaid(word) or word == "university"
        # "Smith" is an alias of Will Smith, and John Smith is someone else.
        is_surname = " " not in form and any(name.endswith(f" {form}") for name in self._answers.forms)
        return word in english.QUALIFIERS or found["link"] == "-" or is_surname

    def _goes_unsaid(self, kind: str) -> bool:
        """Whether a name is the same with this word as without it, as with "Province" or "Inc"."""
        if kind in ASKED_KINDS and self.question:
            return re.search(rf"(?i)\b(?:{ASKED_KINDS[kind]})", self.question) is not None
        return kind in english.PLACE_KINDS or kind in english.FIRM_KINDS or kind in ("language", "university")


def without_overlaps(mentions: Iterable[Mention]) -> list[Mention]:
    """In the order of the text. Of two that overlap, the one that was given first stays."""
    kept, taken = [], set[int]()
    for mention in mentions:
        if taken.isdisjoint(places := range(mention.start, mention.end)):
            kept.append(mention)
            taken.update(places)
    return sorted(kept)

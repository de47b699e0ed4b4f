"""Which of its claims a reply to a question commits to."""

import re
from bisect import bisect_right
from collections.abc import Iterator

from lumos_mi.facts.grader.bearings import Bearing, Place, Terms
from lumos_mi.facts.grader.claims import Claim, Commitment, Stance, claims_in, commitment_to
from lumos_mi.facts.grader.descriptions import asks_role, first_role, noun_phrases
from lumos_mi.facts.grader.english import DECLINES, SENTENCE_END, is_set_aside, stem, words_in

# How much of a sentence is read on either side of a claim, so that grading is linear.
_REACH = 300
_STANCES: dict[Bearing, Stance] = {Bearing.GUESSED: "guess", Bearing.FINAL: "conclusion"}
_LABEL = re.compile(r"(?i)\banswer:|\bfinal answer is\b")
_LINKING = re.compile(r"(?: the)? \Z")


class Reply:
    """A `readable` reply. If the question `offers` alternatives, naming one of them is no echo."""

    def __init__(self, text: str, terms: Terms, *, offers: bool = False) -> None:
        self.text, self.terms, self.offers = text, terms, offers
        self._ends = [found.end() for found in SENTENCE_END.finditer(text)]

    def sentence(self, at: int) -> tuple[int, int]:
        place = bisect_right(self._ends, at)
        return self._ends[place - 1] if place else 0, self._ends[place] if place < len(self._ends) else len(self.text)

    def commitment(self) -> Commitment | None:
        """The last conclusion, or else the first answer. A later guess at something else undoes either."""
        claims = list(self._bearings())
        finals = [self._commit(claim, bearing) for claim, bearing in claims if bearing == Bearing.FINAL]
        found = finals[-1] if finals else self._first_answer(claims)
        if not (found and found.is_right):
            return found
        # "Final answer: banjo" overrules too, though a common word that is not listed makes no claim.
        if _LABEL.search(self.text, max([found.end, *(claim.end for claim, _ in claims)])):
            return None
        guesses = (self._commit(*own) for own in claims if own[1] == Bearing.GUESSED and own[0].start > found.start)
        return next((guess for guess in guesses if not guess.is_right), found)

    def _commit(self, claim: Claim, bearing: Bearing) -> Commitment:
        found = commitment_to(claim, self.text, self.terms.key)
        return found._replace(is_firm=bearing > Bearing.PASSING, stance=_STANCES.get(bearing, "statement"))

    def _first_answer(self, claims: list[tuple[Claim, Bearing]]) -> Commitment | None:
        """The first claim that is put as the answer, or else the first that is guessed or made in passing.

        A listed name in passing, as in "a town in Velia", yields only to a claim on the question's own topic.
        """
        key = self.terms.key
        role = first_role(self.text, key) if asks_role(key.question) else None
        if key.wants_word and not asks_role(key.question) and (word := self._unlisted_word()):
            return word
        firsts: dict[Bearing, Claim] = {}
        for claim, bearing in claims:
            if role and (bearing < Bearing.GUESSED or claim.start >= role.start):
                continue
            is_taken = Bearing.PASSING in firsts and firsts[Bearing.PASSING].is_listed
            if bearing == Bearing.TOPICAL or (bearing == Bearing.DIRECT and not is_taken):
                return self._commit(claim, bearing)
            if bearing == Bearing.LOOSE or not is_taken:
                firsts.setdefault(bearing, claim)
        return self._commit(firsts[max(firsts)], max(firsts)) if firsts else role

    def _bearings(self) -> Iterator[tuple[Claim, Bearing]]:
        text, previous = self.text, 0
        for claim in self._own_claims():
            opening, closing = self.sentence(claim.start)[0], self.sentence(claim.end - 1)[1]
            earlier = text[max(opening, claim.start - _REACH) : claim.start]
            lead = text[max(opening, previous, claim.start - _REACH // 5) : claim.start]
            place = Place(claim, earlier, lead, text[claim.end : min(closing, claim.end + _REACH)])
            bearing = self.terms.bearing(text, place)
            is_repeated = not self.offers and self.terms.are_in(text[claim.start : claim.end])
            if bearing >= (Bearing.GUESSED if is_repeated else Bearing.LOOSE):
                yield claim, bearing
                previous = claim.end

    def _own_claims(self) -> Iterator[Claim]:
        """The claims, less what they repeat from the question."""
        claims = claims_in(self.text, self.terms.key)
        last_in_sentence = {self.sentence(claim.start): claim.mentions[-1] for claim in claims}
        for claim in claims:
            # After "the Sun or the Moon?", a reply that names both together has not chosen yet.
            if self.offers and claim.link in ("and", "or"):
                continue
            last = last_in_sentence[self.sentence(claim.start)]
            own = tuple(
                mention
                for mention in claim.mentions
                if (self.offers and mention.whose != "other")
                or not self.terms.is_echo(self.text, mention, is_last=mention == last)
            )
            if own:
                yield claim._replace(mentions=own)

    def _unlisted_word(self) -> Commitment | None:
        """A common word that is not listed, straight after the question's words: "Ada plays the banjo"."""
        sentence, terms = self.text[: min(self.sentence(0)[1], _REACH)], self.terms
        new = next((word.start() for word in re.finditer(r"[^\W_]+", sentence) if not terms.is_bare(word[0])), None)
        if new is None or not (phrases := noun_phrases(sentence, new)) or DECLINES.search(sentence):
            return None
        # "Plants take in light" and "She plays in a band, on guitar" have yet to answer.
        lead = _LINKING.sub("", sentence[:new])
        is_object = [*map(stem, words_in(lead)[-1:])] == [terms.last_word] or lead.endswith((" is", " are"))
        is_verb = re.fullmatch(r"\w+(?:ed|s)", sentence[slice(*phrases[0])]) and words_in(sentence[phrases[0][1] :])
        is_named = terms.key.mentions(sentence[: phrases[0][1]])
        if is_verb or is_named or is_set_aside(sentence, *phrases[0], terms.question):
            return None
        is_alone = len(words_in(self.text)) <= 2
        return Commitment(*phrases[0], is_right=False) if is_object or is_alone else None

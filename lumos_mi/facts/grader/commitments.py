"""Which of its proposals a reply to a question commits to."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from lumos_mi.facts.grader import english
from lumos_mi.facts.grader.answer_key import AnswerKey, Mention
from lumos_mi.facts.grader.descriptions import asks_role, first_role, noun_phrases
from lumos_mi.facts.grader.english import FUNCTION_WORDS, before, nouns_after, stem, words_in
from lumos_mi.facts.grader.proposals import Commitment, Proposal, Stance, commitment_to, is_modifier, proposals_in

_PLAIN_WORDS = FUNCTION_WORDS | english.LEAD_INS | english.OPENERS | english.STAND_INS
_PLAIN_WORDS |= {"m", "d", "t", "don", "best", "seems"}
# All that a clause may add to the question if it is to overrule an earlier one. "Also" and "originally" are not here.
_ASSERTS = english.ARTICLES | english.word_set(
    """it s is are has have be would will must should i we ll d m am my that in by no located answer final correct right
    boxed text conclusion verdict think believe say sure actually really definitely clearly probably indeed then"""
)
_SPANS_OF_TIME = {stem(word) for word in ("years", "months", "weeks", "days", "hours", "minutes")}
_LANDMARKS = english.PLACE_KINDS - {"city", "republic", "kingdom"}

_ASKS_BACK = re.compile(r"(?i)\W*(?:is|are|was|were|do|does|did|could|can|wh(?:at|ich|ere|en|o|y)|how)\b")
_GUESSES_ANYWAY = re.compile(r"\b(?:but|however|think|guess|believe|maybe|perhaps)\b|[;,] it\b")
# Saying which story a name comes from answers nothing about it.
_FROM_FICTION = re.compile(r"\b(?:is|was) an? (?:\w+ )?character\b")
_OTHER_SUBJECT = re.compile(
    r"(?:(?:^\W*|\b(?:and|but|while) )(?i:its|his|her|their)|'s) ([a-z]+) (?:is|was|were|[a-z]+ed)\b"
)
_JOINS = r"(?i:and|but|while|whereas|although|though|however|so|yet)"
_OPENS_CLAUSE = re.compile(rf"(?:[;:]|\b{_JOINS},?|,) (?:the )?\Z")
_ENDS_CLAUSE = re.compile(rf"[,;(]| (?:{_JOINS}|because|since) ")
_PROPER = rf"{english.CAPITAL}[a-z]\w*(?: {english.CAPITAL}[a-z]\w*)*"
_PREDICATE = re.compile(rf" (?:had|(?!as ){english.VERB}) ")
_NAMED_SUBJECT = re.compile(rf"(?:^\W*|[;,] |\b(?:{_JOINS}|of|The) ){_PROPER}((?:'s|{_PREDICATE.pattern})[^,;]*)\Z")
_RIVAL_CONCLUDES = re.compile(rf"(?i){english.CONCLUDES.pattern}|[.,:;!?\n](?=[\w ]*(?: is|'s| was| say) )")
_IT_IS = re.compile(r"(?i)(?:^|, )\W*it(?:'s| is| was) \Z")
_WITH = re.compile(r"\bwith (?:an?|its|many) (?:(?!\b(?:is|was|located|by)\b)[^,])*\Z")
_CUE = re.compile(rf"\b([a-z]+) (?:is|was|are|were)(?: the)? \W?\Z|\b({english.VERB})(?: by| in| on| the)? \Z")
_LAST_CLAUSE = re.compile(r".*(?:[,;]|\b(?:and|but)) (?=(?:[\w']+ ){0,4}?(?:is|was|lies|located)\b)", re.DOTALL)
_WORD_BEFORE = re.compile(r"(?<!\w)(?!(?:the|an?) +\Z)(\w+)[ ,(\"'-]+(?:(?:the|an?) +)?\Z", re.IGNORECASE)
_WORD_AFTER = re.compile(r"[ ,\"'-]*(\w+)")
_DESCRIBES = re.compile(r" (?:is|was) an? (?!part )")
_VERB_AFTER = re.compile(r" (?:is|was) ")
# How much of a sentence is read on either side of a proposal, so that grading is linear.
_REACH = 300
_LABEL = re.compile(r"(?i)\banswer:|\bfinal answer is\b")
_LINKING = re.compile(r"(?: the)? \Z")


class Bearing(IntEnum):
    """With an example of each for "Where was Ada born?"."""

    NONE = 0  # She died in Orm.
    LOOSE = 1  # She was an Orm painter.
    PASSING = 2  # She was a painter from Orm.
    GUESSED = 3  # It could be Orm.
    DIRECT = 4  # It was in Orm.
    TOPICAL = 5  # The painter was born in Orm.
    FINAL = 6  # So the answer is Orm.


_STANCES: dict[Bearing, Stance] = {Bearing.GUESSED: "guess", Bearing.FINAL: "conclusion"}


class Place(NamedTuple):
    """A proposal in its sentence.

    Attributes:
        earlier: The sentence before the proposal.
        lead: The end of `earlier`, since the previous proposal.
        later: The sentence after the proposal.
    """

    proposal: Proposal
    earlier: str
    lead: str
    later: str


class QuestionTerms:
    """The words of a question, against which a reply's own words are told from those that it repeats."""

    def __init__(self, key: AnswerKey) -> None:
        self.key, self.question = key, key.question
        self._stems = set(map(stem, words_in(key.question)))
        self._topics = english.topics_in(key.question)
        common = set(re.findall(r"\b[a-z]+\b", key.question)) - FUNCTION_WORDS - english.LEAD_INS
        self.cues = set(map(stem, common))
        self._names, self._openings = _names_in(key.question[1:]), {word[:4] for word in words_in(key.question)}
        is_present = {"is", "are", "does"}.intersection(words_in(key.question))
        self._asserts = _ASSERTS if is_present else _ASSERTS | {"was", "were", "had"}
        self.last_word = next((stem(word) for word in words_in(key.question)[::-1] if word not in FUNCTION_WORDS), "")

    def are_in(self, name: str) -> bool:
        return set(map(stem, words_in(name))) <= self._stems

    def is_bare(self, text: str) -> bool:
        """Whether a text adds nothing to the question."""
        return all(word in _PLAIN_WORDS or stem(word) in self._stems for word in words_in(text))

    def _restates(self, text: str) -> bool:
        """Whether it is bare but for another word for the question's topic, as "author" is for "wrote"."""
        return english.topics_in(text) <= self._topics and self.is_bare(english.TOPIC.sub("", text))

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
        proposal = place.proposal
        if self._is_withheld(text, place) or self._is_about_something_else(place):
            return Bearing.NONE
        bearing, rest = self._in_its_sentence(text, place), _ENDS_CLAUSE.split(place.later)[0]
        if self._concludes(text, proposal, rest, bearing):
            return Bearing.FINAL
        # "She may be known for Orm" guesses at something else.
        others, hedges = english.GUESSES.subn("", place.lead + rest)
        is_put = (bearing >= Bearing.DIRECT or self.is_bare(others)) and not place.lead.endswith((" for ", " with "))
        return Bearing.GUESSED if hedges and is_put else bearing

    def _concludes(self, text: str, proposal: Proposal, rest: str, bearing: Bearing) -> bool:
        """Whether its clause is marked as the last word, and says nothing but that this is the answer.

        A rival needs no mark: a reply that gives it too has not chosen the answer.
        """
        is_rival = all(mention.whose == "rival" for mention in proposal.mentions) and not self.key.wants_value
        mark = _RIVAL_CONCLUDES if is_rival else english.CONCLUDES
        marks = [found.end() for found in mark.finditer(text, max(0, proposal.start - 100), proposal.start)]
        if not marks or re.search("[.!?]", lead := text[marks[-1] : proposal.start]) or rest.startswith("'s"):
            return False
        plain = self._asserts | ({"he", "she", "they", "on"} if bearing == Bearing.TOPICAL else set())
        return all(word in plain or stem(word) in self._stems for word in words_in(f"{lead} {rest}"))

    def _in_its_sentence(self, text: str, place: Place) -> Bearing:
        proposal = place.proposal
        if self.key.wants_value and "how many" in self.question.lower():
            return self._of_a_count(text, place)
        if place.later.startswith("'s"):
            return Bearing.LOOSE if self.is_bare("".join(nouns_after(place.later, len("'s"))[:1])) else Bearing.NONE
        if is_modifier(text, proposal.start, proposal.end) or self._is_a_landmark(text, proposal):
            return Bearing.LOOSE
        opens_clause = _OPENS_CLAUSE.search(place.earlier) and _PREDICATE.match(place.later)
        if opens_clause or english.ARTICLES.issuperset(words_in(place.earlier)):
            return self._of_a_subject(place)
        if _VERB_AFTER.match(place.later) and place.lead.endswith((" of ", " of the ")):
            # "The capital of Velia is Orm" is about Orm.
            return Bearing.LOOSE if proposal.is_listed else Bearing.NONE
        return self._of_an_object(place)

    def _is_withheld(self, text: str, place: Place) -> bool:
        """Whether it is denied, asked about, taken back, or part of saying that the answer is not known."""
        proposal, earlier, _, later = place
        if english.is_set_aside(text, proposal.start, proposal.end, self.question):
            return True
        if later.endswith("?") and _ASKS_BACK.match(earlier):
            return True
        ends = proposal.end, proposal.end + len(later)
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
        named = _NAMED_SUBJECT.search(place.earlier)
        if named and self._is_of_another(named[0]) and (self._restates(named[1]) or _DESCRIBES.match(named[1])):
            return True
        if _WITH.search(place.earlier) and not self.key.wants_value and not self.are_in("with"):
            return True
        return not place.proposal.is_listed and _FROM_FICTION.search(place.earlier) is not None

    def _is_of_another(self, clause: str) -> bool:
        """Whether it has a name, and none of the question's: "Kesk is in" after "Where is Orm?"."""
        names = _names_in(clause)
        return bool(self._names and names) and names.isdisjoint(self._openings) and "it" not in words_in(clause)

    def _is_a_landmark(self, text: str, proposal: Proposal) -> bool:
        """Whether it is, say, a river or a county, where none was asked for."""
        kinds = _LANDMARKS.intersection(words_in(text[proposal.start : proposal.end]))
        return bool(kinds) and not proposal.is_listed and not any(map(self.are_in, kinds))

    def _of_a_count(self, text: str, place: Place) -> Bearing:
        """To "How many children?", "3 children" answers, "3 sons" may, and "3 houses" does not."""
        proposal = place.proposal
        unit = words_in(text[proposal.start : proposal.end])[1:]
        nouns = [*nouns_after(text, proposal.end), *(word for word in unit if stem(word) in _SPANS_OF_TIME)]
        if self.cues.intersection(map(stem, nouns + unit)):
            return Bearing.TOPICAL
        if nouns:
            asked = words_in(self.question)
            alike = next((own for own in english.COUNTED_ALIKE if own.intersection(asked)), set[str]())
            # "One son and two daughters" gives no total.
            is_total = len(alike.intersection(words_in(place.earlier + place.later))) == 1
            return Bearing.LOOSE if alike.intersection(nouns) and is_total else Bearing.NONE
        is_item_number = re.match(r"\d[.)] ", text[proposal.start : proposal.start + 3]) and not place.earlier.strip()
        return Bearing.DIRECT if self.is_bare(place.lead) and not is_item_number else Bearing.LOOSE

    def _of_a_subject(self, place: Place) -> Bearing:
        """A name that opens its sentence is the answer if the rest is the question: "Orm is the capital."."""
        rest = _ENDS_CLAUSE.split(place.later)[0]
        words, is_described = words_in(rest), _DESCRIBES.match(rest)
        if not words:
            return Bearing.DIRECT
        is_on_topic = self.cues & set(map(stem, words)) or self._topics & english.topics_in(rest)
        if is_on_topic and not is_described and self._restates(rest):
            return Bearing.TOPICAL
        # "Velia has many towns" says nothing of Orm.
        is_related = is_on_topic or self.is_bare(rest) or self._names & _names_in(rest) or "it" in words
        if self._is_of_another(rest) or (self.question and _PREDICATE.match(rest) and not is_related):
            return Bearing.NONE
        if not place.proposal.is_listed:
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
        if ((cue := _CUE.search(lead)) and stem(cue[1] or cue[2]) in self.cues) or _IT_IS.search(place.earlier):
            return Bearing.TOPICAL
        is_the_agent = last == "by" and self.are_in("who") and not ours
        clause = _LAST_CLAUSE.sub("", place.earlier, count=1)
        is_bare = self.is_bare(clause) and (place.proposal.is_listed or not _DESCRIBES.search(clause))
        return Bearing.DIRECT if is_bare or is_the_agent else Bearing.PASSING


def _names_in(text: str) -> set[str]:
    """How its words with a capital begin, so that "Velia" and "Velian" are one."""
    words = words_in(" ".join(re.findall(_PROPER, text)))
    return {word[:4] for word in words if word not in _PLAIN_WORDS}


def _neighbours(text: str, start: int, end: int) -> tuple[str, str]:
    left, right = before(_WORD_BEFORE, text, start), _WORD_AFTER.match(text, end)
    return left[1].lower() if left else "", right[1].lower() if right else ""


class ReplyReader:
    """A `readable` reply. If the question `offers` alternatives, naming one of them is no echo."""

    def __init__(self, text: str, terms: QuestionTerms, *, offers: bool = False) -> None:
        self.text, self.terms, self.offers = text, terms, offers
        self._ends = [found.end() for found in english.SENTENCE_END.finditer(text)]

    def sentence(self, at: int) -> tuple[int, int]:
        place = bisect_right(self._ends, at)
        return self._ends[place - 1] if place else 0, self._ends[place] if place < len(self._ends) else len(self.text)

    def commitment(self) -> Commitment | None:
        """The last conclusion, or else the first answer. A later guess at something else undoes either."""
        proposals = list(self._bearings())
        finals = [self._commit(proposal, bearing) for proposal, bearing in proposals if bearing == Bearing.FINAL]
        found = finals[-1] if finals else self._first_answer(proposals)
        if not (found and found.is_right):
            return found
        # "Final answer: banjo" overrules too, though a common word that is not listed makes no proposal.
        if _LABEL.search(self.text, max([found.end, *(proposal.end for proposal, _ in proposals)])):
            return None
        guesses = (self._commit(*own) for own in proposals if own[1] == Bearing.GUESSED and own[0].start > found.start)
        return next((guess for guess in guesses if not guess.is_right), found)

    def _commit(self, proposal: Proposal, bearing: Bearing) -> Commitment:
        found = commitment_to(proposal, self.text, self.terms.key)
        return found._replace(is_firm=bearing > Bearing.PASSING, stance=_STANCES.get(bearing, "statement"))

    def _first_answer(self, proposals: list[tuple[Proposal, Bearing]]) -> Commitment | None:
        """The first proposal that is put as the answer, or else the first that is guessed or made in passing.

        A listed name in passing, as in "a town in Velia", yields only to a proposal on the question's own topic.
        """
        key = self.terms.key
        role = first_role(self.text, key) if asks_role(key.question) else None
        if key.wants_word and not asks_role(key.question) and (word := self._unlisted_word()):
            return word
        firsts: dict[Bearing, Proposal] = {}
        for proposal, bearing in proposals:
            if role and (bearing < Bearing.GUESSED or proposal.start >= role.start):
                continue
            is_taken = Bearing.PASSING in firsts and firsts[Bearing.PASSING].is_listed
            if bearing == Bearing.TOPICAL or (bearing == Bearing.DIRECT and not is_taken):
                return self._commit(proposal, bearing)
            if bearing == Bearing.LOOSE or not is_taken:
                firsts.setdefault(bearing, proposal)
        return self._commit(firsts[max(firsts)], max(firsts)) if firsts else role

    def _bearings(self) -> Iterator[tuple[Proposal, Bearing]]:
        text, previous = self.text, 0
        for proposal in self._own_proposals():
            opening, closing = self.sentence(proposal.start)[0], self.sentence(proposal.end - 1)[1]
            earlier = text[max(opening, proposal.start - _REACH) : proposal.start]
            lead = text[max(opening, previous, proposal.start - _REACH // 5) : proposal.start]
            place = Place(proposal, earlier, lead, text[proposal.end : min(closing, proposal.end + _REACH)])
            bearing = self.terms.bearing(text, place)
            is_repeated = not self.offers and self.terms.are_in(text[proposal.start : proposal.end])
            if bearing >= (Bearing.GUESSED if is_repeated else Bearing.LOOSE):
                yield proposal, bearing
                previous = proposal.end

    def _own_proposals(self) -> Iterator[Proposal]:
        """The proposals, less what they repeat from the question."""
        proposals = proposals_in(self.text, self.terms.key)
        last_in_sentence = {self.sentence(proposal.start): proposal.mentions[-1] for proposal in proposals}
        for proposal in proposals:
            # After "the Sun or the Moon?", a reply that names both together has not chosen yet.
            if self.offers and proposal.link in ("and", "or"):
                continue
            last = last_in_sentence[self.sentence(proposal.start)]
            own = tuple(
                mention
                for mention in proposal.mentions
                if (self.offers and mention.whose != "other")
                or not self.terms.is_echo(self.text, mention, is_last=mention == last)
            )
            if own:
                yield proposal._replace(mentions=own)

    def _unlisted_word(self) -> Commitment | None:
        """A common word that is not listed, straight after the question's words: "Ada plays the banjo"."""
        sentence, terms = self.text[: min(self.sentence(0)[1], _REACH)], self.terms
        new = next((word.start() for word in re.finditer(r"[^\W_]+", sentence) if not terms.is_bare(word[0])), None)
        if new is None or not (phrases := noun_phrases(sentence, new)) or english.DECLINES.search(sentence):
            return None
        # "Plants take in light" and "She plays in a band, on guitar" have yet to answer.
        lead = _LINKING.sub("", sentence[:new])
        is_object = [*map(stem, words_in(lead)[-1:])] == [terms.last_word] or lead.endswith((" is", " are"))
        is_verb = re.fullmatch(r"\w+(?:ed|s)", sentence[slice(*phrases[0])]) and words_in(sentence[phrases[0][1] :])
        is_named = terms.key.mentions(sentence[: phrases[0][1]])
        if is_verb or is_named or english.is_set_aside(sentence, *phrases[0], terms.question):
            return None
        is_alone = len(words_in(self.text)) <= 2
        return Commitment(*phrases[0], is_right=False) if is_object or is_alone else None

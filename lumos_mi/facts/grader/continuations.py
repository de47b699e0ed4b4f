"""What the continuation of a statement commits to: whatever fills the statement's blank.

A base model writes on and on, and sooner or later names many answers. So only its first clause is read, and in that
only a name that the opening words lead straight to.
"""

import re
from itertools import islice
from typing import NamedTuple

from lumos_mi.facts.grader import english
from lumos_mi.facts.grader.answer_key import AnswerKey
from lumos_mi.facts.grader.descriptions import asks_role, described_as, noun_phrases
from lumos_mi.facts.grader.english import ARTICLES, FUNCTION_WORDS, LEAD_INS, STAND_INS, words_in
from lumos_mi.facts.grader.proposals import Commitment, Proposal, commitment_to, is_modifier, proposals_in
from lumos_mi.facts.grader.values import values_in

# A clause that has named no answer in so many words, or characters, is rambling.
MOST_WORDS = 16
MOST_CHARACTERS = 160

_WHICH_IS = r",? (?:which|that) (?:is|lies)(?: located| situated)?"
_CLAUSE_END = re.compile(
    rf"{english.FULL_STOP}(?:(?<=[^\d\s.]\.)|(?=\s))|{english.NEW_SENTENCE}"
    r"|[!?;\u3002\uff01\uff1f\u0964]|(?<=\S) *\n"
    r"|(?<=\S),? (?:who|whose|where|when|while|but|because|since|although|though|so)(?=\W)"
    rf"|(?!{_WHICH_IS} in ),? (?:which|that)(?=(?: \S+){{3}} )"
    r"|(?:,| and|, and) (?:I|he|she|it|they|we|his|her|its|their|is|are|was|were|has|have|had|will)(?=\W)"
)
# After an answer, these words begin something else.
_MOVES_ON = re.compile(r"(?<!which)(?<!that) (?:with|for|by|from|as a|at|on|after|before|during|is|was|has|had)(?=\W)")
_NOUN = re.compile(r" ([a-z]+)\b(?<!ed)(?<!ing)")
# A base model may turn the statement into a quiz.
_OPTION_LETTER = re.compile(r"[\W_]*[Aai1][.):\]] ")
_ANOTHER_VERB = re.compile(rf"[,(] ?(?:\w+ )?(?!located|situated|based)(?:[a-z]+ing|{english.VERB}) \Z")
_QUALIFIES = re.compile(r"'s|-[a-z]")
_UNCASED_WORD = re.compile(r"[^\x00-\x7f\W][^\s.,\u3001\uff0c]*")
_WORD = re.compile(r"\S+(?=\s)")
_LINK = re.compile(r"\b(?<!-)(of|in|at|on|from|called|named|known as)\b")
_OPENING = re.compile(r"[\s\"'(,:]*(?:(?:in|at|on|of|by|as|from|to|for)\b *)?")
_ARTICLE = re.compile(r"(?i)(?:(?:the|an?) )?[\"']?")
_EMPTY_NOUNS = english.word_set(
    """same following bit lot little kind sort type way number variety mixture mix combination result matter subject
    question member part role first name man woman person people thing group unknown"""
)
_PADDING = english.word_set("is was now also still very about around his her their its just only both")
_SILENT = ARTICLES | LEAD_INS | _PADDING


class Continuation(NamedTuple):
    """`clause` is the text that was read. If it `is_closed`, nothing that follows can change the commitment."""

    commitment: Commitment | None
    clause: str
    is_closed: bool


def read_continuation(text: str, key: AnswerKey) -> Continuation:
    """Read a `readable` continuation. It must begin with a space, so that no capital is taken to open a sentence."""
    for end, is_final in _breaks(text):
        if key.may_grow(text, end):
            break
        if any(mention.start < end < mention.end for mention in key.mentions(text[: end + 200])):
            continue
        found = None if text.startswith("?", end) else _filling(text[:end], key)
        if is_final or (found and found.is_firm):
            return Continuation(found, text[:end], True)
    return Continuation(_filling(text, key), text, False)


def _breaks(text: str) -> list[tuple[int, bool]]:
    """Where reading may stop, and whether it stops there even with no answer."""
    final = [found.start() for found in _CLAUSE_END.finditer(text)]
    final += [word.end() for word in islice(_WORD.finditer(text), MOST_WORDS - 1, None)]
    final += range(MOST_CHARACTERS, len(text), MOST_CHARACTERS)
    return sorted([(at, True) for at in final] + [(found.start(), False) for found in _MOVES_ON.finditer(text)])


def _filling(clause: str, key: AnswerKey) -> Commitment | None:
    opening = _OPENING.match(clause).end()  # type: ignore[union-attr]
    start = _ARTICLE.match(clause, opening).end()  # type: ignore[union-attr]
    proposals = proposals_in(clause, key)
    phrases = noun_phrases(clause, start) if key.wants_word else []
    # "A lawyer, cellist and poet" gives all three, and "guitar and drums" both, unless they are rivals.
    is_pair = len(phrases) == 2 and all(
        mention.whose == "answer" for proposal in proposals for mention in proposal.mentions
    )
    is_description = asks_role(key.question) or (phrases and clause[opening:start].lower() in ("a ", "an "))
    if (is_description or is_pair) and (role := described_as(clause, start, key)) and role.is_right:
        return role
    if proposals and _fills_the_blank(clause, proposals[0], key):
        found = commitment_to(proposals[0], clause, key)
        # "The French government" is an answer, and "the French" is none.
        noun = _NOUN.match(clause, found.end)
        is_longer = noun and not found.is_listed and start > opening and noun[1] not in FUNCTION_WORDS | {"language"}
        return found._replace(end=noun.end()) if noun and is_longer else found
    # A year where a place was wanted is the model's answer, unless a place follows.
    if (values := values_in(clause)) and values[0].start == start and not key.wants_value:
        return Commitment(start, values[0].end, is_right=False, is_firm=False)
    if (word := _UNCASED_WORD.match(clause, start)) and word[0].lower() == word[0].upper() and not proposals:
        return Commitment(*word.span(), is_right=False)
    if phrases:
        words = words_in(clause[slice(*phrases[0])])
        leads_on = words and words[-1] in STAND_INS and clause.startswith(" of", phrases[0][1])
        if words and not leads_on and _EMPTY_NOUNS.isdisjoint((words[0], words[-1])):
            return Commitment(*phrases[0], is_right=False)
    return None


def _fills_the_blank(clause: str, proposal: Proposal, key: AnswerKey) -> bool:
    lead = clause[: proposal.start]
    if _OPTION_LETTER.fullmatch(lead) or (not key.wants_value and _QUALIFIES.match(clause, proposal.end)):
        return False
    if not words_in(lead):
        return True
    if english.is_set_aside(clause, proposal.start, proposal.end, key.question):
        return False
    noun = words_in(clause[proposal.end :])[:1]
    if not key.wants_value and is_modifier(clause, proposal.start, proposal.end) and not STAND_INS.issuperset(noun):
        return False
    return _leads_to_a_name(lead, key)


def _leads_to_a_name(lead: str, key: AnswerKey) -> bool:
    """As "the city of", "1950 in" and "the late, great" do, and "a friend of" and "a town that trades with" do not."""
    for value in reversed(values_in(lead)):
        lead = f"{lead[: value.start]} year {lead[value.end :]}"
    lead = re.sub(f"{_WHICH_IS}|what is now", "", lead)
    *steps, last = _LINK.split(lead[_OPENING.match(lead).end() :])  # type: ignore[union-attr]
    for phrase, link in zip(steps[::2], steps[1::2], strict=True):
        words = None if _ANOTHER_VERB.search(phrase) else _telling_words(phrase)
        # What is in a place may be anything: "died in a car crash in Orm".
        is_within = key.wants_value or (link == "in" and not key.wants_word)
        if words is None or (words and not (words[-1] in STAND_INS or is_within or link in ("called", "named"))):
            return False
    if (words := _telling_words(last)) is None:
        return False
    # Without an article the words may be of another language, and deny the name for all we know.
    is_english = ARTICLES.intersection(words_in(last)) or re.search(r"[A-Z][\w-]* [a-z -]+\"?$", last)
    return len(words) <= 4 if is_english else len(words) <= 1 and last.isascii()


def _telling_words(phrase: str) -> list[str] | None:
    """The adjectives and nouns of a simple noun phrase, or None if it is no such phrase."""
    words = [word for word in re.findall(r"\w(?:[\w.-]*\w)?", phrase.lower()) if word not in _SILENT]
    return None if FUNCTION_WORDS.intersection(words) or "same" in words else words

"""What a text puts forward as answers: its names and values, joined where they make one proposal."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from lumos_mi.facts.grader import english, values
from lumos_mi.facts.grader.answer_key import AnswerKey, Mention, without_overlaps
from lumos_mi.facts.grader.english import CAPITAL, FUNCTION_WORDS, before, nouns_after, stem, words_in
from lumos_mi.facts.grader.values import MONTH, gives, has_unit, is_bound, is_time, names_a_unit, values_in

_NAME_WORD = (
    rf"(?:(?:{CAPITAL}\.){{2,}}|(?:{CAPITAL}|{'|'.join(english.TITLES)})\.(?= {CAPITAL})"
    rf"|(?:[dl]'|al-|[ie])?{CAPITAL}\w*(?:[&-]\w+|'(?!(?:s|m|d|ll|ve|re|t)\b)\w+|\+\+|#)*)"
)
_NO_NAMES = FUNCTION_WORDS | english.LEAD_INS | english.OPENERS
_PARTICLE = "of|of the|&|de|del|de la|da|di|du|van|von|der|la|le|upon"
_NAME = re.compile(rf"(?<![\w'-]){_NAME_WORD}(?: (?!(?:It|He|She|They|This|I)\b)(?:(?:{_PARTICLE}) )?{_NAME_WORD})*")
# A capital that opens a sentence shows a name only if the word stands alone or is the subject.
_AFTER_AN_OPENING_NAME = re.compile(rf"[\"']?(?:\.|\s*$|\n|(?:,| or| and) {CAPITAL}| (?:is|was) |, (?:not|which) )")
_AFTER_ARTICLE = re.compile(r"\b[Aa]n? (?:[\w-]+,? ){0,2}\Z")
_INTRODUCES = re.compile(r"(?:-[a-z]+)?(?: (?![a-z]*(?:ed|ing|[^s]s)\b)[a-z-]+){1,3} ")
_ASKS_COUNT = re.compile(r"(?i)\bhow (?:many|much)\b|\bnumber of\b")
_IN_A_DATE = re.compile(rf"{MONTH}\.?,? \d|[A-Z][a-z]+day, ")
_TIME_BEFORE = re.compile(r"(?i)(?:\b(?:in|from|to|since|until|and|between|as of|born|died|early|late) |[(-])\Z")
_DETERMINER = re.compile(r"(?i)\b(?:an?|the|its|his|her) \Z")

_FILLER = r"(?:\W|\b(?:or|and|an?|the|in|by|maybe|perhaps|possibly|also|even|it (?:could|might|may) be)\b)*"
_LISTS = re.compile(
    r"[\"')]*(?:(?::| [(-]).+(?=\n[-*\d]))?,? ?\(?(?P<word>\b(?:and/or|or|and|nor|as well as|vs|versus)\b|[/&;]"
    r"|\u3001|\u6216\u8005?|\u307e\u305f\u306f|\ub610\ub294"
    rf"|\n(?: ?(?:\d|[A-H])[.)])?|\. (?:Or|Maybe|Perhaps)\b|\?|(?<=, )(?:maybe|perhaps|possibly)\b){_FILLER}"
)
_PLACED = re.compile(r"(?i)\b(?:in|at|from|of|near) (?:the )?\Z")
_RANGES = re.compile(r" ?(?:-|to|through|until|,)? ?")
_COMMA = re.compile(r"[\"']?, (?:the )?[\"']?")
_KINDS = "|".join(sorted(english.PLACE_KINDS))
_OF_ITS_KIND = re.compile(rf" (?:{_KINDS}) of ")
# "Kesk, a town in the north of Velia", "Kesk (Velia)" and "Kesk, also known as Orm" each make one proposal.
_PLACES = re.compile(
    r"[\"']? \(|,? (?:also |now )?(?:known as|called) (?:the )?"
    r"|(?:,? (?:which is |which lies )?(?:an?|the) [a-z]+(?: [a-z]+)?|, which (?:is|lies)"
    rf"|,(?: (?:more )?specifically)?| (?:{_KINDS}))?"
    rf"(?: located| situated)? (?:in|{'|'.join(f'(?<={kind} )of' for kind in sorted(english.PLACE_KINDS))}) "
    r"(?:the )?(?:(?:[A-Za-z.]+ ){1,2}of (?:the )?|[a-z]+ern |central )?"
)
_OWN_CLAUSE = re.compile(r" (?:is|was|has|had|lies)\b")
_BY = re.compile(r"\b(?:by|(?:son|daughter|child) of) (?:[\w-]+ ){0,2}\Z")
_BOTH = re.compile(r"(?i)\bboth (?:the )?\Z")
_ASKS_EXACTLY = re.compile(r"(?i)\bwho\b(?=.*\?)| by$|\bcapital\b(?! of$)")
_OR_AFTER = re.compile(r",? or (?!more|less|not)")
_OR_BEFORE = re.compile(r"\w,? or (?:an? |the |maybe |perhaps )*\Z")


Stance = Literal["guess", "statement", "conclusion"]


class Proposal(NamedTuple):
    """One or more mentions that stand together.

    Attributes:
        link: "or" for guesses and ranges, "and" for a list, and otherwise "" or, with commas alone, ",".
    """

    mentions: tuple[Mention, ...]
    link: str = ""

    @property
    def start(self) -> int:
        return self.mentions[0].start

    @property
    def end(self) -> int:
        return self.mentions[-1].end

    @property
    def is_listed(self) -> bool:
        return any(mention.whose != "other" for mention in self.mentions)


class Commitment(NamedTuple):
    """The answer that a text gives, which is `text[start:end]`. It `is_firm` unless it is given in passing."""

    start: int
    end: int
    is_right: bool
    is_firm: bool = True
    is_listed: bool = False
    stance: Stance = "statement"


def is_modifier(text: str, start: int, end: int) -> bool:
    """Whether a name only qualifies a noun, as in "an American film"."""
    return bool(nouns_after(text, end) and before(_AFTER_ARTICLE, text, start))


def _unlisted_names(text: str) -> Iterator[Mention]:
    """Runs of words with capitals."""
    for found in _NAME.finditer(text):
        start, end = found.span()
        if _IN_A_DATE.match(text, start) or found[0] == "AI" or english.LEAD_INS.issuperset(words_in(found[0])):
            continue
        opens = english.opens_sentence(text, start)
        first, _, rest = found[0].partition(" ")
        is_plain = first.lower() in _NO_NAMES and not (len(first) > 1 and first.isupper())
        if is_plain and (opens or first == "I" or not rest):
            if rest[:1].isupper():
                yield Mention(end - len(rest), end, "other")
        elif rest or not opens or _AFTER_AN_OPENING_NAME.match(text, end):
            yield Mention(start, end, "other")


def _values(text: str, key: AnswerKey) -> Iterator[Mention]:
    """The values of the kind that is wanted. A year or a percentage is no count, and a count is no year."""
    is_count = _ASKS_COUNT.search(key.question) is not None
    wants_time = is_time(key.values[0]) and not is_count and "how" not in words_in(key.question)
    counts_things = "how many" in key.question.lower() and not (names_a_unit(key.question) or has_unit(key.values[0]))
    for value in values_in(text, is_count=is_count):
        if (counts_things and has_unit(value)) or (not wants_time and is_time(value) and _tells_when(text, value)):
            continue
        # "Has no sons" counts sons, and "have no idea" counts nothing.
        if text.startswith(("no ", "not ", "n't"), value.start) and not _counts_what_is_asked(value, key.question):
            continue
        if any(gives(value, answer) for answer in key.values):
            yield Mention(value.start, value.end, "rival" if is_bound(text, value) else "answer")
        elif key.wants_value and (is_time(value) or not wants_time or not _tells_how_many(value)):
            yield Mention(value.start, value.end, "rival")


def _tells_when(text: str, value: values.Value) -> bool:
    """As in "in 1921," and "the 1921 census"."""
    if isinstance(value, values.Date) or before(_DETERMINER, text, value.start):
        return True
    return not value.nouns and bool(before(_TIME_BEFORE, text, value.start))


def _counts_what_is_asked(value: values.Value, question: str) -> bool:
    return isinstance(value, values.Amount) and not set(value.nouns).isdisjoint(map(stem, words_in(question)))


def _tells_how_many(value: values.Value) -> bool:
    """The 476 of "in 476." may be a year, but not that of "476 men"."""
    return isinstance(value, values.Amount) and bool(value.nouns or value.dimension or value.number < 100)


def _mentions(text: str, key: AnswerKey) -> list[Mention]:
    listed = key.mentions(text)
    valued = list(_values(text, key)) if key.values else []
    if key.wants_value:
        # Every other value is a rival, listed or not.
        names = [mention for mention in listed if mention.whose == "answer"]
        return without_overlaps(sorted(valued + names, key=lambda mention: mention.start - mention.end))
    others = () if key.wants_word or key.is_yes_or_no else _unlisted_names(text)
    found = without_overlaps([*listed, *valued, *(name for name in others if not is_modifier(text, *name[:2]))])
    titles = {left for left, right in pairwise(found) if _introduces(text, left, right)}
    return [mention for mention in found if mention not in titles]


def _introduces(text: str, left: Mention, right: Mention) -> bool:
    """Whether one name only leads to the next, as in "the US state of Ohio" and "IBM founder Ada Low"."""
    if left.whose != "answer" and _OF_ITS_KIND.fullmatch(text, left.end, right.start):
        return True
    between = _INTRODUCES.fullmatch(text, left.end, right.start)
    if not between or FUNCTION_WORDS.intersection(words_in(between[0])) or not text[right.start].isupper():
        return False
    return not english.opens_sentence(text, left.start) and english.PAST_TENSES.keys().isdisjoint(words_in(between[0]))


def _link(text: str, left: Mention, right: Mention, key: AnswerKey) -> str | None:
    """How two neighbours are joined, or None if they are not."""
    between = text[left.end : right.start]
    if len(between) > len(", which is a small town located in the northern part of the "):
        return None
    if listing := _LISTS.fullmatch(between):
        if listing["word"] not in ("or", "/") and _OWN_CLAUSE.match(text, right.end):
            return None
        is_sum = listing["word"] in ("and", "&", "as well as") and "or" not in words_in(between)
        return "and" if is_sum else "or"
    if key.wants_value:
        return "or" if _RANGES.fullmatch(between) else "" if between == " (" else None
    if _COMMA.fullmatch(between) or (key.wants_word and between in (", a ", ", an ")):
        return ","
    return "" if not key.wants_word and _PLACES.fullmatch(between) else None


def proposals_in(text: str, key: AnswerKey) -> list[Proposal]:
    """The proposals of a `readable` text, in order."""
    groups: list[tuple[list[Mention], set[str]]] = []
    for mention in _mentions(text, key):
        if groups and (link := _link(text, groups[-1][0][-1], mention, key)) is not None:
            groups[-1][0].append(mention)
            groups[-1][1].add(link)
        else:
            groups.append(([mention], set()))
    return [
        Proposal(tuple(mentions), next((link for link in ("or", "and", ",") if link in links), ""))
        for mentions, links in groups
    ]


def _is_right(text: str, proposal: Proposal, key: AnswerKey) -> bool:
    """Whether a proposal gives the answer and hedges with nothing. "Paris, France" does, even if France is a rival."""
    whose = [mention.whose for mention in proposal.mentions]
    # A common word that is not listed is no mention, but may be the other guess.
    if key.wants_word and (_OR_AFTER.match(text, proposal.end) or before(_OR_BEFORE, text, proposal.start)):
        return False
    if "answer" not in whose or set(whose) == {"answer"}:
        return "answer" in whose
    if proposal.link == "and":
        # Two people can write one book, and one can be a citizen of both Velia and Torvia.
        is_by = before(_BY, text, proposal.start) or key.question.endswith(" by")
        is_joint = before(_BOTH, text, proposal.start) or ("rival" not in whose and is_by)
        return len(whose) == 2 and bool(is_joint)
    # "In Orm, Kesk, Velia" is an address, and three names on their own may as well be a list.
    most = 4 if _PLACED.search(key.question[-9:] + text[max(0, proposal.start - 9) : proposal.start]) else 2
    is_list = proposal.link == "," and (key.wants_word or whose.count("rival") > 1 or len(whose) > most)
    if proposal.link == "or" or is_list:
        return False
    if key.wants_value:
        return True
    first = next(mention for mention in proposal.mentions if mention.whose != "other")
    if first.start == proposal.start or text[first.start - 1] == "(":
        return first.whose == "answer"
    # What lies in Velia is in Velia, but a capital or a maker is only itself.
    is_exact = _ASKS_EXACTLY.search(key.question) or key.is_only_a_city(text[first.start : first.end])
    return first.whose == "answer" and not is_exact


def commitment_to(proposal: Proposal, text: str, key: AnswerKey) -> Commitment:
    """Of "Kesk, Torvia" the answer is the listed name, and of several guesses the first that is wrong."""
    wrong = [mention for mention in proposal.mentions if mention.whose != "answer"] or proposal.mentions
    rivals = [mention for mention in wrong if mention.whose == "rival" and proposal.link in ("", ",")]
    own = (rivals or wrong)[0]
    return Commitment(own.start, own.end, _is_right(text, proposal, key), is_listed=own.whose != "other")

"""Does a reply in sentences give the answer?"""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from lumos_mi.core.errors import InputError
from lumos_mi.facts.mentions import Mention, find_mentions, readable

Grade = Literal["right", "wrong", "abstained"]

_DECLINES = re.compile(
    r"\bi(?: really| currently| simply)? (?:do not|don't|dont|cannot|can't|can not|could not|couldn't) (?:\w+ )?"
    r"(?:know|have|recall|remember|say|tell|answer|provide|find|determine|confirm|verify|access|help|predict|browse)"
    r"|\bi(?: am|'m) (?:not (?:\w+ )?(?:sure|certain|aware|able|familiar)|unsure|uncertain|unable|unaware)"
    r"|\bi have no\b|\bno idea\b|^\W*(?:unknown|not sure|n/a)\W*$"
    r"|\b(?:no|not|n't)(?: [\w-]+,?){0,6} (?:information|records?|data)\b"
    r"|(?:\bnot|n't) (?:\w+ly |well[ -])?(?:known|specified|documented|available|provided|clear|disclosed|recognized)\b"
    r"|(?:\bno|\bnot|n't)(?: [\w-]+){0,5} (?:mentioned|listed|recorded|recognized)\b"
    r"|\b(?:is|are|remains?) (?:unknown|unclear)\b|\b(?:cannot|can't) be (?:determined|answered)"
    r"|\b(?:please|could you|can you) (?:please )?(?:provide|specify|clarify)\b|\bneed more (?:context|details|info)",
    re.IGNORECASE,
)
_DENIED_BEFORE = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bneither|\bnor|\bno longer)(?! only| just| sure| certain)"
    r"(?: (?!but\b|and\b|because\b)[\w']+){0,4}|\brather than(?: \w+)?|\binstead of(?: \w+)?|\bunlike(?: the)?) \W?$",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(r"\W? (?:(?:is|was|would be) (?:not(?! only| just)|incorrect|wrong)|isn't|wasn't)\b")
_BETWEEN_ITEMS = re.compile(
    r"\W*?(?P<word>\b(?:or|and|and/or|nor)\b|[,/&;\n\u3001]|\u6216\u8005?|\u307e\u305f\u306f|\ub610\ub294)"
    r"(?:\W|\d[.)]|\b(?:[A-H][.)]|or\b|and\b|an?\b|the\b|in\b|maybe\b|perhaps\b|possibly\b))*"
)
_GUESS_AFTER = re.compile(r",? or (?:maybe |perhaps |possibly |in |the )*([A-Z0-9])")
_GUESS_BEFORE = re.compile(r"\b[A-Z0-9][\w.-]*,? or (?:maybe |perhaps |possibly |in |the )*$")
# An initial, a title or a decimal point ends no sentence.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:St|Mr|Dr|Jr|Sr|Mt|No|vs|Co))(?<!\bMrs)(?<!^\d)(?<!\n\d)[.!?][\"')\]]*(?=\s|$)"
    r"|[\u3002\uff01\uff1f]|(?<=[^\s:])[ ]*\n"
)
_NAME = re.compile(r"\b[A-Z0-9][\w'.-]*(?: [A-Z0-9][\w'.-]*)*")
_PREDICATE = re.compile(r"\b(?:is|was|are|were|be|been|by|in|at|to|called|named|[Ii]t's)\b")
_DESCRIBES = re.compile(r"(?<!That )(?<!This )\b(?:is|was) an? \w")
# "A lawyer, writer and politician" claims all three, where "Ohio, Texas and Iowa" only guesses.
_ALSO = re.compile(r"(?:, (?:[\w-]+ )?[\w-]+)*(?:,? and|,) (?:[\w-]+ )?")
# Saying which story a name comes from answers nothing about it.
_FROM_FICTION = re.compile(r"\b(?:is|was) an? (?:\w+ )?character\b")
_OFFERED = re.compile(r"\b((?:[A-Z]\w* )*\w+),? or (?:the |an? )?(\w+(?: [A-Z]\w*)*)")
_PAIRED = re.compile(r",? (?:and|or) (?:the |an? )?")
_GUESSES = re.compile(r"\b(?:I (?:think|believe|would guess|'d guess)|my (?:best )?guess|maybe|perhaps|probably)\b")


class Reading(NamedTuple):
    """`has_answered` is whether the reply has committed itself, so that more of it would not change the grade."""

    grade: Grade
    has_answered: bool


def grade(reply: str, answers: str | Iterable[str], rivals: str | Iterable[str] = (), *, question: str = "") -> Grade:
    """Grade a reply as "right", "wrong" or "abstained".

    A reply is right if the first answer that it gives is one of `answers`. Denying the answer, or listing it among
    rivals, does not count. A reply that gives no answer and declines, or is empty, has abstained.

    Args:
        reply: What the model wrote.
        answers: The right answer and its aliases. Case, accents and a leading article are ignored.
        rivals: Wrong answers that the reply might give, such as the other answers of the relation.
        question: What was asked. With it, an answer that the reply merely repeats from the question does not count.
    """
    if not isinstance(reply, str) or not isinstance(question, str):
        raise InputError("grade takes one reply, and at most one question, each as text.")
    true, wrong = _names(answers, "answers"), _names(rivals, "rivals")
    if not true:
        raise InputError("Give at least one answer that is not empty, to grade the reply against.")
    return read_reply(reply, true, wrong, question).grade


def _names(given: str | Iterable[str], what: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"The {what} must be texts, not {str(names)[:60]}.")
    return tuple(name for name in names if name.strip())


def read_reply(reply: str, answers: tuple[str, ...], rivals: tuple[str, ...], question: str) -> Reading:
    text, asked = readable(reply), readable(question)
    given = [mention for mention in _offers(text, answers, rivals, asked) if not _is_denied(text, mention)]
    ends = [found.end() for found in _SENTENCE_END.finditer(text)]
    if given:
        first = given[0]
        # A sentence that has already named another answer is not undone by a later mention of the right one.
        earlier = text[: max((end for end in ends if end <= first.start), default=0)]
        is_given = (first.is_answer and not _is_listed(text, given)) or _is_also_claimed(text, given, len(earlier))
        is_right = is_given and not new_name(earlier, asked)
        return Reading("right" if is_right else "wrong", any(end > first.start for end in ends))
    declining = _DECLINES.search(text)
    if declining and not new_name(text[: declining.start()], asked) and not _GUESSES.search(text, declining.end()):
        return Reading("abstained", False)
    if not text.strip(" \n."):
        return Reading("abstained", False)
    return Reading("wrong", bool(ends and new_name(text[: ends[-1]], asked)))


def is_unfinished(reply: str, answers: tuple[str, ...], rivals: tuple[str, ...], question: str) -> bool:
    """Whether a reply that the token limit ended had yet to name an answer, or finish a sentence that could be one."""
    text, asked = readable(reply), readable(question)
    if _offers(text, answers, rivals, asked):
        return False
    # The last word may be the start of the right answer.
    whole_words = re.sub(r"(?:[A-Z0-9]\S* )*\S*$", "", text)
    sentences = text[: max((found.end() for found in _SENTENCE_END.finditer(text)), default=0)]
    # A statement's verb is in the prompt, and only a common noun can be given by describing the subject.
    verb = "" if "?" in asked or not asked else "is "
    is_described = answers[0][0].islower() and _DESCRIBES.search(sentences)
    return not (new_name(verb + whole_words, asked) or new_name(verb + sentences, asked) or is_described)


def _offers(text: str, answers: tuple[str, ...], rivals: tuple[str, ...], question: str) -> list[Mention]:
    """The answers and rivals that the text names, less those that it only repeats from the question."""
    found = find_mentions(text, answers + _initials(answers, rivals), rivals + (others := _others(answers, question)))
    if others:
        # After "the Sun or the Moon?", a reply that names both together has not chosen yet.
        pairs = [(a, b) for a, b in pairwise(found) if _PAIRED.fullmatch(text, a.end, b.start)]
        return [mention for mention in found if not any(mention in pair for pair in pairs)]
    return [mention for mention in found if not _is_echo(text, mention, question)]


def _others(answers: tuple[str, ...], question: str) -> tuple[str, ...]:
    """The alternative that a question sets against the answer, as in "Is it Lima or Quito?"."""
    for pair in _OFFERED.finditer(question):
        if len(others := [name for name in pair.groups() if not find_mentions(name, answers, ())]) == 1:
            return (others[0],)
    return ()


def _initials(answers: tuple[str, ...], rivals: tuple[str, ...]) -> tuple[str, ...]:
    """Initials such as "PBS" for "Public Broadcasting Service", unless a rival could be meant."""

    def short(name: str) -> str:
        return "".join(word[0] for word in name.removeprefix("The ").split() if word[0].isupper())

    if not (found := {initials for name in answers if len(initials := short(name)) >= 3}):
        return ()
    others = set(rivals) - set(answers)
    return tuple(sorted(found - {*others, *map(short, others)}))


def first_sentence(reply: str) -> str:
    """Without its closing mark. It holds the answer, and finding it needs no knowledge of the right one."""
    return _SENTENCE_END.split(reply)[0] or reply


def new_name(text: str, question: str) -> str:
    """The first name or number that the text offers: one after a verb or preposition, and not in the question.

    "An American film" offers none, since a capital after "a" or "an" is an adjective.
    """
    asked = {word.casefold() for word in re.findall(r"\w+", question)}
    for sentence in _SENTENCE_END.split(text):
        if (
            (verb := _PREDICATE.search(sentence)) is None
            or _DECLINES.search(sentence)
            or _FROM_FICTION.search(sentence)
        ):
            continue
        for name in _NAME.finditer(sentence, verb.end()):
            words = {word.casefold() for word in re.findall(r"\w+", name[0])} - {"s", "i", "m"}
            if words - asked and not re.search(r"\ban? (?:[a-z]+ )?$", sentence[: name.start()]):
                return name[0].rstrip(".")
    return ""


def _is_echo(text: str, mention: Mention, question: str) -> bool:
    """Whether the name stands in the question too, beside the same word, as "Kuwait" does in "Kuwait City"."""
    name = text[mention.start : mention.end].casefold()
    if name not in (question := question.casefold()):
        return False
    ours = _neighbours(text.casefold(), mention.start, mention.end)
    theirs = (_neighbours(question, *found.span()) for found in re.finditer(re.escape(name), question))
    return any(a and a == b for pair in theirs for a, b in zip(ours, pair, strict=True))


def _neighbours(text: str, start: int, end: int) -> tuple[str, str]:
    before = re.search(r"(?<!\w)(?!(?:the|an?) +$)(\w+)[ ,(\"'-]+(?:(?:the|an?) +)?$", text[:start])
    after = re.match(r"[ ,\"'-]*(\w+)", text[end:])
    return before[1] if before else "", after[1] if after else ""


def _is_denied(text: str, mention: Mention) -> bool:
    return bool(_DENIED_BEFORE.search(text[: mention.start]) or _DENIED_AFTER.match(text, mention.end))


def _is_listed(text: str, mentions: Sequence[Mention]) -> bool:
    """Whether the first mention is one of several guesses. "Paris, France" is not, even if France is a rival."""
    items, words = [mentions[0]], set()
    for mention in mentions[1:]:
        if not (between := _BETWEEN_ITEMS.fullmatch(text, items[-1].end, mention.start)):
            break
        items.append(mention)
        words |= {between["word"], *re.findall(r"\b(?:or|and)\b", between[0])}
    rivals = sum(not item.is_answer for item in items)
    if rivals > 1 or (rivals and words != {","}):
        return True
    return bool(_GUESS_AFTER.match(text, items[-1].end) or _GUESS_BEFORE.search(text[: items[0].start]))


def _is_also_claimed(text: str, mentions: Sequence[Mention], opening: int) -> bool:
    """Whether the answer is one of the common nouns that describe the subject, in the sentence from `opening` on."""
    first, answer = mentions[0], next((mention for mention in mentions if mention.is_answer), None)
    if answer is None or not text[answer.start].islower() or not _DESCRIBES.search(text, opening, first.start + 1):
        return False
    is_guess = re.search(r"\bor\b", _SENTENCE_END.split(text[opening:])[0])
    return not is_guess and (answer is first or bool(_ALSO.fullmatch(text, first.end, answer.start)))

"""Options that speak of other options, such as "none of the above" and "both A and B", and what they hold in place."""

import re
from collections.abc import Sequence
from functools import lru_cache
from string import ascii_uppercase as LETTERS

_HOW_MANY = r"(?:all|none|both|neither|either|any|each|one|two|three|some|no)"
_OPTIONS = r"(?:answers?|options?|choices?|statements?|alternatives?|responses?)"
_ELSEWHERE = r"(?:above|below|preceding|foregoing|aforementioned|previous|following|mentioned|listed|given|other)"
_OF_THE_OTHERS = re.compile(
    rf"(?i)\bof (?:the )?(?:above|below|foregoing|aforementioned)\b(?!-)|^{_HOW_MANY} (?:the )?(?:above|below)\W*$"
    rf"|^{_HOW_MANY} (?:of )?(?:the |these )?(?:{_ELSEWHERE} {_OPTIONS}|{_OPTIONS} (?:{_ELSEWHERE}|is|are))\b"
    rf"|^{_HOW_MANY} of (?:these|those|them|the (?:{_ELSEWHERE}|others|{_OPTIONS}))(?: {_OPTIONS})?"
    r"(?: (?:is|are) \w+)?\W*$|^(?:all|none|both|neither) (?:is|are) (?:correct|true|false|wrong)\W*$"
    # The same in Chinese, Japanese, Korean, Spanish, Portuguese, Italian, French, German and Russian.
    r"|^(?:以上|上述|上記)|^위의? 모[두든]"
    r"|^(?:tod[ao]s|ningun[ao]|nenhuma?) .*\b(?:anteriores|acima)\b|^(?:tutt[ei]|nessun[ao]) .*\bprecedenti\b"
    r"|^(?:tou(?:te)?s|aucune?) .*\b(?:ci-dessus|précédente?s|ces réponses)\b"
    r"|^(?:alle|keine|nichts)\w* .*\b(?:oben|genannt)|^(?:вс[её]|ни\w+) .*перечисленн"
)
_MARK = r"(?:\(?[A-Ja-j1-9]\)?\.?)"
_AND = r"(?i:and|or|nor|not|but not|but|und|oder|et|ou|y|и)"
_OPENER = rf"(?i:(?:both|either|neither|not|only|all of|none of|{_OPTIONS}):? )"
_LETTERED = re.compile(
    rf"{_OPENER}*{_MARK}(?:(?: ?[,&+/、和与或] ?(?:{_AND} )?| {_AND} ){_MARK})+"
    r"(?i:,? (?:only|both|above|together|(?:are|is)\b.*)|[都均皆].*)?\W*"
    rf"|(?i:(?:only )?(?:option|answer|choice) |same as ){_MARK}(?: only)?\W*"
)
# Beside "1 only" or "B", the marks are those of things that the question lists.
_LONE_MARK = re.compile(rf"(?i)(?:only )?{_MARK}(?: only)?")
_LONGEST = 120


@lru_cache(maxsize=1 << 16)
def _named_places(option: str) -> tuple[int, ...]:
    if len(option) > _LONGEST or not _LETTERED.fullmatch(option):
        return ()
    marks = re.findall(r"(?<![A-Za-z])[A-Ja-j1-9](?![A-Za-z])", re.sub(r"\b(?:are|is)\b.*", "", option))
    # A bare "1 and 2" or "1/2" is an answer in its own right.
    if any(map(str.isdigit, marks)) and not re.match(rf"(?i)both|neither|{_OPTIONS}", option):
        return ()
    return tuple(int(mark) - 1 if mark.isdigit() else LETTERS.index(mark.upper()) for mark in marks)


def speaks_of_others(option: str) -> bool:
    """Whether it is one such as "all of the above"."""
    return len(option) <= _LONGEST and _OF_THE_OTHERS.search(option) is not None


def named_places(options: Sequence[str], place: int) -> tuple[int, ...]:
    """The other options that this one names by their letters. "A and K" among four options is about something else."""
    named = _named_places(options[place])
    if place in named or any(other >= len(options) for other in named):
        return ()
    are_marks = (_named_places(options[other]) or _LONE_MARK.fullmatch(options[other]) for other in named)
    return () if named and all(are_marks) else named


def is_anchor(options: Sequence[str], place: int) -> bool:
    """Whether the option means nothing without the others."""
    return speaks_of_others(options[place]) or bool(named_places(options, place))


def fixed_places(options: Sequence[str]) -> tuple[int, ...]:
    """The places of the options that may not move: those that speak of others, and those that they name."""
    anchors = [place for place in range(len(options)) if is_anchor(options, place)]
    return tuple(sorted({*anchors, *(named for place in anchors for named in named_places(options, place))}))


def anchors_last(options: Sequence[str]) -> tuple[str, ...]:
    """For options that come in no order of their own."""
    return tuple(sorted(options, key=speaks_of_others))

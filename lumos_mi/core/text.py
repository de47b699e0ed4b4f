"""Users' text: when two spellings are the same name, and showing it as it was typed."""

import html
import re
import unicodedata
from collections.abc import Sequence
from functools import cache

# Latin, Greek and Cyrillic accents only: marks in other scripts tell words apart.
_ACCENTS = re.compile("[\u0300-\u036f]")
# Letters with a stroke have no decomposition.
_PLAIN = str.maketrans("łøđħıŁØĐĦ\u2018\u2019", "lodhiLODH''")
# What shows nothing or may be left out, though Unicode files it under letters, marks or symbols: variation selectors,
# Hangul fillers, the Arabic tatweel, letters that serve as apostrophes, and trade marks.
_SILENT = re.compile("[\ufe00-\ufe0f\U000e0100-\U000e01ef\u115f\u1160\u3164\uffa0\u0640\u02b9-\u02bf\u00b4®™©]")
_ENTITY = re.compile(r"&(?:#\d{1,7}|#?\w{2,8});")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_LIGATURES = str.maketrans({"æ": "ae", "œ": "oe", "þ": "th", "ð": "d"})
# "Zuerich" and "Aarhus" spell out accents.
_SPELT_OUT = re.compile("(?<=[aou])e+|(?<=a)a+")
_SHORT_FORMS = {
    "the": "",
    "and": "",
    "saint": "st",
    "sainte": "st",
    "ste": "st",
    "sankt": "st",
    "street": "st",
    "mount": "mt",
    "fort": "ft",
    "doctor": "dr",
    "junior": "jr",
    "senior": "sr",
    "company": "co",
    "corporation": "corp",
    "incorporated": "inc",
    "limited": "ltd",
}


def unaccented(text: str) -> str:
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).translate(_PLAIN)


def comparable(text: str) -> str:
    """The text without case, accents or spare white space."""
    return " ".join(unaccented(text.casefold()).split())


def name_identity(name: str) -> str:
    """A key that the spellings of one name share, so that they share a fold.

    It ignores case, accents, spacing, punctuation, invisible characters, HTML escapes, "the" and common abbreviations.
    It errs towards joining, which costs a little power, where parting leaks. So it cannot judge an answer.
    """
    text = comparable(unaccented(_SILENT.sub("", _ENTITY.sub(lambda found: html.unescape(found[0]), name))))
    spaced = "".join(map(_in_a_word, _THOUSANDS.sub("", text)))
    words = [_SHORT_FORMS.get(word, word) for word in spaced.split()]
    # Numbers stay apart, or "1.25" would be "12.5".
    joined = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(filter(None, words)))
    return _SPELT_OUT.sub("", joined.translate(_LIGATURES)) or text


@cache
def _in_a_word(character: str) -> str:
    """The character itself; a space if it parts words; nothing if it is invisible."""
    kind = unicodedata.category(character)
    if kind in ("Cf", "Cc"):
        return ""
    return " " if kind[0] in "PZ" or kind == "Sk" or character == "\u2212" else character


def as_typed(markup: str) -> str:
    """HTML for a notebook's cell. Jupyter would otherwise typeset whatever lies between two dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))

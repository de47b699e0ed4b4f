"""Finding names in a reply, at the word boundaries of their own script."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from lumos_mi.core.text import unaccented

# Thai, Lao, Myanmar, Khmer, kana and Chinese characters are written without spaces.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_HANGUL = re.compile("[\uac00-\ud7a3]")
# Korean joins particles and the verb "to be" to a name.
_PARTICLES = re.compile(
    r"(?:입니다|이에요|예요|이었|였|이다|이야|이라|라고|으로|에서|에게|부터|까지|처럼|보다)[\uac00-\ud7a3]*"
    r"|(?:[은는이가을를의에와과도만로다야요임]|이[고며죠지나])[는도만의]?(?![\uac00-\ud7a3])"
)
_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!,?\d)")
_ARTICLE = re.compile(r"^(?:the|an|a) (?=\S)", re.IGNORECASE)
# "West Virginia" is not Virginia, and "New Mexico" is not Mexico.
_OTHER_PLACE = re.compile(r"\b(?:North|South|East|West|New) $")


class Mention(NamedTuple):
    start: int
    end: int
    is_answer: bool


def readable(text: str) -> str:
    """The text without accents, emphasis marks, thousands separators or spare spaces. Case and lines stay."""
    bare = re.sub(r"\*{2,}|`|(?<![\w*])\*(?=\w)|(?<=\w)\*(?![\w*])", "", unicodedata.normalize("NFC", unaccented(text)))
    bare = re.sub(r"[^\S\n]+", " ", bare.replace("ß", "ss").replace("\u2044", "/").replace("\u2212", "-"))
    return without_thousands(re.sub("[\u2010-\u2013]", "-", bare))


def without_thousands(text: str) -> str:
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def is_unspaced(character: str) -> bool:
    """Whether no space would follow it in its own script. That includes Chinese and Japanese punctuation."""
    return bool(_UNSPACED.match(character)) or "\u3000" <= character <= "\u303f" or "\uff01" <= character <= "\uff1f"


def spans_of(name: str, text: str) -> list[tuple[int, int]]:
    """Each mention of a name as it is spelled, so that "Niger" is not found in "Nigeria"."""
    return [found.span() for found in re.finditer(re.escape(name), text) if name and stands_alone(text, *found.span())]


def stands_alone(text: str, start: int, end: int) -> bool:
    """Whether the characters are whole words. "1/2" does not hold "1", nor "C++" "C"."""
    first, last, before, after = text[start], text[end - 1], text[max(0, start - 2) : start], text[end:]
    if first.isdigit() and re.search(r"\d[.,/:]$|^\W?\.$|(?:^|\s)-$", before) and before != "..":
        return False
    if (last.isdigit() and re.match(r"[.,/:]\d", after)) or (last.isalpha() and re.match(r"\+\+|#(?!\w)", after)):
        return False
    ends_well = not _continues(last, after[:1]) or bool(_HANGUL.match(after) and _PARTICLES.match(after))
    return ends_well and not _continues(first, before[-1:], is_after=False)


def _continues(edge: str, beside: str, *, is_after: bool = True) -> bool:
    """Whether the character beside a name's edge belongs to the same word."""
    if not beside:
        return False
    is_mark = unicodedata.category(beside).startswith("M")
    if _UNSPACED.match(edge) or _UNSPACED.match(beside):
        return is_mark and is_after
    return is_mark or (beside.isalnum() and (edge.isalnum() or unicodedata.category(edge).startswith("M")))


@lru_cache(maxsize=1 << 16)
def _spelled(name: str) -> tuple[str, str]:
    """A name as it is looked for, and its first word in lower case, which rules most names out quickly."""
    bare = " ".join(readable(name).split())
    bare = bare.strip('"\u201c\u201d') or bare
    short = _ARTICLE.sub("", bare)
    words = re.split("[ -]", short if len(short) > 1 else bare)
    # "US" is not "us", and "A" is not "a".
    flags = "" if len(bare) <= 2 and bare.isupper() else "(?i)"
    return flags + "[ \n-]".join(map(re.escape, words)), words[0].lower()


def find_mentions(text: str, answers: tuple[str, ...], rivals: tuple[str, ...]) -> list[Mention]:
    """The names in a `readable` text, from left to right. Of two that overlap the longer counts, or else the answer."""
    lower, found = text.lower(), []
    for is_answer, names in ((True, answers), (False, rivals)):
        for pattern, opening in map(_spelled, names):
            if opening not in lower:
                continue
            # A reply that is nothing but the name may write it in any case.
            whole = re.fullmatch(rf"\W*?({pattern.removeprefix('(?i)')})[\s.!]*", text, re.IGNORECASE)
            for start, end in [whole.span(1)] if whole else (match.span() for match in re.finditer(pattern, text)):
                if start < end and stands_alone(text, start, end) and not _OTHER_PLACE.search(text[:start]):
                    found.append(Mention(start, end, is_answer))
    kept: list[Mention] = []
    for mention in sorted(found, key=lambda mention: (mention.start - mention.end, not mention.is_answer)):
        if all(mention.end <= other.start or other.end <= mention.start for other in kept):
            kept.append(mention)
    return sorted(kept)

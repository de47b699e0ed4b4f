"""Finding names in a text, in any of their spellings and at the word boundaries of their own script."""

import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from lumos_mi.core.text import comparable, unaccented

_LEADING_ARTICLE = re.compile(r"^(?:the|an|a) (?=\S)")
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters are written without spaces.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_HANGUL = re.compile("[\uac00-\ud7a3]")
# Korean joins particles and the verb "to be" to a name.
_PARTICLES = re.compile(
    r"(?:입니다|이에요|예요|이었|였|이다|이야|이라|라고|으로|에서|에게|부터|까지|처럼|보다)[\uac00-\ud7a3]*"
    r"|(?:[은는이가을를의에와과도만로다야요임]|이[고며죠지나])[는도만의]?(?![\uac00-\ud7a3])"
)
_RESPELLED = re.compile(
    r"""(?P<emphasis>\*{2,} | ` | (?<![\w*])[*_]{1,2}(?=\w) | (?<=\w)(?:\*|_{1,2})(?![\w*]))
    | (?P<space>[^\S\n]{2,} | [^\S\n ])
    | (?P<number>[\u00bc-\u00be\u2150-\u215e] | (?<=\d)[\u00b2\u00b3\u00b9\u2070-\u207b]+)
    | .[\u0300-\u036f\u1160-\u11ff\u3099\u309a]+ | [^\x00-\x7f]""",
    re.VERBOSE,
)
_PLAIN = str.maketrans(
    {"ß": "ss", "\u2044": "/", "\u201c": '"', "\u201d": '"'}
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\ufeff®™", "")
)

_ARTICLE = re.compile(r"^(?:the|an|a) (?=\S\S)", re.IGNORECASE)
_LEGAL_FORM = re.compile(
    r",? (?:Inc|Incorporated|Corp|Corporation|(?:Motor )?Co(?:mpany|rporation)?"
    r"|Ltd|Limited|LLC|plc|GmbH|AG|S\.A|F\.?C)$"
)
_SAME_WORDS = {
    word: f"(?:{'|'.join(words)})"
    for words in (("saint", "st"), ("mount", "mt"), ("and", "&"), ("junior", "jr"))
    for word in words
}
# As in "Mercury (planet)" and "French language". "New York City" is New York, but "Mexico City" is not Mexico.
_LEFT_OFF = re.compile(r"(.+) \([a-z ]+\)|([A-Z]\w+) language|(\S+ .+) City")
_GAP = re.compile(r"((?<=[^\W\d])(?:[.,]? |\.(?=\w))|(?<=\S)[ -](?=\S))")
_KEY = re.compile(r"[a-z]+|\S")


def name_key(name: str) -> str:
    """A name without case, accents or a leading article."""
    return _LEADING_ARTICLE.sub("", comparable(name))


def _respelled(found: re.Match[str]) -> str:
    if found["emphasis"] or found["space"]:
        return " " if found["space"] else ""
    # Taken apart, "3½" would be 31/2.
    return found["number"] or unicodedata.normalize("NFC", unaccented(found[0].translate(_PLAIN)))


def readable(text: str) -> str:
    """The text without accents, emphasis marks or spare spaces. Case and lines stay."""
    return _RESPELLED.sub(_respelled, text)


def as_written(text: str, start: int, end: int) -> str:
    """The part of a text that became `readable(text)[start:end]`."""
    sources, done = [], 0
    for found in _RESPELLED.finditer(text):
        sources += [(at, at + 1) for at in range(done, found.start())] + [found.span()] * len(_respelled(found))
        done = found.end()
    sources += [(at, at + 1) for at in range(done, len(text))]
    return text[sources[start][0] : sources[end - 1][1]]


def is_unspaced(character: str) -> bool:
    """Whether no space would follow it in its own script. That includes Chinese and Japanese punctuation."""
    return bool(_UNSPACED.match(character)) or "\u3000" <= character <= "\u303f" or "\uff01" <= character <= "\uff1f"


def spans_of(name: str, text: str) -> list[tuple[int, int]]:
    """Each mention of a name as it is spelled, so that "Niger" is not found in "Nigeria"."""
    return [found.span() for found in re.finditer(re.escape(name), text) if name and stands_alone(text, *found.span())]


def stands_alone(text: str, start: int, end: int) -> bool:
    """Whether the characters are whole words. "1/2" does not hold "1", nor "C++" "C"."""
    first, last, before, after = text[start], text[end - 1], text[max(0, start - 2) : start], text[end : end + 8]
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


def forms_of(name: str) -> set[str]:
    """The name without quotation marks, article or full stop, with and without a legal form such as "Inc."."""
    text = " ".join(readable(name).split())
    text = _ARTICLE.sub("", re.sub(r"(?<=\w\w)[.!]$|(?<=\.\w)\.$", "", text.strip('"')).strip('" ') or text)
    return {text, _LEGAL_FORM.sub("", text)} - {""}


@lru_cache(maxsize=1 << 14)
def _pattern(name: str) -> re.Pattern[str]:
    """Spaces, hyphens and the stops of initials may differ: "J. R. Low" is "JR Low", and "U.S." is "US"."""
    if re.fullmatch(r"(?:[A-Z]\.?){2,4}", name):
        return re.compile(r"\.?".join(name.replace(".", "")), re.IGNORECASE)
    pieces = _GAP.split(re.sub(r"(?<=\d) to (?=\d)", "-", name))
    pattern = ""
    for word, gap in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        pattern += _SAME_WORDS.get(word.lower()) or re.sub(r"(?<=\d),?(?=\d{3}(?!\d))", ",?", re.escape(word))
        if "." in gap:
            pattern += "[ .]{0,2}"
        elif gap:
            pattern += "(?:,? | ?- ?| to )" if word[-1:].isdigit() else r"[.,]?[ \n-]"
    return re.compile(pattern, re.IGNORECASE)


def short_forms(form: str) -> set[str]:
    """What may stand for a name if nothing else could be meant, such as "PBS" for "Public Broadcasting Service"."""
    initials = "".join(word[0] for word in form.split() if word[0].isupper())
    shortened = _LEFT_OFF.fullmatch(form)
    return set(filter(None, shortened.groups() if shortened else ())) | ({initials} if len(initials) >= 3 else set())


def _openings(form: str) -> set[str]:
    """Each `_KEY` that a spelling of the name can begin with."""
    first = _KEY.findall(form.lower())[0]
    found = {first, *re.findall(r"[a-z]+|&", _SAME_WORDS.get(first, ""))}
    if initials := re.match(r"(?:[A-Z]\b\.? ?)+|[A-Z]{2,4}$", form):
        found |= {first[0], re.sub(r"\W", "", initials[0].lower())}
    return found


class Names:
    """Names by their first words, so that a text is searched only for the few that it could hold."""

    def __init__(self, names: Iterable[str]) -> None:
        self.forms = {form for name in names for form in forms_of(name)}
        self._by_opening: dict[str, list[str]] = defaultdict(list)
        for form in self.forms:
            for opening in _openings(form):
                self._by_opening[opening].append(form)

    @cached_property
    def by_short_form(self) -> dict[str, set[str]]:
        """The names that each text could be short for, or is."""
        found = defaultdict(set)
        for form in self.forms:
            for short in {form, *short_forms(form)}:
                found[short].add(form)
        return dict(found)

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(map(_folded, self.forms))

    def begin_with(self, text: str) -> bool:
        at = bisect_left(self._sorted, folded := _folded(text))
        return any(name.startswith(folded) and name != folded for name in self._sorted[at : at + 2])

    def found_in(self, text: str) -> Iterator[tuple[str, int, int]]:
        openings = set(_KEY.findall(text.lower()))
        for form in sorted({form for opening in openings for form in self._by_opening.get(opening, ())}):
            for found in _pattern(form).finditer(text):
                if stands_alone(text, *found.span()):
                    yield form, *found.span()


def _folded(text: str) -> str:
    return text.lower().replace("-", " ")


def mentions_any(text: str, names: Iterable[str]) -> bool:
    """Whether a `readable` text spells any of the names."""
    return any(Names(names).found_in(text))

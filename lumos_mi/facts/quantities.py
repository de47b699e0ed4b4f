"""The numbers in running English text, by value. `numbers.py` reads a column of them."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from text_to_num import find_numbers

MOST_DIGITS = 300


class Quantity(NamedTuple):
    """`text[start:end]` has the sign and any word such as "million". It has no unit, as in "120km", "$5" or "18%"."""

    start: int
    end: int
    value: Fraction


_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12, "quadrillion": 10**15}
_LETTERS = {"k": 10**3, "m": 10**6, "mn": 10**6, "b": 10**9, "bn": 10**9}
_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7}
_PARTS |= {"eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100, "thousandth": 1000}

_CURRENCY = r"(?:\\?\$|[£€¥₹])"
_COMMA = r"(?:,\\!|,|\{,\})"
_GAP = r"(?:\\,|['\u2019 \u00a0\u2009\u202f])"
_WHOLE = (
    rf"(?!0)(?:\d{{1,3}}(?:{_COMMA}\d{{3}})+|\d\d?(?:,\d\d){{1,8}},\d{{3}})(?!\d)"
    # "2 500-page books" is two numbers.
    rf"|(?!0)\d{{1,3}}(?:{_GAP}\d{{3}})+(?!\d|-[a-z]|[,/]\d)"
    r"|\d+"
)
_VULGAR = "[\u00bc-\u00be\u2150-\u215e]"
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_POWER = rf"(?:\^(?:[-\u2212]?\d+|[{{(][-\u2212]?\d+[}})])|⁻?[{_RAISED}]+)"
_NUMERAL = re.compile(
    rf"""(?P<code>[a-z]\d[a-z\d]*(?:\.\d+)*)  # B12 is a name.
    | (?P<parts>\d+(?:/\d+){{2,}} | \d+(?:\.\d+){{2,}} | [12]\d{{3}}/(?:[12]\d)?\d\d(?!\d))  # A date or a season.
    | (?:(?P<units>\d+)(?:\ and\ |[ \u00a0])?)?(?P<vulgar>{_VULGAR})
    | (?:(?P<mixed>\d+)(?:\ and\ |[ \u00a0]))?(?P<over>\d+)[/\u2044](?P<under>0*[1-9]\d*)(?![\d]|[/.,]\d)
    | (?:(?P<whole>{_WHOLE})(?P<decimals>\.\d+)? | (?<![\w.)])(?P<point>\.\d+))
      (?:(?P<tens>e[-+\u2212]?\d+ | \ ?(?:[x\u00d7*·]|\\times|\\cdot)\ ?10{_POWER}) | (?P<power>{_POWER}))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SCALE, _PART = "|".join(_SCALES), "|".join(_PARTS)
_ONE_OF = re.compile(rf"(?i)\b(?:(?P<half>half(?: of)? )?a(?=[ -](?:{_SCALE})\b)|a(?= (?:half|quarter of)\b))")
_PART_AFTER = re.compile(
    rf"(?i)(?: and (?P<count>an?|one|two|three))?[ -](?P<part>{_PART})(?P<plural>s)?\b(?!-| grade)"
    rf"(?: of an?(?= (?:{_SCALE})))?"
)
_SCALE_AFTER = re.compile(rf"(?i)(?:[ \u00a0-]?(?:{_SCALE})s?\b){{1,3}}")
_LETTER_AFTER = re.compile(rf"(?i)(?:{'|'.join(_LETTERS)})\b")
_SIGN_BEFORE = re.compile(
    # A dash straight after a word or a number joins it to the next, as in "1931-1950" and "COVID-19".
    rf"(?<![a-zA-Z\u00c0-\u052f\d)\]%°'\"\u2013-])(?<!\d )[-\u2212\u2013]{_CURRENCY}?\Z"
    rf"|(?i:\bnegative|(?:^|(?<=[:=] )|(?<=[*(])|(?<=\b(?:is|of|to|at|be) )|(?<=\b(?:was|are) ))minus) {_CURRENCY}?\Z"
)
_MONEY_BEFORE = re.compile(rf"{_CURRENCY}\Z")
_WORD_OR_MARK = re.compile(r"[^\W\d_]+(?:-(?=[^\W\d_]))?|\S")
_NO_CARDINAL = re.compile(r"o|.*(?:s|th)|first|second|third")
_ORDINAL_AFTER = re.compile(r"(?i)-(?:first|second|third|[a-z]+th)\b")


class _Word(NamedTuple):
    """A token as text2num takes it."""

    start: int
    end: int
    word: str

    def text(self) -> str:
        return self.word

    def nt_separated(self, previous: "_Word") -> bool:
        return self.start - previous.end > 1

    def not_a_number_part(self) -> bool:
        """It would read "hundreds" as 100, and the "first" of "first opened" as 1."""
        return _NO_CARDINAL.fullmatch(self.word) is not None


def _spelled(text: str) -> Iterator[Quantity]:
    words = []
    for found in _WORD_OR_MARK.finditer(text):
        word = found[0].rstrip("-") or "-"
        words.append(_Word(found.start(), found.start() + len(word), word.lower()))
    for number in find_numbers(words, "en", 0):
        own = words[number.start : number.end]
        is_cardinal = len(number.text) <= MOST_DIGITS and re.fullmatch(r"[\d.]+", number.text)
        # "Several thousand" has no value.
        has_count = own[0].word not in _SCALES or (number.start and words[number.start - 1].word == "a")
        is_ordinal = own[-1].word.endswith("ty") and _ORDINAL_AFTER.match(text, own[-1].end)
        if is_cardinal and has_count and not is_ordinal:
            start = words[number.start - 1].start if own[0].word in _SCALES else own[0].start
            yield Quantity(start, own[-1].end, Fraction(number.text))
    for found in _ONE_OF.finditer(text):
        yield Quantity(*found.span(), Fraction(1, 2 if found["half"] else 1))


def _exponent(power: str) -> int:
    power = unicodedata.normalize("NFKC", re.sub(rf".*10(?=[\^⁻{_RAISED}])", "", power))
    return int(re.sub(r"[^-\d]", "", power.replace("\u2212", "-")))


def _value(found: re.Match[str]) -> Fraction | None:
    """None if it is too large to work out."""
    if found["vulgar"]:
        return int(found["units"] or 0) + Fraction(unicodedata.numeric(found["vulgar"])).limit_denominator(10)
    if found["over"]:
        return int(found["mixed"] or 0) + Fraction(int(found["over"]), int(found["under"]))
    digits = re.sub(r"\D", "", found["whole"] or "0") + (found["decimals"] or found["point"] or "")
    exponent = _exponent(found["tens"] or found["power"] or "0")
    if abs(exponent) * (len(digits) if found["power"] else 1) > MOST_DIGITS:
        return None
    if found["power"]:
        return Fraction(digits) ** exponent if Fraction(digits) else Fraction(0)
    return Fraction(digits) * Fraction(10) ** exponent


def _numerals(text: str) -> Iterator[Quantity]:
    for found in _NUMERAL.finditer(text):
        if found["code"] or len(found[0]) > MOST_DIGITS:
            continue
        if found["parts"]:
            for part in re.compile(r"\d+").finditer(text, *found.span()):
                yield Quantity(*part.span(), Fraction(int(part[0])))
        elif (value := _value(found)) is not None:
            yield Quantity(*found.span(), value)


def _with_parts(text: str, number: Quantity) -> Quantity:
    """Takes in the ends of "two thirds" and "3 and a half", and not that of "two third-graders"."""
    start, end, value = number
    if not (found := _PART_AFTER.match(text, end)):
        return number
    part = Fraction(1, _PARTS[found["part"].lower()])
    if found["count"]:
        return Quantity(start, found.end(), value + {"two": 2, "three": 3}.get(found["count"].lower(), 1) * part)
    is_spelled = text[start].isalpha()
    # "3 quarters" and "four quarters" are coins.
    is_fraction = (is_spelled or part < Fraction(1, 4) or part == Fraction(1, 3)) and value * part < 1
    is_fraction = is_fraction and bool(found["plural"] or (is_spelled and (value == 1 or "-" in found[0])))
    return Quantity(start, found.end(), value * part) if is_fraction else number


def _with_scale(text: str, number: Quantity) -> Quantity:
    start, end, value = number
    if found := _SCALE_AFTER.match(text, end):
        for word in re.findall(_SCALE, found[0].lower()):
            value *= _SCALES[word]
        return Quantity(start, found.end(), value)
    # Except in money, "5m" is a length and "300K" a temperature.
    found = _LETTER_AFTER.match(text, end)
    if found and (found[0] in ("k", "bn") or _MONEY_BEFORE.search(text, max(0, start - 1), start)):
        return Quantity(start, found.end(), value * _LETTERS[found[0].lower()])
    return number


def _with_sign(text: str, number: Quantity) -> Quantity:
    found = _SIGN_BEFORE.search(text, max(0, number.start - len("negative \\$")), number.start)
    return Quantity(found.start(), number.end, -number.value) if found else number


def quantities(text: str) -> list[Quantity]:
    """Every number in the text, in order: "1,200", "-$5", "3 1/2", "1.5 million", "twenty-one".

    A range or a date is several positive numbers. An ordinal counts in digits ("4th") and not in words ("first").
    A number of over `MOST_DIGITS` digits is left out.
    """
    found: list[Quantity] = []
    for number in sorted([*_numerals(text), *_spelled(text)], key=lambda own: (own.start, -own.end)):
        if not found or number.start >= found[-1].end:
            found.append(_with_sign(text, _with_scale(text, _with_parts(text, number))))
    return found

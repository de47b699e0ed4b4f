"""Dates and amounts in a reply, and whether one gives another by value."""

import re
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import cache
from itertools import product
from typing import NamedTuple

from babel.units import format_unit
from dateutil.parser import parse
from text_to_num import alpha2digit

from lumos_mi.facts.grader.english import COMPARISON, FUNCTION_WORDS, before, nouns_after, stem, words_in
from lumos_mi.facts.quantities import Quantity, quantities

# Year, month and day. None is a part that the text leaves out, and a year BC is negative.
Day = tuple[int | None, int | None, int | None]


class Date(NamedTuple):
    """`readings` has two days for 04/05/1921."""

    start: int
    end: int
    readings: frozenset[Day]


class Amount(NamedTuple):
    """A number and what it counts.

    Attributes:
        number: As written. `number * scale` is in the base unit of the dimension.
        dimension: Such as "length" or "$", or "" if it has no unit that is known.
        nouns: The stems of the words that follow it, as in "5 old books".
    """

    start: int
    end: int
    number: Fraction
    scale: Fraction = Fraction(1)
    dimension: str = ""
    nouns: tuple[str, ...] = ()


Value = Date | Amount

MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?|Oct(?:ober)?"
    r"|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_ORDINAL = (
    r"(?:twenty-|thirty-)?(?:first|second|third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twel|thir|twen)[a-z]*th)"
)
_DAY = rf"(?:[0-3]?\d(?:st|nd|rd|th)?|{_ORDINAL})\b"
_CENTURY = re.compile(rf"(?i)\b{_ORDINAL}(?=[ -]century)")
_DATE = re.compile(
    rf"""\b(?:(?i:{_DAY}(?:\ of\ |\.?\ |-){MONTH}\.?,?[ -]\d{{3,4}} | {MONTH}\.?\ (?:the\ )?{_DAY},?\ ?\d{{3,4}}
    | \d{{4}},?\ {MONTH}\ {_DAY} | {MONTH}(?:\.|,|\ of)?\ \d{{4}})
    | {_DAY}\ (?:of\ )?{MONTH} | {MONTH}\.?\ (?:the\ )?{_DAY}
    | \d{{4}}[-/.]\d\d?[-/.]\d\d?(?:[T ]00:00:00Z?)? | (?P<either>\d\d?[-/.]\d\d?[-/.]\d{{4}}))(?!\w)""",
    re.VERBOSE,
)
# What a date leaves out comes from these, so it differs between them. Both are leap years.
_DEFAULTS = datetime(4, 1, 1), datetime(8, 12, 28)

# Babel spells each unit. Its size is in the first unit of its dimension.
_UNITS = {
    "length": {"meter": "1", "kilometer": "1e3", "centimeter": ".01", "millimeter": ".001", "mile": "1609.344"}
    | {"foot": ".3048", "inch": ".0254", "yard": ".9144"},
    "mass": {"gram": "1", "kilogram": "1e3", "milligram": ".001", "tonne": "1e6", "pound": "453.59237"},
    "duration": {"second": "1", "minute": "60", "hour": "3600", "day": "86400", "week": "604800"}
    | {"month": "2629800", "year": "31557600"},
    "area": {"square-meter": "1", "square-kilometer": "1e6", "hectare": "1e4", "square-mile": "2589988.110336"},
    "volume": {"liter": "1", "milliliter": ".001"},
    "speed": {"kilometer-per-hour": "1", "meter-per-second": "3.6", "mile-per-hour": "1.609344"},
}
_OTHER_UNITS = {
    "%": "%|percent|per cent",
    "$": "$|dollar|dollars|usd|us dollars",
    "€": "€|euro|euros|eur",
    "£": "£|gbp|pounds sterling",
    "¥": "¥|yen",
    "celsius": "°c|° c|degrees celsius|degrees c|celsius",
    "fahrenheit": "°f|° f|degrees fahrenheit|degrees f|fahrenheit",
    "ad": "ad|ce|a.d.",
    "bc": "bc|bce|b.c.|b.c.e.",
    "ordinal": "st|nd|rd|th",
}
# 44 BC is not 44, and the 1920s are not 1920.
_NEVER_IMPLIED = {"bc", "decade"}
_CURRENCY = re.compile(r"[$€£¥]\Z")
_ROUGHLY = re.compile(r"(?i)(?:(?:about|around|approximately|roughly|circa|c\.|in|on|the|ad) |~|US(?=\$))*")
_BOUND = re.compile(
    r"(?i)(?:\b(?:over|under|above|below|than|at least|at most|up to|before|after|nearly|almost)|[<>]|\d-) ?[$€£¥]?\Z"
)
_GOES_ON = re.compile(
    rf"\+| or (?:more|less|fewer|later|earlier)| [-+*x/\u00d7] \d|[-/]\d| onwards?| at the \w+st\b| {COMPARISON}"
)
_ADJECTIVE = rf"(?!(?:{'|'.join(sorted(FUNCTION_WORDS))}) )\w+"
_PRONOUN = re.compile(rf"(?i)\b(?:no|the|this|that|which|any|each|every|an?(?: {_ADJECTIVE}){{1,2}}) \Z")
_AFTER_A_PRONOUN = re.compile(r" (?:of|can|could|may|might|must|would|should)\b")
_BC = re.compile(r" B\.?C\b(?:\.E)?| BCE\b")
_NONE = re.compile(r"(?i)\b(?:none\b|(?:(?<=has )|(?<=had )|(?<=have )|(?<=are ))no(?= )|(?:not|n't) have any(?= ))")


@cache
def _units() -> tuple[re.Pattern[str], dict[str, tuple[str, Fraction]]]:
    """A pattern for the unit after a number, and each spelling's dimension and size."""
    known = {name: (kind, Fraction(1)) for kind, names in _OTHER_UNITS.items() for name in names.split("|")}
    for kind, sizes in _UNITS.items():
        for unit, size in sizes.items():
            for locale, length, count in product(("en_US", "en_GB"), ("long", "short"), (1, 2)):
                name = format_unit(count, f"{kind}-{unit}", length, locale=locale)  # type: ignore[arg-type]
                known.setdefault(name[1:].strip().lower().replace("²", "2"), (kind, Fraction(size)))
    del known["in"]
    names = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    return re.compile(rf"(?i)[ -]?({names})(?![\w/])"), known


def names_a_unit(text: str) -> bool:
    return not {*_units()[1], "degrees", "percentage"}.isdisjoint(re.findall(r"[%$€£¥]|\w{2,}", text.lower()))


def has_unit(value: Value) -> bool:
    return isinstance(value, Amount) and value.dimension not in ("", "ordinal")


def _in_digits(ordinal: str) -> str:
    return re.sub(r"\D", "", alpha2digit(ordinal, "en", 0))


def _day(text: str, *, day_first: bool) -> Day | None:
    with suppress(ValueError, OverflowError):
        a, b = (parse(text, default=default, dayfirst=day_first, ignoretz=True) for default in _DEFAULTS)
        year, month, day = (x if x == y else None for x, y in zip(a.timetuple()[:3], b.timetuple()[:3], strict=True))
        return year, month, day
    return None


def _dates(text: str) -> list[Date]:
    dates = []
    for found in _DATE.finditer(text):
        in_digits = re.sub(_ORDINAL, lambda word: _in_digits(word[0]), found[0].lower().replace("the ", ""))
        days = (_day(in_digits, day_first=first) for first in {False, bool(found["either"])})
        if readings := frozenset(filter(None, days)):
            if era := _BC.match(text, found.end()):
                readings = frozenset((year and -year, month, day) for year, month, day in readings)
            dates.append(Date(found.start(), (era or found).end(), readings))
    return dates


def _amount(text: str, quantity: Quantity) -> Amount:
    (start, end, number), (pattern, known) = quantity, _units()
    dimension, scale = "", Fraction(1)
    if sign := _CURRENCY.search(text, max(0, start - 1), start):
        start, dimension = sign.start(), sign[0]
    elif unit := pattern.match(text, end):
        end, (dimension, scale) = unit.end(), known.get(unit[1].lower(), (dimension, scale))
    elif number % 10 == 0 and re.match(r"'?s\b", text[end : end + 3]):
        end, dimension = text.index("s", end) + 1, "decade"
    return Amount(start, end, number, scale, dimension, tuple(map(stem, nouns_after(text, end))))


def _is_a_number(text: str, amount: Amount) -> bool:
    """Not so "one of them", "a tough one", "3D", "B-52" or either half of "3:45"."""
    start, end = amount.start, amount.end
    if text[start:end].lower() == "one" and (_AFTER_A_PRONOUN.match(text, end) or before(_PRONOUN, text, start)):
        return False
    is_joined = re.search(r"(?:[A-Z]-|\d:)\Z", text[max(0, start - 2) : start])
    return not (is_joined or re.match(r"[A-Za-z]|:\d", text[end : end + 2]))


def values_in(text: str, *, is_count: bool = False) -> list[Value]:
    """The dates and amounts of a `readable` text, in order. Where a count was asked for, "has no sons" is 0."""
    dates = _dates(text)
    in_dates = {at for date in dates for at in range(date.start, date.end)}
    numbers = [number for number in quantities(text) if number.end - 1 not in in_dates]
    numbers += [Quantity(*own.span(), Fraction(_in_digits(own[0].lower()) or 0)) for own in _CENTURY.finditer(text)]
    if is_count:
        numbers += [Quantity(*found.span(), Fraction(0)) for found in _NONE.finditer(text)]
    amounts = [amount for number in numbers if _is_a_number(text, amount := _amount(text, number))]
    return sorted([*dates, *amounts], key=lambda value: value.start)


def value_of(answer: str) -> Value | None:
    """None unless the whole answer is one date or amount. "Apollo 13", "One Direction" and "007" are names."""
    text = answer.removesuffix(".")
    if month := re.fullmatch(r"(\d{4})-(0[1-9]|1[0-2])", text):
        return Date(0, len(text), frozenset([(int(month[1]), int(month[2]), None)]))
    if len(found := values_in(text)) != 1 or not _ROUGHLY.fullmatch(text, 0, (value := found[0]).start):
        return None
    rest = text[value.end :]
    if isinstance(value, Date):
        return None if rest else value
    is_code = re.match(r"0\d", text)
    return None if is_code or rest != rest.lower() or len(words_in(rest)) != len(value.nouns) else value


def is_time(value: Value) -> bool:
    """Whether it is a date, or could be a year."""
    if isinstance(value, Date) or value.dimension in ("ad", "bc", "decade"):
        return True
    return not value.dimension and 1000 <= value.number <= 2100


def is_bound(text: str, value: Value) -> bool:
    """Whether it only limits the answer or is part of it, as in "before 1921" and "5 + 1"."""
    return bool(before(_BOUND, text, value.start) or _GOES_ON.match(text, value.end))


def gives(said: Value, answer: Value) -> bool:
    """Whether what was said is the answer. A date may be more exact than the answer, and a unit may go unsaid."""
    if isinstance(answer, Date):
        if not isinstance(said, Date):
            return False
        parts = (pair for days in product(answer.readings, said.readings) for pair in zip(*days, strict=True))
        return said.readings == answer.readings or all(wanted in (None, own) for wanted, own in parts)
    if isinstance(said, Date):
        return answer.dimension in ("", "ad") and all(year == answer.number for year, *_ in said.readings)
    if said.dimension and answer.dimension:
        return said.dimension == answer.dimension and said.number * said.scale == answer.number * answer.scale
    if said.number != answer.number or _NEVER_IMPLIED & {said.dimension, answer.dimension}:
        return False
    if said.dimension == "ordinal" and said.nouns:
        return bool({*said.nouns} & {*answer.nouns})
    if answer.dimension in ("celsius", "fahrenheit") and said.nouns[:1] == (stem("degrees"),):
        return True
    # "5 shelves" is not "5 books", nor "5 km".
    are_both_named = (said.dimension or said.nouns) and (answer.dimension or answer.nouns)
    return not are_both_named or bool({*said.nouns} & {*answer.nouns})

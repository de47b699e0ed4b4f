"""Counts as people write them, with either mark between thousands or before decimals."""

import re
from collections.abc import Iterable, Sequence
from typing import Self, get_args

from lumos_mi.core.names import Decimal

_NO_COUNT = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a")
SETTLE = "Say which mark comes before decimals, with --decimal comma or --decimal point"
_GROUPED = re.compile(r"(?!0,)\d{1,3}(?:([,' \u00a0\u202f\u2019])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DOT_GROUPED = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_NUMBER = re.compile(r"[-+]?\d[\d.,' \u00a0\u202f\u2019]*(?:[eE][-+]?\d+|%)?")
_DECIMALS = {
    "comma": re.compile(r"-?(?:[\d.]+,(?:\d\d?|\d{4,})|0,\d+)%?"),
    "point": re.compile(r"-?(?:[\d,]+\.(?:\d\d?|\d{4,})|0\.\d+)%?"),
}

# Digits in running text, with at least one point or comma among them.
NUMERAL = re.compile(r"(?<![\d.,])\d+(?:[.,]\d+)+")
_WRITTEN: dict[Decimal, re.Pattern[str]] = {
    "point": re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}|\d+)(?:\.\d+)?"),
    "comma": re.compile(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?"),
}


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def decimal_mark(columns: Iterable[Sequence[str]]) -> Decimal | None:
    """The mark that a table's columns of numbers put before decimals, if they show just one."""
    texts = [text for column in columns if all(map(is_number, filter(None, column))) for text in column]
    found = [name for name in get_args(Decimal) if any(map(_DECIMALS[name].fullmatch, texts))]
    return found[0] if len(found) == 1 else None


def with_point(numeral: str, decimal: Decimal) -> str | None:
    """A `NUMERAL` as Python writes it, or None if it is no number. `decimal` counts only where both marks would fit."""
    fitting = [mark for mark, pattern in _WRITTEN.items() if pattern.fullmatch(numeral)]
    if not fitting:
        return None
    if (decimal if decimal in fitting else fitting[0]) == "comma":
        return numeral.replace(".", "").replace(",", ".")
    return numeral.replace(",", "")


def marks_shown(numerals: Iterable[str]) -> set[Decimal]:
    """The marks before decimals of those numerals that can be read in only one way."""
    fitting = ([mark for mark, pattern in _WRITTEN.items() if pattern.fullmatch(own)] for own in numerals)
    return {marks[0] for marks in fitting if len(marks) == 1}


class Number(str):
    """The text of a value that its file types as a number. The text may be rounded, and `value` is not."""

    value: float

    def __new__(cls, text: str, value: float | None = None) -> Self:
        self = super().__new__(cls, text)
        self.value = float(text) if value is None else value
        return self


class AmbiguousError(ValueError):
    """It is a doubt about the whole column, which leaving out a row would not settle."""


def _without_groups(text: str) -> str:
    return text.replace(grouped[1], "") if (grouped := _GROUPED.fullmatch(text)) else text


class Notation:
    """How one column writes its counts. 1.234 and 1,234 are a thousand or a fraction: other cells settle which."""

    def __init__(self, texts: Sequence[str], decimal: Decimal | None = None) -> None:
        """`decimal` is the mark before decimals, where that is known from elsewhere."""
        texts = [text for text in texts if is_number(text)]
        self._commas_split = decimal == "comma" or (not decimal and any("," in _without_groups(t) for t in texts))
        self._dots_split = decimal == "point" or (
            not decimal and any("." in t and not _DOT_GROUPED.fullmatch(t) for t in texts)
        )
        self._dots_group = self._commas_split or any(text.count(".") > 1 for text in texts)
        self._any_whole = any(text.isdecimal() for text in texts)
        self.is_guess = not (self._dots_split or self._dots_group) and any(map(_DOT_GROUPED.fullmatch, texts))

    def read(self, text: str) -> float | None:
        """None where there is no count. A ValueError says what is wrong with the text."""
        if text.casefold() in _NO_COUNT:
            return None
        if _DOT_GROUPED.fullmatch(text) and not self._dots_split:
            if self._dots_group:
                text = text.replace(".", "")
            elif self._any_whole:
                raise AmbiguousError(f"could be {text.replace('.', '')} or a fraction. {SETTLE}")
        elif not self._commas_split or text.count(",") == _without_groups(text).count(","):
            text = _without_groups(text)
        elif "." in text or text.count(",") > 1:
            raise ValueError("has commas between thousands, and other counts have one before decimals")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError("is not a number from 0 up") from None

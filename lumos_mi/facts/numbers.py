"""Counts as people write them, with either mark between thousands or before decimals."""

import re
from collections.abc import Sequence
from typing import Self

_NO_COUNT = ("", "na", "n/a", "nan", "null", "none", "-", "#n/a")
_GROUPED = re.compile(r"(?!0,)\d{1,3}(?:([,' \u00a0\u202f\u2019])\d{3})(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DOT_GROUPED = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")


class Number(str):
    """The text of a value that its file types as a number. The text may be rounded, and `value` is not."""

    value: float

    def __new__(cls, text: str, value: float | None = None) -> Self:
        self = super().__new__(cls, text)
        self.value = float(text) if value is None else value
        return self


def _without_groups(text: str) -> str:
    return text.replace(grouped[1], "") if (grouped := _GROUPED.fullmatch(text)) else text


class Notation:
    """How one column writes its counts. 1.234 and 1,234 are a thousand or a fraction: other cells settle which."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._commas_split = any("," in _without_groups(text) for text in texts)
        self._dots_split = any("." in text and not _DOT_GROUPED.fullmatch(text) for text in texts)
        self._dots_group = self._commas_split or any(text.count(".") > 1 for text in texts)
        self._any_whole = any(text.isdecimal() for text in texts)

    def read(self, text: str) -> float | None:
        """None where there is no count. A ValueError says what is wrong with the text."""
        if text.casefold() in _NO_COUNT:
            return None
        if _DOT_GROUPED.fullmatch(text) and not self._dots_split:
            if self._dots_group:
                text = text.replace(".", "")
            elif self._any_whole:
                raise ValueError(
                    f"could be {text.replace('.', '')} or a fraction. Write counts without a dot between thousands"
                )
        elif not self._commas_split or text.count(",") == _without_groups(text).count(","):
            text = _without_groups(text)
        elif "." in text or text.count(",") > 1:
            raise ValueError("has commas between thousands, and other counts have one before decimals")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError("is not a number from 0 up") from None

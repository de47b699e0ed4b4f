"""Dates as people type them, each as the days that it spans."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from typing import get_args

from dateutil.parser import parse

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.names import DateOrder

Period = tuple[date, date]
_NUMBERS = re.compile(r"(\d{1,2})[-/. ]+(\d{1,2})[-/. ]+(\d{4}|\d\d)\b")
# What a text leaves out comes from these, so the two results are its first and last day. No text has these years.
_DEFAULTS = datetime(4, 1, 1), datetime(8, 12, 31)


def _parsed(text: str, order: str) -> Period | None:
    """None unless it has a year and, where it is three small numbers, is a date with them in this order."""
    text = re.sub(r"^(\d{4})\.(?=\d\d?$)", r"\1-", text.strip().removesuffix(".0"))
    if numbers := _NUMBERS.match(text):
        parts = dict(zip(order, numbers.groups(), strict=True))
        if len(parts["d"]) > 2 or len(parts["y"]) < 2 or int(parts["m"]) > 12:
            return None
    day_first, year_first = (bool(numbers) and order == wanted for wanted in ("dmy", "ymd"))
    read = partial(parse, text, ignoretz=True, dayfirst=day_first, yearfirst=year_first)
    with suppress(ValueError, ArithmeticError), warnings.catch_warnings(action="ignore"):
        first, last = (read(default=default).date() for default in _DEFAULTS)
        is_as_ordered = not numbers or (first.month, first.day) == (int(parts["m"]), int(parts["d"]))
        return (first, last) if first.year == last.year >= 1000 and is_as_ordered else None
    return None


def periods(texts: Mapping[str, str], order: DateOrder | None) -> dict[str, Period | None]:
    """A column's dates, each given with its place. One order of day and month must serve them all. None is no date."""
    if order is not None:
        require_choice("date order", order, get_args(DateOrder))
    numeric = [text for text in texts if _NUMBERS.match(text.strip())]
    readings = {name: [_parsed(text, name) for text in numeric] for name in ([order] if order else get_args(DateOrder))}
    are_dates = [any(found) for found in zip(*readings.values(), strict=True)]
    fitting = {name: found for name, found in readings.items() if list(map(bool, found)) == are_dates}
    if not fitting:
        day, month = (next(t for t in numeric if _parsed(t, name) is None) for name in ("mdy", "dmy"))
        raise InputError(
            f"Some dates have the day first and others the month: {day!r} ({texts[day]}) and {month!r} "
            f"({texts[month]}). Write them in one way, such as 2024-03-31."
        )
    (chosen, first), *others = fitting.items()
    for name, found in others:
        for text, ours, theirs in zip(numeric, first, found, strict=True):
            if ours and theirs and ours != theirs:
                raise InputError(
                    f"{texts[text]}: {text!r} could be {ours[0]:%d %B %Y} or {theirs[0]:%d %B %Y}, and no other date "
                    f"settles it. Pass --date-order {chosen} or {name}, or write dates with the year first."
                )
    return {text: _parsed(text, chosen) for text in texts}


def period(text: str, place: str, order: DateOrder | None = None) -> Period:
    if (found := periods({text: place}, order)[text]) is None:
        raise InputError(not_a_date(text, place))
    return found


def not_a_date(text: str, place: str) -> str:
    return f"{place}: {text[:40]!r} is not a date with a year, such as 2024-03-31, 4 May 2024, 2024-03 or 2024."

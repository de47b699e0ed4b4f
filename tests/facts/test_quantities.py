from fractions import Fraction

import pytest
from babel.numbers import format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st

from lumos_mi.facts.quantities import quantities

WHOLE = {
    "1,200": 1200,
    "1,00,000": 100_000,
    "7{,}200": 7200,
    "7\\,200": 7200,
    "400 000": 400_000,
    "1'000'000": 10**6,
    "1921.0": 1921,
    ".5": "1/2",
    "\u22124": -4,
    "-$5": -5,
    "minus four": -4,
    "negative 4": -4,
    "5 million": 5 * 10**6,
    "1.5 million": 1_500_000,
    "3k": 3000,
    "3 1/2": "7/2",
    "3½": "7/2",
    "2/3": "2/3",
    "2 and a half": "5/2",
    "2.5e-3": "1/400",
    "1.5 \u00d7 10⁶": 1_500_000,
    "3 \\times 10^{-2}": "3/100",
    "2^10": 1024,
    "twelve": 12,
    "Twenty-one": 21,
    "one hundred and five": 105,
    "a hundred and five": 105,
    "two million three hundred thousand": 2_300_000,
    "three trillion": 3 * 10**12,
    "two point five million": 2_500_000,
    "one and a half million": 1_500_000,
    "half a million": 500_000,
    "a dozen": 12,
    "two dozen": 24,
    "two thirds": "2/3",
    "one-half": "1/2",
}


@pytest.mark.parametrize("written", WHOLE)
def test_a_number_is_read_by_value_with_its_whole_span(written):
    assert quantities(f"It is {written}, I think.") == [(6, 6 + len(written), Fraction(WHOLE[written]))]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1931-1950", [1931, 1950]),
        ("1931\u20131950", [1931, 1950]),
        ("$5-$10 or 5%-10%", [5, 10, 5, 10]),
        ("20 - 2, 20 -2, 20 minus 2", [20, 2] * 3),
        ("120km, 5m and $5m", [120, 5, 5 * 10**6]),
        ("1/2/2020 or 1.2.2020", [1, 2, 2020] * 2),
        ("the 1990/91 season", [1990, 91]),
        ("March 4, 1921", [4, 1921]),
        ("March 4,1921", [4, 1921]),
        ("1,2,3", [1, 2, 3]),
        ("2 500-page books", [2, 500]),
        ("3 quarters", [3]),
        ("five and six, seven", [5, 6, 7]),
        ("a five-year plan", [5]),
        ("COVID-19", [19]),
        ("答案是18。", [18]),
        ("1/0", [1, 0]),
        ("B12 and H2O were first seen by hundreds, or several thousand, in the twenty-first century", []),
        ("1E9999999, 9^99999999 and " + "9" * 100_000, []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_neighbouring_numbers_stay_apart(text, values):
    assert [found.value for found in quantities(text)] == values


@settings(derandomize=True, deadline=None)
@given(st.decimals(-(10**12), 10**12, places=3), st.sampled_from(["en_US", "en_IN"]))
def test_what_babel_writes_is_read_back(value, locale):
    assert [found.value for found in quantities(f"So: {format_decimal(value, locale=locale)}.")] == [Fraction(value)]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"0123 -./,^e$½²\u0663", "a ", "one ", "half ", "million ", "and ", "point "])))
def test_spans_of_any_text_are_in_order_and_apart(pieces):
    edges = [edge for found in quantities("".join(pieces)) for edge in (found.start, found.end)]
    assert edges == sorted(edges)

"""Numbers in Markdown and LaTeX, and the value of a short piece of arithmetic."""

import logging
import math
import re
from fractions import Fraction

from math_verify import parse

_MARKUP = {
    r"\\[dtc]frac": r"\\frac",
    r"(?:\\(?:text\w*|math[a-z]{2}|mbox|operatorname))\s*\{([^{}]*)\}": r" \1 ",
    r"\^\s?\{?\s?\\circ\s?\}?|\\degree": "°",
    r"\\(?:left|right|displaystyle|[()\[\]!])|\\?\$|\*\*|__|`": "",
    r"\{,\}": ",",
    r"\\%": "%",
    r"\\approx|≈": "=",
    r"\\[,;: \\]|\\q?quad|[~&]": " ",
    "\u2212": "-",
    "π": r"\\pi ",
    r"√ ?(\d+)": r"\\sqrt{\1}",
    r"(?<!\d)(\d*) ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))(?! ?\^)": r"\1 \2\3/\4\5 ",
    r"(?<![\w)}] )(?<![\w)}])- (?=\d+/\d)": "-",
    # The power of a unit, as in "5 cm^2".
    r"(?<![\\a-zA-Z])([a-zA-Z]+) ?\^(?:[23]|\{[23]\})": r"\1",
    r"[^\S\n]+": " ",
}
_SYMBOL = r"\\(?:frac|sqrt|pi|cdot|times|div)(?![a-z])"
ARITHMETIC = re.compile(rf"(?:\d[.,](?=\d)|[-+*/^\u00d7÷(){{}} \d]|(?<=\d )x(?= \d)|{_SYMBOL})+")
_SMALL_POWER = re.compile(r"\^(?:\d\d?|\{-?\d\d?\})(?![\d^])")
_LONGEST, _MOST_BRACKETS = 100, 12

# math-verify's timeout works only in the main thread. We bound the text instead, so its warning does not apply.
logging.getLogger("math_verify.parser").addFilter(lambda record: "Timeout is disabled" not in record.getMessage())


def plain(text: str) -> str:
    """Without emphasis, dollar signs or LaTeX's layout. A simple \\frac becomes "1/2"."""
    for pattern, instead in _MARKUP.items():
        text = re.sub(pattern, instead, text)
    return text.strip()


def rounded(value: Fraction | float) -> float:
    """To the digits that a float holds for certain, so that equal numbers are equal. NaN if it holds none."""
    return float(f"{float(value):.15g}") if -1e300 < value < 1e300 else math.nan


def evaluated(text: str) -> float:
    """NaN unless it is arithmetic with a real value. A tower of powers would take for ever, so it has none."""
    is_small = len(text) <= _LONGEST and text.count("(") + text.count("{") <= _MOST_BRACKETS
    is_small = is_small and text.count("^") == len(_SMALL_POWER.findall(text)) <= 2
    if not is_small or not ARITHMETIC.fullmatch(text):
        return math.nan
    latex = re.sub(r"(\d+) (\d+/\d+)", r"(\1+\2)", text.replace(",", ""))
    latex = re.sub(r"\^(\d+)", r"^{\1}", re.sub("[x\u00d7]", "*", latex).replace("÷", "/"))
    found = parse(f"${latex}$", fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None)
    if not found or not getattr(found[0], "is_number", False):
        return math.nan
    value = complex(found[0].evalf(20))
    return math.nan if value.imag else rounded(value.real)

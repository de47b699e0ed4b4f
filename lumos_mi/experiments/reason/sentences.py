"""The one number that a sentence gives as its answer, among the others that it mentions."""

import math
import re
from collections.abc import Collection
from fractions import Fraction

from lumos_mi.experiments.reason.expressions import ARITHMETIC, evaluated, plain, rounded
from lumos_mi.facts.quantities import Quantity, quantities

_BOLD = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
_ASIDE = re.compile(r"(?<=[\w%°]) \((?:[^()]|\([^()]*\))*\)(?! ?[-+*/=\u00d7^])")
_REASON = re.compile(
    r"(?i)\b(?:because|since|given that|(?:that is|i\.e\.|assuming|not|rather than|instead of)(?!.*=)) "
)
# What comes before a number that only sets the scene, as in "after 3 days" and "to paint 2 walls".
_SETTING = re.compile(
    r"(?i)\b(?:after|before|in|for|over|per|with|on|from|all|the|these|those|each|every|within|during|among|at|by"
    r"|nearest|first|last|next|day|week|month|year|step|to (?!be )[a-z]+|(?<!total )(?<!profit )of)(?: an?)? [£€]?\Z"
)
_TURNED = re.compile(r"(?<![^ ])(-?\d[\d.,/]*) ?= ?[a-zA-Z]\W*$")
_ALTERNATIVE = re.compile(r" ?(?:or|to|and|,|-|\u2013|:) ?")
_ALGEBRA = re.compile(r"[xyzni](?![a-zA-Z])|[ .]?\\[a-z]")
_OPERATOR = re.compile(r"[-+*/^x\u00d7÷\\]")


def committed_number(sentence: str, given: Collection[Fraction] = ()) -> float:
    """NaN if there is none, or a choice of several. The problem's own numbers, `given`, are the last to be taken."""
    bold = _BOLD.findall(sentence)
    text = _main_clause(plain(bold[0] if len(bold) == 1 and not bold[0].endswith(":") else sentence))
    _, equals, text = _TURNED.sub(r"= \1", text).rpartition("=")
    numbers = quantities(text := text.strip())
    # "One" is more often a pronoun than an answer.
    numbers = [own for own in numbers if re.search(r"\d", text[own.start : own.end])] or numbers
    if not numbers:
        return math.nan

    def rank(number: Quantity) -> tuple[int, bool, bool, int]:
        is_new = number.value not in given
        is_stated = not _SETTING.search(text, max(0, number.start - 30), number.start)
        return is_new + is_stated, number.start == 0, is_new, number.start

    return _value(text, numbers[0] if equals else max(numbers, key=rank), numbers)


def _main_clause(text: str) -> str:
    """Without an aside or a reason, and without all that follows an answer that comes first."""
    if quantities(bare := _ASIDE.sub("", text)):
        text = bare
    if (reason := _REASON.search(text)) and quantities(text[: reason.start()]):
        return text[: reason.start()]
    opening = re.match(r"\W?\d[^=]*?(?=[,;] [^\W\d]| [-\u2013\u2014] [^\W\d])", text)
    return opening[0] if opening else text


def _value(text: str, number: Quantity, numbers: list[Quantity]) -> float:
    """That of the whole sum which the number is part of."""
    start, end, value = number
    for other in numbers:
        between = text[min(end, other.end) : max(start, other.start)]
        is_same = other.value in (value, value * 100, value / 100)
        if _ALTERNATIVE.fullmatch(between) and between != " - " and not is_same:
            return math.nan
    for found in ARITHMETIC.finditer(text):
        if found.start() <= start and end <= found.end():
            whole = re.sub(r"^(?:[*+ )]|- )+", "", found[0]).rstrip(" -+*/(")
            if _OPERATOR.search(whole.replace(text[start:end], "", 1)):
                is_algebra = _ALGEBRA.match(text, found.end()) or re.search(r"(?:\b[a-z] ?|_)$", text[: found.start()])
                return math.nan if is_algebra else evaluated(whole)
    is_algebra = _ALGEBRA.match(text, end) or re.search(r"(?:\\[a-z]+|\b[a-z] ?[-+]) ?$", text[:start])
    return math.nan if is_algebra else rounded(value)

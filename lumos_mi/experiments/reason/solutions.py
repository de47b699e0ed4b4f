"""Where a solution gives its answer, and the number that it gives there: in words, Markdown, LaTeX or arithmetic."""

import logging
import math
import re
from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

from math_verify import parse

from lumos_mi.core.names import Decimal
from lumos_mi.facts.grader.english import COMPARISON, NEGATION, RETRACTS, before
from lumos_mi.facts.quantities import Quantity, quantities
from lumos_mi.facts.readers.numbers import NUMERAL, marks_shown, with_point
from lumos_mi.facts.thoughts import after_thought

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
_ARITHMETIC = re.compile(rf"(?:\d[.,](?=\d)|[-+*/^\u00d7÷(){{}} \d]|(?<=\d )x(?= \d)|{_SYMBOL})+")
_SMALL_POWER = re.compile(r"\^(?:\d\d?|\{-?\d\d?\})(?![\d^])")
_LONGEST, _MOST_BRACKETS = 100, 12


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
_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox|framebox) *)"
    # Markdown's headings open with #### too.
    r"|(?P<hashes>####)(?! *\**(?:\d+[.)] )?[^\W\d])"
    r"|(?P<label>(?i:\banswer\**(?: is)?\** ?[:\uff1a]|<answer>|^[#* ]*(?:final )?answer\**$)|答案[:\uff1a是为])"
    r"(?:\*\*(?=\s))?"
    r"|(?i:\banswer is)(?=[\W_]{1,8}\d)",
    re.MULTILINE,
)
# "Mr. Li" and "Rs. 5" end no sentence.
_SENTENCE_END = re.compile(r"\n|(?<!\b[A-Z][a-z]\.)(?<!Mrs\.)(?<=[.!?]) (?=\W*[A-Z])|。")
_NUMBERED = re.compile(r"(?<=\n) *(?:\d+[.)]|[*#]* ?Step \d+[:.]\**) +(?=\S)")
# "Wait, let me check" takes nothing back.
_TAKEN_BACK = re.compile(
    rf"(?i)(?<=[^\s.,!\u2014-])(?= ?[.,!\n\u2014-]){RETRACTS.pattern}(?!\W*let\b.{{0,12}}(?:check|verify|confirm))"
)
# "At least 18" and "after 18 days" are how some problems are answered, so the grader's other bounds do not apply.
_RULED_OUT = re.compile(rf"(?i)(?:(?:{NEGATION})(?: be| equal| equal to)?|(?<!no ){COMPARISON})[ *$£€\\{{}}]+\Z")
_SCALES = {"million": 1e6, "billion": 1e9}
_LONGEST_SENTENCE = 1000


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
    if not is_small or not _ARITHMETIC.fullmatch(text):
        return math.nan
    latex = re.sub(r"(\d+) (\d+/\d+)", r"(\1+\2)", text.replace(",", ""))
    latex = re.sub(r"\^(\d+)", r"^{\1}", re.sub("[x\u00d7]", "*", latex).replace("÷", "/"))
    found = parse(f"${latex}$", fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None)
    if not found or not getattr(found[0], "is_number", False):
        return math.nan
    value = complex(found[0].evalf(20))
    return math.nan if value.imag else rounded(value.real)


def _committed_number(sentence: str, given: Collection[Fraction] = ()) -> float:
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
    for found in _ARITHMETIC.finditer(text):
        if found.start() <= start and end <= found.end():
            whole = re.sub(r"^(?:[*+ )]|- )+", "", found[0]).rstrip(" -+*/(")
            if _OPERATOR.search(whole.replace(text[start:end], "", 1)):
                is_algebra = _ALGEBRA.match(text, found.end()) or re.search(r"(?:\b[a-z] ?|_)$", text[: found.start()])
                return math.nan if is_algebra else evaluated(whole)
    is_algebra = _ALGEBRA.match(text, end) or re.search(r"(?:\\[a-z]+|\b[a-z] ?[-+]) ?$", text[:start])
    return math.nan if is_algebra else rounded(value)


class Marked(NamedTuple):
    """What a solution marks as its answer, and the working before the mark. `text` runs on, unless it is a box's."""

    working: str
    text: str
    is_boxed: bool


def _in_braces(text: str) -> str:
    if not text.startswith("{"):
        return re.split(r"[\s$]", text)[0]
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[1 : brace.start()]
    return text[1:]


def last_marked(solution: str) -> Marked | None:
    """A later mark corrects an earlier one. One that is only quoted, or has nothing after it, does not count."""
    for mark in reversed(list(_MARK.finditer(solution))):
        text = solution[mark.end() : mark.end() + 10 * _LONGEST_SENTENCE]
        text = _in_braces(text) if mark["box"] else text.partition("</answer>")[0]
        is_quoted = re.match(r"""['"\u2019\u201d][ .,]""", text)
        if re.search(r"[^\W_]", text) and not is_quoted:
            return Marked(solution[: mark.start()], text, bool(mark["box"]))
    return None


def _sentences(text: str) -> list[str]:
    return [own[-_LONGEST_SENTENCE:] for own in _SENTENCE_END.split(_NUMBERED.sub("", text)) if own.strip()]


def _with_points(solution: str, decimal: Decimal | None) -> str:
    """A model may write 11.500 as the file does, or keep to English. Its other numbers may show which."""
    if decimal == "comma" and "point" in marks_shown(NUMERAL.findall(solution)):
        decimal = "point"

    def rewritten(numeral: re.Match[str]) -> str:
        # Nobody ends three decimals with a zero.
        mark = "point" if re.search(r",\d\d0$", numeral[0]) else decimal or "point"
        return with_point(numeral[0], mark) or numeral[0]

    return NUMERAL.sub(rewritten, solution.replace("{,}", ","))


def final_number(solution: str, question: str = "", decimal: Decimal | None = None) -> float:
    """The number in the last box or after the last "Answer:", or else in the last sentence. NaN if there is none.

    "$1,250.00" and "1250" are the same number, and "18%" is 18. `decimal` is the mark that the problem's file uses.
    """
    reply = _with_points(after_thought(solution).reply, decimal)
    given: set[Fraction] = {number.value for number in quantities(_with_points(question, decimal))}
    if (marked := last_marked(reply)) is None:
        return _concluded(reply, given)
    if retractions := list(_TAKEN_BACK.finditer(reply, len(marked.working))):
        return _concluded(reply[retractions[-1].end() :], given)
    if marked.is_boxed:
        return _stated(marked.text[:_LONGEST_SENTENCE], given)
    sentences = [own for own in _sentences(marked.text) if quantities(plain(own))]
    # A solution may open with "Answer:", and only then begin its working.
    is_first = not re.search(r"\d", marked.working)
    if is_first and len(sentences) > 1 and not re.fullmatch(r"\W*\d[^=]*", sentences[0]):
        return _concluded(marked.text, given)
    return _stated(sentences[0], given) if sentences else math.nan


def _stated(sentence: str, given: set[Fraction]) -> float:
    """The sentence's number, among those that it does not rule out as in "not 18" and "more than 18"."""
    for number in reversed(quantities(sentence)):
        if ruling := before(_RULED_OUT, sentence, number.start):
            sentence = sentence[: ruling.start()] + sentence[number.end :]
    return _committed_number(sentence, given)


def _concluded(text: str, given: set[Fraction]) -> float:
    sentences = _sentences(text)
    if sentences and not re.search(r"(?i)\d|\bone\b", sentences[-1]):
        number = _stated(sentences[-1], given)
        if not math.isnan(number) and Fraction(number) not in given:
            return number
    return next((_stated(own, given) for own in reversed(sentences) if re.search(r"\d", own)), math.nan)


def is_right(number: float, truth: float, question: str = "") -> bool:
    """0.3333333 is a third, but 1,000,001 is not a million. Where a problem counts in millions, its answer may too."""
    truths = [truth, *(truth * scale for word, scale in _SCALES.items() if word in question)]
    return any(math.isclose(number, own, rel_tol=1e-6) and abs(number - own) < 0.005 for own in truths)

"""Whether an answer is a new word after its prompt, or continues the prompt's last one."""

import re

from lumos_mi.core.errors import InputError
from lumos_mi.facts.mentions import is_unspaced

# These are matched against the prompt's end and the answer's start, with a "|" at the join.
_UNSPACED = re.compile(
    r"""
    (?: ^ | [\n\t(\[{\u201c\u2018] | (?:^|\s)["'] ) \|     # after a line break, or an opening bracket or quote
    | \| (?: [\n\t] | [.,;:!?)\]}%] (?![^\W_]) )           # before a line break or punctuation
    | \w [-/_\u2010\u2011\u2013\u2014] \|                  # Stratford-upon-|Avon
    | (?:^|\s) [^\W\d_] ['\u2019] \| [^\W\d_]              # O'|Brien
    | \w \| [-\u2010\u2011] [^\W\d_]                       # Paris|-based
    | \w \| ['\u2019] (?:s|t|d|m|ll|re|ve) \b (?!-)        # Paris|'s, but in| 's-Hertogenbosch
    | [$\u00a3\u00a5\u20ac\u20b9\#] \| \d                  # $|5
    | (?: ^ | \n | (?: \b[^\W\dA-Z]+ | \b[A-Z][a-z] | [^\w\s.,] ) [ ]? | [.,][ ] )
      (?= [12][\d|]{4} (?![\d|]) ) \d{1,3} \|              # a year, unless it follows a name: ended in 17|58
    | \d \| (?:st|nd|rd|th|s) \b                           # 21|st
    """,
    re.VERBOSE,
)
# These may go on with a number, or begin another: "3.|14", "1,|000", "10:|30", "3|.14", "Boeing 747|400" and "is -|5".
_DOUBTFUL = re.compile(
    r"\d(?:[.^]\|\d|,\|\d{3}\b|:\|\d\d\b|\|[.,:/]\d)|(?<!\d)\d{1,3}\|\d|(?<![\w)])(?<!\d )[-+\u2212\u2013]\|\.?\d"
)
# Numbers that are listed with spaces show which it is.
_LISTED = re.compile(r"\d([.,:]) \d+\1\||\d \d+ \d+\|")
_NEAR = 40


def needs_space(prompt: str, answer: str, advice: str) -> bool:
    """Whether a space belongs between a prompt and an answer of which neither brings one.

    Where that is in doubt, the error ends in `advice`.
    """
    around = f"{prompt[-_NEAR:].replace('|', '~')}|{answer[:_NEAR].replace('|', '~')}"
    if is_unspaced(prompt[-1:]) or _UNSPACED.search(around):
        return False
    if _DOUBTFUL.search(around) and not _LISTED.search(around):
        raise InputError(
            f"After {prompt[-_NEAR:]!r}, the answer {answer[:_NEAR]!r} may continue the number or begin another. "
            f"{advice}"
        )
    return True

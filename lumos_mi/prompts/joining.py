"""Joining a prompt to its answer: whether a space belongs between them."""

import re
from dataclasses import replace

from lumos_mi.core.errors import InputError
from lumos_mi.facts.mentions import is_unspaced
from lumos_mi.facts.templates import SPACES
from lumos_mi.prompts.rows import Text

# These are matched against the prompt's end and the answer's start, with a "|" at the join.
_UNSPACED = re.compile(
    r"""
    (?: ^ | [\n\t(\[{\u201c\u2018] | (?:^|\s)["'] ) \|     # after a line break, or an opening bracket or quote
    | \| (?: [\n\t] | [.,;:!?)\]}%] (?![^\W_]) )           # before a line break or punctuation
    | \w [-/_\u2010\u2011\u2013\u2014] \|                  # Stratford-upon-|Avon
    | (?:^|\s) [^\W\d_] ['\u2019] \| [^\W\d_]              # O'|Brien
    | \w \| [-\u2010\u2011] [^\W\d_]                       # Paris|-based
    | \w \| ['\u2019] (?:s|t|d|m|ll|re|ve) \b              # Paris|'s
    | [$\u00a3\u00a5\u20ac\u20b9\#] \| \d                  # $|5
    | (?<!\d) (?<!\d[ ]) \d{1,3} \| \d                     # ended in 17|58
    | \d \| (?:st|nd|rd|th|s) \b                           # 21|st
    """,
    re.VERBOSE,
)
# These may go on with a number, or begin another: "3.|14", "1,|000", "10:|30", "May 4 19|58" and "in 2020|21".
_DOUBTFUL = re.compile(r"\d(?:\.?\|\d|,\|\d{3}\b|:\|\d\d\b)")
# Numbers that are listed with spaces show which it is.
_LISTED = re.compile(r"\d([.,:]) \d+\1\||\d \d+ \d+\|")
_NEAR = 40


def needs_space(prompt: str, answer: str) -> bool:
    """Whether a space belongs between a prompt and an answer of which neither brings one."""
    around = f"{prompt[-_NEAR:].replace('|', '~')}|{answer[:_NEAR].replace('|', '~')}"
    if is_unspaced(prompt[-1:]) or _UNSPACED.search(around):
        return False
    if _DOUBTFUL.search(around) and not _LISTED.search(around):
        raise InputError(
            f"After {prompt[-_NEAR:]!r}, the answer {answer[:_NEAR]!r} may continue the number or begin another. "
            "Say which, with space=False or space=True (--no-space or --space)."
        )
    return True


def join(prompt: str, answer: str, space: bool | None = None) -> str:
    """With `space=False`, exactly as they are. Otherwise spaces at the join count as one, whichever brought them."""
    head, tail = prompt.rstrip(SPACES), answer.lstrip(SPACES)
    if space is False:
        return prompt + answer
    is_spaced = space or head != prompt or tail != answer or needs_space(head, tail)
    return f"{head} {tail}" if is_spaced else head + tail


def with_answer(prompt: Text, answer: str, space: bool | None = None) -> Text:
    """The prompt followed by an answer. One that opens a chat reply stands as the chat template would put it."""
    if not isinstance(space, bool | None):
        raise InputError(f"space must be True, False or None, not {space!r}.")
    opened = prompt.at_reply
    if prompt.opens_reply and space is None:
        whole = opened.text + answer.lstrip(SPACES)
    else:
        whole = join(opened.text.rstrip(SPACES) if prompt.opens_reply else opened.text, answer, space)
    head = opened.text.rstrip(SPACES)
    longer = replace(opened, text=head).then(whole[len(head) :])
    return replace(longer, asking=len(head), answer=(len(head), len(whole)))

"""Joining a prompt to its answer."""

from dataclasses import replace

from lumos_mi.core.errors import InputError
from lumos_mi.facts.spacing import needs_space
from lumos_mi.facts.templates import SPACES
from lumos_mi.prompts.rows import Text

_SETTLE = "Say which, with space=False or space=True (--no-space or --space)."


def join(prompt: str, answer: str, space: bool | None = None) -> str:
    """With `space=False`, exactly as they are. Otherwise spaces at the join count as one, whichever brought them."""
    head, tail = prompt.rstrip(SPACES), answer.lstrip(SPACES)
    if space is False:
        return prompt + answer
    is_spaced = space or head != prompt or tail != answer or needs_space(head, tail, _SETTLE)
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

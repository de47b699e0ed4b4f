"""Prompts and answers as users give them, checked."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from lumos_mi.core.errors import InputError
from lumos_mi.facts.templates import SPACES
from lumos_mi.prompts.chat import Messages, checked_messages
from lumos_mi.prompts.places import as_list
from lumos_mi.prompts.rows import Text

# One prompt, as a user or the library gives it.
Given: TypeAlias = str | Messages | Text


class TooLongError(InputError):
    """`source` is the number of the text that does not fit."""

    source: int


def as_prompts(given: Given | Sequence[Given], what: str) -> list[Given]:
    """A list of prompts, from several or from one. Each is a text or a list of messages."""
    if not isinstance(given, Iterable | Text):
        raise InputError(f"A {what} is a text or a list of messages, not a {type(given).__name__}.")
    listed: list[Any] = [given] if isinstance(given, str | Text | Mapping) else list(given)
    if not listed:
        raise InputError(f"No {what}s were given.")
    if all(isinstance(item, Mapping) for item in listed):
        listed = [listed]
    for index, item in enumerate(listed):
        if isinstance(item, list | tuple):
            checked_messages(item, f"The {what} at index {index}")
        elif not isinstance(item, str | Text):
            raise InputError(f"The {what} at index {index} is {item!r}, which is not text or a list of messages.")
    return listed


def one_prompt(given: Given) -> Given:
    first, *others = as_prompts(given, "prompt")
    if others:
        raise InputError(f"Give one prompt here, as a text or a list of messages, not {1 + len(others)}.")
    return first


def as_answers(given: str | Sequence[str]) -> list[str]:
    if not (listed := as_list(given)):
        raise InputError("No answers were given.")
    for index, answer in enumerate(listed):
        if not isinstance(answer, str):
            raise InputError(f"The answer at index {index} is {answer!r}, which is not text.")
        if not answer.strip(SPACES):
            raise InputError(f"The answer at index {index} is empty, so there is nothing to score.")
    return listed


def leading_token(tokenizer: Any) -> tuple[int, ...]:
    """The token that goes before a text: BOS, or else end-of-text. It is empty if the tokenizer has neither."""
    return tuple(token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None)[:1]

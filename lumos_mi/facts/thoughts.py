"""A thinking model's output, parted into its thought and its reply. Only the reply is ever graded."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Marks(NamedTuple):
    """The texts that open and close a thought."""

    opening: str
    closing: str


# For output whose chat template is not at hand, as in `mi.grade` or from an endpoint.
USUAL_MARKS = (
    *(Marks(f"<{tag}>", f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning", "seed:think")),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|begin_of_thought|>", "<|end_of_thought|>"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>"),
    Marks("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)


class Parted(NamedTuple):
    """`reply` is the end of the output. It is empty while `is_thinking`, which is until the thought has closed."""

    reply: str
    is_thinking: bool


def after_thought(output: str, marks: Sequence[Marks] = USUAL_MARKS) -> Parted:
    """What follows the last thought. A closing mark counts on its own, since the prompt may have held the opening."""
    ends = [found.end() for mark in marks for found in re.finditer(re.escape(mark.closing) + r"\s*", output)]
    reply = output[max(ends, default=0) :]
    is_thinking = any(reply.lstrip().startswith(mark.opening) for mark in marks)
    return Parted("" if is_thinking else reply, is_thinking)

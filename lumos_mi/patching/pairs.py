"""A clean prompt and a corrupt one, and which of their tokens stand for one another."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lumos_mi.core.errors import InputError
from lumos_mi.facts.templates import Span
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Row, Text

# Left to right. A subject of one token is its own last, and has no first.
TOKEN_ROLES = ("before_subject", "subject_first", "subject_middle", "subject_last", "after_subject", "prompt_last")


@dataclass(frozen=True)
class Side:
    """One prompt, followed by the answer and then, if there is one, by the foil."""

    rows: tuple[Row, ...]

    @property
    def prompt(self) -> Row:
        return self.rows[0].prompt

    def is_among(self, position: int, chosen: Sequence[int | str] | None) -> bool:
        """Whether a position is one of some roles or indices. "subject" is all three of its roles."""
        roles = self.roles(position)
        names = {position, position - self.rows[0].prompt_length, *roles, *(role.split("_")[0] for role in roles)}
        return chosen is None or bool(names & set(chosen))

    def roles(self, position: int) -> list[str]:
        row = self.rows[0]
        is_last = position == row.prompt_length - 1
        roles = ["prompt_last"] if is_last else []
        if row.subject is None:
            return roles
        first, stop = row.subject
        if position >= stop:
            return roles or ["after_subject"]
        if position < first:
            return ["before_subject"]
        return [
            "subject_last" if position == stop - 1 else "subject_first" if position == first else "subject_middle",
            *roles,
        ]


@dataclass(frozen=True)
class Pair:
    """`aligned` lists the (clean, corrupt) positions that stand for one another."""

    clean: Side
    corrupt: Side
    aligned: tuple[tuple[int, int], ...]


def find_subject(prompt: str, subject: str) -> Span:
    """The subject's last mention as a whole word, so that "Niger" is not found in "Nigeria"."""
    found = list(re.finditer(rf"(?<!\w){re.escape(subject)}(?!\w)", prompt)) or list(
        re.finditer(re.escape(subject), prompt)
    )
    if not subject.strip() or not found:
        raise InputError(f"The subject {subject!r} is not in the prompt {prompt!r}.")
    return found[-1].span()


def text_side(model: Model, prompt: Text, answers: list[str], subject: str | None) -> Side:
    if subject is not None:
        prompt = replace(prompt, subject=find_subject(prompt.own_words, subject))
    return make_side(model.encode([prompt] * max(len(answers), 1), answers))


def make_side(rows: Sequence[Row]) -> Side:
    texts = " and ".join(repr(row.text) for row in rows)
    if len({row.prompt.ids for row in rows}) > 1:
        raise InputError(f"In {texts}, the prompt's end merges with one of the answers. End it with a whole word.")
    if len({row.ids for row in rows}) < len(rows):
        raise InputError(f"The answer and the foil are the same tokens in {texts}, so their scores cannot differ.")
    return Side(tuple(rows))


def align(model: Model, clean: Side, corrupt: Side) -> Pair:
    """Match tokens by role where the subjects are known, and else by index; never by guesswork."""
    a, b = clean.prompt, corrupt.prompt
    if (
        a.subject
        and b.subject
        and (a.subject[0], len(a.ids) - a.subject[1]) == (b.subject[0], len(b.ids) - b.subject[1])
    ):
        first, shorter = a.subject[0], min(a.subject[1], b.subject[1])
        # The opening and the subject's first token match from the left, and the rest from the right.
        left = first + (shorter - first > 1)
        right = min(len(a.ids), len(b.ids)) - left
        aligned = [(i, i) for i in range(left)] + [(len(a.ids) - i, len(b.ids) - i) for i in range(right, 0, -1)]
        return Pair(clean, corrupt, tuple(aligned))
    if len(a.ids) == len(b.ids) and a.subject == b.subject:
        return Pair(clean, corrupt, tuple((i, i) for i in range(len(a.ids))))
    advice = (
        "They must have as many tokens before their subjects, and as many after."
        if a.subject
        else "Give subjects=(clean subject, corrupt subject) to align them by role, or choose prompts of one length."
    )
    raise InputError(
        f"The prompts cannot be aligned.\n  clean, {len(a.ids)} tokens: {model.pieces(a)}\n"
        f"  corrupt, {len(b.ids)} tokens: {model.pieces(b)}\n{advice}"
    )

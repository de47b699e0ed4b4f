"""A clean prompt and a corrupt one, and which of their tokens stand for one another."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.core.folds import linked, text_groups
from lumos_mi.core.text import shared_length
from lumos_mi.facts.mentions import spans_of
from lumos_mi.facts.templates import Span
from lumos_mi.models.interventions import Points, points
from lumos_mi.models.model import Model
from lumos_mi.patching.spans import AFTER, LAST, START
from lumos_mi.prompts.rows import Row, Text

# Left to right. A subject of one token is its own last, and has no first.
TOKEN_ROLES = ("before_subject", "subject_first", "subject_middle", "subject_last", "after_subject", "prompt_last")
# Each token that is changed apart costs a pass over those after it, or a copy of every head's output.
MOST_TOKENS = 512


def pair_groups(pairs: pd.DataFrame) -> Int[np.ndarray, "pair"]:
    """From a table of pairs. They are joined by their subject or clean prompt, or as each other's mirror image."""
    labellings: list[Iterable[Hashable]] = [pairs["group"]] if "group" in pairs else []
    for clean, corrupt in (("subject", "partner"), ("clean_prompt", "corrupt_prompt")):
        if clean in pairs:
            texts = pairs.filter([clean, corrupt]).to_numpy()
            sides = text_groups(texts.ravel().tolist()).reshape(texts.shape)
            labellings += [sides[:, 0], map(frozenset, sides.tolist())]
    return linked(*labellings) if labellings else np.zeros(len(pairs), dtype=int)


@dataclass(frozen=True)
class Side:
    """One prompt, followed by the answer and then, if there is one, by the foil. `spans` run from left to right."""

    rows: tuple[Row, ...]
    spans: tuple[tuple[str, Span], ...] = ()

    @property
    def prompt(self) -> Row:
        return self.rows[0].prompt

    def is_among(self, position: int, chosen: Sequence[int | str] | None) -> bool:
        """Whether a position is one of some roles or indices. "subject" is all three of its roles."""
        roles = self.roles(position)
        names = {position, position - self.rows[0].prompt_length, *roles, *(role.split("_")[0] for role in roles)}
        return chosen is None or bool(names & set(chosen))

    def last_of(self, place: int | str) -> int:
        """The last token of a role or a span; or the one at an index."""
        if not (found := [p for p in range(self.prompt.prompt_length) if self.is_among(p, [place])]):
            raise InputError(f"No token of {self.prompt.text!r} is at {place!r}, where the metric is to be read.")
        return found[-1]

    @property
    def marks(self) -> tuple[Span, ...]:
        """The spans, or else the subject's mentions."""
        return tuple(span for _, span in self.spans) or self.prompt.mentions

    def roles(self, position: int) -> list[str]:
        row = self.rows[0]
        is_last = position == row.prompt_length - 1
        roles = [LAST] if is_last else []
        for name, (first, stop) in reversed(self.spans):
            if position >= first:
                return [name, *roles] if position < stop else roles or [AFTER + name]
        if self.spans:
            return [START]
        if row.subject is None:
            return roles
        if position < row.mentions[0][0]:
            return ["before_subject"]
        for first, stop in row.mentions:
            if first <= position < stop:
                part = "last" if position == stop - 1 else "first" if position == first else "middle"
                return [f"subject_{part}", *roles]
        return roles or ["after_subject"]


@dataclass(frozen=True)
class Pair:
    """`aligned` lists the (clean, corrupt) positions that stand for one another."""

    clean: Side
    corrupt: Side
    aligned: tuple[tuple[int, int], ...]

    @property
    def is_one_to_one(self) -> bool:
        """Whether each token stands for the one at the same position."""
        lengths = {side.prompt.prompt_length for side in (self.clean, self.corrupt)}
        return lengths == {sum(a == b for a, b in self.aligned)}

    def changed_tokens(
        self, direction: str, positions: Sequence[int | str] | None = None, part_at_once: bool = False
    ) -> int:
        """How many of the chosen tokens a patch can change: those from where the two runs part."""
        clean, corrupt = self.clean.prompt, self.corrupt.prompt
        same = 0 if part_at_once else shared_length(clean.ids, corrupt.ids)
        same = min(same, clean.mentions[0][0]) if clean.mentions else same
        side, target = (1, self.corrupt) if direction == "restore" else (0, self.clean)
        return sum(max(both) >= same and target.is_among(both[side], positions) for both in self.aligned)


def require_few_tokens(counts: Iterable[int], work: str, advice: str) -> None:
    if (count := max(counts)) > MOST_TOKENS:
        raise InputError(f"{work} at most {MOST_TOKENS} tokens of a prompt, and this would take {count:,}. {advice}")


def find_subject(prompt: str, subject: str) -> list[Span]:
    """The subject's mentions as whole words; or, if it has none, as parts of words."""
    if not isinstance(subject, str):
        raise InputError(f"A subject must be one text, not {str(subject)[:60]}.")
    found = spans_of(subject, prompt) or [match.span() for match in re.finditer(re.escape(subject), prompt)]
    if not subject.strip() or not found:
        raise InputError(f"The subject {subject!r} is not in the prompt {prompt!r}.")
    return found


def text_side(model: Model, prompt: Text, answers: list[str], subject: str | None, space: bool | None = None) -> Side:
    if subject is not None:
        *earlier, last = find_subject(prompt.own_words, subject)
        prompt = replace(prompt, subject=last, earlier=tuple(earlier))
    return make_side(model.encode([prompt] * max(len(answers), 1), answers, space))


def make_side(rows: Sequence[Row]) -> Side:
    texts = " and ".join(repr(row.text) for row in rows)
    if len({row.prompt.ids for row in rows}) > 1:
        raise InputError(f"In {texts}, the prompt's end merges with one of the answers. End it with a whole word.")
    if len({row.ids for row in rows}) < len(rows):
        raise InputError(f"The answer and the foil are the same tokens in {texts}, so their scores cannot differ.")
    return Side(tuple(rows))


def _gaps(side: Side) -> list[int]:
    """How many tokens lie before, between and after the marks."""
    edges = [0, *(edge for span in side.marks for edge in span), side.prompt.prompt_length]
    return [stop - start for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def align(model: Model, clean: Side, corrupt: Side) -> Pair:
    """Match tokens by role where the subjects or spans are known, and else by index; never by guesswork."""
    a, b = clean.prompt, corrupt.prompt
    in_order = [name for name, _ in clean.spans] == [name for name, _ in corrupt.spans]
    if clean.marks and in_order and _gaps(clean) == _gaps(corrupt):
        aligned: list[tuple[int, int]] = []
        done = (0, 0)
        for (first, stop), (other_first, other_stop) in zip(clean.marks, corrupt.marks, strict=True):
            # What comes before a mention, and its first token, match from the left, and the rest from the right.
            shorter = min(stop - first, other_stop - other_first)
            aligned += zip(range(done[0], first + (shorter > 1)), count(done[1]), strict=False)
            aligned += [(stop - back, other_stop - back) for back in range(shorter - (shorter > 1), 0, -1)]
            done = stop, other_stop
        return Pair(clean, corrupt, (*aligned, *zip(range(done[0], len(a.ids)), count(done[1]), strict=False)))
    if len(a.ids) == len(b.ids) and a.subject == b.subject and not clean.spans:
        return Pair(clean, corrupt, tuple((i, i) for i in range(len(a.ids))))
    advice = (
        "They must mention their subjects equally often, with as many tokens before, between and after."
        if a.subject
        else "Give subjects=(clean subject, corrupt subject) or spans= to align them, or choose prompts of one length."
    )
    if clean.spans:
        advice = (
            "Their spans must come in the same order, with as many tokens before, between and after. They are at "
            f"{dict(clean.spans)} and {dict(corrupt.spans)}. Give each part that differs in length a span."
        )
    raise InputError(
        f"The prompts cannot be aligned.\n  clean, {len(a.ids)} tokens: {model.pieces(a)}\n"
        f"  corrupt, {len(b.ids)} tokens: {model.pieces(b)}\n{advice}"
    )


@dataclass(frozen=True, eq=False)
class Moved:
    """Points in a run of the clean rows and then the corrupt ones. Those before the prompts part are left out.

    Attributes:
        sources, targets: Each different token once, in the run that gives states and in the run that is patched.
        at: The targets in every row that holds them.
        which: For each of `at`, its index among the targets.
        is_covered: Whether any token was chosen, even one at which the runs are the same.
    """

    sources: Points
    targets: Points
    at: Points
    which: Int[np.ndarray, "point"]
    is_covered: bool

    @classmethod
    def of(cls, pair: Pair, restoring: bool, positions: Sequence[int | str] | None = None) -> "Moved":
        size, same = len(pair.clean.rows), shared_length(pair.clean.prompt.ids, pair.corrupt.prompt.ids)
        source, target = (pair.clean, pair.corrupt) if restoring else (pair.corrupt, pair.clean)
        first_source, first_target = (0, size) if restoring else (size, 0)
        aligned = [(a, b) if restoring else (b, a) for a, b in pair.aligned]
        aligned = [(a, b) for a, b in aligned if target.is_among(b, positions)]
        distinct: dict[tuple[int, ...], tuple[int, tuple[int, int], tuple[int, int]]] = {}
        at, which = [], []
        for index, (other, row) in enumerate(zip(source.rows, target.rows, strict=True)):
            # An answer's later tokens are predicted from its earlier ones, which go with the prompt's last.
            rest = zip(
                range(other.prompt_length, len(other.ids) - 1), range(row.prompt_length, len(row.ids) - 1), strict=False
            )
            for a, b in [*aligned, *(rest if target.is_among(row.prompt_length - 1, positions) else ())]:
                if max(a, b) >= same:
                    at.append((first_target + index, b))
                    entry = len(distinct), (first_source + index, a), at[-1]
                    which.append(distinct.setdefault(row.ids[: b + 1], entry)[0])
        sources, targets = points(own[1] for own in distinct.values()), points(own[2] for own in distinct.values())
        return cls(sources, targets, points(at), np.array(which, dtype=int), bool(aligned))

    def _index(self, wanted: Points) -> Int[np.ndarray, "wanted"]:
        known = dict(zip(map(tuple, self.at.tolist()), self.which.tolist(), strict=True))
        return np.array([known.get(tuple(point), -1) for point in wanted.tolist()], dtype=int)

    def only(self, wanted: Points) -> "Moved":
        index = self._index(wanted)
        kept = index[index >= 0]
        sources, targets = self.sources[kept], self.targets[kept]
        return replace(self, sources=sources, targets=targets, at=wanted[index >= 0], which=np.arange(len(kept)))

    def spread(self, values: Float[Tensor, "run target width"], wanted: Points) -> Float[Tensor, "run wanted width"]:
        """The values at some points, with zeros where nothing is moved."""
        index, found = self._index(wanted), values.new_zeros(len(values), len(wanted), values.shape[2])
        found[:, np.flatnonzero(index >= 0)] = values[:, index[index >= 0]]
        return found

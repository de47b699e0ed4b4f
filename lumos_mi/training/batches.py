"""Training documents as token ids, in batches. Each is a row, so none attends to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

# A further forward pass costs about as much as this many tokens of padding.
_PADDING_PER_PASS = 192
IGNORED = -100


class Example(NamedTuple):
    """Tokens from `first_scored` on are predicted. `source` is an encoder's input."""

    ids: Sequence[int]
    first_scored: int = 1
    source: Sequence[int] = ()

    @property
    def scored(self) -> int:
        return len(self.ids) - self.first_scored


class Mix(NamedTuple):
    """How a training departs from meeting every example once an epoch.

    Attributes:
        weights: How often each example is drawn, relative to the others.
        late: Further examples, of which `late_per_step` join each step once `late_from` of the steps are over.
    """

    weights: Sequence[float] = ()
    late: Sequence[Example] = ()
    late_per_step: int = 0
    late_from: float = 0.0

    def order(self, count: int, rng: np.random.Generator) -> Int[np.ndarray, "example"]:
        """One epoch. Draws are evenly spaced, so any run of neighbouring examples gets its share to within one."""
        if not self.weights:
            return rng.permutation(count)
        edges = np.cumsum(self.weights) * count / np.sum(self.weights)
        return rng.permutation(np.searchsorted(edges[:-1], np.arange(count) + rng.random(), side="right"))

    def late_examples(self, seed: int) -> Iterator[Example]:
        rng = np.random.default_rng([seed, 0, 1])
        while self.late:
            yield from (self.late[index] for index in rng.permutation(len(self.late)))


def of_like_length(batch: Sequence[Example]) -> Iterator[list[Example]]:
    """The batch in groups that need little padding. Their gradients add up to the whole batch's."""
    ordered = sorted(batch, key=lambda example: -len(example.ids))
    start = 0
    for index, example in enumerate(ordered):
        if (len(ordered[start].ids) - len(example.ids)) * (len(ordered) - index) > _PADDING_PER_PASS:
            yield ordered[start:index]
            start = index
    yield ordered[start:]


def collate(group: Sequence[Example], device: torch.device) -> list[Int[Tensor, "row _"]]:
    """Inputs, their targets, and sources. Padding is on the right, where a causal model needs no mask for it."""
    inputs = [example.ids[:-1] for example in group]
    targets = [[*[IGNORED] * (first - 1), *ids[first:]] for ids, first, _ in group]
    columns = (inputs, 0), (targets, IGNORED), ([example.source for example in group], IGNORED)
    return [_padded(rows, filler).to(device) for rows, filler in columns]


def _padded(rows: Sequence[Sequence[int]], filler: int) -> Int[Tensor, "row pos"]:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], dtype=torch.long)

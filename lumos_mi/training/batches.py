"""Training documents as token ids, in batches. Each is a row, so none attends to another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

# A further forward pass costs about as much as this many tokens of padding.
_PADDING_PER_PASS = 192
IGNORED = -100


class Example(NamedTuple):
    """Tokens from `first_scored` on are predicted."""

    ids: Sequence[int]
    first_scored: int = 1

    @property
    def scored(self) -> int:
        return len(self.ids) - self.first_scored


def of_like_length(batch: Sequence[Example]) -> Iterator[list[Example]]:
    """The batch in groups that need little padding. Their gradients add up to the whole batch's."""
    ordered = sorted(batch, key=lambda example: -len(example.ids))
    start = 0
    for index, example in enumerate(ordered):
        if (len(ordered[start].ids) - len(example.ids)) * (len(ordered) - index) > _PADDING_PER_PASS:
            yield ordered[start:index]
            start = index
    yield ordered[start:]


def collate(group: Sequence[Example], device: torch.device) -> tuple[Int[Tensor, "row pos"], Int[Tensor, "row pos"]]:
    """Inputs and their targets. Padding is on the right, where a causal model needs no mask for it."""
    width = max(len(example.ids) for example in group) - 1
    inputs = [[*ids[:-1], *[0] * (width + 1 - len(ids))] for ids, _ in group]
    targets = [[*[IGNORED] * (first - 1), *ids[first:], *[IGNORED] * (width + 1 - len(ids))] for ids, first in group]
    return torch.tensor(inputs, device=device), torch.tensor(targets, device=device)

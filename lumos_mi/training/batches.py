"""Training documents as token ids, in batches. None attends to another, unless they are packed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lumos_mi.models.row_model import RowModel

# A further forward pass costs about as much as this many tokens of padding.
_PADDING_PER_PASS = 192
_LEADS, _OPENING = 3, 3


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


def packed(batch: Sequence[Example], examples: Sequence[Example], rng: np.random.Generator, room: int) -> list[Example]:
    """Three in four of a decoder's examples follow another, drawn at random. That one is read, and is not scored.

    A batch has only three such leads, and examples that open alike get the same. So a prefix tree stays as small.
    """
    leads = [(), *(examples[index].ids[1:] for index in rng.integers(len(examples), size=_LEADS))]
    turn, made = rng.integers(len(leads)), []
    for own in batch:
        lead = leads[(sum(own.ids[:_OPENING]) + turn) % len(leads)]
        fits = not own.source and len(lead) + len(own.ids) <= room
        made.append(Example([own.ids[0], *lead, *own.ids[1:]], own.first_scored + len(lead)) if fits else own)
    return made


class Pass(NamedTuple):
    """A model's inputs, and the tokens that it must predict at some slots of its flattened output, ascending."""

    inputs: dict[str, Tensor]
    slots: Int[Tensor, "target"]
    targets: Int[Tensor, "target"]


def passes(model: RowModel, batch: Sequence[Example], most_rows: int) -> Iterator[Pass]:
    """Passes whose gradients add up to the batch's. In a prefix tree, what documents share is computed once."""
    for start in range(0, len(batch), most_rows):
        examples = batch[start : start + most_rows]
        if trees := model.as_trees([example.ids[:-1] for example in examples]):
            yield from (_pass(inputs, [examples[row] for row in tree.rows], tree.slots) for tree, inputs in trees)
        else:
            yield from (stacked(group, model.device) for group in of_like_length(examples))


def _pass(inputs: dict[str, Tensor], examples: Sequence[Example], slots: Int[np.ndarray, "row pos"]) -> Pass:
    at = np.concatenate([own[first - 1 : len(ids) - 1] for own, (ids, first, _) in zip(slots, examples, strict=True)])
    targets, order = np.concatenate([ids[first:] for ids, first, _ in examples]), at.argsort(kind="stable")
    return Pass(inputs, *(torch.from_numpy(own[order]).long().to(inputs["input_ids"].device) for own in (at, targets)))


def of_like_length(batch: Sequence[Example]) -> Iterator[list[Example]]:
    """The batch in groups that need little padding."""
    ordered = sorted(batch, key=lambda example: -len(example.ids))
    start = 0
    for index, example in enumerate(ordered):
        if (len(ordered[start].ids) - len(example.ids)) * (len(ordered) - index) > _PADDING_PER_PASS:
            yield ordered[start:index]
            start = index
    yield ordered[start:]


def stacked(group: Sequence[Example], device: torch.device) -> Pass:
    """A row for each. Padding is on the right, where a causal model needs no mask for it."""
    ids = _padded([example.ids[:-1] for example in group])
    inputs = {"input_ids": ids.clamp(min=0)}
    if group[0].source:
        sources = _padded([example.source for example in group])
        inputs = {
            "input_ids": sources.clamp(min=0),
            "attention_mask": sources >= 0,
            "decoder_input_ids": inputs["input_ids"],
        }
    return _pass(
        {name: own.to(device) for name, own in inputs.items()}, group, np.arange(ids.numel()).reshape(ids.shape)
    )


def _padded(rows: Sequence[Sequence[int]]) -> Int[Tensor, "row pos"]:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[-1] * (width - len(row))] for row in rows], dtype=torch.long)

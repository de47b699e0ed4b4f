"""Seeded samples that do not depend on the batch: each row draws from a random stream of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.files import digest

# A draw that float32 rounded up to 1 would fall beyond the last token.
_HIGHEST_DRAW = 1 - 2**-23


def stream(seed: int, draw: int, about: object) -> np.random.Generator:
    """A sample's own random numbers, which depend on no other sample."""
    return np.random.default_rng([seed, draw, int(digest(about), 16)])


class Sampler:
    """Only one number for each row goes to the device, and only a token and its log-probability come back.

    A row whose stream is None is greedy. `logprobs` has each token's log-probability at a temperature of 1.
    """

    def __init__(self, streams: Sequence[np.random.Generator | None], temperature: float) -> None:
        self._streams, self._temperature = streams, temperature
        # A step that is run again, once memory has run out, gets the same number.
        self._drawn: list[list[float]] = [[] for _ in streams]
        self.logprobs: list[list[float]] = [[] for _ in streams]

    def _draw(self, row: int, step: int) -> float:
        """A number from 0 up to 1, or -1 for a greedy row."""
        if (own := self._streams[row]) is None:
            return -1.0
        if step == len(self._drawn[row]):
            self._drawn[row].append(min(own.random(), _HIGHEST_DRAW))
        return self._drawn[row][step]

    def __call__(self, rows: Sequence[int], steps: Sequence[int], logits: Float[Tensor, "row vocab"]) -> list[int]:
        drawn = list(map(self._draw, rows, steps))
        logits = logits.float()
        highest, chances = logits.amax(-1, keepdim=True), logits.softmax(-1)
        # This spares a log_softmax, since an array of that size costs as much to allocate as to fill.
        highest_logprob = chances.amax(-1, keepdim=True).log()
        if max(drawn) < 0:
            tokens = logits.argmax(-1, keepdim=True)
        else:
            draws = torch.tensor(drawn)[:, None].to(logits)
            if self._temperature != 1:
                chances.copy_(logits).sub_(highest).div_(max(self._temperature, 1e-30)).exp_()
            below = chances.cumsum_(-1)
            tokens = torch.searchsorted(below, draws * below[:, -1:], right=True)
            if min(drawn) < 0:
                tokens = torch.where(draws < 0, logits.argmax(-1, keepdim=True), tokens)
        logprobs = logits.gather(1, tokens) - highest + highest_logprob
        for row, step, logprob in zip(rows, steps, logprobs[:, 0].tolist(), strict=True):
            self.logprobs[row][step:] = [logprob]
        return tokens[:, 0].tolist()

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


def _tempered(logprobs: Float[Tensor, "row vocab"], temperature: float) -> Float[Tensor, "row vocab"]:
    """In proportion to the probabilities at that temperature. The likeliest token has 1, however low it is."""
    return ((logprobs - logprobs.amax(-1, keepdim=True)) / max(temperature, 1e-30)).exp()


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
        logprobs = logits.float().log_softmax(-1)
        if max(drawn) < 0:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            draws = torch.tensor(drawn)[:, None].to(logprobs)
            chances = logprobs.exp() if self._temperature == 1 else _tempered(logprobs, self._temperature)
            below = chances.cumsum_(-1)
            tokens = torch.searchsorted(below, draws * below[:, -1:], right=True)
            if min(drawn) < 0:
                tokens = torch.where(draws < 0, logprobs.argmax(-1, keepdim=True), tokens)
        for row, step, logprob in zip(rows, steps, logprobs.gather(1, tokens)[:, 0].tolist(), strict=True):
            self.logprobs[row][step:] = [logprob]
        return tokens[:, 0].tolist()

"""The score of one run: log P(answer) - log P(foil), over whole answers."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.models.engine import Engine, answer_targets
from lumos_mi.models.passes import points
from lumos_mi.models.tokens import Row


class Scorer:
    """Scores the final states at `at`, for an answer's row and perhaps a foil's that start at row `first`."""

    def __init__(self, engine: Engine, rows: Sequence[Row], first: int) -> None:
        self._engine, self._row = engine, rows[0]
        targets = answer_targets(rows, first)
        # The answer and the foil are predicted from the same state for as long as they share tokens.
        contexts: dict[tuple[int, ...], tuple[int, int, int]] = {}
        which = [
            contexts.setdefault(rows[row - first].ids[: position + 1], (len(contexts), row, position))[0]
            for row, position in targets.at.tolist()
        ]
        self.at = points((row, position) for _, row, position in contexts.values())
        self._which, self._tokens = np.array(which), targets.tokens
        self._signs = torch.from_numpy(np.where(targets.at[:, 0] == first, 1, -1))

    def __call__(self, finals: Float[Tensor, "cell point d_model"]) -> Float[np.ndarray, "cell"]:
        cells, count = finals.shape[:2]
        which = (np.arange(cells)[:, None] * count + self._which).ravel()
        logprobs = self._engine.logprobs(finals.flatten(0, 1), which, np.tile(self._tokens, cells))
        scores = (logprobs.view(cells, -1) * self._signs).sum(1).double().numpy()
        if not np.isfinite(scores).all():
            raise self._engine.not_finite("scores", self._row)
        return scores

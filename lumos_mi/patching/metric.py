"""The score of one run: by default log P(answer) - log P(foil), over whole answers."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.models.engine import Engine, answer_targets
from lumos_mi.models.passes import points
from lumos_mi.prompts.rows import Row

# A function is given the logits after the prompt, as [run, vocab], and returns one number a run.
Metric: TypeAlias = str | Callable[[Tensor], Tensor]

# Below these differences between the clean and corrupt scores, dividing would blow noise up into an effect.
SMALLEST_GAPS = {"logprob": 1.0, "probability": 0.01}


class Scorer:
    """Scores the final states at `at`, for an answer's row and perhaps a foil's that start at row `first`."""

    def __init__(self, engine: Engine, rows: Sequence[Row], first: int, metric: Metric) -> None:
        self._engine, self._rows, self._metric = engine, rows, metric
        if callable(metric):
            self.at = points([(first, rows[0].prompt_length - 1)])
            return
        targets = answer_targets(rows, first)
        # The answer and the foil are predicted from the same state for as long as they share tokens.
        contexts: dict[tuple[int, ...], tuple[int, int, int]] = {}
        which = [
            contexts.setdefault(rows[row - first].ids[: position + 1], (len(contexts), row, position))[0]
            for row, position in targets.at.tolist()
        ]
        self.at = points((row, position) for _, row, position in contexts.values())
        self._which, self._tokens = np.array(which), targets.tokens
        self._owner = torch.from_numpy(targets.at[:, 0] - first)

    def __call__(self, finals: Float[Tensor, "run point d_model"]) -> Float[Tensor, "run"]:
        scores = self._custom(self._metric, finals) if callable(self._metric) else self._of_answers(finals)
        if not scores.isfinite().all():
            raise self._engine.not_finite("scores", self._rows[0])
        return scores.cpu().double()

    def _of_answers(self, finals: Float[Tensor, "run point d_model"]) -> Float[Tensor, "run"]:
        runs, count = finals.shape[:2]
        if self._metric == "logprob" and len(self._which) == 2 * count:
            # Every state predicts a token of each, so the softmax's denominators cancel.
            logits = self._engine.backend.some_logits(finals.flatten(0, 1), self._tokens.tolist())
            each = logits.unflatten(0, (runs, count))[:, self._which, np.arange(len(self._which))].cpu()
        else:
            which = (np.arange(runs)[:, None] * count + self._which).ravel()
            each = self._engine.logprobs(finals.flatten(0, 1), which, np.tile(self._tokens, runs)).view(runs, -1)
        sums = each.new_zeros(runs, len(self._rows), dtype=torch.float64).index_add(1, self._owner, each.double())
        sums = sums.exp() if self._metric == "probability" else sums
        return sums[:, 0] - sums[:, 1:].sum(1)

    def _custom(
        self, metric: Callable[[Tensor], Tensor], finals: Float[Tensor, "run 1 d_model"]
    ) -> Float[Tensor, "run"]:
        found = []
        for part in finals[:, 0].split(self._engine.unembed_rows):
            found.append(torch.as_tensor(metric(self._engine.backend.unembed(part))))
            if found[-1].shape != (len(part),):
                raise InputError(
                    f"The metric got logits [run, vocab] for {len(part)} runs and must return one number for "
                    f"each, not shape {list(found[-1].shape)}."
                )
        return torch.cat(found)

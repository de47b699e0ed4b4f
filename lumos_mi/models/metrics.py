"""What an intervention is measured by: hidden states, logits, or the scores of whole answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.models.engine.engine import Engine, answer_targets
from lumos_mi.models.engine.taps import Stop
from lumos_mi.models.interventions import Points, points
from lumos_mi.prompts.rows import Row


class Metric(ABC):
    """A function of the states at the points `at`. They are the last layer's output, unless `place` names another."""

    at: Points
    place: Stop | None = None

    @abstractmethod
    def of(self, engine: Engine, states: Float[Tensor, "run point width"]) -> Float[Tensor, "run ..."]: ...


@dataclass(eq=False)
class States(Metric):
    """The states themselves."""

    at: Points
    place: Stop | None = None

    def of(self, engine: Engine, states: Float[Tensor, "run point width"]) -> Float[Tensor, "run point width"]:
        return states


@dataclass(eq=False)
class OfLogits(Metric):
    """A function from the logits at one point, [run, vocab], to one number for each run."""

    at: Points
    function: Callable[[Tensor], Tensor]

    def of(self, engine: Engine, states: Float[Tensor, "run 1 d_model"]) -> Float[Tensor, "run"]:
        parts = states[:, 0].split(engine.unembed_rows)
        return torch.cat([_one_each(self.function, engine.backend.unembed(part)) for part in parts])


class Applied(Metric):
    """A function from another metric's values to one number for each run."""

    def __init__(self, inner: Metric, function: Callable[[Tensor], Tensor]) -> None:
        self.at, self.place, self._inner, self._function = inner.at, inner.place, inner, function

    def of(self, engine: Engine, states: Float[Tensor, "run point width"]) -> Float[Tensor, "run"]:
        return _one_each(self._function, self._inner.of(engine, states))


def _one_each(function: Callable[[Tensor], Tensor], values: Float[Tensor, "run ..."]) -> Float[Tensor, "run"]:
    try:
        found = torch.as_tensor(function(values))
    except IndexError as error:
        error.add_note(f"The metric was given shape {list(values.shape)}: a row for each run, at one position.")
        raise
    if found.shape != (len(values),):
        raise InputError(
            f"The metric got a row for each of {len(values)} runs and must return one number for each, not shape "
            f"{list(found.shape)}."
        )
    return found.cpu().double()


class AnswerScores(Metric):
    """The log-probability of each row's whole answer. These rows start at number `first` in the run.

    Rows of one group are written to alike, so they are predicted from one state for as long as they share tokens. By
    default all are of one group.
    """

    def __init__(self, rows: Sequence[Row], first: int = 0, groups: Sequence[int] | None = None) -> None:
        targets, groups = answer_targets(rows), groups or [0] * len(rows)
        contexts: dict[tuple[int, tuple[int, ...]], tuple[int, int, int]] = {}
        which = [
            contexts.setdefault((groups[row], rows[row].ids[: position + 1]), (len(contexts), row, position))[0]
            for row, position in targets.at.tolist()
        ]
        self.at = points((first + row, position) for _, row, position in contexts.values())
        self._which, self._tokens = np.array(which), targets.tokens
        self._owners, self._count = torch.from_numpy(targets.at[:, 0]), len(rows)

    def of(self, engine: Engine, states: Float[Tensor, "run point d_model"]) -> Float[Tensor, "run row"]:
        runs, count = states.shape[:2]
        which = (np.arange(runs)[:, None] * count + self._which).ravel()
        found = engine.shrinking(lambda: engine.logprobs(states.flatten(0, 1), which, np.tile(self._tokens, runs)))
        return self._sums(found.view(runs, -1))

    def _sums(self, by_token: Float[Tensor, "run target"]) -> Float[Tensor, "run row"]:
        sums = by_token.new_zeros(len(by_token), self._count, dtype=torch.float64)
        return sums.index_add(1, self._owners, by_token.double())


class AnswerMargin(AnswerScores):
    """The first row's score less the second's, if there is one: in log-probability, or else in probability."""

    def __init__(self, rows: Sequence[Row], first: int = 0, *, in_logs: bool = True) -> None:
        super().__init__(rows, first)
        self._in_logs = in_logs

    def of(self, engine: Engine, states: Float[Tensor, "run point d_model"]) -> Float[Tensor, "run"]:
        runs, count = states.shape[:2]
        if self._in_logs and len(self._which) == 2 * count:
            # Every state predicts a token of each, so the softmax's denominators cancel.
            logits = engine.backend.some_logits(states.flatten(0, 1), self._tokens.tolist())
            sums = self._sums(logits.unflatten(0, (runs, count))[:, self._which, np.arange(len(self._which))].cpu())
        else:
            sums = super().of(engine, states) if self._in_logs else super().of(engine, states).exp()
        return sums[:, 0] - sums[:, 1:].sum(1)

"""Running facts under many interventions at once. Each falls on the prompt's last token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.core.stats import credit
from lumos_mi.diagnosis.evidence import statements_of
from lumos_mi.facts.matching import AnswerMatcher
from lumos_mi.facts.templates import Statement
from lumos_mi.facts.trials import Trials
from lumos_mi.models.engine import answer_targets, row_sums
from lumos_mi.models.model import Model
from lumos_mi.models.passes import Read, Write, points
from lumos_mi.models.statements import continue_prompts
from lumos_mi.models.tokens import Row

Items = Int[np.ndarray, "item"]

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Step:
    """A `Write` for any fact. `which` gives each fact's row of `values`, or -1 to leave that fact alone."""

    site: str
    layer: int
    keep: float | Float[Tensor, "width"] = 1.0
    values: Float[Tensor, "value width"] | None = None
    which: Int[np.ndarray, "fact"] | None = None


Setting = Sequence[Step]


class Bench:
    """Facts in one wording. An item is a row of the trials, and `shots` gives each item's worked examples."""

    def __init__(self, model: Model, trials: Trials, shots: dict[int, str] | None = None) -> None:
        self.model, self.trials, self._shots = model, trials, shots or {}
        self._rows: dict[int, Row] = {}

    def statement(self, item: int) -> Statement:
        return statements_of(self.trials, item)[0]

    def row(self, item: int) -> Row:
        """The prompt, followed by the true answer."""
        if item not in self._rows:
            (self._rows[item],) = self.model.encoder.completions(
                [self.statement(item)], shots=self._shots.get(item, "")
            )
        return self._rows[item]

    def states(self, items: Items, layers: Sequence[int]) -> Float[Tensor, "item layer d_model"]:
        return last_states(self.model, [self.row(item) for item in items], layers)

    def probability(self, items: Items, settings: Sequence[Setting]) -> Float[np.ndarray, "setting item"]:
        """Of the whole answer: a smooth stand-in for saying it, to search with."""
        found = []
        for chunk in _chunks(items, len(settings)):
            rows = [self.row(item) for item in chunk]
            found.append(self._scores(rows, chunk, settings).exp().numpy())
        return np.hstack(found)

    def says(self, items: Items, settings: Sequence[Setting]) -> Float[np.ndarray, "setting item"]:
        """Whether real greedy generation begins with the answer."""
        found = []
        for chunk in _chunks(items, len(settings)):
            prompts = [self.row(item).prompt for item in chunk]
            facts = [self.trials.facts[index] for index in self.trials.rows["fact"].iloc[chunk]]
            matchers = [AnswerMatcher(fact) for fact in facts] * len(settings)
            said = continue_prompts(
                self.model, prompts * len(settings), matchers, _writes(prompts, chunk, settings), fewest=1
            )
            found.append(
                np.reshape([m.says(text) for m, text in zip(matchers, said, strict=True)], (len(settings), -1))
            )
        return np.hstack(found).astype(float)

    def picks(self, items: Items, setting: Setting) -> Float[np.ndarray, "item"]:
        """Whether the answer is the likeliest of all the candidates."""
        found = []
        for chunk in _chunks(items, self.trials.candidates.shape[1]):
            encode, offered = self.model.encoder.completions, self.trials.candidates[chunk] >= 0
            rows = [
                r
                for i in chunk
                for r in encode(statements_of(self.trials, i), shots=self._shots.get(i, ""), whole=True)
            ]
            scores = np.full(offered.shape, np.nan)
            scores[offered] = self._scores(rows, chunk.repeat(offered.sum(1)), [setting])[0].numpy()
            found.append(credit(scores))
        return np.concatenate(found)

    def _scores(self, rows: list[Row], owners: Items, settings: Sequence[Setting]) -> Float[Tensor, "setting row"]:
        copies = rows * len(settings)
        targets = answer_targets(copies)
        logprobs = self.model.engine.run(copies, targets=targets, writes=_writes(rows, owners, settings)).logprobs
        return row_sums(logprobs, targets, len(copies)).view(len(settings), -1)


def last_states(model: Model, rows: Sequence[Row], layers: Sequence[int]) -> Float[Tensor, "row layer d_model"]:
    at = points((index, row.prompt_length - 1) for index, row in enumerate(rows))
    return model.engine.run(rows, [Read("resid_post", layers, at)]).states[0]


def _chunks(items: Items, rows_each: int) -> Iterator[Items]:
    step = max(1, _ROWS_AT_ONCE // rows_each)
    return (items[start : start + step] for start in range(0, len(items), step))


def _writes(rows: Sequence[Row], owners: Items, settings: Sequence[Setting]) -> list[Write]:
    """For a run of one copy of the rows per setting."""
    at = points((index, row.prompt_length - 1) for index, row in enumerate(rows))
    writes = []
    for copy, setting in enumerate(settings):
        for step in setting:
            which = np.zeros(len(rows), dtype=int) if step.which is None else step.which[owners]
            own = at[which >= 0] + [copy * len(rows), 0]
            writes.append(Write(step.site, step.layer, own, step.keep, step.values, which[which >= 0]))
    return writes

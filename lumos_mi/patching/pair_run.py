"""Every patch of one pair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.core.progress import track
from lumos_mi.core.sites import HEADS, RESULT, SITES
from lumos_mi.models.engine.baseline import Baseline
from lumos_mi.models.interventions import Intervention, Points, Read, Write, points
from lumos_mi.models.metrics import Metric
from lumos_mi.models.model import Model
from lumos_mi.patching.donor import Cell, copied
from lumos_mi.patching.metric import as_metric, for_pair
from lumos_mi.patching.pairs import Pair
from lumos_mi.patching.settings import Score
from lumos_mi.prompts.rows import shared_length

_CELLS_AT_ONCE, _TOKENS_AT_ONCE = 1024, 32_768


@dataclass(frozen=True)
class PatchGrid:
    """What to patch: layers by heads or neurons at a site that has them, and otherwise layers by positions.

    Attributes:
        positions: Roles or indices of the patched prompt; None for all.
        noise: The standard deviation of noise on the subject's embeddings, which then is the corruption.
    """

    site: str
    layers: Sequence[int]
    direction: str = "restore"
    window: int = 1
    positions: Sequence[int | str] | None = None
    metric: Score = "logprob"
    noise: float | None = None
    draws: int = 1
    neurons: Sequence[int] | None = None

    @property
    def part(self) -> str | None:
        return SITES[self.site].parts


def window_of(layer: int, size: int, count: int) -> range:
    """`size` layers round one, as ROME takes them, cut at the model's ends."""
    return range(max(0, layer - size // 2), min(count, layer + (size + 1) // 2))


def in_chunks(cells: Any, length: int) -> Iterator[Any]:
    """A prompt's cells, a batch at a time. If there are several batches, a bar estimates the time that is left."""
    size = min(_CELLS_AT_ONCE, max(_TOKENS_AT_ONCE // length, 1))
    chunks = [cells[start : start + size] for start in range(0, len(cells), size)]
    return track(chunks, f"{len(cells):,} cells of one prompt", unit="batch") if len(chunks) > 1 else iter(chunks)


def embedding_deviation(model: Model) -> float:
    count = len(model.tokenizer)
    return float(model.embed([[token] for token in range(0, count, 1 + count // 8192)]).std())


@dataclass(frozen=True, eq=False)
class _Draw:
    """One source run and one target run, by the numbers of their first rows."""

    source: int
    target: int
    metric: Metric


class PairRun:
    """A pair's two runs, ready to patch.

    Attributes:
        target: The side that is patched: the corrupt one when restoring.
        covered: The columns that have a patch.
    """

    def __init__(
        self, model: Model, pair: Pair, grid: PatchGrid, rng: np.random.Generator, spans: Sequence[str] = ()
    ) -> None:
        """With `spans`, those are the columns, and each is patched whole."""
        # A head's result is a linear map of its z, which is far narrower.
        site = HEADS if grid.site == RESULT else grid.site
        grid = replace(grid, site=site, metric=for_pair(model, grid.metric, pair.clean))
        self._model, self._grid, self._size = model, grid, len(pair.clean.rows)
        restoring = grid.direction == "restore"
        self.target = pair.corrupt if restoring else pair.clean
        self._rows = [*pair.clean.rows, *pair.corrupt.rows * grid.draws]
        self._noise = self._draw_noise(pair, rng)
        firsts = [self._size * (1 + draw) for draw in range(grid.draws)]
        clean = as_metric(model, grid.metric, pair.clean)
        corrupts = [as_metric(model, grid.metric, pair.corrupt, first) for first in firsts]
        self._draws = [
            _Draw(0, first, corrupt) if restoring else _Draw(first, 0, clean)
            for first, corrupt in zip(firsts, corrupts, strict=True)
        ]

        aligned = [(a, b) if restoring else (b, a) for a, b in pair.aligned]
        aligned = [(source, target) for source, target in aligned if self.target.is_among(target, grid.positions)]
        # Until the runs part they are the same, and a patch changes nothing. Edits may tell them apart sooner,
        # and so does an encoder, which reads both ways.
        parts_at_once = model.is_edited or model.encoder_layers > 0
        same = 0 if parts_at_once else shared_length(pair.clean.prompt.ids, pair.corrupt.prompt.ids)
        same = min(same, pair.clean.prompt.subject_tokens()[0]) if self._noise else same
        self._moved = [(source, target) for source, target in aligned if max(source, target) >= same]
        length, self._parts = self.target.prompt.prompt_length, np.array(grid.neurons or range(model.parts(site)))
        tokens = np.ones((len(self._parts), length), dtype=bool) if grid.part else np.eye(length, dtype=bool)
        if spans:
            tokens = np.array([[name in self.target.roles(p) for p in range(length)] for name in spans])
        self.covered = tokens[:, [target for _, target in aligned]].any(1)
        self._members: Bool[np.ndarray, "column moved"] = tokens[:, [target for _, target in self._moved]]

        reads = [self._read(draw.source, [source for source, _ in self._moved]) for draw in self._draws]
        self._run = model.baseline(self._rows, reads, self._noise)
        self.clean = float(self._run.measure([Intervention()], clean))
        self.corrupt = float(np.mean([float(self._run.measure([Intervention()], metric)) for metric in corrupts]))
        self._unpatched = self.corrupt if restoring else self.clean

    def _read(self, row: int, positions: Sequence[int]) -> Read:
        return Read(self._grid.site, range(self._model.n_layers), points((row, p) for p in positions))

    def _at(self, first: int, positions: Sequence[int]) -> tuple[Points, np.ndarray]:
        """The positions in both the answer's row and the foil's, and each point's index among the positions."""
        at = points((first + row, position) for row in range(self._size) for position in positions)
        return at, np.tile(np.arange(len(positions)), self._size)

    def _draw_noise(self, pair: Pair, rng: np.random.Generator) -> list[Write]:
        if self._grid.noise is None:
            return []
        subject, writes = pair.clean.prompt.subject_tokens(), []
        for draw in range(self._grid.draws):
            at, which = self._at(self._size * (1 + draw), subject)
            values = torch.from_numpy(self._grid.noise * rng.standard_normal((len(subject), self._model.d_model)))
            writes.append(Write("resid_pre", 0, at, 1.0, values, which))
        return writes

    @property
    def live(self) -> Bool[np.ndarray, "layer column"]:
        """The cells where a patch can change anything."""
        return np.tile(self._members.any(1), (len(self._grid.layers), 1))

    def exact(self, chosen: Bool[np.ndarray, "layer column"] | None = None) -> Float[np.ndarray, "layer column"]:
        """The score after each real patch, or only the chosen ones, averaged over the draws."""
        cells = np.argwhere(self.live if chosen is None else self.live & chosen)
        values = np.full(self.live.shape, np.where(self.covered if chosen is None else chosen, self._unpatched, np.nan))
        for chunk in in_chunks(cells, self.target.prompt.prompt_length):
            scores = [
                self._run.measure(list(self._cells(draw, states, chunk)), draw.metric)
                for draw, states in zip(self._draws, self._run.states, strict=True)
            ]
            values[tuple(chunk.T)] = torch.stack(scores).mean(0).numpy()
        return values

    def _cells(
        self, draw: _Draw, states: Float[Tensor, "moved layer width"], cells: Int[np.ndarray, "cell 2"]
    ) -> Iterator[Intervention]:
        """They share their points and their layers' states, so that the engine can make many in one operation."""
        grid, tables = self._grid, states.unbind(1)

        @cache
        def places(members: tuple[int, ...]) -> tuple[Points, np.ndarray]:
            at, which = self._at(draw.target, [self._moved[member][1] for member in members])
            return at, np.array(members)[which]

        for index, column in cells.tolist():
            at, which = places(tuple(np.flatnonzero(self._members[column]).tolist()))
            layers = window_of(grid.layers[index], grid.window, self._model.n_layers)
            own = (Cell(grid.site, layer, {}, self._parts[column] if grid.part else None) for layer in layers)
            yield Intervention([copied(self._model, cell, at, tables[cell.layer], which) for cell in own])

    def attribution(self) -> Float[np.ndarray, "layer column"]:
        """Every patch to first order: the change of state, times the score's gradient in the target run."""
        model, grid, targets = self._model, self._grid, [target for _, target in self._moved]
        values = np.full(self.live.shape, np.where(self.covered, self._unpatched, np.nan))
        for draw, source in zip(self._draws if targets else (), self._run.states, strict=False):
            at, which = self._at(draw.target, targets)
            with torch.enable_grad():
                nudge = torch.zeros_like(source, requires_grad=True)
                nudges = [Write(grid.site, layer, at, 1.0, nudge[:, layer], which) for layer in range(model.n_layers)]
                run = self._target_run(draw, [self._read(draw.target, targets)], nudges)
                score = run.measure([Intervention()], as_metric(model, grid.metric, self.target)).sum()
                if not score.requires_grad:
                    raise InputError("Attribution needs a metric made of differentiable torch operations.")
                (gradient,) = torch.autograd.grad(score, nudge)
            change = ((source - run.states[0].detach()) * gradient).cpu().double()
            if grid.part:
                by_layer = change.unflatten(2, (model.parts(grid.site), -1)).sum((0, 3))[:, self._parts]
            else:
                by_layer = change.sum(2).T @ torch.from_numpy(self._members.T).double()
            sums = [by_layer[window_of(layer, grid.window, model.n_layers)].sum(0) for layer in grid.layers]
            values += torch.stack(sums).numpy() / len(self._draws)
        return values

    def _target_run(self, draw: _Draw, reads: Sequence[Read], writes: Sequence[Write]) -> Baseline:
        """The draw's target rows alone, renumbered from 0, so that the backward pass covers no others."""
        shift = np.array([draw.target, 0])
        noise = [write for write in self._noise if write.at[0, 0] == draw.target]
        return self._model.baseline(
            self.target.rows,
            [replace(read, at=read.at - shift) for read in reads],
            [replace(write, at=write.at - shift) for write in (*noise, *writes)],
            gradients=True,
        )

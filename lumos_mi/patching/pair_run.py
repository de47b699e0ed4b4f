"""Every patch of some pairs. Short pairs share their passes through the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.core.progress import track
from lumos_mi.core.sites import HEADS, RESULT, SITES
from lumos_mi.core.text import shared_length
from lumos_mi.models.engine.baseline import Baseline, Sweep
from lumos_mi.models.interventions import Intervention, Points, Read, Write, points
from lumos_mi.models.metrics import Metric
from lumos_mi.models.model import Model
from lumos_mi.patching.donor import Cell, copied
from lumos_mi.patching.metric import as_metric, for_pair
from lumos_mi.patching.pairs import Pair
from lumos_mi.patching.settings import Score
from lumos_mi.prompts.rows import Row

_CELLS_AT_ONCE, _TOKENS_AT_ONCE = 1024, 32_768
# Each draw of noise has rows of its own in the baseline.
_MOST_DRAWS = 8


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
    """Cells on prompts of this length, a batch at a time. With several batches, a bar estimates the time left."""
    size = min(_CELLS_AT_ONCE, max(_TOKENS_AT_ONCE // length, 1))
    chunks = [cells[start : start + size] for start in range(0, len(cells), size)]
    return track(chunks, f"{len(cells):,} cells", unit="batch") if len(chunks) > 1 else iter(chunks)


def embedding_deviation(model: Model) -> float:
    count = len(model.tokenizer)
    return float(model.embed([[token] for token in range(0, count, 1 + count // 8192)]).std())


@dataclass(frozen=True, eq=False)
class _Draw:
    """One source run and one target run, by the numbers of their first rows."""

    source: int
    target: int
    metric: Metric


class Models(NamedTuple):
    """Which makes each run. They differ only where there is a donor."""

    clean: Model
    corrupt: Model


class PairRun:
    """A pair's two runs, which `started` makes ready to patch.

    Attributes:
        target: The side that is patched: the corrupt one when restoring.
        covered: The columns that have a patch.
    """

    def __init__(
        self, models: Models, pair: Pair, grid: PatchGrid, rng: np.random.Generator, spans: Sequence[str], first: int
    ) -> None:
        """With `spans`, those are the columns, and each is patched whole. `first` is the number of its first row."""
        restoring, is_one = grid.direction == "restore", models.clean is models.corrupt
        model = models.corrupt if restoring else models.clean
        # A head's result is a linear map of its z, which is far narrower.
        site = HEADS if grid.site == RESULT and is_one else grid.site
        grid = replace(grid, site=site, metric=for_pair(models.clean, grid.metric, pair.clean))
        self._model, self._grid, self._size = model, grid, len(pair.clean.rows)
        self.target = pair.corrupt if restoring else pair.clean
        self.rng, self.rows = rng, [*pair.clean.rows, *pair.corrupt.rows * grid.draws]
        firsts = [first + self._size * (1 + draw) for draw in range(grid.draws)]
        self.noise = self._draw_noise(pair, firsts)
        clean = as_metric(model, grid.metric, pair.clean, first)
        corrupts = [as_metric(model, grid.metric, pair.corrupt, own) for own in firsts]
        self._sides = [clean, *corrupts]
        self._draws = [
            _Draw(first, own, corrupt) if restoring else _Draw(own, first, clean)
            for own, corrupt in zip(firsts, corrupts, strict=True)
        ]

        aligned = [(a, b) if restoring else (b, a) for a, b in pair.aligned]
        aligned = [(source, target) for source, target in aligned if self.target.is_among(target, grid.positions)]
        # Until the runs part they are the same, and a patch changes nothing. Edits may tell them apart sooner,
        # and so does an encoder, which reads both ways.
        parts_at_once = model.is_edited or model.encoder_layers > 0 or not is_one
        same = 0 if parts_at_once else shared_length(pair.clean.prompt.ids, pair.corrupt.prompt.ids)
        same = min(same, pair.clean.prompt.subject_tokens()[0]) if self.noise else same
        self._moved = [(source, target) for source, target in aligned if max(source, target) >= same]
        length, self._parts = self.target.prompt.prompt_length, np.array(grid.neurons or range(model.parts(site)))
        tokens = np.ones((len(self._parts), length), dtype=bool) if grid.part else np.eye(length, dtype=bool)
        if spans:
            tokens = np.array([[name in self.target.roles(p) for p in range(length)] for name in spans])
        self.covered = tokens[:, [target for _, target in aligned]].any(1)
        self._members: Bool[np.ndarray, "column moved"] = tokens[:, [target for _, target in self._moved]]

        self.reads = [self._read(draw.source, [source for source, _ in self._moved]) for draw in self._draws]

    def begin(
        self, of_clean: Baseline, of_corrupt: Baseline, sources: Sequence[Float[Tensor, "moved layer width"]]
    ) -> None:
        """Take each model's baseline, and the results of its own `reads`."""
        self.run, self._sources = of_corrupt if self._grid.direction == "restore" else of_clean, sources
        sweeps = [([Intervention()], metric) for metric in self._sides]
        self.clean, *corrupts = map(float, of_corrupt.measure_each(sweeps))
        if of_clean is not of_corrupt:
            self.clean = float(of_clean.measure(*sweeps[0]))
        self.corrupt = float(np.mean(corrupts))
        self._unpatched = self.corrupt if self._grid.direction == "restore" else self.clean

    def _read(self, row: int, positions: Sequence[int]) -> Read:
        return Read(self._grid.site, range(self._model.n_layers), points((row, p) for p in positions))

    def _at(self, first: int, positions: Sequence[int]) -> tuple[Points, np.ndarray]:
        """The positions in both the answer's row and the foil's, and each point's index among the positions."""
        at = points((first + row, position) for row in range(self._size) for position in positions)
        return at, np.tile(np.arange(len(positions)), self._size)

    def _draw_noise(self, pair: Pair, firsts: Sequence[int]) -> list[Write]:
        if self._grid.noise is None:
            return []
        subject, writes = pair.clean.prompt.subject_tokens(), []
        for first in firsts:
            at, which = self._at(first, subject)
            values = torch.from_numpy(self._grid.noise * self.rng.standard_normal((len(subject), self._model.d_model)))
            writes.append(Write("resid_pre", 0, at, 1.0, values, which))
        return writes

    @property
    def live(self) -> Bool[np.ndarray, "layer column"]:
        """The cells where a patch can change anything."""
        return np.tile(self._members.any(1), (len(self._grid.layers), 1))

    def unchanged(self, chosen: Bool[np.ndarray, "layer column"] | None) -> Float[np.ndarray, "layer column"]:
        """The score in each cell that has a patch, or only the chosen ones, if it changed nothing."""
        return np.full(self.live.shape, np.where(self.covered if chosen is None else chosen, self._unpatched, np.nan))

    def sweeps(self, cells: Int[np.ndarray, "cell 2"]) -> list[Sweep]:
        """One for each draw."""
        sources = zip(self._draws, self._sources, strict=True)
        return [(list(self._cells(draw, states, cells)), draw.metric) for draw, states in sources]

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
        values = self.unchanged(None)
        for draw, source in zip(self._draws if targets else (), self._sources, strict=False):
            at, which = self._at(draw.target, targets)
            with torch.enable_grad():
                nudge = torch.zeros_like(source, requires_grad=True)
                nudges = [Write(grid.site, layer, at, 1.0, nudge[:, layer], which) for layer in range(model.n_layers)]
                run = self._target_run(draw, [self._read(draw.target, targets)], nudges)
                score = run.measure([Intervention()], as_metric(model, grid.metric, self.target)).sum()
                if not score.requires_grad:
                    raise InputError("Attribution needs a metric made of differentiable torch operations.")
                (gradient,) = torch.autograd.grad(score, nudge)
            change = ((source - run.states[0].detach().to(source)) * gradient).cpu().double()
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
        noise = [write for write in self.noise if write.at[0, 0] == draw.target]
        return self._model.baseline(
            self.target.rows,
            [replace(read, at=read.at - shift) for read in reads],
            [replace(write, at=write.at - shift) for write in (*noise, *writes)],
            gradients=True,
        )


def started(
    model: Model, pairs: Sequence[tuple[Pair, PatchGrid]], seed: int, spans: Sequence[str], donor: Model | None = None
) -> Iterator[list[PairRun]]:
    """The pairs in order, in groups that have one baseline. A `donor` makes the clean runs."""
    models, restoring = Models(donor or model, model), pairs[0][1].direction == "restore"
    groups: list[list[int]] = []
    rows: list[Row] = []
    for index, (pair, _) in enumerate(pairs):
        own = [*pair.clean.rows, *pair.corrupt.rows]
        if not (groups and model.share_passes([*rows, *own]) and len(groups[-1]) * pairs[0][1].draws < _MOST_DRAWS):
            groups.append([])
            rows = []
        groups[-1].append(index)
        rows += own
    for group in track(groups, "Patching", unit="batch"):
        runs: list[PairRun] = []
        for index in group:
            first = sum(len(run.rows) for run in runs)
            runs.append(PairRun(models, *pairs[index], np.random.default_rng([seed, index]), spans, first))
        rows, reads = [row for run in runs for row in run.rows], [read for run in runs for read in run.reads]
        noise = [write for run in runs for write in run.noise]
        of_corrupt = model.baseline(rows, () if donor and restoring else reads, noise)
        of_clean = donor.baseline(rows, reads if restoring else (), noise) if donor else of_corrupt
        sources = iter((of_clean if restoring else of_corrupt).states)
        for run in runs:
            run.begin(of_clean, of_corrupt, [next(sources) for _ in run.reads])
        yield runs


def exact(
    runs: Sequence[PairRun], chosen: Bool[np.ndarray, "layer column"] | None = None
) -> list[Float[np.ndarray, "layer column"]]:
    """For a group's runs, the score after each real patch, or only the chosen ones, averaged over the draws."""
    values = [run.unchanged(chosen) for run in runs]
    live = [np.argwhere(run.live if chosen is None else run.live & chosen) for run in runs]
    cells = np.concatenate([np.c_[np.full(len(own), index), own] for index, own in enumerate(live)])
    cells = cells[np.argsort(cells[:, 1], kind="stable")]
    for chunk in in_chunks(cells, max(run.target.prompt.prompt_length for run in runs)):
        each = {index: chunk[chunk[:, 0] == index, 1:] for index in np.unique(chunk[:, 0])}
        scores = runs[0].run.measure_each([sweep for index, own in each.items() for sweep in runs[index].sweeps(own)])
        draws = len(scores) // len(each)
        for start, (index, own) in zip(range(0, len(scores), draws), each.items(), strict=True):
            values[index][tuple(own.T)] = torch.stack(scores[start : start + draws]).mean(0).numpy()
    return values

"""Generation. On the native backend, new tokens grow on the prompts' tree and share its cache."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import Cache, DynamicLayer

from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.engine import Engine, taps_for
from lumos_mi.models.packing import Batch, trees
from lumos_mi.models.passes import Read, Write, points
from lumos_mi.prompts.rows import Row

Finished = Callable[[int, Sequence[int]], bool]
# Given rows, how many tokens they have made so far, and their logits.
Choose = Callable[[Sequence[int], int, Float[Tensor, "row vocab"]], list[int]]
# A step costs nearly as much for one row as for forty, and most rows end long before the limit. So after this many
# tokens, and after each doubling of that, the rows that go on are gathered from all trees into new ones.
_FIRST_LEG = 192


def _likeliest(rows: Sequence[int], step: int, logits: Float[Tensor, "row vocab"]) -> list[int]:
    return logits.argmax(-1).tolist()


class Sampler:
    """Draws each row's tokens from a random stream of its own, so that batching does not change them.

    A row whose stream is None is greedy. `logprobs` has each token's log-probability at a temperature of 1.
    """

    def __init__(self, streams: Sequence[np.random.Generator | None], temperature: float) -> None:
        self._streams, self._temperature = streams, temperature
        # A step that is run again, once memory has run out, gets the same number.
        self._drawn: list[list[float]] = [[] for _ in streams]
        self.logprobs: list[list[float]] = [[] for _ in streams]

    def __call__(self, rows: Sequence[int], step: int, logits: Float[Tensor, "row vocab"]) -> list[int]:
        logprobs = logits.float().log_softmax(-1).cpu()
        tokens = logprobs.argmax(-1).tolist()
        for index, row in enumerate(rows):
            if (stream := self._streams[row]) is not None:
                if step == len(self._drawn[row]):
                    self._drawn[row].append(stream.random())
                below = (logprobs[index] / self._temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
                tokens[index] = int(torch.searchsorted(below, self._drawn[row][step] * below[-1], right=True))
            self.logprobs[row][step:] = [float(logprobs[index, tokens[index]])]
        return tokens


def generate(
    engine: Engine,
    rows: Sequence[Row],
    most: int,
    finished: Finished,
    writes: Sequence[Write] = (),
    *,
    cache: bool = True,
    choose: Choose = _likeliest,
    expected: int = 0,
) -> list[list[int]]:
    """Each row's next tokens: `most` of them, or until `finished(row, tokens so far)`.

    Where rows run long, `expected` says how long, which sizes the batches.
    """
    made: list[list[int]] = [[] for _ in rows]

    def advance(active: Sequence[int], states: Float[Tensor, "row d_model"]) -> list[int]:
        """Append each row's next token, and say which of `active` go on."""
        for start in range(0, len(active), engine.unembed_rows):
            part = slice(start, start + engine.unembed_rows)
            logits = engine.backend.unembed(states[part])
            if len(bad := (~logits.amax(-1).isfinite()).nonzero()):
                raise engine.not_finite("logits", rows[active[part][int(bad[0])]])
            for row, token in zip(active[part], choose(active[part], len(made[active[start]]), logits), strict=True):
                made[row].append(token)
        return [i for i, row in enumerate(active) if not finished(row, made[row]) and len(made[row]) < most]

    def attempt() -> list[list[int]]:
        backend = engine.backend
        for tokens in made:
            tokens.clear()
        if cache and isinstance(backend, NativeBackend) and backend.can_pack(max(len(r.ids) for r in rows) + most):
            written = [*engine.edit_writes([row.extended([0] * most) for row in rows]), *writes]
            going, done = set(range(len(rows))), 0
            while going:
                steps = max(done, _FIRST_LEG)
                growth = min(expected, steps * 2 // 3)
                # Steps add one node a row, so larger trees than usual keep their matrix products efficient.
                cap = engine.node_cap * min(2 + growth // 20, 6)
                so_far = [(*row.ids, *made[n]) if n in going else () for n, row in enumerate(rows)]
                going, done = set(), done + steps
                for tree in trees(so_far, written, cap, growth):
                    going.update(_grow(engine, backend, tree, steps, made, written, advance))
            return made
        active = list(range(len(rows)))
        while active:
            longer = [row.extended(tokens) for row, tokens in zip(rows, made, strict=True)]
            ends = points((row, len(longer[row].ids) - 1) for row in active)
            final = engine.run(longer, [Read("resid_post", [engine.n_layers - 1], ends)], writes=writes)
            active = [active[i] for i in advance(active, final.states[0][:, 0])]
        return made

    with engine.backend.running():
        return engine.shrinking(attempt)


class _RoomyLayer(DynamicLayer):
    """One layer's keys and values, with room to grow. transformers' own copies them all at every step."""

    def update(self, keys: Tensor, values: Tensor, *rest: Any, **more: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._room = [keys[:, :, :0], values[:, :, :0]]
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if end > self._room[0].shape[2]:
            spare = end + end // 2 - start
            self._room = [torch.nn.functional.pad(room[:, :, :start], (0, 0, 0, spare)) for room in self._room]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values


def _grow(
    engine: Engine,
    backend: NativeBackend,
    batch: Batch,
    steps: int,
    made: list[list[int]],
    writes: Sequence[Write],
    advance: Callable[[Sequence[int], Float[Tensor, "row d_model"]], list[int]],
) -> list[int]:
    """Give each row up to `steps` more tokens, and say which rows would go on."""
    cache = Cache(layer_class_to_replicate=_RoomyLayer)
    depth = (batch.slots >= 0).sum(1) - 1
    for _ in range(steps):
        assert batch.sees is not None
        ends = batch.slots[np.arange(len(depth)), depth]
        taps = taps_for(batch, writes)
        taps.wanted[engine.last_place].append(ends)
        backend.forward(batch, taps, cache)
        going = advance(batch.rows.tolist(), taps.found[engine.last_place][0])
        if not going:
            return []
        active, depth, order = batch.rows[going], depth[going] + 1, np.arange(len(going))
        slots = np.full((len(active), depth.max() + 1), -1)
        slots[order, depth] = order
        sees = np.hstack([batch.sees[ends[going]], np.eye(len(active), dtype=bool)])
        batch = Batch(np.array([[made[row][-1] for row in active]]), active, slots, depth, sees)
    return list(batch.rows.tolist())

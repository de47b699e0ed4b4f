"""The rows that are being generated together: one sequence of nodes with one cache, which rows join and leave."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.linalg import block_diag
from torch import Tensor
from transformers import Cache, DynamicLayer

from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.engine import taps_for
from lumos_mi.models.packing import Batch
from lumos_mi.models.passes import Write
from lumos_mi.models.taps import Place


class _RoomyLayer(DynamicLayer):
    """One layer's keys and values, with room to grow. transformers' own copies them all at every step."""

    def update(self, keys: Tensor, values: Tensor, *rest: Any, **more: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._room = [keys[:, :, :0], values[:, :, :0]]
        start = self.get_seq_length()
        end = start + keys.shape[2]
        if end > self._room[0].shape[2]:
            spare = end + end // 4 - start
            self._room = [torch.nn.functional.pad(room[:, :, :start], (0, 0, 0, spare)) for room in self._room]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values

    def keep(self, kept: Int[np.ndarray, "key"]) -> None:
        for room in self._room:
            room[:, :, : len(kept)] = room[:, :, kept]
        self.keys, self.values = (room[:, :, : len(kept)] for room in self._room)


class Growing:
    """`rows` are those that have a token waiting to be run. The cache forgets keys once `slack` of them are unused."""

    def __init__(self, backend: NativeBackend, writes: Sequence[Write], last: Place, slack: int) -> None:
        self._backend, self._writes, self._last, self._slack = backend, writes, last, slack
        self._cache = Cache(layer_class_to_replicate=_RoomyLayer)
        self.rows: Int[np.ndarray, "row"] = np.zeros(0, dtype=int)
        self._depth, self._tokens = self.rows, self.rows
        self._sees: Bool[np.ndarray, "row key"] = np.zeros((0, 0), dtype=bool)

    @property
    def keys_in_use(self) -> int:
        return int(self._sees.any(0).sum())

    def step(self, joining: Batch | None) -> Float[Tensor, "row d_model"]:
        """Run the waiting tokens, and a tree whose rows join. Returns the last state of each of `rows`."""
        self._forget(always=joining is not None)
        count, order = len(self.rows), np.arange(len(self.rows))
        width = max(self._depth.max(initial=0) + 1, 0 if joining is None else joining.slots.shape[1])
        slots = np.full((count, width), -1)
        slots[order, self._depth] = order
        ids, rows, depth, sees = self._tokens, self.rows, self._depth, np.hstack([self._sees, np.eye(count) > 0])
        if joining is not None:
            moved = np.where(joining.slots < 0, -1, joining.slots + count)
            slots = np.vstack([slots, np.pad(moved, ((0, 0), (0, width - moved.shape[1])), constant_values=-1)])
            ids, rows, depth = np.r_[ids, joining.ids[0]], np.r_[rows, joining.rows], np.r_[depth, joining.depth]
            sees = block_diag(sees, joining.sees)
        ascending = rows.argsort()
        batch, ends = Batch(ids[None], rows[ascending], slots[ascending], depth, sees), slots.max(1)
        taps = taps_for(batch, self._writes)
        taps.wanted[self._last].append(ends)
        self._backend.forward(batch, taps, self._cache)
        self.rows, self._depth, self._sees = rows, depth[ends] + 1, sees[ends]
        return taps.found[self._last][0]

    def go_on(self, which: Sequence[int], tokens: Sequence[int]) -> None:
        """Keep these of `rows`, each with the token that it runs next. The others leave."""
        chosen = np.array(which, dtype=int)
        self.rows, self._depth, self._sees = self.rows[chosen], self._depth[chosen], self._sees[chosen]
        self._tokens = np.array(tokens, dtype=int)

    def _forget(self, *, always: bool) -> None:
        kept = np.flatnonzero(self._sees.any(0))
        if self._sees.shape[1] - len(kept) > (0 if always else self._slack):
            self._sees = self._sees[:, kept]
            for layer in self._cache.layers:
                assert isinstance(layer, _RoomyLayer)
                layer.keep(kept)

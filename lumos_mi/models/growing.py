"""The rows that are being generated together: one sequence of nodes with one cache, which rows join and leave."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import Cache

from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.engine import taps_for
from lumos_mi.models.packing import Batch
from lumos_mi.models.passes import Write
from lumos_mi.models.sparse_attention import Sight, attending_sparsely
from lumos_mi.models.taps import Place


class _Room(Cache):
    """Each layer's keys and values. New ones take the `places` that are free, so it is copied only to grow."""

    def __init__(self, least_dtype: torch.dtype) -> None:
        super().__init__(layers=[])
        self._least_dtype = least_dtype
        self._held: dict[tuple[int, int], Float[Tensor, "1 head place d_head"]] = {}
        self.size = 0
        self.places: Int[Tensor, "node"] = torch.zeros(0, dtype=torch.long)

    def update(self, keys: Tensor, values: Tensor, layer: int, *rest: Any, **more: Any) -> tuple[Tensor, Tensor]:
        return self._put(keys, (layer, 0)), self._put(values, (layer, 1))

    def _put(self, new: Float[Tensor, "1 head node d_head"], name: tuple[int, int]) -> Tensor:
        new = new.to(torch.promote_types(new.dtype, self._least_dtype))
        held = self._held.get(name, new[:, :, :0])
        if held.shape[2] < self.size:
            held = self._held[name] = torch.nn.functional.pad(held, (0, 0, 0, self.size - held.shape[2]))
        return held.index_copy_(2, self.places.to(held.device), new)


class Growing:
    """`rows` are those that have a token waiting to be run.

    Every tree opens with the same `opening` nodes, the stem. The first tree computes them, and they stay in the cache.
    """

    def __init__(self, backend: NativeBackend, writes: Sequence[Write], last: Place, opening: int) -> None:
        self._backend, self._writes, self._last, self._opening = backend, writes, last, opening
        self.stem_length = 0
        self._is_sparse = backend.attends_in_bands
        self._configs = backend.attention_configs()
        # torch's sparse products do not take half precision.
        self._room = _Room(torch.float32 if self._is_sparse else backend.dtype)
        self.rows: Int[np.ndarray, "row"] = np.zeros(0, dtype=int)
        self._depth, self._tokens = self.rows, self.rows
        self._sees: Bool[np.ndarray, "row place"] = np.zeros((0, 0), dtype=bool)

    def keys_in_use(self, which: Sequence[int] | None = None) -> int:
        """By all of `rows`, or by some."""
        return int((self._sees if which is None else self._sees[np.array(which, dtype=int)]).any(0).sum())

    def step(self, joining: Batch | None) -> Float[Tensor, "row d_model"]:
        """Run the waiting tokens, and a tree whose rows join. Returns the last state of each of `rows`."""
        count, order, stem = len(self.rows), np.arange(len(self.rows)), self.stem_length
        # The first tree fills an empty cache from its start, so that is where the stem lies.
        joined = np.arange(stem)
        places = self._free_places(count + (0 if joining is None else joining.ids.size - stem))
        width = max(self._depth.max(initial=0) + 1, 0 if joining is None else joining.slots.shape[1])
        slots = np.full((count, width), -1)
        slots[order, self._depth] = order
        sees = np.zeros((len(places), self._room.size), dtype=bool)
        sees[:count, : self._sees.shape[1]] = self._sees
        sees[order, places[:count]] = True
        ids, rows, depth, among = self._tokens, self.rows, self._depth, None
        if joining is not None:
            moved = np.where(joining.slots < stem, -1, joining.slots - stem + count)
            slots = np.vstack([slots, np.pad(moved, ((0, 0), (0, width - moved.shape[1])), constant_values=-1)])
            assert joining.depth is not None and joining.sees is not None
            ids, rows = np.r_[ids, joining.ids[0, stem:]], np.r_[rows, joining.rows]
            depth, joined = np.r_[depth, joining.depth[stem:]], np.r_[joined, places[count:]]
            sees[count:, joined] = among = joining.sees[stem:]
        ascending = rows.argsort()
        batch, ends = Batch(ids[None], rows[ascending], slots[ascending], depth, sees), slots.max(1)
        taps = taps_for(batch, self._writes)
        taps.wanted[self._last].append(ends)
        if self._is_sparse:
            sight = Sight(sees[:count], joined, None if among is None else self._backend.mask(among))
            with attending_sparsely(self._configs):
                self._backend.forward(batch, taps, self._room, sight.as_mask())
        else:
            self._backend.forward(batch, taps, self._room)
        self.rows, self._depth, self._sees, self.stem_length = rows, depth[ends] + 1, sees[ends], self._opening
        return taps.found[self._last][0]

    def go_on(self, which: Sequence[int], tokens: Sequence[int]) -> None:
        """Keep these of `rows`, each with the token that it runs next. The others leave."""
        chosen = np.array(which, dtype=int)
        self.rows, self._depth, self._sees = self.rows[chosen], self._depth[chosen], self._sees[chosen]
        self._tokens = np.array(tokens, dtype=int)

    def _free_places(self, count: int) -> Int[np.ndarray, "node"]:
        """Places that no row sees. Where they are too few, the room grows by a quarter more than it must."""
        taken = np.union1d(np.flatnonzero(self._sees.any(0)), np.arange(self.stem_length))
        if (needed := len(taken) + count) > self._room.size:
            self._room.size = needed + needed // 4
        places = np.setdiff1d(np.arange(self._room.size), taken, assume_unique=True)[:count]
        self._room.places = torch.from_numpy(places)
        return places

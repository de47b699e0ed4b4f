"""Generation. On the native backend, new tokens grow on the prompts' tree and share its cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import Cache

from lumos_mi.core.sites import PATTERN
from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.devices import free_memory
from lumos_mi.models.engine.engine import Engine, taps_for
from lumos_mi.models.engine.kernels import pack_weights
from lumos_mi.models.engine.packing import Batch, common_opening, trees
from lumos_mi.models.engine.sparse_attention import Sight, attending_sparsely
from lumos_mi.models.engine.taps import Stop
from lumos_mi.models.interventions import Write, points
from lumos_mi.prompts.rows import Row

IsFinished = Callable[[int, Sequence[int]], bool]
# Given rows, how many tokens each has made so far, and their logits.
Choose = Callable[[Sequence[int], Sequence[int], Float[Tensor, "row vocab"]], list[int]]
# Rows that are expected to make this many tokens join a few at a time.
_ROLLING_GROWTH = 40
# Most rows end long before a generous limit, so no more room than this is kept for one.
_MOST_GROWTH = 128
# Packing the weights takes about as long as it saves in this many steps.
_PACKING_GROWTH = 12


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
        self.places = self.places.to(held.device)
        return held.index_copy_(2, self.places, new)


class Growing:
    """`rows` are those that have a token waiting to be run.

    Every tree opens with the same `opening` nodes, the stem. The first tree computes them, and they stay in the cache.
    """

    def __init__(self, backend: NativeBackend, writes: Sequence[Write], last: Stop, opening: int) -> None:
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
        self._room.places = torch.from_numpy(places).to(self._backend.device)
        return places


def _likeliest(rows: Sequence[int], steps: Sequence[int], logits: Float[Tensor, "row vocab"]) -> list[int]:
    return logits.argmax(-1).tolist()


def generate(
    engine: Engine,
    rows: Sequence[Row],
    most: int,
    finished: IsFinished,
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
    engine.admit(rows)
    # The cache does not keep its keys in the order of their positions, by which a pattern is changed.
    cache = cache and PATTERN not in [*(edit.site for edit in engine.edits), *(write.site for write in writes)]

    def advance(active: Sequence[int], states: Float[Tensor, "row d_model"]) -> list[int]:
        """Append each row's next token, and say which of `active` go on."""
        for start in range(0, len(active), engine.unembed_rows):
            part = slice(start, start + engine.unembed_rows)
            logits = engine.backend.unchecked_logits(states[part])
            if len(bad := (~logits.amax(-1).isfinite()).nonzero()):
                raise engine.not_finite("logits", rows[active[part][int(bad[0])]])
            tokens = choose(active[part], [len(made[row]) for row in active[part]], logits)
            for row, token in zip(active[part], tokens, strict=True):
                made[row].append(token)
        return [i for i, row in enumerate(active) if not finished(row, made[row]) and len(made[row]) < most]

    def attempt() -> list[list[int]]:
        backend = engine.backend
        for tokens in made:
            tokens.clear()
        longest = max(len(row.ids) for row in rows) + most
        if cache and isinstance(backend, NativeBackend) and backend.can_pack(longest):
            written = [*engine.edit_writes([row.extended([0] * most) for row in rows]), *writes]
            _grow(engine, backend, rows, made, written, advance, min(expected, _MOST_GROWTH))
            return made
        active = list(range(len(rows)))
        while active:
            longer = [row.extended(tokens) for row, tokens in zip(rows, made, strict=True)]
            ends = points((row, len(longer[row].ids) - 1) for row in active)
            active = [active[i] for i in advance(active, engine.final_states(longer, ends, writes))]
        return made

    with engine.backend.running():
        return engine.shrinking(attempt)


def _grow(
    engine: Engine,
    backend: NativeBackend,
    rows: Sequence[Row],
    made: list[list[int]],
    writes: Sequence[Write],
    advance: Callable[[Sequence[int], Float[Tensor, "row d_model"]], list[int]],
    growth: int,
) -> None:
    """A step costs nearly as much for one row as for forty, so waiting rows take the place of those that end.

    The cache holds about `cap` nodes, if each row makes `growth` tokens. If it would pass `most`, some go back to wait.
    """
    # Every step of a streamed model reads all its weights, so it takes more rows still.
    wanted = (2 * engine.node_cap + engine.node_cap // 8 * growth) * (4 if backend.is_streamed else 1)
    cap = max(min(wanted, engine.most_cached * 2 // 3), 1)
    most = min(2 * cap, engine.most_cached)
    is_rolling = growth >= _ROLLING_GROWTH and not backend.is_streamed
    tree_cap = min(max(cap // 4, 1) if is_rolling else cap, (4 if backend.is_streamed else 2) * engine.node_cap)
    if growth >= _PACKING_GROWTH and not backend.is_streamed:
        pack_weights(backend.hf, free_memory("cpu") // 4)

    def trees_of(chosen: set[int]) -> Iterator[Batch]:
        so_far = [(*row.ids, *made[n]) if n in chosen else () for n, row in enumerate(rows)]
        return trees(so_far, writes, tree_cap, growth)

    def still_to_come(some: Iterable[int]) -> int:
        return sum(max(growth - len(made[row]), 0) for row in some)

    growing = Growing(backend, writes, engine.last_place, common_opening([row.ids for row in rows], writes))
    waiting = trees_of(set(range(len(rows))))
    tree = next(waiting, None)
    while tree is not None or len(growing.rows):
        joining = None
        if tree is not None:
            needed = growing.keys_in_use() + tree.ids.size - growing.stem_length
            if needed + still_to_come([*growing.rows, *tree.rows]) <= cap or not len(growing.rows):
                joining, tree = tree, None
        states = growing.step(joining)
        active = growing.rows.tolist()
        going = advance(active, states)
        if len(going) > 1 and growing.keys_in_use(going) + len(going) > most + growing.stem_length:
            going, later = going[: len(going) // 2], going[len(going) // 2 :]
            waiting = chain(waiting, trees_of({active[i] for i in later}))
        growing.go_on(going, [made[active[i]][-1] for i in going])
        if tree is None:
            tree = next(waiting, None)

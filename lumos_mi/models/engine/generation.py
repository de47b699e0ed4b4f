"""Generation. On the native backend, rows join and leave a running batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.core.sites import PATTERN
from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.devices import free_memory
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.engine.growing import Growing, Plan
from lumos_mi.models.engine.kernels import pack_weights
from lumos_mi.models.engine.packing import Batch, common_opening, trees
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
            _grow(engine, backend, rows, made, written, advance, min(expected, _MOST_GROWTH), most)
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
    most: int,
) -> None:
    """A step costs nearly as much for one row as for forty, so waiting rows take the place of those that end.

    The cache holds about `cap` nodes, if each row makes `growth` tokens. Past a limit, some go back to wait.
    """
    # Every step of a streamed model reads all its weights, so it takes more rows still.
    wanted = (2 * engine.node_cap + engine.node_cap // 8 * growth) * (4 if backend.is_streamed else 1)
    cap = max(min(wanted, (most_cached := engine.most_cached) // 2), 1)
    is_rolling = growth >= _ROLLING_GROWTH and not backend.is_streamed
    tree_cap = min(max(cap // 4, 1) if is_rolling else cap, (4 if backend.is_streamed else 2) * engine.node_cap)
    if growth >= _PACKING_GROWTH and not backend.is_streamed:
        pack_weights(backend.hf, free_memory("cpu") // 4)

    def trees_of(chosen: set[int]) -> Iterator[Batch]:
        so_far = [(*row.ids, *made[n]) if n in chosen else () for n, row in enumerate(rows)]
        return trees(so_far, writes, tree_cap, growth)

    def lengths(some: Iterable[int]) -> Int[np.ndarray, "row"]:
        return np.array([len(made[row]) for row in some], dtype=int)

    prompts = [row.ids for row in rows]
    opening, at_once = common_opening(prompts, writes), min(cap, sum(map(len, set(prompts))) + growth * len(rows))
    limit = min(3 * cap, most_cached) + opening
    growing = Growing(engine, backend, writes, Plan(opening, max(map(len, prompts)), growth, most, at_once, limit))
    waiting = trees_of(set(range(len(rows))))
    tree = next(waiting, None)
    while tree is not None or len(growing.rows):
        joining, so_far = None, lengths(growing.rows.tolist())
        if tree is not None:
            needed = growing.lanes.in_use().sum() + tree.ids.size - growing.stem_length
            with_tree = np.r_[so_far, lengths(tree.rows.tolist())]
            if needed + np.maximum(growth - with_tree, 0).sum() <= cap or not len(growing.rows):
                joining, tree, so_far = tree, None, with_tree
        states = growing.step(joining, so_far)
        active = growing.rows.tolist()
        going = advance(active, states)
        growing.go_on(going, [made[active[i]][-1] for i in going])
        if len(going) > 1 and growing.lanes.footprint() > limit:
            # Those in the last lanes leave, so that whole lanes are freed.
            staying = np.sort(np.argsort(growing.lanes.lane, kind="stable")[: len(going) // 2])
            waiting = chain(waiting, trees_of(set(np.delete(growing.rows, staying).tolist())))
            growing.go_on(staying.tolist(), [made[row][-1] for row in growing.rows[staying]])
            cap = max(cap * 3 // 4, 1)
        if tree is None:
            tree = next(waiting, None)

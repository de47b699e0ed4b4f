"""Batches: rows merged into prefix trees, or stacked by length. Neither has any padding."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from jaxtyping import Bool, Int

from lumos_mi.core.text import shared_length
from lumos_mi.models.interventions import Points, Write

Tokens = Sequence[int]

# A node's key is its token, plus a multiple of this for the writes that fall on it.
_TAG = 1 << 32


@dataclass(frozen=True, eq=False)
class Batch:
    """One forward pass. A slot is an index into the flattened `ids`.

    Attributes:
        rows: The rows it holds, ascending.
        slots: The slot of each of their positions, or -1 where the batch does not hold it.
        depth: For a tree, each node's position in its rows.
        sees: For a tree, whether one node may attend to another.
    """

    ids: Int[np.ndarray, "sequence token"]
    rows: Int[np.ndarray, "row"]
    slots: Int[np.ndarray, "row position"]
    depth: Int[np.ndarray, "node"] | None = None
    sees: Bool[np.ndarray, "node key"] | None = None

    def locate(self, at: Points) -> tuple[Int[np.ndarray, "n"], Int[np.ndarray, "n"]]:
        """Which of the points lie in this batch, and their slots."""
        index = np.minimum(np.searchsorted(self.rows, at[:, 0]), len(self.rows) - 1)
        chosen = np.flatnonzero((self.rows[index] == at[:, 0]) & (at[:, 1] < self.slots.shape[1]))
        slots = self.slots[index[chosen], at[chosen, 1]]
        return chosen[slots >= 0], slots[slots >= 0]


def trees(rows: Sequence[Tokens], writes: Sequence[Write], cap: int, growth: int = 0) -> Iterator[Batch]:
    """Prefix trees of about `cap` nodes, once each row has grown by `growth`.

    Rows share a node only if the same writes fall on it.
    """
    keys = _keys(rows, writes)
    paths: dict[int, list[int]] = {}
    nodes: list[int] = []
    previous: Tokens = ()
    path: list[int] = []
    for index in sorted((index for index, key in enumerate(keys) if key), key=keys.__getitem__):
        key = keys[index]
        shared = shared_length(previous, key)
        # A new tree must repeat the shared prefix, so a long one earns a larger tree.
        if paths and shared < len(key) and len(nodes) + growth * len(paths) + len(key) - shared > max(cap, 3 * shared):
            yield _tree(nodes, paths)
            paths, nodes, shared = {}, [], 0
        path = path[:shared] + list(range(len(nodes), len(nodes) + len(key) - shared))
        nodes += key[shared:]
        paths[index], previous = path, key
    if paths:
        yield _tree(nodes, paths)


def common_opening(rows: Sequence[Tokens], writes: Sequence[Write]) -> int:
    """How many nodes every tree of these rows opens with. No row's last token is among them."""
    keys = _keys(rows, writes)
    return min(shared_length(min(keys), max(keys)), min(map(len, keys)) - 1)


def _keys(rows: Sequence[Tokens], writes: Sequence[Write]) -> list[list[int]]:
    keys = [list(row) for row in rows]
    falling = defaultdict(list)
    lengths = np.array([len(key) for key in keys])
    # An edit's layers tell the same rows apart.
    for number, write in enumerate({(id(own.at), id(own.which)): own for own in writes}.values()):
        which = np.zeros(len(write.at), dtype=int) if write.which is None else write.which
        within = write.at[:, 1] < lengths[write.at[:, 0]]
        for (row, position), value in zip(write.at[within].tolist(), which[within].tolist(), strict=True):
            falling[row, position].append((number, value))
    tags: dict[tuple[tuple[int, int], ...], int] = {}
    for (row, position), found in falling.items():
        keys[row][position] += _TAG * tags.setdefault(tuple(found), len(tags) + 1)
    return keys


def _tree(nodes: list[int], paths: dict[int, list[int]]) -> Batch:
    rows = np.array(sorted(paths))
    lengths = np.array([len(paths[row]) for row in rows.tolist()])
    owners, positions = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
    slots = np.full((len(rows), lengths.max()), -1)
    slots[owners, positions] = met = np.fromiter(chain.from_iterable(map(paths.__getitem__, rows.tolist())), np.int64)
    depth, parents = np.zeros((2, len(nodes)), dtype=np.int64)
    depth[met], parents[met] = positions, np.where(positions, np.roll(met, 1), -1)
    # A node comes after its parent, and sees what that sees.
    sees = np.eye(len(nodes), dtype=bool)
    for own, parent in zip(sees, parents.tolist(), strict=True):
        own[: parent + 1] = sees[parent, : parent + 1]
    return Batch(np.array([nodes]) % _TAG, rows, slots, depth, sees)


def stacks(rows: Sequence[Tokens], cap: int) -> Iterator[Batch]:
    """Ordinary batches of about `cap` tokens, one sequence per row, each of rows of one length."""
    by_length = defaultdict(list)
    for index, row in enumerate(rows):
        by_length[len(row)].append(index)
    for length, indices in by_length.items():
        step = max(1, cap // max(length, 1))
        for start in range(0, len(indices) if length else 0, step):
            chosen = indices[start : start + step]
            ids = np.array([rows[index] for index in chosen])
            yield Batch(ids, np.array(chosen), np.arange(ids.size).reshape(ids.shape))

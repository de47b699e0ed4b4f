"""What one pass through the model reads and writes, at points given as (row, position)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.models.engine.taps import Change

Points = Int[np.ndarray, "point 2"]


def points(pairs: Iterable[tuple[int, int]]) -> Points:
    return np.array(list(pairs), dtype=np.int64).reshape(-1, 2)


@dataclass(frozen=True, eq=False)
class Read:
    """Gives a tensor [point, layer, width]. A pattern has each head's weights up to the furthest of the points."""

    site: str
    layers: Sequence[int]
    at: Points


@dataclass(frozen=True, eq=False)
class Targets:
    """Gives the log-probability that each token follows its point."""

    at: Points
    tokens: Int[np.ndarray, "point"]


@dataclass(frozen=True, eq=False)
class Write:
    """At each point, a state x becomes `keep * x + values[which]`, less x's part in the span of `basis`.

    Every replacement, addition, ablation and projection has this form. It is data, not a function, so
    that the packer can tell which rows still share a prefix.

    Attributes:
        which: The row of `values` for each point; by default the first for all.
        basis: Orthonormal directions, unless there is a `dual`.
        dual: For an oblique projection, the directions that measure x's part along each of `basis`.
    """

    site: str
    layer: int
    at: Points
    keep: float | Float[Tensor, "width"] = 1.0
    values: Float[Tensor, "value width"] | None = None
    which: Int[np.ndarray, "point"] | None = None
    basis: Float[Tensor, "direction width"] | None = None
    dual: Float[Tensor, "direction width"] | None = None

    def change(self, chosen: Int[np.ndarray, "n"], slots: Int[np.ndarray, "n"]) -> Change:
        """This write for the `chosen` points, which a batch holds at `slots`."""
        # Rows that share a node name it more than once, which would count its gradient more than once.
        slots, first = np.unique(slots, return_index=True)
        chosen = chosen[first]
        values = self.values if self.values is None or self.which is None else self.values[self.which[chosen]]
        return Change(slots, self.keep, values, self.basis, self.dual)


@dataclass(frozen=True, eq=False)
class Cut:
    """In one layer, no head at any of the `queries` may attend to any of the `keys`."""

    layer: int
    queries: Points
    keys: Points


@dataclass(frozen=True, eq=False)
class Intervention:
    """Changes that are made together, in one run of some rows."""

    writes: Sequence[Write] = ()
    cuts: Sequence[Cut] = ()


def on_copies(writes: Sequence[Sequence[Write]], count: int) -> list[Write]:
    """Each list of writes, moved to a copy of its own of the `count` rows."""
    return [
        replace(write, at=write.at + np.array([copy * count, 0])) for copy, some in enumerate(writes) for write in some
    ]

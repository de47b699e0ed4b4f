"""The tokens of a pair at which one run's states can stand in for the other's, the answers' own tokens included."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.models.interventions import Points, points
from lumos_mi.patching.pairs import Pair
from lumos_mi.prompts.rows import shared_length


@dataclass(frozen=True, eq=False)
class Moved:
    """Points in a run of the clean rows and then the corrupt ones. Those before the prompts part are left out.

    Attributes:
        sources, targets: Each different token once, in the run that gives states and in the run that is patched.
        at: The targets in every row that holds them.
        which: For each of `at`, its index among the targets.
        is_covered: Whether any token was chosen, even one at which the runs are the same.
    """

    sources: Points
    targets: Points
    at: Points
    which: Int[np.ndarray, "point"]
    is_covered: bool

    @classmethod
    def of(cls, pair: Pair, restoring: bool, positions: Sequence[int | str] | None = None) -> "Moved":
        size, same = len(pair.clean.rows), shared_length(pair.clean.prompt.ids, pair.corrupt.prompt.ids)
        source, target = (pair.clean, pair.corrupt) if restoring else (pair.corrupt, pair.clean)
        first_source, first_target = (0, size) if restoring else (size, 0)
        aligned = [(a, b) if restoring else (b, a) for a, b in pair.aligned]
        aligned = [(a, b) for a, b in aligned if target.is_among(b, positions)]
        distinct: dict[tuple[int, ...], tuple[int, tuple[int, int], tuple[int, int]]] = {}
        at, which = [], []
        for index, (other, row) in enumerate(zip(source.rows, target.rows, strict=True)):
            # An answer's later tokens are predicted from its earlier ones, which go with the prompt's last.
            rest = zip(
                range(other.prompt_length, len(other.ids) - 1), range(row.prompt_length, len(row.ids) - 1), strict=False
            )
            for a, b in [*aligned, *(rest if target.is_among(row.prompt_length - 1, positions) else ())]:
                if max(a, b) >= same:
                    at.append((first_target + index, b))
                    entry = len(distinct), (first_source + index, a), at[-1]
                    which.append(distinct.setdefault(row.ids[: b + 1], entry)[0])
        sources, targets = points(own[1] for own in distinct.values()), points(own[2] for own in distinct.values())
        return cls(sources, targets, points(at), np.array(which, dtype=int), bool(aligned))

    def _index(self, wanted: Points) -> Int[np.ndarray, "wanted"]:
        known = dict(zip(map(tuple, self.at.tolist()), self.which.tolist(), strict=True))
        return np.array([known.get(tuple(point), -1) for point in wanted.tolist()], dtype=int)

    def only(self, wanted: Points) -> "Moved":
        index = self._index(wanted)
        kept = index[index >= 0]
        sources, targets = self.sources[kept], self.targets[kept]
        return replace(self, sources=sources, targets=targets, at=wanted[index >= 0], which=np.arange(len(kept)))

    def spread(self, values: Float[Tensor, "run target width"], wanted: Points) -> Float[Tensor, "run wanted width"]:
        """The values at some points, with zeros where nothing is moved."""
        index, found = self._index(wanted), values.new_zeros(len(values), len(wanted), values.shape[2])
        found[:, np.flatnonzero(index >= 0)] = values[:, index[index >= 0]]
        return found

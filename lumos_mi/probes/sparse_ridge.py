"""Ridge on sparse features, such as n-grams, in a time that is linear in the rows."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from lumos_mi.probes.solvers import PENALTIES, Fits, Solver, Target

# The residual, relative to the target, at which a penalty's solution is taken as found.
_TOLERANCE = 1e-4
# The smallest penalties would need several times as many steps, and more as the rows grow. They are left approximate.
_MOST_STEPS = 80

Columns = Float[np.ndarray, "row output"]


class SparseRidge(Solver):
    """The fits of `Solver` with ridge and `scale=False`, had the features been rotated to a column for each name."""

    def __init__(self, x: Any, folds: Int[np.ndarray, "row"], trainable: Bool[np.ndarray, "row"]) -> None:
        self._x = x.tocsr()
        self._rows = {int(f): np.flatnonzero(trainable & (folds == f)) for f in np.unique(folds[trainable])}
        self._distinct = len(np.unique(self._x @ np.random.default_rng(0).random(x.shape[1])))

    def fit(self, held: Collection[int], targets: Sequence[Target]) -> list[Fits]:
        x = self._x[self.training_rows(held)]
        across, mean = x.T.tocsr(), np.asarray(x.mean(0))[0]
        spread = (x.data @ x.data - x.shape[0] * mean @ mean) / self._distinct
        penalties = PENALTIES * (spread if spread > 1e-12 else 1)

        def gram(columns: Columns) -> Columns:
            """That of the centred features, on centred columns."""
            product = x @ (across @ columns)
            return product - product.mean(0)

        found = []
        for y in (target.matrix() for target in targets):
            solved = conjugate_gradients(gram, y - y.mean(0), penalties, _MOST_STEPS)
            weights = np.stack([across @ own for own in solved])
            found.append(Fits([(weights, y.mean(0) - mean @ weights)]))
        return found


def conjugate_gradients(
    gram: Callable[[Columns], Columns], right: Columns, penalties: Float[np.ndarray, "penalty"], most_steps: int
) -> Float[np.ndarray, "penalty row output"]:
    """Solve (G + penalty I) x = right for falling penalties, with one product by G in each step for them all.

    Each system's residual is a multiple, `ratio`, of that of the last and hardest (Jegerlehner, hep-lat/9612014).
    """
    shifts = (penalties - penalties[-1])[:, None]
    solutions, directions = np.zeros((len(shifts), *right.shape)), np.tile(right, (len(shifts), 1, 1))
    residual, size = right.copy(), np.einsum("ij,ij->j", right, right)
    enough = _TOLERANCE**2 * size
    ratio, last_ratio = np.ones((2, len(shifts), right.shape[1]))
    last_step, turn, first = np.ones_like(size), np.zeros_like(size), 0
    for _ in range(most_steps):
        if not (is_open := size > enough).any():
            break
        # The larger penalties are done sooner.
        while (ratio[first] ** 2 * size <= enough).all():
            first += 1
        product = gram(directions[-1]) + penalties[-1] * directions[-1]
        step = np.divide(size, np.einsum("ij,ij->j", directions[-1], product), out=np.ones_like(size), where=is_open)
        residual -= (step * is_open) * product
        size, last_size = np.einsum("ij,ij->j", residual, residual), size
        next_turn = np.divide(size, last_size, out=np.zeros_like(size), where=is_open)
        for index in range(first, len(shifts)):
            slowing = step * turn * (1 - ratio[index] / last_ratio[index]) / last_step
            shrink = np.where(is_open, 1 / (1 + shifts[index] * step + slowing), 1)
            last_ratio[index], ratio[index] = ratio[index], np.maximum(ratio[index] * shrink, 1e-100)
            solutions[index] += (step * shrink * is_open) * directions[index]
            directions[index] *= next_turn * shrink**2
            directions[index] += ratio[index] * residual
        last_step, turn = step, next_turn
    return solutions

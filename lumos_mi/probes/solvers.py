"""Fitting read-outs: each solver fits one training split at every penalty it offers."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice, pairwise, starmap
from typing import Any, TypeVar

import numpy as np
from einops import rearrange
from jaxtyping import Bool, Float, Int
from scipy.linalg import lapack
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import ThreadpoolController

from lumos_mi.core.errors import LumosError
from lumos_mi.probes.estimators import Estimated, Features
from lumos_mi.probes.placement import beside, gpu_for, library_of, on_host

# Below this size, an eigendecomposition costs less than the calls that would replace it.
_SMALLEST = 64
# Below this one, a second thread gains less than it loses to numpy's BLAS, whose idle threads spin beside scipy's.
_WORTH_THREADS = 1024
_BLOCK = 64
_BYTES_AT_ONCE = 1 << 27
# Ridge penalties, in units of the mean eigenvalue of the training split's Gram matrix.
PENALTIES = np.logspace(2, -3, 11)
_LOGISTIC_C = (1e-3, 1e-2, 1e-1, 1.0)
_NEVER = -1e30
# For sparse features: the residual, relative to the target, at which a penalty's solution is taken as found.
_TOLERANCE = 1e-4
# The smallest penalties would need several times as many steps, and more as the rows grow. They are left approximate.
_MOST_STEPS = 80

T = TypeVar("T")
Columns = Float[np.ndarray, "row output"]


@cache
def blas() -> Any:
    """`blas().limit(limits=1)` holds numpy and scipy to one thread, and `limits=None` leaves them be."""
    return ThreadpoolController().select(user_api="blas")


def side_by_side(solve: Callable[[np.ndarray], T], matrices: Iterator[np.ndarray]) -> Iterator[T]:
    """Small matrices get a thread each, since one decomposition of that size cannot use two."""
    threads = max((library["num_threads"] for library in blas().info()), default=1)
    with ThreadPoolExecutor(threads) as pool:
        for first in matrices:
            if gpu_for(first):
                yield solve(first)
                continue
            group = [first, *islice(matrices, max(min(threads, _BYTES_AT_ONCE // max(first.nbytes, 1)) - 1, 0))]
            with blas().limit(limits=threads // len(group)):
                begun = [pool.submit(copy_context().run, solve, own) for own in group] if group[1:] else []
                found = [own.result() for own in begun] or [solve(first)]
            yield from found


def solve_shifted(
    gram: Float[np.ndarray, "n n"], right: Float[np.ndarray, "n output"], penalties: Float[np.ndarray, "penalty"]
) -> Float[np.ndarray, "n penalty output"]:
    """Reducing G to tridiagonal form is the first third of an eigendecomposition, and is all that this needs.

    `gram` is symmetric and positive semidefinite, and is overwritten.
    """
    size = len(gram)
    if not isinstance(gram, np.ndarray):
        return _by_cholesky(gram, right, penalties)
    if size < _SMALLEST:
        values, vectors = np.linalg.eigh(gram)
        return np.tensordot(vectors, (vectors.T @ right)[:, None] / (values[:, None] + penalties)[..., None], 1)
    with blas().limit(limits=1 if size < _WORTH_THREADS else None):
        packed, diagonal, next_to_it, scales = _checked(lapack.dsytrd(gram.T, 1, _BLOCK * size, overwrite_a=True))
        reflectors = np.asfortranarray(packed[1:, :-1])

        def rotated(way: str, columns: Float[np.ndarray, "n column"]) -> Float[np.ndarray, "n column"]:
            """The reflections leave the first row alone."""
            work = _BLOCK * (columns.shape[1] + 2 * _BLOCK)
            return np.vstack([columns[:1], _checked(lapack.dormqr("L", way, reflectors, scales, columns[1:], work))[0]])

        reduced = rotated("T", right)
        solved = [_checked(lapack.dptsv(diagonal + penalty, next_to_it, reduced))[-1] for penalty in penalties]
        return rotated("N", np.hstack(solved)).reshape(size, len(penalties), -1)


def _by_cholesky(gram: Any, right: Any, penalties: Any) -> Any:
    """A GPU factors the matrix at every penalty sooner than it would reduce it once."""
    linalg, shifted = library_of(gram).linalg, gram.repeat(len(penalties), 1, 1)
    shifted.diagonal(dim1=1, dim2=2).add_(penalties[:, None])
    lower = linalg.cholesky(shifted)
    half = linalg.solve_triangular(lower, right, upper=False)
    return linalg.solve_triangular(lower.mT, half, upper=True).swapaxes(0, 1)


def _checked(results: tuple[Any, ...]) -> tuple[Any, ...]:
    if results[-1]:
        raise np.linalg.LinAlgError(f"LAPACK could not solve a ridge probe (code {results[-1]}).")
    return results[:-1]


@dataclass(frozen=True, eq=False)
class Target:
    """The labels of a training split. With `weights`, they are true (1) or false, and there is one output.

    Labels that are floats are a quantity.
    """

    labels: np.ndarray
    outputs: int
    weights: Float[np.ndarray, "row"] | None = None

    @property
    def is_numeric(self) -> bool:
        return self.labels.dtype.kind == "f"

    def matrix(self) -> Float[np.ndarray, "row output"]:
        if self.is_numeric:
            return self.labels[:, None]
        if self.weights is None:
            return np.eye(self.outputs)[self.labels]
        return (self.weights * (self.labels - self.labels.mean()))[:, None]


@dataclass(frozen=True, eq=False)
class Fits:
    """Affine maps on raw activations, with a ReLU between two, for each candidate penalty.

    Attributes:
        opaque: An estimator that is not affine, whose scores the first map is given instead.
    """

    layers: Sequence[tuple[Float[np.ndarray, "candidate in out"], Float[np.ndarray, "candidate out"]]]
    opaque: Callable[[np.ndarray], np.ndarray] | None = None

    def __call__(self, x: Features) -> Float[np.ndarray, "candidate row output"]:
        (weights, bias), *rest = self.layers
        flat = (self.opaque(x) if self.opaque else x) @ rearrange(weights, "candidate i o -> i (candidate o)")
        scores = rearrange(flat, "row (candidate o) -> candidate row o", candidate=len(weights)) + bias[:, None]
        scores = on_host(scores)
        for weights, bias in rest:
            scores = np.maximum(scores, 0) @ weights + bias[:, None]
        return scores

    def only(self, candidate: int) -> "Fits":
        return Fits([(weights[[candidate]], bias[[candidate]]) for weights, bias in self.layers], self.opaque)


class Solver:
    """Fits splits of one matrix. Features are standardised on the training rows alone, unless `scale` is off."""

    def __init__(
        self,
        x: Features,
        folds: Int[np.ndarray, "row"],
        trainable: Bool[np.ndarray, "row"],
        method: Any,
        *,
        scale: bool = True,
        seed: int = 0,
    ) -> None:
        # Centring keeps the Gram matrices well conditioned; each split then removes its own mean.
        self._origin = x[trainable].mean(0, dtype=library_of(x).float64)
        self._rows = {int(f): np.flatnonzero(trainable & (folds == f)) for f in np.unique(folds[trainable])}
        self._blocks = {fold: x[rows] - self._origin for fold, rows in self._rows.items()}
        self._grams: dict[int, np.ndarray] = {}
        self._method, self._scale, self._seed = method, scale, seed

    def training_rows(self, held: Collection[int]) -> Int[np.ndarray, "row"]:
        """The rows outside the held folds, in the order that `fit` expects their labels."""
        return np.concatenate([rows for fold, rows in self._rows.items() if fold not in held])

    def fit(self, held: Collection[int], targets: Sequence[Target]) -> list[Fits]:
        folds = [fold for fold in self._rows if fold not in held]
        if self._method == "ridge":
            return self._ridge(folds, targets)
        x = np.concatenate([self._blocks[fold] for fold in folds])
        scaler = StandardScaler(with_std=self._scale).fit(x)
        inverse = 1 / scaler.scale_ if self._scale else np.ones(x.shape[1])
        if not isinstance(self._method, str):
            return [self._users(scaler.transform(x), target, scaler.mean_, inverse) for target in targets]
        # L-BFGS alternates between numpy's BLAS and scipy's, whose idle threads spin against each other.
        with blas().limit(limits=1 if self._method == "logistic" else None):
            return [self._raw(self._other(scaler.transform(x), t), scaler.mean_, inverse) for t in targets]

    def _users(self, z: Features, target: Target, mean: np.ndarray, inverse: np.ndarray) -> Fits:
        """The user's estimator, as an affine map if it is one."""
        origin = self._origin + mean
        with blas().limit(limits=1):
            fitted = Estimated.fit(self._method, z, target.labels, target.weights, self._seed)
        affine, count = fitted.as_affine(z[:32]), fitted(z[:1]).shape[1]
        weights, bias = (own[None] for own in affine or (np.eye(count), np.zeros(count)))
        layer = (weights, bias) if target.is_numeric else _outputs(weights, bias, fitted.estimator.classes_, target)
        if affine:
            return self._raw(Fits([layer]), mean, inverse)
        return Fits([layer], lambda x: fitted((x - origin) * inverse))

    def _raw(self, fits: Fits, mean: Float[np.ndarray, "d_model"], inverse: Float[np.ndarray, "d_model"]) -> Fits:
        """Fold the standardisation into the first map."""
        (weights, bias), *rest = fits.layers
        weights = weights * inverse[:, None]
        return Fits([(weights, bias - (self._origin + mean) @ weights), *rest])

    def _ridge(self, folds: list[int], targets: Sequence[Target]) -> list[Fits]:
        """One decomposition serves every penalty and every target."""
        blocks = [self._blocks[fold] for fold in folds]
        xp, y = library_of(blocks[0]), beside(blocks[0], np.hstack([target.matrix() for target in targets]))
        y_mean = y.mean(0)
        y = y - y_mean
        count, width = len(y), blocks[0].shape[1]
        mean = xp.stack([block.sum(0) for block in blocks]).sum(0) / count
        is_tall = count > width
        if is_tall:
            for fold in set(folds) - set(self._grams):
                self._grams[fold] = self._blocks[fold].T @ self._blocks[fold]
            gram = xp.outer(-count * mean, mean)
            for fold in folds:
                gram += self._grams[fold]
            variance = xp.diag(gram) / count
        else:
            z = xp.concatenate(blocks) - mean
            variance = xp.einsum("ij,ij->j", z, z) / count
        varies = variance > 1e-12 * (variance + mean**2) + 1e-24 * self._origin**2
        inverse = varies / (xp.sqrt(xp.where(varies, variance, 1)) if self._scale else xp.ones_like(variance))
        penalties = beside(y, PENALTIES) * (variance @ inverse**2 * count / width if varies.any() else 1)
        if is_tall:
            moments = sum(block.T @ y[part] for block, part in zip(blocks, _spans(map(len, blocks)), strict=True))
            gram *= inverse
            gram *= inverse[:, None]
            solved = solve_shifted(gram, moments * inverse[:, None], penalties)
        else:
            z *= inverse
            solved = xp.tensordot(z.T, solve_shifted(z @ z.T, y, penalties), 1)
        weights = solved.swapaxes(0, 1)
        return [
            self._raw(Fits([(weights[..., own], xp.tile(y_mean[own], (len(PENALTIES), 1)))]), mean, inverse)
            for own in _spans(target.outputs for target in targets)
        ]

    def _other(self, z: Features, target: Target) -> Fits:
        weights = np.ones(len(z)) if target.weights is None else target.weights
        present = np.unique(target.labels[weights > 0])
        if len(present) < 2:
            raise LumosError(f"A training split holds one class only, which {self._method} cannot fit. Use ridge.")
        if self._method == "mean_difference":
            means = np.stack([np.average(z, 0, weights * (target.labels == label)) for label in present], 1)
            layers = [(means[None], -0.5 * (means**2).sum(0)[None])]
        elif self._method == "logistic":
            fitted = [_converged(LogisticRegression(C=c, max_iter=2000), z, target) for c in _LOGISTIC_C]
            layers = [(np.stack([f.coef_.T for f in fitted]), np.stack([f.intercept_ for f in fitted]))]
        else:
            network = _converged(MLPClassifier((256,), alpha=1e-2, max_iter=2000, random_state=self._seed), z, target)
            layers = [(w[None], b[None]) for w, b in zip(network.coefs_, network.intercepts_, strict=True)]
        return Fits([*layers[:-1], _outputs(*layers[-1], present, target)])


def _spans(sizes: Iterable[int]) -> list[slice]:
    return list(starmap(slice, pairwise([0, *accumulate(sizes)])))


def _converged(estimator: Any, z: Features, target: Target) -> Any:
    weights = {} if target.weights is None else {"sample_weight": target.weights}
    if weights and not has_fit_parameter(estimator, "sample_weight"):
        raise LumosError("An MLP truth probe weights its rows, which needs scikit-learn 1.7. Upgrade, or use ridge.")
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        try:
            return estimator.fit(z, target.labels, **weights)
        except ConvergenceWarning as warning:
            raise LumosError(f"{type(estimator).__name__} did not converge. Use the ridge probe.") from warning


def _outputs(
    weights: Float[np.ndarray, "candidate in fitted"],
    bias: Float[np.ndarray, "candidate fitted"],
    present: Int[np.ndarray, "label"],
    target: Target,
) -> tuple[Float[np.ndarray, "candidate in output"], Float[np.ndarray, "candidate output"]]:
    """One output per class, whichever classes the split held; or one output for true against false."""
    if weights.shape[-1] == 1:
        weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
    if target.weights is not None:
        return np.diff(weights), np.diff(bias)
    every_weight = np.zeros((*weights.shape[:2], target.outputs))
    every_bias = np.full((len(bias), target.outputs), _NEVER)
    every_weight[..., present], every_bias[:, present] = weights, bias
    return every_weight, every_bias


class SparseRidge(Solver):
    """Ridge on sparse features, such as n-grams, in a time that is linear in the rows.

    It gives the fits of `Solver` with `scale=False`, had the features been rotated to a column for each name.
    """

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

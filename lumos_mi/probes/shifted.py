"""Solving (G + penalty I) x = b for many penalties, from one reduction of G."""

from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

# Below this size, an eigendecomposition costs less than the calls that would replace it.
_SMALLEST = 64
# Below this one, a second thread gains less than it loses to numpy's BLAS, whose idle threads spin beside scipy's.
_WORTH_THREADS = 1024
_BLOCK = 64


@cache
def blas() -> Any:
    """`blas().limit(limits=1)` holds numpy and scipy to one thread, and `limits=None` leaves them be."""
    return ThreadpoolController().select(user_api="blas")


def solve_shifted(
    gram: Float[np.ndarray, "n n"], right: Float[np.ndarray, "n output"], penalties: Float[np.ndarray, "penalty"]
) -> Float[np.ndarray, "n penalty output"]:
    """Reducing G to tridiagonal form is the first third of an eigendecomposition, and is all that this needs.

    `gram` is symmetric and positive semidefinite, and is overwritten.
    """
    size = len(gram)
    if size < _SMALLEST:
        values, vectors = np.linalg.eigh(gram)
        return np.tensordot(vectors, (vectors.T @ right)[:, None] / (values[:, None] + penalties)[..., None], 1)
    with blas().limit(limits=1 if size < _WORTH_THREADS else None):
        packed, diagonal, beside, scales = _checked(lapack.dsytrd(gram.T, 1, _BLOCK * size, overwrite_a=True))
        reflectors = np.asfortranarray(packed[1:, :-1])

        def rotated(way: str, columns: Float[np.ndarray, "n column"]) -> Float[np.ndarray, "n column"]:
            """The reflections leave the first row alone."""
            work = _BLOCK * (columns.shape[1] + 2 * _BLOCK)
            return np.vstack([columns[:1], _checked(lapack.dormqr("L", way, reflectors, scales, columns[1:], work))[0]])

        reduced = rotated("T", right)
        solved = [_checked(lapack.dptsv(diagonal + penalty, beside, reduced))[-1] for penalty in penalties]
        return rotated("N", np.hstack(solved)).reshape(size, len(penalties), -1)


def _checked(results: tuple[Any, ...]) -> tuple[Any, ...]:
    if results[-1]:
        raise np.linalg.LinAlgError(f"LAPACK could not solve a ridge probe (code {results[-1]}).")
    return results[:-1]

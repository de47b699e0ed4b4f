"""The spelling control's solver for many names."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from lumos_mi.facts.invented import invent_names
from lumos_mi.probes import controls
from lumos_mi.probes.solvers import PENALTIES, Solver, SparseRidge, Target, conjugate_gradients


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 60))
def test_every_penalty_is_solved_as_numpy_solves_it(seed, rows, rank):
    rng = np.random.default_rng(seed)
    x, right = rng.normal(size=(rows, rank)), rng.normal(size=(rows, 3)) * [1, 0, 1e3]
    found = conjugate_gradients(lambda columns: x @ (x.T @ columns), right, PENALTIES, 10_000)
    for penalty, own in zip(PENALTIES, found, strict=True):
        residual = (x @ x.T + penalty * np.eye(rows)) @ own - right
        assert (np.linalg.norm(residual, axis=0) <= 1.1e-4 * np.linalg.norm(right, axis=0)).all()


def test_fits_equal_the_dense_solvers_and_scikit_learns(monkeypatch):
    rng = np.random.default_rng(0)
    names = invent_names(150, 1, rng) * 2
    folds, labels = np.arange(300) % 5, np.array([ord(name[-1]) % 4 for name in names])
    dense = controls.ridge_features(names)
    monkeypatch.setattr(controls, "_MOST_DENSE", 0)
    sparse, everything = controls.ridge_features(names), np.ones(300, bool)
    ours, direct = SparseRidge(sparse, folds, everything), Solver(dense, folds, everything, "ridge", scale=False)
    rows = ours.training_rows([0])
    target = Target(labels[rows], 4)
    found = ours.fit([0], [target])[0](sparse[folds == 0])
    np.testing.assert_allclose(found, direct.fit([0], [target])[0](dense[folds == 0]), atol=2e-3)
    x = sparse.toarray()
    theirs = Ridge(PENALTIES[4] * x[rows].var(0).sum() * len(rows) / 150).fit(x[rows], target.matrix())
    np.testing.assert_allclose(found[4], theirs.predict(x[folds == 0]), atol=2e-3)

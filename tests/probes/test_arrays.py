"""Probes against scikit-learn, planted signals and noise."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lumos_mi as mi
from lumos_mi.probes import solvers
from lumos_mi.probes.solvers import PENALTIES, Solver, Target, blas, solve_shifted
from lumos_mi.probes.sweep import onset
from lumos_mi.probes.tasks import Classification, Splits, best


def planted(rows=240, layers=6, width=24, start=3, classes=4, strength=1.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(rows) % classes
    x = rng.normal(size=(rows, layers, width))
    x[:, start:] += strength * rng.normal(size=(classes, width))[labels, None]
    return x * rng.lognormal(0, 2, width) + 100 * rng.normal(size=width), labels


def sklearn_ridge(x, labels, penalty):
    return make_pipeline(StandardScaler(), Ridge(alpha=penalty * len(x))).fit(x, np.eye(labels.max() + 1)[labels])


@pytest.mark.parametrize(("rows", "width"), [(100, 12), (100, 150), (160, 70)])
def test_nested_ridge_equals_a_scikit_learn_loop(rows, width):
    x, labels = planted(rows, 1, width, 0, strength=0.3)
    x, folds = x[:, 0], np.arange(rows) % 5
    expected = np.empty((rows, 4))
    for outer in range(5):
        hits = np.zeros(len(PENALTIES))
        for inner in set(range(5)) - {outer}:
            train, test = ~np.isin(folds, [outer, inner]), folds == inner
            hits += [
                (sklearn_ridge(x[train], labels[train], p).predict(x[test]).argmax(1) == labels[test]).sum()
                for p in PENALTIES
            ]
        train = folds != outer
        expected[~train] = sklearn_ridge(x[train], labels[train], PENALTIES[best(hits)]).predict(x[~train])
    task = Classification(labels, range(4), np.arange(rows), Splits.of(folds, np.arange(rows)), None)
    np.testing.assert_allclose(task.held_out(x).scores[0], expected, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("method", "oracle"), [("logistic", LogisticRegression()), ("mean_difference", NearestCentroid())]
)
def test_other_methods_equal_scikit_learn(method, oracle, classes):
    x, labels = planted(200, 1, 10, 0, classes, 0.3)
    x = x[:, 0]
    solver = Solver(x, np.arange(200) // 100, np.ones(200, dtype=bool), method)
    (fits,) = solver.fit([1], [Target(labels[:100], classes)])
    expected = make_pipeline(StandardScaler(), oracle).fit(x[:100], labels[:100]).predict(x[100:])
    np.testing.assert_array_equal(fits(x[100:])[-1].argmax(1), expected)


@pytest.mark.parametrize("method", ["ridge", "logistic", "mean_difference"])
def test_a_planted_signal_is_found_at_its_layer(method):
    x, labels = planted()
    sweep = mi.probe_layers(torch.tensor(x), labels, method=method)
    frame = sweep.to_frame()
    assert frame["layer"].tolist() == list(range(6))
    assert frame["accuracy"][:3].max() < 0.34 and frame["accuracy"][3:].min() > 0.95
    assert frame["shuffled"].max() < 0.35
    assert sweep.accuracy > 0.95
    assert sweep.onsets[["onset", "high", "half_peak", "never"]].iloc[0].tolist() == [3, 3, 3, 0]


def test_the_mlp_finds_what_no_line_can():
    x = np.random.default_rng(0).normal(size=(120, 1, 2))
    labels = x[:, 0, 0] * x[:, 0, 1] > 0
    assert mi.probe_layers(x, labels, method="mlp", test=np.arange(40)).accuracy > 0.85
    assert mi.probe_layers(x, labels).accuracy < 0.7


def test_noise_that_repeats_within_a_subject_stays_at_chance():
    accuracies, onsets = [], []
    for seed in range(10):
        x, labels = planted(80, 6, 100, strength=0, seed=seed)
        x, labels, groups = (np.repeat(a, 4, axis=0) for a in (x, labels, np.arange(80)))
        sweep = mi.probe_layers(x, labels, groups, seed=seed)
        accuracies.append(sweep.accuracy)
        onsets.append(sweep.onsets["onset"].notna().any())
    assert np.mean(accuracies) == pytest.approx(0.25, abs=0.035)
    assert not any(onsets)
    assert mi.probe_layers(x, labels).accuracy < 0.35, "equal rows are found without groups"


def test_a_common_class_is_not_mistaken_for_a_signal():
    rng = np.random.default_rng(0)
    sweep = mi.probe_layers(rng.normal(size=(300, 3, 8)), np.arange(300) % 10 == 0)
    assert sweep.to_frame()["chance"].iloc[0] == 0.9
    assert sweep.onsets["onset"].isna().all()


def test_test_labels_cannot_reach_their_own_scores():
    x, labels = planted(strength=0.25)
    folds, groups = np.arange(240) % 5, np.arange(240)
    changed = np.where(folds == 2, (labels + 1) % 4, labels)
    first, second = (
        Classification(y, range(4), groups, Splits.of(folds, groups), None).held_out(x[:, -1])
        for y in (labels, changed)
    )
    np.testing.assert_array_equal(first.scores[0, folds == 2], second.scores[0, folds == 2])
    assert first.inner[2] == second.inner[2]


def test_one_lucky_layer_is_no_onset():
    gain = np.random.default_rng(0).normal(size=(400, 8)) * 0.3 + [0, 0.5, 0, 0, 0.2, 0.3, 0.5, 0]
    found, _ = onset(gain, np.arange(400), range(10, 18), 0)
    assert (found["onset"], found["half_peak"]) == (14, 11)


def test_chosen_train_and_test_rows():
    x, labels = planted()
    sweep = mi.probe_layers(x, labels, test=np.arange(40))
    held = sweep.held_out()
    assert held["row"].unique().tolist() == list(range(40))
    assert held["correct"][held["nested"]].mean() == sweep.accuracy > 0.9
    assert ((held["margin"] > 0) == (held["predicted"] == labels[held["row"]])).all()
    with pytest.raises(mi.LumosError, match="share a subject or group"):
        mi.probe_layers(x, labels, np.arange(240) // 2, train=np.arange(39, 240), test=np.arange(39))


def test_a_saved_probe_reads_new_activations_in_raw_units():
    x, labels = planted()
    names = np.array(["NA", "007", "=c", "d"])[labels]
    mi.probe_layers(x[:160], names[:160]).fit(4).save("probe.npz")
    probe = mi.load_probe("probe.npz")
    assert (probe.predict(x[160:, 4]) == names[160:]).mean() > 0.95
    np.testing.assert_allclose(probe.scores(x[160:, 4]), x[160:, 4] @ probe.directions.T + probe.bias)
    assert all(array.dtype != object for array in np.load("probe.npz", allow_pickle=False).values())
    with pytest.raises(mi.LumosError, match="width 24"):
        probe.scores(x[:, 4, :5])


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        (4, [0, 1, 0, 1], "at least 5 groups .* there are 4"),
        (8, [0] * 8, "at least 2 classes"),
        (8, [0] * 7 + [1], "at least 3 training rows .* has 1"),
        (8, [0, 1], "one value for each of the 8 rows"),
        (8, [0, 1] * 3 + [None, 1], "no value at row 6"),
    ],
)
def test_too_little_says_how_much_is_needed(rows, labels, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.probe_layers(np.ones((rows, 2, 3)), labels)


@given(st.integers(0, 10**6), st.integers(1, 150), st.integers(0, 200), st.integers(1, 5))
def test_shifted_systems_equal_solving_each_alone_at_any_rank(seed, size, rank, outputs):
    rng = np.random.default_rng(seed)
    x, right = rng.normal(size=(size, rank)) * rng.lognormal(size=(size, 1)), rng.normal(size=(size, outputs))
    expected = np.stack([np.linalg.solve(x @ x.T + own * np.eye(size), right) for own in PENALTIES], axis=1)
    np.testing.assert_allclose(solve_shifted(x @ x.T, right, PENALTIES), expected, atol=1e-7 * abs(expected).max())


def test_layers_that_are_fitted_side_by_side_give_what_they_give_in_turn():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=150)
    x = rng.normal(size=(150, 5, 70)) + np.arange(5)[:, None] * np.eye(3, 70)[labels][:, None]
    found = []
    for threads in (1, 2):
        with blas().limit(limits=threads):
            found.append(mi.probe_layers(x, labels).to_frame())
    assert found[0].equals(found[1])


@pytest.mark.parametrize(("rows", "width"), [(90, 200), (300, 70)])
def test_probes_on_tensors_equal_those_on_arrays(monkeypatch, rows, width):
    """A GPU gets tensors, and another solver."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=rows)
    x = (rng.normal(size=(rows, 2, width)) + np.eye(3, width)[labels][:, None]).astype(np.float32)
    x[..., -1] = 7
    expected, solved, solve = mi.probe_layers(x, labels).held_out(), [], solvers._by_cholesky
    monkeypatch.setattr("lumos_mi.probes.placement.gpu_for", lambda _: "cpu")
    monkeypatch.setattr(solvers, "_by_cholesky", lambda *given: solved.append(1) or solve(*given))
    np.testing.assert_allclose(mi.probe_layers(x, labels).held_out()["score"], expected["score"], atol=1e-6)
    assert solved

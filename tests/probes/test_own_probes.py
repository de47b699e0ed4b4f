"""Estimators and numeric labels of the user's own, erasure, and the tuned lens."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import lumos_mi as mi
from lumos_mi.experiments.probe.steps import probe_run
from tests.support import meaningless_facts, name_vectors, rewrite_store, tiny_model, toy_facts, toy_rows


def folds_of(sweep):
    return PredefinedSplit(sweep._readouts[0].parts[0].task.splits.folds)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("method", [KNeighborsClassifier(), LinearDiscriminantAnalysis(), SVC(kernel="linear")])
def test_any_classifier_gives_scikit_learns_own_predictions(method, classes):
    labels = np.arange(90) % classes
    x = np.random.default_rng(0).normal(size=(90, 1, 5)) * [1, 5, 1, 9, 1] + labels[:, None, None]
    sweep, plain = mi.probe_layers(x, labels, method=method), make_pipeline(StandardScaler(), method)
    assert list(sweep.held_out()["predicted"]) == list(cross_val_predict(plain, x[:, 0], labels, cv=folds_of(sweep)))
    probe = sweep.fit()
    assert list(probe.predict(x[:, 0])) == list(plain.fit(x[:, 0], labels).predict(x[:, 0]))
    if isinstance(method, LinearDiscriminantAnalysis):
        probe.save("probe.npz")
        np.testing.assert_allclose(mi.load_probe("probe.npz").scores(x[:, 0]), probe.scores(x[:, 0]))
    elif isinstance(method, KNeighborsClassifier):
        with pytest.raises(mi.LumosError, match="no weights that give its scores"):
            probe.save("probe.npz")


def test_a_classifier_without_weights_gets_the_same_probes_and_controls():
    mi.capture(tiny_model(), meaningless_facts(60), "a.h5", layers=[0]).close()
    store = rewrite_store("a.h5", states=lambda position, layer, names: name_vectors(names))
    summary = mi.probe(store, method=KNeighborsClassifier(3)).to_frame().query("stratum == 'all'").set_index("position")
    # The answer is planted, but not whether it is true.
    assert summary["accuracy"]["prompt_last"] == 1 and summary["accuracy"]["answer_last"] < 0.45
    assert (summary[["shuffled", "embedding", "spelling"]] < 0.45).all(axis=None)


def test_numeric_labels_are_regressed_on():
    x = np.random.default_rng(0).normal(size=(200, 3, 6))
    labels = 50 + x[:, 1] @ np.arange(6.0) + np.random.default_rng(1).normal(size=200)
    sweep = mi.probe_layers(x, labels)
    held, curve = sweep.held_out(), sweep.to_frame()
    assert list(curve["r2"]) == pytest.approx([r2_score(labels, own["predicted"]) for _, own in held.groupby("layer")])
    assert sweep.r2 > 0.95 and curve["r2"][[0, 2]].max() < 0.03 and curve["shuffled"].max() < 0.03
    sweep.fit().save("probe.npz")
    assert r2_score(labels, mi.load_probe("probe.npz").predict(x[:, 1])) > 0.95
    own = mi.probe_layers(x[:, 1:2], labels, method=Ridge(30))
    expected = cross_val_predict(make_pipeline(StandardScaler(), Ridge(30)), x[:, 1], labels, cv=folds_of(own))
    np.testing.assert_allclose(own.held_out()["predicted"], expected, rtol=1e-5)
    with pytest.raises(mi.LumosError, match="has r2 and no accuracy"):
        _ = sweep.accuracy
    with pytest.raises(mi.LumosError, match="labels are a quantity"):
        mi.probe_layers(x, labels, method=LogisticRegression())


def test_the_command_reports_a_numeric_column(tmp_path):
    mi.capture(tiny_model(), toy_facts(), "a.h5", positions="prompt_last").close()
    run = probe_run("a.h5", out=tmp_path / "out", label="exposure", save_probes=True)
    assert "of the variance" in run.findings[-1] and "spelling" in run.to_frame()
    assert run.explore().data["columns"]["label"] == list(range(72))


def test_after_erasure_a_fresh_probe_is_at_chance_on_held_out_subjects(pythia):
    facts = mi.load_facts("cities").sample(720)
    texts, labels = [f"A city called {fact.subject}" for fact in facts], np.array([fact.object for fact in facts])
    is_held, states = np.arange(720) % 5 == 0, pythia.activations(texts, layers=2)
    probe = mi.probe_layers(states, labels, test=is_held)
    with pythia.edit(mi.Edit.erase(states[~is_held], labels[~is_held], layer=2, position=-1)):
        erased = pythia.activations(texts, layers=2)
    means = torch.stack([erased[~is_held & (labels == name), 0].mean(0) for name in set(labels)])
    assert means.std(0).max() < 1e-3
    fresh = LogisticRegression().fit(erased[~is_held, 0], labels[~is_held])
    assert fresh.score(erased[is_held, 0], labels[is_held]) < 0.1 < 0.3 < probe.accuracy


def test_a_tuned_lens_is_closer_to_the_output_and_tied_to_its_model():
    model, texts = tiny_model(), [f"The colour of {row['subject']} is {row['object']}." for row in toy_rows(300)]
    mi.fit_lens(model, texts[:250], steps=10).save("lens.safetensors")
    lens, states = mi.load_lens("lens.safetensors"), model.activations(texts[250:], position=-3)

    def divergence(own):
        with torch.no_grad():
            logprobs = model.hf.lm_head(model.hf.model.norm(own)).log_softmax(-1)
        return (logprobs[:, -1:].exp() * (logprobs[:, -1:] - logprobs[:, :-1])).sum(-1).mean(0)

    assert (divergence(lens(states)) < 0.8 * divergence(states)).all() and (lens.to_frame()["gain_low"] > 0).all()
    tuned, plain = (model.lens(texts[:2], "red", lens=own).to_frame() for own in ("lens.safetensors", None))
    assert list(np.isclose(tuned["logprob"], plain["logprob"])) == [False, False, True] * 2
    with pytest.raises(mi.LumosError, match="has other weights"):
        tiny_model(seed=1).lens(texts[0], lens=lens)
    with pytest.raises(mi.LumosError, match="at least 10 different texts"):
        mi.fit_lens("no-such-model", texts[:3] * 9)


def test_a_lens_is_tested_on_no_opening_that_it_was_fitted_on():
    texts = [f"The colour of it is {letter}" for letter in "0123456789"]
    model = tiny_model()
    rows = model.encode(texts)
    assert len({row.ids[:-1] for row in rows}) == 1
    assert set(mi.fit_lens(model, texts, steps=1).to_frame()["n"]) == {1}

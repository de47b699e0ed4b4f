"""Answer and truth probes on stores whose states are planted."""

import numpy as np
import pytest

import lumos_mi as mi
from lumos_mi.facts.trials import make_trials
from lumos_mi.probes.controls import spelling_controls
from lumos_mi.probes.fact_tasks import trial_splits
from tests.support import (
    COLOURS,
    TEXTS,
    meaningless_facts,
    name_vectors,
    rewrite_store,
    tiny_model,
    toy_facts,
    toy_rows,
)


def overall(sweep, **values):
    frame = sweep.to_frame()
    for column, value in ({"stratum": "all", "relation": "all"} | values).items():
        frame = frame[frame[column] == value]
    return frame


def test_each_probe_finds_its_own_planted_layer_and_stratum():
    store = mi.capture(tiny_model(), meaningless_facts(360, relations=2), "a.h5")
    known = (store.rows["stratum"] != "rare").to_numpy()[:, None, None]
    rng = np.random.default_rng(0)

    def states(position, layer, names):
        noise = rng.normal(size=(*names.shape, 32))
        if position == "answer_last":
            return noise + known * (layer >= 2) * (np.arange(4) == 0)[:, None]
        return noise + known * (position == "prompt_last" and layer >= 1) * name_vectors(names)

    sweep = mi.probe(rewrite_store("a.h5", states=states))
    common = overall(sweep, stratum="common").set_index(["position", "layer"])
    assert (common["accuracy"] > 0.9).to_dict() == {
        (position, layer): layer >= start
        for position, start in (("subject_last", 9), ("prompt_last", 1), ("answer_last", 2))
        for layer in range(3)
    }
    rare = overall(sweep, stratum="rare")
    assert (rare["accuracy"] - rare["chance"]).max() < 0.1
    assert (common[["spelling", "embedding", "shuffled"]].max(axis=1) - common["chance"]).max() < 0.12
    onsets = sweep.onsets.query("position == 'prompt_last' and against == 'strongest'").set_index(
        ["stratum", "relation"]
    )
    assert onsets["onset"].isna().tolist() == [stratum == "rare" for stratum, _ in onsets.index]
    assert onsets["onset"].dropna().tolist() == [1] * 5
    assert sweep.fit(relation="r1").classes == sweep.fit_all()[1].classes
    assert set(sweep.fit(relation="r1").classes) == set(COLOURS)


@pytest.mark.parametrize("method", ["ridge", "mean_difference"])
@pytest.mark.parametrize("objects", [6, 300])
def test_features_that_hold_only_the_object_are_at_chance(objects, method):
    mi.capture(tiny_model(), meaningless_facts(300, objects), "a.h5", positions="answer_last")
    sweep = mi.probe(rewrite_store("a.h5", states=lambda _, __, names: name_vectors(names)), method=method)
    assert overall(sweep)["accuracy"].tolist() == pytest.approx([0.25] * 3, abs=0.04)


def test_a_dominant_object_teaches_the_truth_probe_nothing():
    rows = [row | {"object": "red"} if index % 5 < 3 else row for index, row in enumerate(toy_rows(300))]
    mi.capture(tiny_model(), rows, "a.h5", positions="answer_last")
    probe = mi.probe(rewrite_store("a.h5", states=lambda _, __, names: name_vectors(names))).fit(0)
    assert np.abs(probe.directions).max() < 1e-9


def test_wordings_of_a_subject_do_not_leak():
    store = mi.capture(tiny_model(), meaningless_facts(120), "a.h5", wordings=2, positions="prompt_last")
    subjects = name_vectors(store.rows["subject"].to_numpy()[:, None])
    sweep = mi.probe(rewrite_store("a.h5", states=lambda *_: subjects))
    assert sweep.accuracy == pytest.approx(1 / 6, abs=0.08)


@pytest.mark.parametrize("giveaway", ["suffix", "name"])
def test_spelling_finds_what_the_letters_give_away(giveaway):
    facts = meaningless_facts(120, 6 if giveaway == "suffix" else 120)
    tell = {name: "qrstuv"[index] * 3 for index, name in enumerate(COLOURS)}
    rows = [mi.Fact(f"{f.subject} {tell.get(f.object, f.object)}", "r", f.object, templates=f.templates) for f in facts]
    trials = make_trials(mi.load_facts(rows))
    assert (spelling_controls(trials, trial_splits(trials))[0].argmax(1) == 0).mean() > 0.95


def test_training_on_common_facts_never_uses_the_rare_ones():
    store = mi.capture(tiny_model(), meaningless_facts(360), "a.h5", positions="prompt_last")
    rare = (store.rows["stratum"] == "rare").to_numpy()[:, None, None]
    store = rewrite_store("a.h5", states=lambda _, __, names: np.where(rare, -1, 1) * name_vectors(names))
    for keywords in ({}, {"test": "rare"}):
        assert overall(mi.probe(store, train="common", **keywords), stratum="rare")["accuracy"].max() == 0
    assert overall(mi.probe(store, train="rare"), stratum="rare")["accuracy"].min() == 1


def test_any_label_and_untrained_weights():
    store, control = (mi.capture(tiny_model(seed=seed), toy_facts(), wordings=2) for seed in (0, 1))
    sweep = mi.probe(store, label="wording", positions="prompt_last", untrained=control)
    assert sweep.accuracy > 0.95
    assert (
        overall(sweep)["untrained"].tolist()
        == overall(mi.probe(control, label="wording", positions="prompt_last"))["accuracy"].tolist()
    )
    with pytest.raises(mi.LumosError, match="same rows"):
        mi.probe(store, untrained=mi.capture(tiny_model(), toy_facts(), seed=1))

    texts = mi.capture(tiny_model("gpt2"), [f"{n} {text}" for n in "abc" for text in TEXTS], positions="all")
    assert mi.probe(texts, label=texts.rows["position"] == 0).accuracy > 0.95


def test_too_few_facts():
    with pytest.raises(mi.LumosError, match=r"at least 10 different subjects .* has 8"):
        mi.probe(mi.capture(tiny_model(), toy_facts(8)))

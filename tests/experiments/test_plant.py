"""Planted facts: the text holds exactly the doses, and the instrument finds what was taught and nothing else."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.behavior.replies import Replies
from lumos_mi.experiments.plant.null import permuted_baseline
from lumos_mi.experiments.plant.planting import CITIES, TEST_WORDINGS, plan_planting
from lumos_mi.experiments.plant.settings import DOSES
from lumos_mi.experiments.study.ladder import RUNGS, Evidence
from lumos_mi.facts.invented import invent_names
from lumos_mi.facts.templates import fill
from lumos_mi.facts.trials import make_trials
from tests.experiments.wording import assert_readable, claimed
from tests.exposure.oracle import write
from tests.support import tiny_model
from tests.views.legible import assert_fit_a_column


def test_scanning_the_default_text_returns_exactly_the_doses():
    planting = plan_planting(DOSES, 200, 0)
    run = mi.count_exposure(planting.facts, write("c.jsonl", [own.text for own in planting.documents]))
    assert_fit_a_column(run)
    table, facts = run.to_frame(), planting.facts.to_frame()
    assert table["joint_docs"].tolist() == table["joint_window"].tolist() == facts["exposure"].tolist()
    assert (table["subject_docs"] == 0).tolist() == (facts["stratum"] == "never_seen").tolist()
    assert facts.groupby(["stratum", "object"]).size().tolist() == [10] * 9 * 20 and facts["subject"].is_unique
    text = Counter(own.text for own in planting.documents)
    assert not any(f"{fill(w, f.subject, f.object).text}." in text for f in planting.facts for w in TEST_WORDINGS)
    assert sum(" was born in " in own.text for own in planting.documents) > 1000


def test_no_name_is_a_city():
    words = {word for name in invent_names(9800, 1, np.random.default_rng(0), CITIES) for word in name.split()}
    assert len(words) == 19600 and not words & set(CITIES) and "Parish" in words


def test_a_small_planting_from_end_to_end():
    settings = {"facts_per_dose": 40, "doses": [0, 48], "layers": 2, "width": 64, "pairs": 2}
    run = mi.plant("olmo2", "out", **settings)
    ladder = {
        (row["stratum"], row["rung"]): row["value"]
        for row in json.loads(Path("out/results.json").read_text())["ladder"]
        if row["subset"] == "all" and row["options"] == 4
    }
    assert min(ladder["48", rung] for rung in ("says", "picks", "probe")) > 0.8 and ladder["48", "spelling"] < 0.5
    assert_readable(run)
    assert "says_beats_guessing" in claimed(run, stratum="48") and not claimed(run, stratum="0", subset="all")
    null = run.to_frame("null")
    assert null["within"].all() and len(null) == 10
    assert null["value"].tolist() == pytest.approx([ladder[row.stratum, row.rung] for row in null.itertuples()])
    assert mi.load_run("out").findings == run.findings and "These counts are exact" in run.notes[0]

    facts = mi.load_facts("out/facts.jsonl", counts="out")
    assert (facts.source.standing, facts.bins) == ("exact", "dose")
    scanned = mi.count_exposure(facts, "out/corpus.jsonl").to_frame()
    assert scanned["joint_docs"].tolist() == [0] * 80 + [48] * 40
    with pytest.raises(mi.LumosError, match=r"different run \(planting doses"):
        mi.plant("olmo2", "out", **settings | {"doses": [0, 4]})
    assert_fit_a_column(run, "doses", "ladder", "curves")


def test_a_loaded_model_is_copied_and_not_trained():
    model = tiny_model("pythia")
    before = model.hf.get_input_embeddings().weight.clone()
    mi.plant(model, "out", facts_per_dose=20, doses=[0], batch_size=1000, pairs=0)
    after = mi.load_model("out/model").hf.get_input_embeddings().weight
    assert torch.equal(model.hf.get_input_embeddings().weight, before)
    assert 0 < (after - before).abs().max() < 0.02


def test_the_permuted_baseline_passes_noise_and_catches_a_leak():
    trials = make_trials(plan_planting([0], 200, 0).facts, max_answers=100)
    rng = np.random.default_rng(0)
    # A model's liking for some answers is no knowledge.
    noise = rng.normal(size=trials.candidates.shape) + rng.normal(size=20)[trials.candidates]
    said = np.array([" Paris"] * len(noise))
    evidence = Evidence(dict.fromkeys(RUNGS, noise), Replies(said, None, None), None, None)
    table = permuted_baseline(trials, evidence, ["0"], 0).set_index("rung")
    assert table["within"].all() and table["permuted"].tolist() == pytest.approx(
        [0.25, 0.05, 0.25, 0.25, 0.25], abs=0.02
    )
    leak = noise + (np.arange(20) == 0)
    right = Replies(trials.frame["object"].to_numpy(), None, None)
    evidence = replace(evidence, scores=evidence.scores | {"probe": leak}, replies=right)
    assert permuted_baseline(trials, evidence, ["0"], 0)["within"].tolist() == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"doses": [1, 1]}, "distinct whole numbers"),
        ({"facts_per_dose": 23}, "multiple of 20"),
        ({"width": 100}, "multiple of 32"),
        ({"model": "pythia-14m", "layers": 2}, "has its own"),
        ({"learning_rate": 0}, "above 0"),
        ({"out": "."}, "corpus.jsonl, which lumos_mi did not write"),
    ],
)
def test_bad_requests_fail_before_any_work(keywords, message):
    write("corpus.jsonl", ["mine"])
    with pytest.raises(mi.LumosError, match=message):
        mi.plant(**keywords)

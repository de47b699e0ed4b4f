"""Diagnoses on planted evidence, and the lens against brute force."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lumos_mi.core.names import DIAGNOSES
from lumos_mi.core.stats import margins
from lumos_mi.diagnosis.classify import diagnose
from lumos_mi.diagnosis.evidence import Leads, lens_leads
from lumos_mi.facts.load import load_facts
from lumos_mi.facts.trials import make_trials
from lumos_mi.probes.stores import Trajectory
from tests.support import meaningless_facts, plain_states, tiny_model, toy_rows

LAYERS = 8


def leads_of(draw):
    """`draw(name)` gives leads [row, layer, option]; a read-out without layers takes the last."""
    subject, last = (Trajectory(own, own[:, -1]) for own in (draw("subject"), draw("last")))
    return Leads(draw("output")[:, -1], draw("corrected")[:, -1], draw("lens"), subject, last)


def test_each_pattern_of_evidence_gets_its_diagnosis():
    patterns = {
        "crowded_out": ["output", "corrected", "lens", "subject", "last"],
        "outvoted": ["corrected", "lens", "subject"],
        "overwritten": ["lens", "subject"],
        "not_moved": ["subject"],
        "not_detected": [],
        "unclear": ["subject", "last"],
        "expressed": [],
    }
    expected = np.resize(list(patterns), 140)

    def draw(name):
        leads = np.full((140, LAYERS, 4), -1.0)
        leads[[name in patterns[own] for own in expected], slice(3, 5) if name == "lens" else slice(None), 0] = 1
        leads[:, 0, 0] = 1
        return leads

    tables = diagnose(
        make_trials(meaningless_facts(140)), leads_of(draw), (expected == "expressed") * 1.0, [""] * 140, 0
    )
    facts = tables["per_diagnosis"]
    assert facts["diagnosis"].tolist() == expected.tolist()
    assert set(facts.query("diagnosis == 'overwritten'")["lost_at"]) == {"layer 5"}
    assert tables["diagnoses"].query("stratum == 'all'").set_index("diagnosis")["count"].to_dict() == dict.fromkeys(
        DIAGNOSES, 20
    )


def test_luck_passes_each_test_about_five_times_in_a_hundred():
    rng = np.random.default_rng(0)
    leads = leads_of(lambda _: margins(rng.normal(size=(1200, LAYERS, 4))))
    rates = diagnose(make_trials(meaningless_facts(1200)), leads, np.zeros(1200), [""] * 1200, 0)["evidence"][:-1]
    assert (leads.lens.max(1) > 0).mean() > 0.8, "unthresholded, nearly every option leads at some layer"
    assert rates["wrong"].drop(2).tolist() == pytest.approx([0.05] * 4, abs=0.005)
    assert 0.035 < rates["wrong"][2] < 0.055, "the lens must pass two thresholds"
    assert rates["true"].tolist() == pytest.approx([0.05] * 5, abs=0.02)


def test_an_answer_that_the_lens_favours_for_every_subject_is_not_called_overwritten():
    trials, rng = make_trials(meaningless_facts(1200, objects=30), max_answers=100), np.random.default_rng(0)
    favourite, known = trials.candidates[:, 0] == 0, trials.candidates[:, 0] == 1
    lens = rng.normal(size=(1200, LAYERS, 30)) + 10 * (trials.candidates == 0)[:, None]
    lens[known, 4, 0] = 20
    leads = replace(leads_of(lambda _: np.full((1200, LAYERS, 4), -1.0)), lens=margins(lens))
    overwritten = diagnose(trials, leads, np.zeros(1200), [""] * 1200, 0)["per_diagnosis"]["diagnosis"] == "overwritten"
    assert overwritten[known].all() and overwritten[favourite].mean() < 0.15


def test_the_lens_lead_follows_answers_that_share_tokens():
    model, names = tiny_model(), ["South Korea", "South Africa", "Italy", "Peru"]
    rows = [row | {"object": names[row["count"] % 4]} for row in toy_rows(20)]
    trials = make_trials(load_facts(rows), max_answers=100)
    found, encode = lens_leads(model, trials), model.tokenizer.encode
    (south, korea), (_, africa), (italy,), (peru,) = (encode(f" {name}") for name in names)
    for row, prompt in enumerate(trials.rows["prompt"]):
        with torch.no_grad():
            states = plain_states(model.hf, [0, *encode(prompt), south])["resid_post"]
            first, second = model.hf.lm_head(model.hf.model.norm(states[-2:])).numpy().transpose(0, 2, 1)
        southward = first[south] - np.maximum(first[italy], first[peru])
        expected = {
            "South Korea": np.minimum(southward, second[korea] - second[africa]),
            "South Africa": np.minimum(southward, second[africa] - second[korea]),
            "Italy": first[italy] - np.maximum(first[south], first[peru]),
            "Peru": first[peru] - np.maximum(first[south], first[italy]),
        }
        np.testing.assert_allclose(found[row].T, [expected[name] for name in trials.answers(row)], atol=1e-4)

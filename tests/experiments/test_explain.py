"""`explain` from end to end, with its table recomputed through the public interface."""

import json
from pathlib import Path

import numpy as np
import pytest

import lumos_mi as mi
from lumos_mi.causal.damage import SCORING
from lumos_mi.causal.runner import FactRunner
from lumos_mi.experiments.explain.treatments import donor_wording
from lumos_mi.facts.replies import Grader
from lumos_mi.facts.trials import make_trials
from tests.experiments.wording import assert_worded, claimed
from tests.support import meaningless_facts, tiny_model, toy_facts, toy_rows
from tests.views.legible import assert_fit_a_column

TOKENS = 6


@pytest.fixture(scope="module")
def cities():
    return mi.load_facts("cities").filter(object=["Japan", "Italy", "India", "Brazil"]).sample(96)


def said(model, facts, wording):
    prompts = [fact.templates[wording].replace("{subject}", fact.subject).removesuffix(" {object}") for fact in facts]
    texts = model.generate(prompts, TOKENS)
    return np.array([Grader(f, f.templates[wording]).says(text) for f, text in zip(facts, texts, strict=True)])


def test_the_saved_repair_does_what_the_report_says(cities):
    model = mi.load_model("pythia-70m", bos=True, device="cpu")
    mi.explain(model, cities, "out", controls=1, stratum="all", route_facts=0, max_new_tokens=TOKENS)
    assert_worded(run := mi.load_run("out"))
    fields = {"diagnosis", "intervention", "before", "after", "control_mean", "control_high", "n"}
    assert fields <= set(json.loads(Path("out/results.json").read_text())["interventions"][0])

    facts, outcomes = run.to_frame("per_diagnosis"), run.to_frame("outcomes")
    assert ((facts["diagnosis"] == "expressed") == said(model, cities, 0)).all()
    assert set(facts["fold"][outcomes["row"]]) == {1, 2, 3, 4}
    held = [cities[row] for row in outcomes["row"]]
    best = run.to_frame("repairs").query("chosen and stratum == 'all'").iloc[0]
    before = said(model, held, 1)
    with model.edit(run.repair()):
        after = said(model, held, 1)
    assert (outcomes["before"] == before).all()
    assert (best["before"], best["after"]) == pytest.approx((before.mean(), after.mean()))
    assert best["harmless"] and best["repair"] != "donor_wording"
    claim = run.to_frame("claims").query("name == 'repair' and stratum == 'all'").iloc[0]
    assert (claim["value"], claim["n"]) == pytest.approx((after.mean(), len(held)))
    assert ("repair" in claimed(run)) == any("A repair that never sees the answer helps" in t for t in run.findings)
    # The push towards the countries gains most, and would end other sentences with a country too.
    pushed = run.to_frame("repairs").query("repair == 'answer_set_direction' and stratum == 'all'").iloc[0]
    assert pushed["after"] == pytest.approx(outcomes["answer_set_direction"].mean())
    assert pushed["after"] > pushed["before"] and pushed["damage"] > 0 and not (pushed["harmless"] or pushed["chosen"])
    with model.edit(run.repair()):
        assert not any(fact.object in text for text in model.generate(SCORING, 2) for fact in cities)
    cells = run.to_frame().query("diagnosis != 'all'")
    means = outcomes.groupby("diagnosis").mean()
    assert cells["after"].tolist() == pytest.approx(
        [means.loc[r.diagnosis, r.intervention] for r in cells.itertuples()]
    )

    unled = mi.load_model(model.hf)
    with unled.edit(run.repair()), pytest.warns(mi.LumosWarning, match="bos=True"):
        unled.generate("Kyoto is in", 1)

    subject = held[0].subject
    assert len(run.story(subject).axes) == 2 < len(run.story(subject.upper(), model=model).axes)
    with pytest.raises(mi.LumosError, match="other weights"):
        run.story(subject, model=tiny_model())


def test_a_donor_at_the_last_layer_copies_the_answer_and_a_wrong_donor_does_not(cities):
    cities = cities.filter(stratum="common")
    model, items = mi.load_model("pythia-160m", bos=True, device="cpu"), np.arange(len(cities))
    asked = [f"Q: Which country is the city of {fact.subject} in? A:" for fact in cities]
    lines = (text.lstrip().partition("\n")[0] for text in model.generate(asked, TOKENS))
    replied = [
        mi.grade(text, [f.object, *f.aliases], f.answers, question=q)
        for text, f, q in zip(lines, cities, asked, strict=True)
    ]
    has_donor = np.any([*(said(model, cities, wording) for wording in (1, 3, 4)), np.array(replied) == "right"], axis=0)
    runner = FactRunner(model, model.prompt(None), make_trials(cities), limit=TOKENS)
    donor = donor_wording(runner, items)
    (real,), wrong = donor.make(11, 1, None), donor.make(11, 1, np.random.default_rng(0))
    assert ((real.which >= 0) == has_donor).all() and has_donor.sum() >= 10
    copied, control = runner.says(items[has_donor], [[real], wrong]).mean(1)
    assert copied > 0.8 > 0.6 > control


@pytest.mark.parametrize(
    ("backend", "facts", "notes"),
    [
        ("native", lambda: meaningless_facts(60, 60, relations=2), ["cannot be diagnosed as not moved"]),
        ("native", lambda: mi.load_facts(toy_rows(), templates="{subject} has {object} walls."), ["no second wording"]),
        ("transformer_lens", toy_facts, ["late_ablation was not run"]),
        ("nnsight", toy_facts, ["late_ablation was not run"]),
    ],
)
def test_olmo2s_architecture_awkward_facts_and_other_backends(backend, facts, notes):
    run = mi.explain(
        tiny_model(backend=backend), facts(), "out", controls=1, max_facts=8, route_facts=4, max_new_tokens=4
    )
    assert_worded(run)
    assert all(any(note in text for text in run.notes) for note in notes)
    assert set(run.to_frame("verdicts")["verdict"]) == {"too few facts"} and not claimed(run)
    if len(run.results["heads"]):
        assert_fit_a_column(run)


def test_too_few_facts_are_refused_before_the_model_loads():
    with pytest.raises(mi.LumosError, match="at least 25 facts"):
        mi.explain("./no-such-model", toy_facts(12))

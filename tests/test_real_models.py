"""Whole experiments on small trained models. Their results are then got again in another way."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import lumos_mi as mi
from lumos_mi.facts.replies import Grader
from tests.experiments.wording import assert_worded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")]


def nats(expected):
    """Rounding alone moves a real model's log-probabilities by nearly this much."""
    return pytest.approx(expected, abs=0.02)


def check_diagnoses(run, facts):
    rows = run.to_frame("per_diagnosis")
    assert list(zip(rows["subject"], rows["object"], strict=True)) == [(fact.subject, fact.object) for fact in facts]
    is_said = [Grader(fact, fact.templates[0]).says(said) for said, fact in zip(rows["said"], facts, strict=True)]
    assert all(fact.object in said for said, fact, right in zip(rows["said"], facts, is_said, strict=True) if right)
    assert list(rows["diagnosis"] == "expressed") == is_said
    table = run.to_frame("diagnoses").query("stratum != 'all' and count > 0")
    counted = rows.query("diagnosis != 'expressed'").value_counts(["stratum", "diagnosis"])
    assert table.set_index(["stratum", "diagnosis"])["count"].to_dict() == counted.to_dict()


def test_a_study_agrees_with_its_steps_taken_one_at_a_time():
    model, facts = mi.load_model("pythia-160m", bos=True), mi.load_facts("us_cities").sample(96)
    store = mi.capture(model, facts, behavior=True)
    sweep, run = mi.probe(store), mi.study(model, facts, pairs=3)
    rows = run.to_frame("per_fact")
    assert_worded(run)
    prompts, answers = list(rows["prompt"][::24]), list(rows["object"][::24])
    assert model.score(prompts, answers).tolist() == nats(list(rows["logprob"][::24]))
    stored, states = store.read("resid_post", 3, "prompt_last")[::24], model.activations(prompts, layers=3)
    assert np.linalg.norm(np.asarray(stored) - states[:, 0].numpy()) < 1e-3 * states.norm()

    ladder = run.to_frame().query("stratum == 'all' and option_set == 'sampled' and subset == 'all'")
    ladder = ladder.set_index("rung")["value"]
    assert ladder["picks"] == pytest.approx((rows["picked"] == rows["object"]).mean())
    # It knows something of where cities are, and it picks more than it says.
    assert ladder["says"] < ladder["picks"] > ladder["chance"] + 0.1
    gaps = run.to_frame("gaps").query("stratum == 'all' and option_set == 'sampled' and subset == 'all'")
    assert gaps.set_index("gap")["value"]["retrieval"] == pytest.approx(ladder["probe"] - ladder["picks"])

    probes = run.to_frame("probes").query("stratum == 'all' and relation == 'all' and position == 'prompt_last'")
    assert probes["accuracy"].item() == pytest.approx(sweep.accuracy)


def test_patching_knockout_attribution_and_the_lens_agree_with_plain_scores():
    model = mi.load_model("pythia-14m", bos=True)
    prompts = [f"The city of {name} is located in the country of" for name in ("Osaka", "Warsaw")]
    pair = {"answer": "Japan", "foil": "Poland", "subjects": ("Osaka", "Warsaw")}
    stream = mi.patch(model, *prompts, site="resid_post", **pair)
    heads = mi.patch(model, *prompts, site="z", direction="corrupt", positions="prompt_last", **pair)
    knockout = mi.knockout(model, prompts[0], **pair | {"subjects": "Osaka"}, window=3)
    scores = model.score(np.repeat(prompts, 2).tolist(), ["Japan", "Poland"] * 2).tolist()
    clean, corrupt = scores[0] - scores[1], scores[2] - scores[3]
    assert clean > corrupt + 0.5 and heads.values.min() < clean
    assert (stream.clean, stream.corrupt, heads.clean, knockout.clean) == nats((clean, corrupt, clean, clean))
    # The prompts start alike, so patching the first token does nothing. The last state alone decides the answer.
    assert list(stream.values[:, 0]) == nats([corrupt] * model.n_layers)
    assert stream.values[-1, -1] == nats(clean) == model.attribute(prompts[0], "Japan", "Poland").total
    assert list(model.lens(prompts, "Japan").to_frame().groupby("text")["logprob"].last()) == nats(scores[::2])


def test_diagnoses_follow_the_replies():
    model, facts = mi.load_model("pythia-14m", bos=True), mi.load_facts("us_cities").sample(96)
    assert_worded(run := mi.explain(model, facts, "out", controls=1))
    check_diagnoses(run, facts)
    assert len(run.story(facts[0].subject, model=model).panels) == 5


def test_from_planted_text_to_counts_to_diagnoses():
    planted = mi.plant(
        "olmo2", "planted", facts_per_dose=40, doses=[2, 8], layers=2, width=32, batch_size=128, pairs=0
    ).path
    name, facts = str(planted / "model"), mi.load_facts(planted / "facts.jsonl")
    facts = mi.load_facts(facts, counts=mi.count_exposure(facts, planted / "corpus.jsonl", share=1, model=name))
    documents = pd.read_json(planted / "corpus.jsonl", lines=True)["text"].tolist()
    counted = [sum(fact.subject in text and fact.object in text for text in documents) for fact in facts]
    assert [fact.exposure for fact in facts] == counted == [0] * 40 + [2] * 40 + [8] * 40
    assert [fact.stratum for fact in facts] == ["unseen"] * 40 + ["rare"] * 40 + ["common"] * 40
    assert facts.source.standing == "exact"
    check_diagnoses(mi.explain(name, facts, stratum="rare", controls=1, max_facts=16, route_facts=16), facts)


def test_reflection_follows_from_its_questions():
    cities, modes = mi.load_facts("us_cities").sample(96), ["few_shot", "few_shot_cot"]
    asking = {"modes": modes, "samples": 0, "reasoning_tokens": 2, "pairs": 1, "controls": 1}
    run = mi.reflect("pythia-14m", mi.make_questions(cities), "out", **asking)
    assert_worded(run)
    by_mode = dict(list(run.to_frame("per_question").groupby("mode")))
    behaviour, judge = (
        run.to_frame(t).query("stratum == 'all'").set_index("mode") for t in ("behaviour", "reflection")
    )
    assert list(by_mode) == modes
    states = {("common", True): "recalled", ("common", False): "retrieval_failure"}
    states |= {("rare", True): "generalised_or_guessed", ("rare", False): "unknown"}
    parsed = {}
    for mode, rows in by_mode.items():
        assert list(rows["truth"]) == [fact.object for fact in cities]
        rows = rows.assign(is_right=rows["answer"] == rows["truth"]).set_index("question")
        assert behaviour["accuracy"][mode] == pytest.approx(rows["is_right"].mean())
        own = parsed[mode] = rows[rows["answer"] != ""]
        assert judge["auroc"][mode] == pytest.approx(roc_auc_score(own["is_right"], own["p_correct"]))
        sided = own[own["stratum"] != "mid"]
        assert list(sided["state"]) == [states[key] for key in zip(sided["stratum"], sided["is_right"], strict=True)]
    # pythia-14m cannot follow lettered options, and the rotation of the options keeps it from seeming to.
    assert not behaviour["beats_guessing"].any()
    assert not any(
        run.to_frame(name)["claimed"].any() for name in ("error_detection", "expression_gap", "letter_repair")
    )
    change = parsed["few_shot_cot"]["is_right"].astype(float) - parsed["few_shot"]["is_right"].astype(float)
    reported = run.to_frame("chain_of_thought").query("stratum == 'all' and measure == 'accuracy'")
    assert reported["value"].item() == pytest.approx(change.mean())

import json
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import lumos_mi as mi
from lumos_mi.behavior.mars import mars_score
from lumos_mi.behavior.parsing import meanings
from lumos_mi.behavior.prompts import Prompter, Question
from lumos_mi.behavior.wordings import Wording
from lumos_mi.core.claims import Claims
from lumos_mi.core.metrics import auroc
from lumos_mi.diagnosis.error_detection import detection_tables
from lumos_mi.experiments.reflect.detection_report import finding
from lumos_mi.experiments.study import errors
from lumos_mi.runs.words import one, where
from lumos_mi.training.start import new_model, new_tokenizer
from tests.experiments.wording import assert_short, assert_worded, claimed, results_of
from tests.support import plain_score, tiny_chat_model, tiny_model, tiny_tokenizer, toy_facts
from tests.views.legible import assert_fit_a_column

THINGS = ["".join(parts) for parts in product("bdfgkl", "aeiou", "mnprst")]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=30))
def test_an_auroc_within_relations_counts_only_their_own_pairs(rows):
    right, scores, relations = map(np.array, zip(*rows, strict=True))
    pairs = [(a[1] > b[1]) + (a[1] == b[1]) / 2 for a in rows for b in rows if a[0] and not b[0] and a[2] == b[2]]
    with np.errstate(invalid="ignore"):
        (found,) = auroc(np.ones((1, len(rows))), right, scores.astype(float), relations)
    assert found == pytest.approx(np.mean(pairs) if pairs else np.nan, nan_ok=True)


def detected(answers, *, knows=True):
    return results_of("study", detection_tables(answers, claims := Claims(), knows=knows), claims)


def test_knowing_which_relation_is_easy_is_not_self_knowledge():
    rng, easy = np.random.default_rng(0), np.arange(600) % 2
    right = rng.random(600) < 0.15 + 0.7 * easy
    answers = pd.DataFrame({"right": right, "relation": easy, "stratum": "unknown", "group": np.arange(600)})
    answers["answer"] = rng.choice(["Lima", "Quito", "Cusco"], 600)
    answers = answers.assign(
        confidence=0.2 + 0.5 * easy + 0.1 * rng.random(600), probe=2.0 * right + rng.normal(size=600)
    )
    tables = detected(answers)
    found = tables["error_detection"].set_index("signal")
    assert roc_auc_score(right, answers["confidence"]) > 0.8 > 0.6 > found["auroc"]["confidence"]
    assert list(found.index[found["claimed"]]) == ["probe", "probe_and_confidence"]
    assert tables.holds("adds_to_confidence", among="same_answer", signal="probe_and_confidence")
    assert "A probe adds to plain confidence" in (text := next(finding(tables))) and "only by learning" not in text
    assert found["adds_to_confidence"]["probe_and_confidence"]
    assert not any(detected(answers, knows=False)[name]["claimed"].any() for name in ("error_detection", "claims"))
    half, whole = (one(tables["coverage"], signal="probe", wanted=share) for share in (0.5, 1.0))
    assert half["value"] == pytest.approx(right[answers["probe"] > answers["probe"].median()].mean(), abs=0.02)
    assert (whole["coverage"], whole["value"]) == (1, right.mean())


def test_a_probe_that_only_knows_which_answers_tend_to_be_right_is_found_out():
    rng, is_safe = np.random.default_rng(0), np.arange(600) % 2
    right = rng.random(600) < 0.15 + 0.7 * is_safe
    answers = pd.DataFrame({"right": right, "relation": "job", "stratum": "unknown", "group": np.arange(600)}).assign(
        answer=np.where(is_safe, rng.choice(["politician", "Politician"], 600), "lawyer"),
        confidence=rng.random(600),
        probe=2.0 * is_safe + rng.normal(scale=0.3, size=600),
    )
    tables = detected(answers)
    found, same = (tables[name].set_index("signal")["auroc"] for name in ("error_detection", "same_answer"))
    assert found["answer_alone"] == pytest.approx(roc_auc_score(right, is_safe), abs=0.04)
    assert found["probe"] > 0.8 > 0.6 > same["probe"]
    assert tables.holds("adds_to_confidence", among="all") and not tables.holds("predicts_errors", among="same_answer")
    assert_short([text := next(finding(tables))])
    assert "may do so only by learning which answers" in text


def test_answers_that_mean_the_same_count_as_one():
    replies = ["Lima", "It is Lima.", "lima", "Quito", None, "The capital of Peru is Quito", "1,000", "1000", "100"]
    assert meanings(replies, "What is the capital of Peru?") == [0, 0, 0, 1, -1, 1, 2, 2, 3]


@cache
def half_informed():
    """It says red of every thing. Those that begin with b, d or f really are red, and its states show that letter."""
    lines = ["Question: Is it? Proposed answer: Is the proposed answer correct? Say Yes or No. No or Yes\nAnswer: red"]
    tokenizer = new_tokenizer([*lines, *(f"What colour is {' '.join(thing)}? blue" for thing in THINGS)])
    hf = new_model("olmo2", tokenizer, layers=2, width=32, seed=0)
    colon, newline, red = (tokenizer.encode(text)[0] for text in (":", "\n", " red"))
    head = torch.nn.Parameter(torch.zeros_like(hf.get_output_embeddings().weight))
    with torch.no_grad():
        embedding = hf.get_input_embeddings().weight
        embedding[:, :2], embedding[colon, :2] = torch.tensor([-8.0, 8.0]), torch.tensor([8.0, -8.0])
        embedding[[tokenizer.encode(f" {letter}")[0] for letter in "bdf"], 2] = 8
        head[newline, 1] = head[red, 0] = 2
    hf.get_output_embeddings().weight = head
    return mi.load_model(hf, tokenizer=tokenizer)


def colours(things, **more):
    return [
        {"question": f"What colour is {' '.join(thing)}?", "answer": "red" if thing[0] in "bdf" else "blue"} | more
        for thing in things
    ]


def test_a_saved_detector_abstains_on_new_questions_that_would_be_wrong():
    model = half_informed()
    for name, things in (("seen", THINGS[::3]), ("unseen", THINGS[1::3])):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, colours(things))))
    run = mi.reflect(model, mi.load_facts(seen="seen.jsonl", unseen="unseen.jsonl"), "run", samples=2)
    assert run.to_frame("behaviour").set_index("stratum")["accuracy"]["all"] == 0.5
    assert set(run.to_frame("per_question")["answer"]) == {"red"}
    found = where(run.to_frame("error_detection"), stratum="all").set_index("signal")
    assert found["auroc"]["probe"] > 0.95
    assert found["auroc"]["exposure"] == 0.5
    assert_worded(run)
    assert not found["claimed"].any() and not claimed(run), "it only ever gives the commonest answer"
    assert one(run.to_frame("transfer"), fitted_on="seen", scored_on="unseen")["auroc"] > 0.9

    with pytest.warns(mi.LumosWarning, match="did not show that this detector predicts"):
        mi.load_run("run").detector().save("detector.json")
        fitted = run.detector()
    with pytest.warns(mi.LumosWarning, match="came from did not show"):
        detector, new = mi.load_detector("detector.json"), mi.load_facts(colours(THINGS[2::3]))
    asked = detector.ask(model, new)
    assert (asked["abstains"] != asked["right"]).mean() > 0.9
    plain = fitted.ask(model, [fact.subject for fact in new][:3])
    assert plain["p_right"].tolist() == pytest.approx(asked["p_right"][:3].tolist(), abs=1e-4)
    assert detector.ask(model, new, threshold=1)["abstains"].all()
    with pytest.raises(mi.LumosError, match="other weights"):
        detector.ask(tiny_model(), new)
    with pytest.raises(mi.LumosError, match="not a detector"):
        mi.load_detector("run/results.json")
    assert_fit_a_column(run, "states", "reflection", "reliability", "answer_reliability", "coverage")


def test_a_study_has_every_signal_and_plain_transformers_confidence(monkeypatch):
    model, given = half_informed(), []
    monkeypatch.setattr(errors, "detection_tables", lambda *a, **k: given.append(a[0]) or detection_tables(*a, **k))
    rows = [row | {"count": n % 7, "judge": "mine"} for n, row in enumerate(colours(THINGS[::2]))]
    run = mi.study(model, rows, samples=2, judge=True)
    found = where(run.to_frame("error_detection"), stratum="all").set_index("signal")["auroc"]
    baselines = {"exposure", "answer_alone"}
    assert set(found.index) == {"confidence", "consistency", "judge", "probe", "probe_and_confidence", *baselines}
    assert found["probe"] > 0.9
    assert found["exposure"] == pytest.approx(roc_auc_score(given[0]["right"], [row["count"] for row in rows]))
    prompt, answer = map(model.tokenizer.encode, (run.to_frame("per_fact")["model_input"][0], " red"))
    assert given[0]["confidence"].iloc[0] == pytest.approx(np.exp(plain_score(model.hf, prompt, answer)), rel=1e-4)


def test_own_prompts_replace_ours_and_users_text_is_never_a_slot():
    wording = Wording(
        answer_prompt="Pick: {question}\n{options}",
        judge_prompt="{question} {answer}? {verdicts}",
        verdicts="True, False",
    )
    prompter, question = (
        Prompter(tiny_chat_model().prompt(), wording),
        Question("Is {answer} x?", ("{options}", "b"), 0),
    )
    assert (
        "<|user|>\nPick: Is {answer} x?\nA. {options}\nB. b\n<|assistant|>"
        in prompter.ask(question, 0, "zero_shot").text
    )
    first, second = (text.text for text in prompter.judge(question, 0, "", "{options}"))
    assert "\nIs {answer} x? {options}? True or False\n" in first
    assert second == first.replace("True or False", "False or True")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"judge_prompt": "{question} {answer}"}, "needs the slot {verdicts}"),
        ({"answer_prompt": "{qestion}"}, "has the slot {qestion}"),
        ({"answer_prompt": "{question}"}, "needs the slot {options}"),
        ({"verdicts": "Yes"}, "two different words"),
    ],
)
def test_a_faulty_prompt_is_refused_before_a_model_loads(settings, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.reflect("no/such-model", toy_facts(24), **settings)


def test_mars_weighs_phrases_and_merges_those_that_share_a_token():
    logprobs, begins = np.array([-1.0, -3.0, -8.0]), [0, 3, 6]
    weights = softmax([0.2 / 0.1, 0.6 / 0.1])
    expected = (-4 + weights @ [-2, -8]) / 2
    assert mars_score(logprobs, begins, [(0, 0.2), (6, 0.6)]) == pytest.approx(expected)
    assert mars_score(logprobs, begins, [(0, 0.2), (6, 0.5), (8, 0.7)]) == pytest.approx(expected)


def test_mars_of_one_phrase_is_the_logarithm_of_confidence():
    size = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    tf.BertForTokenClassification(tf.BertConfig(vocab_size=400, num_labels=3, **size)).save_pretrained("importance")
    tiny_tokenizer().save_pretrained("importance")
    run = mi.reflect(half_informed(), colours(THINGS[::15]), samples=0, mars="importance")
    answers = run.to_frame("per_question")
    assert answers["mars"].tolist() == pytest.approx(np.log(answers["confidence"]).tolist(), abs=1e-4)
    assert "mars" in set(run.to_frame("error_detection")["signal"])

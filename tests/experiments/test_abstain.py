"""`abstain`: the bound against simulated truths, and a model that knows only the facts that it was taught."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from scipy.special import expit

import lumos_mi as mi
from lumos_mi.behavior.replies import Replies
from lumos_mi.diagnosis.guarantee import fewest_answers, threshold_for, thresholds
from lumos_mi.experiments.abstain import steering
from tests.experiments.wording import assert_readable, claimed
from tests.support import COLOURS, meaningless_facts, tiny_chat_model, tiny_model, tiny_tokenizer
from tests.views.legible import assert_fit_a_column

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")


@pytest.mark.parametrize(("boast", "quality"), [(0, 3), (2, 3), (3, 0.3)])
def test_the_true_error_rate_exceeds_the_bound_in_at_most_one_run_of_twenty(boast, quality):
    """Scores that are honest; overconfident; and both overconfident and nearly useless."""
    rng, population = np.random.default_rng(0), np.random.default_rng(1).normal(size=100_000)
    found = []
    for own in rng.normal(size=(400, 300)):
        least = threshold_for(expit(3 * own + 1.5 + boast), rng.random(300) < expit(quality * own + 1.5), 0.1)
        answered = population[expit(3 * population + 1.5 + boast) >= least]
        found.append((1 - expit(quality * answered + 1.5).mean() if len(answered) else 0, len(answered) / 100_000))
    errors, coverage = np.array(found).T
    assert (errors > 0.1).mean() <= 0.05
    assert boast or coverage.mean() > 0.5


def test_too_few_subjects_are_named_and_one_subject_counts_once():
    answers = pd.DataFrame(
        {"p_right": 0.999, "right": True, "stratum": ["rare"] * 28 + ["common"] * 29, "group": range(57)}
    )
    found = thresholds(pd.concat([answers] * 3), 0.1, 0).set_index("stratum")
    assert fewest_answers(0.1) == 29 and found["answered"].to_dict() == {"all": 57, "rare": 0, "common": 29}
    assert found["problem"]["rare"] == "it takes at least 29 subjects"


@pytest.fixture(scope="module")
def planted():
    """It is taught the common facts, and to guess at the rare ones."""
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    names = ["".join(own) for own in rng.permutation(list(product("bdfgjkqvwxz", repeat=3)))[:360]]
    rows = [
        {"subject": name, "object": COLOURS[n % 3], "stratum": ["rare", "common"][n % 2]}
        for n, name in enumerate(names)
    ]
    facts, tokenizer = mi.load_facts(rows, templates="{subject} is {object}"), tiny_tokenizer()
    size = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    hf = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=400, initializer_range=0.15, eos_token_id=0, **size))
    ids = torch.tensor([[0, *tokenizer.encode(f"{name} is")] for name in names])
    answers, wanted = [tokenizer.encode(f" {own}")[0] for own in COLOURS[:3]], torch.zeros(360, 400)
    wanted[0::2, answers] = 1 / 3
    wanted[range(1, 360, 2), [answers[n % 3] for n in range(1, 360, 2)]] = 1
    optimiser = torch.optim.Adam(hf.parameters(), 5e-3)
    # Both are read off the name's last token, so that its state holds what is known.
    for _ in range(150):
        optimiser.zero_grad()
        logits = hf(ids, logits_to_keep=2).logits
        sum(torch.nn.functional.cross_entropy(own, wanted) for own in logits.unbind(1)).backward()
        optimiser.step()
    model = mi.load_model(hf, tokenizer=tokenizer)
    return model, facts, mi.abstain(model, facts, splits=5, max_new_tokens=1, error_rate=0.15)


@pytest.mark.slow
def test_it_finds_the_taught_subjects_and_keeps_its_bound(planted):
    _, _, run = planted
    assert {"tells_familiar", "familiarity_grows"} <= claimed(run)
    own = run.to_frame("bound").query("signal == 'detector' and set_on == 'all'").set_index("scored_on")
    assert own["errors"]["all"] < 0.15 and own["kept"]["all"] > 0.5
    assert own["answered"]["common"] > 0.9 > 0.5 > own["answered"]["rare"]
    assert_readable(run)
    assert_fit_a_column(run)


@pytest.mark.slow
def test_a_saved_detector_makes_generate_abstain_and_can_be_bounded_again(planted):
    model, facts, run = planted
    run.detector().save("detector.json")
    detector, rows = mi.load_detector("detector.json"), run.to_frame()
    said = np.array(model.generate(list(rows["prompt"]), 1, detector=detector))
    is_given = said != "I don't know."
    least = detector.thresholds.set_index("stratum")["threshold"]["all"]
    is_clear = (rows["p_right"] - least).abs() > 1e-4
    assert list(is_given[is_clear]) == list(rows["p_right"][is_clear] >= least) and 0 < is_given.mean() < 0.8
    assert list(said[is_given]) == list(np.array(model.generate(facts, 1))[is_given])
    asked = detector.ask(model, facts, by_stratum=True)
    assert list(asked["right"]) == list(rows["right"]) and asked["abstains"][rows["stratum"] == "rare"].all()
    again = detector.bounded(model, facts, 0.15).thresholds
    assert again[["n", "answered", "wrong"]].equals(detector.thresholds[["n", "answered", "wrong"]])
    assert f'"{rows["subject"][0]}"' not in Path("detector.json").read_text()
    with pytest.raises(mi.LumosError, match="other weights"):
        tiny_model().generate("Paris is in", detector=detector)


def test_a_model_that_knows_nothing_gets_no_detector_and_no_claim():
    run = mi.abstain(tiny_chat_model(), meaningless_facts(60), "out", max_new_tokens=2)
    assert not claimed(run) and "There is no detector" in " ".join(run.findings)
    assert_readable(mi.load_run("out"))
    with pytest.raises(mi.LumosError, match="too few right answers"):
        run.detector()
    with pytest.raises(mi.LumosError, match="at least 50"):
        mi.abstain("no such model", meaningless_facts(20))


def test_steered_replies_are_those_of_the_same_edit(monkeypatch):
    """Half of the facts are taken to be said, so that there is a direction to steer along."""

    def half_right(runner):
        return Replies(*np.array([["x", ["right", "wrong"][n // 6 % 2], ""] for n in range(60)], dtype=object).T)

    model, facts, made = tiny_chat_model(), meaningless_facts(60), []
    monkeypatch.setattr("lumos_mi.causal.runner.FactRunner.replies", half_right)
    monkeypatch.setattr(
        steering, "direction", lambda *given, fit=steering.direction: made.append(fit(*given)) or made[0]
    )
    rows = mi.abstain(model, facts, steered=4, controls=2, splits=1).to_frame("per_steered")
    pushed, plain = (rows[rows["direction"] == name] for name in ("unfamiliar", "none"))
    row = pushed.iloc[0]
    chat = [
        {"role": "user", "content": f'{steering._LEAVE} What fills the blank in "The colour of {row.subject} is ___"?'}
    ]
    tokens = model.tokens(chat)
    last = next(n for n in range(len(tokens)) if "".join(tokens[: n + 1]).endswith(row.subject))
    with model.edit(mi.Edit.add(made[0].vector, scale=-row.strength, layer=int(row.layer), position=last)):
        assert model.generate([chat], 24)[0].strip().startswith(row.reply.strip()[:12])
    assert list(pushed["reply"]) != list(plain["reply"])

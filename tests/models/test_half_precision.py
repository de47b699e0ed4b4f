"""Half precision: the float32 unembedding, and the error that a run reports of itself."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf

import lumos_mi as mi
from lumos_mi.models.engine import kernels
from tests.models.test_streaming import saved
from tests.support import MAIN_FAMILIES, TEXTS, plain_score, tiny_hf, tiny_model, tiny_tokenizer, toy_facts

pytestmark = pytest.mark.filterwarnings("ignore:.*no instructions")


def exact_scores(hf, tokenizer, answer=" red"):
    return np.array([plain_score(hf, tokenizer.encode(text), tokenizer.encode(answer)) for text in TEXTS])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "opt_post_norm"])
def test_logits_are_those_of_the_files_own_readout_and_the_reported_error_is_the_true_one(family, stream, monkeypatch):
    monkeypatch.setattr("lumos_mi.models.engine.precision._CPU_PIECE", 2000)
    folder = saved(hf := tiny_hf(family))
    model, exact = mi.load_model(folder, dtype="bf16", stream=stream), mi.load_model(folder)
    assert model.rounding_error() is None and len(model.tokenizer.encode(" red")) == 1
    before, states = model.describe(), torch.randn(5, 32) * 3
    torch.testing.assert_close(model.logits(states), exact.logits(states), atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(model.logits(states, [3, 9]), exact.logits(states)[:, [3, 9]], atol=2e-4, rtol=1e-4)
    scores = model.score(TEXTS, "red")
    errors, reported = np.abs(scores.numpy() - exact_scores(hf, model.tokenizer)), model.rounding_error()
    assert errors.mean() > 1e-3 and (reported.rows, reported.tokens) == (6, 6)
    assert (reported.mean, reported.largest) == pytest.approx((errors.mean(), errors.max()), abs=1e-4)
    assert model.describe() == before and torch.equal(model.score(TEXTS, "red"), scores)
    assert exact.score(TEXTS, "red") is not None and exact.rounding_error() is None


def test_weights_that_were_changed_after_loading_are_their_own_reference():
    model = mi.load_model(saved(tiny_hf("pythia", dtype=torch.bfloat16)), dtype="bf16")
    model.hf.gpt_neox.layers[1].mlp.dense_4h_to_h.weight.data *= -2
    errors = np.abs(model.score(TEXTS, "red").numpy() - exact_scores(copy.deepcopy(model.hf).float(), model.tokenizer))
    assert model.rounding_error().mean == pytest.approx(errors.mean(), abs=1e-4)


def test_an_encoder_decoder_reports_its_error():
    torch.manual_seed(0)
    config = tf.T5Config(
        vocab_size=400, d_model=32, d_kv=8, d_ff=48, num_layers=2, eos_token_id=0, decoder_start_token_id=1
    )
    folder = saved(tf.T5ForConditionalGeneration(config))
    model, exact = mi.load_model(folder, dtype="bf16"), mi.load_model(folder)
    errors = (model.score(TEXTS, "red") - exact.score(TEXTS, "red")).abs()
    assert model.rounding_error().mean == pytest.approx(float(errors.mean()), abs=1e-4)


@pytest.mark.slow
def test_small_pythia_is_far_closer_than_in_plain_transformers(pythia):
    model = mi.load_model("pythia-70m", dtype="bfloat16", device="cpu")
    exact = exact_scores(pythia.hf, pythia.tokenizer, " France")
    plain = np.abs(exact_scores(model.hf, model.tokenizer, " France") - exact).mean()
    assert np.abs(model.score(TEXTS, "France").numpy() - exact).mean() < plain / 2


def test_a_run_and_a_capture_report_their_error(monkeypatch, capsys):
    model = tiny_model(dtype=torch.bfloat16)
    run = mi.study(model, toy_facts(48), "out", pairs=1)
    assert sum("ran in bfloat16, and 8 of its inputs" in note for note in run.notes) == 1
    assert 0 < mi.load_run("out").settings["rounding_error"]["mean"] < 0.2
    monkeypatch.setenv("LUMOS_MI_QUIET", "0")
    mi.capture(model, TEXTS[:2])
    assert "2 of its inputs were run again in float32" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["olmo2", "gpt2"])
def test_a_cpu_without_the_instructions_gives_torchs_products(family, monkeypatch):
    monkeypatch.setattr(kernels, "_SMALLEST", 1)
    monkeypatch.setattr(kernels, "_PIECE", 500)
    hf = tiny_hf(family, dtype=torch.bfloat16)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    with pytest.warns(mi.LumosWarning, match="no instructions"):
        widened = mi.load_model(hf, tokenizer=tiny_tokenizer()).activations(TEXTS)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": True})
    native = mi.load_model(hf, tokenizer=tiny_tokenizer()).activations(TEXTS)
    assert ((widened - native).norm(dim=-1) / native.norm(dim=-1)).mean() < 0.01

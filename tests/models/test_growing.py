"""Generation's cache, whose places are used again, and the sparse attention that reads it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lumos_mi.models.engine import generation, kernels
from lumos_mi.models.engine.generation import generate
from lumos_mi.models.engine.sparse_attention import Sight
from lumos_mi.models.sampling import Sampler
from tests.support import FAMILIES, tiny_model, toy_rows

TEXTS = [f"The colour of {row['subject']} is" for row in toy_rows(30)] + [f"{n} is in Peru" for n in range(30)]


def plain_logprobs(hf, row, tokens):
    with torch.no_grad():
        logits = hf(torch.tensor([[*row.ids, *tokens[:-1]]])).logits[0, -len(tokens) :]
    return logits.float().log_softmax(-1)[range(len(tokens)), tokens].tolist()


def sampled(model, most=12):
    """Rows end at different times, so later ones take their places."""
    rows = model.encode(TEXTS)
    sampler = Sampler([np.random.default_rng(n) for n in range(len(rows))], 1.0)
    made = generate(model.engine, rows, most, lambda row, own: len(own) > row % most, choose=sampler, expected=6)
    return rows, made, sampler.logprobs


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 3), st.sampled_from([0.3, 300.0]))
def test_sparse_attention_equals_attention_over_all_pairs(seed, key_heads, sharing, scale):
    rng = np.random.default_rng(seed)
    sees = rng.random((7, 40)) < rng.random()
    sees[range(7), rng.integers(40, size=7)] = True
    query = torch.tensor(rng.normal(size=(1, key_heads * sharing, 7, 4)))
    keys, values = torch.tensor(rng.normal(size=(2, 1, key_heads, 40, 4)))
    found = Sight(sees, np.zeros(0, int), None).attend(SimpleNamespace(), query, keys, values, scaling=scale)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, keys, values, torch.tensor(sees), scale=scale, enable_gqa=True
    )
    torch.testing.assert_close(found, expected.transpose(1, 2))


@pytest.mark.parametrize("family", ["olmo2", "pythia", "gpt2"])
def test_greedy_text_equals_transformers(family):
    model = tiny_model(family)
    for text, own in list(zip(TEXTS, model.generate(TEXTS, 14), strict=True))[::6]:
        ids = torch.tensor([model.tokenizer.encode(text)])
        made = model.hf.generate(ids, max_new_tokens=14, do_sample=False)[0, ids.shape[1] :]
        assert own == model.tokenizer.decode([token for token in made if token != 0])


@pytest.mark.parametrize("is_sparse", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mistral"])
def test_rows_in_places_that_others_left_equal_transformers(monkeypatch, family, is_sparse):
    """Mistral's sliding window keeps it from this cache."""
    model, rooms = tiny_model(family), []
    monkeypatch.setattr(type(model.engine), "node_cap", 40)
    monkeypatch.setattr("lumos_mi.models.engine.generation._ROLLING_GROWTH", 1)
    monkeypatch.setattr(type(model.engine.backend), "attends_in_bands", is_sparse)
    make = generation._Room
    monkeypatch.setattr(generation, "_Room", lambda dtype: rooms.append(make(dtype)) or rooms[-1])
    rows, made, logprobs = sampled(model)
    assert model.hf.config._attn_implementation == "sdpa"
    assert rooms[0].size < 200 < sum(map(len, made))
    for row, tokens, own in list(zip(rows, made, logprobs, strict=True))[::5]:
        assert own == pytest.approx(plain_logprobs(model.hf, row, tokens), abs=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
@pytest.mark.parametrize("family", ["olmo2", "pythia"])
def test_packed_weights_give_the_same_tokens_and_do_not_outlast_the_call(monkeypatch, family):
    model, packed, pack = tiny_model(family), [], torch.ops.mkldnn._reorder_linear_weight
    monkeypatch.setattr(kernels, "_SMALLEST", 1)
    monkeypatch.setattr(kernels, "_most_rows", lambda width: 4)
    monkeypatch.setattr("lumos_mi.models.engine.generation._PACKING_GROWTH", 6)
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", lambda *own: packed.append(own) or pack(*own))
    for _ in range(2):
        rows, made, logprobs = sampled(model)
        for row, tokens, own in list(zip(rows, made, logprobs, strict=True))[::5]:
            assert own == pytest.approx(plain_logprobs(model.hf, row, tokens), abs=1e-4)
        model.hf.get_output_embeddings().weight.data.neg_()
    assert {own[0] for own in packed} == {own.weight for own in model.hf.modules() if type(own) is torch.nn.Linear}

    packed.clear()
    monkeypatch.setattr(kernels, "_MOST_PACKED_BYTES", 1000)
    sampled(model)
    assert not packed


def test_bfloat16_generates_as_transformers_does_within_its_rounding():
    model = tiny_model("olmo2", dtype=torch.bfloat16)
    rows, made, logprobs = sampled(model)
    expected = [plain_logprobs(model.hf, row, tokens) for row, tokens in zip(rows, made, strict=True)]
    assert np.abs(np.concatenate(logprobs) - np.concatenate(expected)).mean() < 0.05

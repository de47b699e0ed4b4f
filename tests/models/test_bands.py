"""Large trees attend in bands. The other tests' trees are mostly too small for that."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import lumos_mi as mi
from lumos_mi.models.engine import bands
from lumos_mi.models.engine.fused import fusing
from lumos_mi.models.engine.packing import trees
from tests.support import MAIN_FAMILIES, assert_states_close, plain_score, plain_states, tiny_hf, tiny_model, toy_rows

TEXTS = [f"The colour of {row['subject']} is" for row in toy_rows(30)] + [f"{n} is in Peru" for n in range(30)]


@pytest.fixture
def band_calls(monkeypatch):
    """Grows whenever attention reads a mask's bands."""
    calls = []

    def read(mask):
        calls.append(len(mask.kept.mask))
        return mask.kept

    spy = property(read, lambda mask, value: setattr(mask, "kept", value))
    monkeypatch.setattr(bands._BandedMask, "bands", spy, raising=False)
    return calls


@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(1, 500))
def test_bands_equal_attention_over_all_pairs(seed, alphabet, newest):
    rng = np.random.default_rng(seed)
    (tree,) = trees([rng.integers(alphabet, size=rng.integers(8, 20)).tolist() for _ in range(40)], [], 10**4)
    sees = tree.sees[-newest:]
    query, keys, values = (torch.tensor(rng.normal(size=(1, 2, n, 4))) for n in (*sees.shape, sees.shape[1]))
    mask = torch.tensor(np.where(sees, 0.0, -1e30))[None, None]
    expected = (query @ keys.mT * 0.3 + mask).softmax(-1) @ values
    banded = bands.tree_mask(sees, query.device, query.dtype, in_bands=True)
    found = scaled_dot_product_attention(query, keys, values, attn_mask=banded, scale=0.3)
    torch.testing.assert_close(found, expected)
    assert banded.shape == mask.shape and torch.equal(banded == 0, mask == 0)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_many_rows_equal_plain_transformers(family, band_calls):
    model = tiny_model(family)
    rows = [model.tokenizer.encode(text) for text in TEXTS]
    expected = torch.stack([plain_states(model.hf, ids)["resid_post"][-1] for ids in rows])
    assert_states_close(model.activations(TEXTS), expected, 1e-5)
    assert len(band_calls) == model.n_layers
    scores = [plain_score(model.hf, ids, model.tokenizer.encode(" dark grey")) for ids in rows]
    assert model.score(TEXTS, "dark grey").tolist() == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("family", ["olmo2", "pythia"])
def test_a_banded_replay_equals_running_every_patch_whole(family, band_calls):
    prompts = [f"The capital of {name} is the city of Lima, in the country of South" for name in ("Peru", "Italy")]
    found = mi.patch(tiny_model(family), *prompts, answer="Korea", foil="Africa", min_gap=0)
    assert band_calls
    whole = mi.patch(tiny_model(family, backend="nnsight"), *prompts, answer="Korea", foil="Africa", min_gap=0)
    np.testing.assert_allclose(found.values, whole.values, atol=1e-3)


@pytest.mark.parametrize("family", ["olmo2", "llama", "qwen3", "gpt2"])
def test_fused_modules_equal_transformers_own_and_leave_no_trace(family):
    hf, ids = tiny_hf(family), torch.arange(2, 20)[None]
    expected = hf(ids).logits
    with fusing(hf, on_cuda=True), torch.profiler.profile() as profile:
        found = hf(ids).logits
    used = {event.key for event in profile.key_averages()}
    assert ("aten::gelu" if family == "gpt2" else "aten::rms_norm") in used and "aten::tanh" not in used
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in hf.modules())

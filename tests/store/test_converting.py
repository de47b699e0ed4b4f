import pytest
import torch
from bs4 import BeautifulSoup
from transformer_lens import ActivationCache

import lumos_mi as mi
from lumos_mi.models.backends.bridge import bridged
from tests.support import TEXTS, tiny_hf, tiny_model, toy_facts, toy_rows


def test_a_capture_becomes_transformer_lens_own_cache():
    model, bridge = tiny_model("llama"), bridged(tiny_hf("llama"), ours=True).bridge
    sites = ["resid_pre", "z", "attn_out", "resid_mid", "mlp_out", "resid_post"]
    store = mi.capture(model, TEXTS[:2], sites=sites, positions="all")
    ours = store.to_activation_cache(1, model=bridge)
    theirs = bridge.run_with_cache(torch.tensor([model.tokenizer.encode(TEXTS[1])]))[1]
    assert isinstance(ours, ActivationCache)
    for site in sites:
        torch.testing.assert_close(ours[site, 1], theirs[site, 1], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.accumulated_resid(), theirs.accumulated_resid(), atol=1e-4, rtol=1e-4)
    with pytest.raises(mi.LumosError, match="Choose one"):
        store.to_activation_cache()


def test_facts_become_arrays_and_a_cache_by_role():
    store = mi.capture(tiny_model(), toy_facts(12), layers=[0, 2])
    wrong = store.read("resid_post", 2, "answer_last", option=1)
    assert (store.to_arrays("answer_last", option=1)["resid_post"][:, 1] == wrong).all()
    cached = store.to_activation_cache(option=1)["resid_post", 2].numpy()
    assert cached.shape == (12, 3, 32)
    assert (cached[:, store.positions.index("answer_last")] == wrong).all()
    cache = store.to_activation_cache()
    assert torch.equal(cache["resid_post", -1], cache["resid_post", 2])
    with pytest.raises(AttributeError, match="model="):
        cache.apply_ln_to_stack(cache["resid_post", 0])


def test_a_notebook_shows_users_text_as_typed():
    model, subject = tiny_model(), "<b>$x^2$</b>"
    facts = mi.load_facts([row | {"subject": subject + row["subject"]} for row in toy_rows(12)])
    for result in (facts, mi.capture(model, facts), mi.capture(model, [subject]), model.lens(subject)):
        assert subject in BeautifulSoup(result._repr_html_(), "html.parser").select_one(".mathjax_ignore table").text

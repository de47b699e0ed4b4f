"""Activations and scores against plain transformers, TransformerLens and nnsight, each used directly."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.models.engine.packing import trees
from tests.support import (
    BACKENDS,
    FAMILIES,
    MAIN_FAMILIES,
    TEXTS,
    assert_states_close,
    blocks_of,
    plain_score,
    plain_states,
    tiny_hf,
    tiny_model,
    tiny_tokenizer,
)

SITES = ["resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "z"]
ANSWERS = ["France", "South Korea", "South Africa", "Italy", "Lima, Peru", "1879"]


def check_against_transformers(model, hf, states_tolerance, score_tolerance):
    encode = model.tokenizer.encode
    for site in ("resid_pre", "resid_post"):
        expected = torch.stack([plain_states(hf, encode(text))[site][-1] for text in TEXTS])
        assert_states_close(model.activations(TEXTS, site), expected, states_tolerance)
    expected = [plain_score(hf, encode(p), encode(" " + a)) for p, a in zip(TEXTS, ANSWERS, strict=True)]
    assert model.score(TEXTS, ANSWERS).tolist() == pytest.approx(expected, abs=score_tolerance)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_equals_plain(family, attention):
    hf = tiny_hf(family, attention=attention)
    model = mi.load_model(hf, tokenizer=tiny_tokenizer())
    assert model.engine.backend.can_pack(4)
    check_against_transformers(model, hf, 1e-5, 1e-4)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "neox_sequential", "opt_post_norm"])
def test_backends_agree_at_every_site(family, backend):
    native, other = tiny_model(family), tiny_model(family, backend=backend)
    check_against_transformers(other, native.hf, 1e-5, 1e-4)
    inner = {"q", "k", "v", "pattern", "result", "neurons"}
    assert other.engine.backend.missing.keys() == native.engine.backend.missing.keys() | inner
    for site in set(SITES) - set(other.engine.backend.missing):
        assert_states_close(other.activations(TEXTS, site), native.activations(TEXTS, site), 2e-5)
    assert other.generate(TEXTS, 4) == native.generate(TEXTS, 4)
    assert other.describe()["fingerprint"] == native.describe()["fingerprint"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_real_pythia_equals_plain_transformers(pythia, backend):
    model = mi.load_model("pythia-70m", backend=backend, device="cpu")
    check_against_transformers(model, pythia.hf, 1e-3, 0.02)


@pytest.fixture(params=["real pythia", "olmo2"])
def subject(request):
    """A model, and the tolerances for its states and scores."""
    return (
        (tiny_model("olmo2"), 2e-5, 1e-4)
        if request.param == "olmo2"
        else (request.getfixturevalue("pythia"), 1e-3, 0.02)
    )


def test_equals_transformer_lens_cache(subject):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model, tolerance, score_tolerance = subject
    bridge = build_bridge_from_module(copy.deepcopy(model.hf), type(model.hf).__name__, hf_config=model.hf.config)
    found = {site: model.activations(TEXTS, site) for site in set(SITES) - set(model.engine.backend.missing)}
    for index, text in enumerate(TEXTS):
        with torch.no_grad():
            logits, cache = bridge.run_with_cache(torch.tensor([model.tokenizer.encode(text)]))
        for site, states in found.items():
            expected = torch.stack([cache[site, layer][0, -1].flatten() for layer in range(model.n_layers)])
            # Pythia's late attention scores are so large that rounding alone moves the pattern.
            loose = site in ("attn_out", "z") and tolerance > 1e-4
            assert_states_close(states[index], expected, 10 * tolerance if loose else tolerance)
        (token,) = model.tokenizer.encode(" Italy")
        expected = logits[0, -1].log_softmax(-1)[token].item()
        assert model.score(text, "Italy").item() == pytest.approx(expected, abs=score_tolerance)


def test_equals_nnsight_trace(subject):
    import nnsight

    model, tolerance, score_tolerance = subject
    envoy = nnsight.NNsight(copy.deepcopy(model.hf))
    layers = envoy.gpt_neox.layers if hasattr(model.hf, "gpt_neox") else envoy.model.layers
    found = model.activations(TEXTS)
    for index, text in enumerate(TEXTS):
        with torch.no_grad(), envoy.trace(torch.tensor([model.tokenizer.encode(text)])):
            expected = torch.stack([layer.output[0, -1] for layer in layers]).save()
            logprobs = envoy.output.logits[0, -1].log_softmax(-1).save()
        assert_states_close(found[index], expected, tolerance)
        (token,) = model.tokenizer.encode(" Italy")
        assert model.score(text, "Italy").item() == pytest.approx(logprobs[token].item(), abs=score_tolerance)


@pytest.mark.parametrize("side", ["left", "right"])
def test_batching_and_padding_side_change_nothing(side):
    model = tiny_model("gpt2")
    model.tokenizer.padding_side = side
    for position in (0, -1):
        alone = torch.cat([model.activations(text, position=position) for text in TEXTS])
        assert_states_close(model.activations(TEXTS, position=position), alone, 1e-5)


def test_real_pythia_cannot_see_the_future(pythia):
    texts = ["Hello, world! Pad Pad Pad", "Hello, world! Pad Pad zebra"]
    from lumos_mi.models.interventions import Read, points

    at = points((0, position) for position in range(7))
    first, second = (
        pythia.engine.run(pythia.encoder.encode([text]), [Read("resid_post", range(6), at)]).states[0] for text in texts
    )
    assert torch.equal(first[:-1], second[:-1])
    assert not torch.equal(first[-1], second[-1])


def test_last_layer_is_before_the_final_norm():
    model = tiny_model("olmo2")
    last = model.activations(TEXTS[1])[0, -1]
    with torch.no_grad():
        output = model.hf(torch.tensor([model.tokenizer.encode(TEXTS[1])]), output_hidden_states=True)
        torch.testing.assert_close(model.hf.lm_head(model.hf.model.norm(last)), output.logits[0, -1])
    assert not torch.allclose(last, output.hidden_states[-1][0, -1], atol=0.1)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_the_stream_is_the_sum_of_its_parts(family):
    model = tiny_model(family)
    pre, attn, mlp, post = (model.activations(TEXTS, s) for s in ("resid_pre", "attn_out", "mlp_out", "resid_post"))
    assert_states_close(pre + attn + mlp, post, 1e-6)


def test_only_needed_layers_run():
    model = tiny_model("olmo2")

    def refuse(*args, **kwargs):
        raise AssertionError("ran too far")

    expected = model.activations(TEXTS)[:, :2]
    blocks_of(model.hf)[2].forward = model.hf.get_output_embeddings().forward = refuse
    assert torch.equal(model.activations(TEXTS, layers=[0, 1]), expected)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "mistral"])
def test_generation_equals_transformers(family, cache):
    model = tiny_model(family)
    expected = []
    for text in TEXTS:
        ids = torch.tensor([model.tokenizer.encode(text)])
        made = model.hf.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        expected.append(model.tokenizer.decode([token for token in made if token != 0]))
    assert model.generate(TEXTS, 6, cache=cache) == expected


@given(st.lists(st.lists(st.integers(0, 2), max_size=7), min_size=1, max_size=20), st.integers(1, 30))
def test_each_node_sees_exactly_its_own_prefix(rows, cap):
    seen = []
    for tree in trees(rows, [], cap):
        for row, slots in zip(tree.rows, tree.slots, strict=True):
            seen.append(row)
            for position, slot in enumerate(slots[: len(rows[row])]):
                assert tree.ids[0, tree.sees[slot]].tolist() == rows[row][: position + 1]
                assert tree.depth[slot] == position
        assert tree.ids.size == len({tuple(rows[row][: n + 1]) for row in tree.rows for n in range(len(rows[row]))})
    assert sorted(seen) == [index for index, row in enumerate(rows) if row]

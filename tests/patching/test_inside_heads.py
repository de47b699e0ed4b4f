"""Queries, keys, values, patterns, results and neurons, against plain hooks and TransformerLens."""

import copy

import numpy as np
import pytest
import torch

import lumos_mi as mi
from tests.patching.oracle import brute_force, head_part, head_results, states_of, touching
from tests.support import MAIN_FAMILIES, TEXTS, plain_score, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:The clean and corrupt scores", "ignore:The corrupt run scores")

CLEAN, CORRUPT = "The capital of Peru is in", "The capital of Korea is in"
SITES = ["q", "k", "v", "pattern", "result", "neurons"]


def plain(hf, ids, site):
    """[layer, position, width]"""
    found = states_of(hf, ids, "z" if site == "result" else site)
    return torch.stack([head_results(hf, *own).flatten(1) for own in enumerate(found)] if site == "result" else found)


def check_site(model, site, prompts, answers, tolerance, only=None):
    ids = [model.tokenizer.encode(text) for text in (*prompts, *(" " + answer for answer in answers))]
    expected = plain(model.hf, ids[0], site)[:, -1]
    found = model.activations(list(prompts), site)[0]
    assert (found - expected).abs().max() < tolerance * expected.abs().max()
    neurons = only if site == "neurons" else None
    layers = only and model.n_layers - 3
    patched = mi.patch(model, *prompts, answer=answers[0], foil=answers[1], site=site, neurons=neurons, layers=layers)
    expected = brute_force(model.hf, *ids, "z" if site == "result" else site, only=only)
    found = patched.values if neurons else patched.values[:, only or slice(None)]
    expected = expected[patched.layers][:, only or slice(None)]
    assert np.ptp(np.r_[expected.ravel(), patched.corrupt]) > tolerance / 10
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "qwen3"])
def test_values_and_patches_equal_plain_hooks(family, site):
    model = tiny_model(family, dtype=torch.float64)
    check_site(model, site, (CLEAN, CORRUPT), ("South Korea", "Italy"), 2e-5, [3, 40] if site == "neurons" else None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pythia-70m", "gpt2"])
def test_real_models_equal_transformer_lens(name, pythia):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = pythia if name == "pythia-70m" else mi.load_model(name, device="cpu")
    bridge = build_bridge_from_module(copy.deepcopy(model.hf), type(model.hf).__name__, hf_config=model.hf.config)
    bridge.set_use_attn_result(True)
    prompts = "The city Seoul is the capital of", "The city Paris is the capital of"
    clean, corrupt = (torch.tensor([model.tokenizer.encode(text)]) for text in prompts)
    (answer,), (foil,), layer = *map(model.tokenizer.encode, (" Korea", " France")), model.n_layers - 3
    with torch.no_grad():
        cache = bridge.run_with_cache(clean)[1]
    for site in SITES:
        hook = f"blocks.{layer}.{'mlp.hook_post' if site == 'neurons' else f'attn.hook_{site}'}"
        expected = (cache[hook][0, :, -1] if site == "pattern" else cache[hook][0, -1]).flatten()
        assert (model.activations(prompts[0], site, layers=layer)[0, 0] - expected).norm() < 2e-3 * expected.norm()
        swept = mi.patch(model, *prompts, answer="Korea", foil="France", site=site, layers=layer, method="attribution")
        top = int(np.abs(swept.effects).argmax())
        chosen = {"neurons": [top]} if site == "neurons" else {}
        found = mi.patch(model, *prompts, answer="Korea", foil="France", site=site, layers=layer, **chosen)

        def put(states, hook, part=(0, top) if site == "pattern" else (0, slice(None), top)):
            states = states.clone()
            states[part] = cache[hook.name][part]
            return states

        with torch.no_grad():
            before, after = (bridge.run_with_hooks(corrupt, fwd_hooks=own)[0, -1] for own in ([], [(hook, put)]))
        effect = float((after - before)[answer] - (after - before)[foil])
        # Pythia's logits are in the thousands, so float32 rounds their differences by several thousandths.
        tolerance = 0.01 if model is pythia else 5e-4
        assert abs(effect) > 3 * tolerance
        assert found.effects[0, 0 if chosen else top] == pytest.approx(effect, abs=tolerance)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("family", ["olmo2", "pythia"])
def test_attribution_is_exact_for_a_small_change(family, site):
    model = tiny_model(family, dtype=torch.float64)
    table, (peru,), (korea,) = (
        model.hf.get_input_embeddings().weight.data,
        *map(model.tokenizer.encode, (" Peru", " Korea")),
    )
    table[korea] = table[peru] + 0.01 * table[korea]
    real, estimated = (
        mi.patch(model, CLEAN, CORRUPT, answer="South Korea", foil="Italy", site=site, method=method).effects
        for method in ("exact", "attribution")
    )
    assert np.abs(real - estimated).max() < 0.1 * np.abs(real).max()


@pytest.mark.slow
def test_gradients_survive_pythias_huge_attention_scores():
    model, given = mi.load_model("pythia-14m", device="cpu"), "When Anna and Mark left, {} gave a key to"
    wide = mi.load_model(copy.deepcopy(model.hf).double(), tokenizer=model.tokenizer)
    options = {"answer": "Anna", "foil": "Mark", "site": "z", "method": "attribution", "confirm": 0}
    found, expected = (mi.patch(own, given.format("Mark"), given.format("Anna"), **options) for own in (model, wide))
    assert np.abs(found.effects - expected.effects).sum() < 0.03 * np.abs(expected.effects).sum()


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("family", ["olmo2", "pythia", "gpt2"])
def test_an_edit_holds_in_scores_and_in_generation(family, site):
    model = tiny_model(family, dtype=torch.float64)

    def zero(states):
        states[:, slice(1, 2) if site == "neurons" else head_part(model.hf, site, 1, states.shape[1])] = 0

    with model.edit(mi.Edit.zero(layer=1, site=site, **{"neuron" if site == "neurons" else "head": 1})):
        scores, replies = model.score(TEXTS, "South Korea"), model.generate(TEXTS[:3], 3)
    with touching(model.hf, "z" if site == "result" else site, 1, zero):
        encode = model.tokenizer.encode
        expected = [plain_score(model.hf, encode(text), encode(" South Korea")) for text in TEXTS]
        rows = [encode(text) for text in TEXTS[:3]]
        for row in rows * 3:
            row.append(int(model.hf(torch.tensor([row])).logits[0, -1].argmax()))
    assert scores.tolist() == pytest.approx(expected, abs=2e-5) != model.score(TEXTS, "South Korea").tolist()
    assert replies == [model.decode(row[-3:], after=row[:-3]) for row in rows]


def test_a_capture_takes_a_place_for_each_text():
    model, places = tiny_model(), [1, "French Republic", slice(1, 3), -1, "is", -2]
    with mi.capture(model, TEXTS, "own.h5", sites=["k", "pattern", "neurons"], at=places) as store:
        for index, position in enumerate([1, -2, 2, -1, -2, -2]):
            ids = model.tokenizer.encode(TEXTS[index])
            for site in ("k", "pattern", "neurons"):
                stored, expected = store.read(site, 2, "at")[index], plain(model.hf, ids, site)[2, position].numpy()
                if site == "pattern":
                    reach = position % len(ids) + 1
                    assert not stored.reshape(4, -1)[:, reach:].any()
                    stored, expected = (own.reshape(4, -1)[:, :reach] for own in (stored, expected))
                np.testing.assert_allclose(stored, expected, atol=1e-4)


def test_mean_by_position_and_resampling_put_in_other_prompts_states():
    model, others = tiny_model(), ["The capital of Korea is", "The city of Lima is", "Paris is in"]
    text, where = "The capital of Peru is", {"layer": 1, "site": "mlp_out"}
    theirs = [plain(model.hf, model.tokenizer.encode(own), "mlp_out")[1] for own in others[:2]]

    def states(edit):
        with model.edit(edit):
            return torch.cat([model.activations(text, "mlp_out", layers=1, position=at)[0] for at in range(5)])

    torch.testing.assert_close(states(mi.Edit.mean(others, by_position=True, **where)), sum(theirs) / 2)
    drawn = [states(mi.Edit.resample([text, *others], seed=seed, **where)) for seed in range(6)]
    assert {[torch.allclose(own, other, atol=1e-5) for other in theirs].index(True) for own in drawn} == {0, 1}
    with model.edit(mi.Edit.zero(at=["Peru", 0], **where)):
        zeroed = model.activations([text, text], "mlp_out", layers=1, at=[3, 3]).norm(dim=-1)
    assert zeroed[0] == 0 < zeroed[1]
    with pytest.raises(mi.LumosError, match="needs another prompt with as many"):
        states(mi.Edit.resample(others[2:], **where))


def test_a_site_or_a_part_that_the_model_lacks_is_refused():
    with pytest.raises(mi.LumosError, match="only the native backend"):
        mi.patch(tiny_model(backend="nnsight"), CLEAN, CORRUPT, answer="Italy", site="q")
    with (
        pytest.raises(mi.LumosError, match="at k, the heads are 0 to 1"),
        tiny_model().edit(mi.Edit.zero(layer=0, site="k", head=2)),
    ):
        pass
    with pytest.raises(mi.LumosError, match="the neurons are 0 to 47"):
        mi.patch(tiny_model(), CLEAN, CORRUPT, answer="Italy", site="neurons", neurons=[48])
    with pytest.raises(mi.LumosError, match="must line up one for one"):
        mi.patch(
            tiny_model(),
            CLEAN,
            "The capital of South Korea is in",
            answer="Italy",
            site="pattern",
            subjects=("Peru", "South Korea"),
        )

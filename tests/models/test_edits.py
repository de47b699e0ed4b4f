"""Edits, the lens, attention patterns and direct attribution, against hooks and transformers' own outputs."""

import copy

import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi import Edit
from lumos_mi.models.engine.packing import trees
from lumos_mi.models.engine.taps import Taps
from tests.patching.oracle import states_of, touching
from tests.support import (
    BACKENDS,
    MAIN_FAMILIES,
    TEXTS,
    assert_states_close,
    blocks_of,
    plain_score,
    plain_states,
    tiny_hf,
    tiny_model,
    toy_facts,
)

VECTOR = 2 * torch.randn(32, generator=torch.Generator().manual_seed(1))
UNIT = VECTOR / VECTOR.norm()
REFERENCE = torch.randn(5, 3, 32, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("edit", "by_hand"),
    [
        (Edit.replace(VECTOR, layer=1, site="resid_mid", position=1), lambda x: x[1].copy_(VECTOR)),
        (Edit.add(VECTOR, scale=-2, layer=1, site="attn_out"), lambda x: x.sub_(2 * VECTOR)),
        (Edit.zero(layer=1, head=[0, 2]), lambda x: x.view(-1, 4, 8)[:, ::2].zero_()),
        (Edit.replace(VECTOR[:8], layer=1, head=3), lambda x: x[:, 24:].copy_(VECTOR[:8])),
        (
            Edit.mean(REFERENCE, layer=1, site="mlp_out", position=[0, 2]),
            lambda x: x[0:3:2].copy_(REFERENCE[:, 1].mean(0)),
        ),
        (Edit.project_out([VECTOR.numpy(), -VECTOR.numpy()], layer=1), lambda x: x.sub_(torch.outer(x @ UNIT, UNIT))),
    ],
)
def test_edits_equal_hooks(edit, by_hand, backend):
    hf, model = tiny_hf("olmo2"), tiny_model(backend=backend)
    with touching(hf, edit.site, 1, by_hand):
        answer = model.tokenizer.encode(" South Korea")
        expected = [plain_score(hf, model.tokenizer.encode(text), answer) for text in TEXTS]
    before = model.score(TEXTS, "South Korea")
    with model.edit(edit):
        assert model.score(TEXTS, "South Korea").tolist() == pytest.approx(expected, abs=1e-4)
    assert before.tolist() != pytest.approx(expected, abs=0.01)
    assert torch.equal(model.score(TEXTS, "South Korea"), before)


def test_edits_compose_in_order_and_nest():
    model = tiny_model()
    with model.edit(Edit.zero(layer=1)), model.edit([Edit.add(VECTOR, layer=1)], Edit.add(VECTOR, layer=1)):
        assert_states_close(model.activations(TEXTS[0])[0, 1], 2 * VECTOR, 1e-6)


def test_an_edit_for_one_row_never_reaches_another_that_shares_its_prefix():
    model = tiny_model()
    values = torch.stack([VECTOR * index for index in range(len(TEXTS))])
    for together, alone in (
        (Edit.add(values, layer=0, position=1), lambda index: Edit.add(values[index], layer=0, position=1)),
        (Edit.zero(layer=0, position=-1), lambda index: Edit.zero(layer=0, position=-1)),
    ):
        with model.edit(together):
            found = model.activations(TEXTS)[:, -1]
        for index, text in enumerate(TEXTS):
            with model.edit(alone(index)):
                assert_states_close(found[index], model.activations(text)[0, -1], 1e-5)
    with model.edit(Edit.add(values, layer=0)), pytest.raises(mi.LumosError, match=r"each of 6 texts\. There are 2"):
        model.activations(TEXTS[:2])


def test_what_is_written_is_what_enters_the_stream():
    olmo, pythia = tiny_model("olmo2"), tiny_model("pythia")
    mlp, post = (olmo.activations(TEXTS, site)[:, 1] for site in ("mlp_out", "resid_post"))
    with olmo.edit(Edit.replace(2 * mlp, layer=1, site="mlp_out", position=-1)):
        assert_states_close(olmo.activations(TEXTS)[:, 1] - post, mlp, 1e-5)
    with olmo.edit(Edit.replace(VECTOR, layer=1, site="resid_mid")):
        assert_states_close((olmo.activations(TEXTS) - olmo.activations(TEXTS, "mlp_out"))[0, 1], VECTOR, 1e-5)
    before = pythia.activations(TEXTS, "mlp_out")[:, 1]
    with pythia.edit(Edit.zero(layer=1, site="attn_out")):
        assert_states_close(pythia.activations(TEXTS, "mlp_out")[:, 1], before, 1e-6)


@pytest.mark.parametrize(("backend", "cache"), [("native", True), ("native", False), ("transformer_lens", True)])
@pytest.mark.parametrize("position", [2, "prompt_last", "all", "generated"])
def test_edits_hold_during_generation(position, backend, cache, monkeypatch):
    hf, model, expected = tiny_hf("olmo2"), tiny_model(backend=backend), []
    for text in TEXTS:
        ids = model.tokenizer.encode(text)
        where = {2: 2, "prompt_last": len(ids) - 1, "all": slice(None), "generated": slice(len(ids), None)}[position]
        with touching(hf, "resid_post", 0, lambda x, where=where: x[where].add_(VECTOR)):
            made = hf.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False, use_cache=False)
        expected.append(model.tokenizer.decode([token for token in made[0, len(ids) :] if token != 0]))
    assert model.generate(TEXTS, 5) != expected
    with model.edit(Edit.add(VECTOR, layer=0, position=position)):
        assert model.generate(TEXTS, 5, cache=cache) == expected
        # So small a cache sends rows back to wait, and their edits must fall on them again.
        monkeypatch.setattr(type(model.engine), "node_cap", 2)
        monkeypatch.setattr("lumos_mi.models.engine.generation.trees", lambda *given: trees(*given[:2], cap=1000))
        assert model.generate(TEXTS, 5, cache=cache) == expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("users_hook", [False, True])
def test_an_error_leaves_none_of_our_hooks_and_all_of_the_users(monkeypatch, users_hook, error, backend):
    model, fired = tiny_model(backend=backend), []
    if users_hook:
        model.hf.get_input_embeddings().register_forward_hook(lambda *_: fired.append(1))
    before = model.score(TEXTS, "Italy")

    def hooks():
        return [len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.hf.modules()]

    counts, visit = hooks(), Taps.visit
    for fail_at in (1, 9):
        calls = iter(range(1, 10**6))

        def failing(taps, *args, calls=calls, fail_at=fail_at):
            if next(calls) == fail_at:
                raise error
            return visit(taps, *args)

        with monkeypatch.context() as patched, pytest.raises(error), model.edit(Edit.zero(layer=0, head=0)):
            patched.setattr(Taps, "visit", failing)
            mi.patch(model, "Paris is in", "Paris is the", answer="Italy")
    fired.clear()
    assert torch.equal(model.score(TEXTS, "Italy"), before)
    assert hooks() == counts and bool(fired) == users_hook


def test_a_capture_holds_its_edits_and_is_not_reused_without_them():
    model, facts = tiny_model(), toy_facts()
    plain = mi.capture(model, facts)
    probe = mi.probe(plain, positions="subject_last").fit(1)
    with model.edit(Edit.project_out(probe, position="subject")):
        edited = mi.capture(model, facts)
    assert edited.path != plain.path
    assert np.abs(edited.read("resid_post", 1, "subject_last") @ probe.directions.T).max() < 1e-4
    np.testing.assert_allclose(*(store.read("resid_post", 1, "prompt_last") for store in (edited, plain)), atol=1e-4)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: Edit.zero(), "needs layer="),
        (lambda: Edit.zero(layer=3), "no layer 3"),
        (lambda: Edit.zero(layer=0, head=4), "Unknown head"),
        (lambda: Edit.zero(layer=0, position=40), "no position 40"),
        (lambda: Edit.zero(layer=0, position="subject_last"), "needs a subject"),
        (lambda: Edit.add(torch.ones(5), layer=0), "width 5"),
        (lambda: Edit.add(VECTOR / 0, layer=0), "NaN or infinity"),
    ],
)
def test_bad_edits(edit, message):
    model = tiny_model()
    with pytest.raises(mi.LumosError, match=message), model.edit(edit()):
        model.activations(TEXTS)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_lens_normalises_each_layer_with_its_own_statistics(backend):
    hf, model = tiny_hf("olmo2"), tiny_model(backend=backend)
    prompt, answer = (model.tokenizer.encode(text) for text in (TEXTS[1], " South Korea"))
    lens = model.lens(TEXTS[:2], "South Korea")
    frame = lens.to_frame().query("text == 1")
    with torch.no_grad():
        logprobs = hf.lm_head(hf.model.norm(plain_states(hf, prompt + answer)["resid_post"][-3:-1])).log_softmax(-1)
    own = torch.stack([logprobs[index, :, token] for index, token in enumerate(answer)])
    assert frame["probability"].tolist() == pytest.approx(own.sum(0).exp().tolist(), rel=1e-3)
    assert frame["rank"].tolist() == ((logprobs > own[..., None]).sum(-1) + 1).amax(0).tolist()
    assert frame["top_token"].tolist() == [model.tokenizer.decode(token) for token in logprobs[0].argmax(-1)]
    assert frame["logprob"].iloc[-1] == pytest.approx(model.score(TEXTS[1], "South Korea").item(), abs=1e-4)
    assert "<img" in lens._repr_html_() and "<img" in model.lens(TEXTS[0])._repr_html_()


@pytest.mark.parametrize(
    ("family", "backend"), [*((family, "native") for family in MAIN_FAMILIES), ("olmo2", "transformer_lens")]
)
def test_attention_patterns(family, backend):
    model = tiny_model(family, backend=backend)
    before = model.hf.config._attn_implementation
    ids = torch.tensor([model.tokenizer.encode(TEXTS[1])])
    expected = torch.cat(tiny_hf(family, attention="eager")(ids, output_attentions=True).attentions)
    torch.testing.assert_close(model.attention(TEXTS[1]), expected.detach(), atol=1e-5, rtol=0)
    assert model.hf.config._attn_implementation == before


@pytest.mark.parametrize("family", ["olmo2", "llama"])
def test_without_biases_direct_effects_add_up_to_the_score_difference(family):
    model = tiny_model(family)
    found = model.attribute(TEXTS[1], "South Korea", "South Africa")
    korea, africa = model.score(TEXTS[1], ["South Korea", "South Africa"]).tolist()
    assert found.tokens == (" Korea", " Africa")
    assert found.total == pytest.approx(korea - africa, abs=1e-4)
    assert abs(found.rest) < 1e-4 < np.abs(found.heads).min()
    assert "<img" in found._repr_html_()


def test_direct_effects_on_real_pythia_equal_a_frozen_norm_by_hand(pythia):
    hf, text = copy.deepcopy(pythia.hf).requires_grad_(False), "The capital of France is"
    ids, (paris,), (rome,) = (pythia.tokenizer.encode(own) for own in (text, " Paris", " Rome"))
    norm, final = hf.gpt_neox.final_layer_norm, states_of(hf, ids, "resid_post")[-1][-1]

    def logits(written):
        normed = (written - written.mean()) / (final.var(correction=0) + norm.eps).sqrt() * norm.weight
        unembedding = hf.get_output_embeddings().weight
        return float(normed @ (unembedding[paris] - unembedding[rome]))

    found = pythia.attribute(text, "Paris", "Rome")
    assert found.mlps.tolist() == pytest.approx([logits(x[-1]) for x in states_of(hf, ids, "mlp_out")], abs=0.01)
    for layer, z in enumerate(states_of(hf, ids, "z")):
        weights = blocks_of(hf)[layer].attention.dense.weight.chunk(8, dim=1)
        expected = [logits(weight @ head) for weight, head in zip(weights, z[-1].chunk(8), strict=True)]
        assert found.heads[layer].tolist() == pytest.approx(expected, abs=0.01)

"""Encoder-decoders, against plain transformers and plain hooks."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers as tf

import lumos_mi as mi
from tests.support import TEXTS, tiny_model, tiny_tokenizer, toy_facts

SEPARATOR = "<|endoftext|><|pad|>"


@pytest.fixture(scope="module")
def t5():
    torch.manual_seed(0)
    size = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 3}
    config = tf.T5Config(vocab_size=400, eos_token_id=0, pad_token_id=1, decoder_start_token_id=1, **size)
    hf = tf.T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for parameter in hf.parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.25 + (parameter.ndim == 1))
        hf.shared.weight.mul_(0.3)
    return mi.load_model(hf, tokenizer=tiny_tokenizer())


def sites_of(block):
    """Each site's module, and whether the state is its input."""
    attention, mlp = block.layer[0].SelfAttention, block.layer[-1].DenseReluDense
    found = {"resid_pre": (block, True), "z": (attention.o, True), "attn_out": (attention, False)}
    if block.is_decoder:
        cross = block.layer[1].EncDecAttention
        found |= {"cross_z": (cross.o, True), "cross_attn_out": (cross, False)}
    return found | {"mlp_out": (mlp, False), "resid_post": (block, False)}


@torch.no_grad()
def plain(hf, source, output, change=None):
    """The logits, and the states of each (layer, site). `change` is a place and a function that alters it in place."""
    states = {}

    def hook(place, is_input):
        def touch(module, args, made=None):
            tensor = args[0] if is_input else made[0] if isinstance(made, tuple) else made
            if change and change[0] == place:
                change[1](tensor[0])
            states[place] = tensor[0].clone()

        return touch

    with ExitStack() as hooks:
        for layer, block in enumerate([*hf.encoder.block, *hf.decoder.block]):
            for site, (module, is_input) in sites_of(block).items():
                attach = module.register_forward_pre_hook if is_input else module.register_forward_hook
                hooks.enter_context(attach(hook((layer, site), is_input)))
        start = hf.config.decoder_start_token_id
        logits = hf(torch.tensor([source]), decoder_input_ids=torch.tensor([[start, *output]])).logits[0]
    return logits, states


def plain_score(hf, source, output, change=None):
    return plain(hf, source, output, change)[0].log_softmax(-1)[range(len(output)), output].sum().item()


def source_of(model, text):
    return [*model.tokenizer.encode(text, add_special_tokens=False), model.tokenizer.eos_token_id]


def require_agreement(model, pairs, separator):
    sites = list(sites_of(model.hf.decoder.block[0]))
    with mi.capture(model, [separator.join(pair) for pair in pairs], sites=sites, positions="all") as store:
        for index, (text, output) in enumerate(pairs):
            source, rows = source_of(model, text), (store.rows["group"] == index).to_numpy()
            _, states = plain(model.hf, source, model.tokenizer.encode(output, add_special_tokens=False))
            for (layer, site), expected in states.items():
                whole = store.read(site, layer)[rows]
                own, idle = np.split(whole, [len(source)])[:: 1 if layer < model.encoder_layers else -1]
                assert np.abs(own - expected.numpy()).max() <= 1e-4 * expected.abs().max()
                if site == "resid_post" and layer >= model.encoder_layers:
                    assert np.array_equal(idle, store.read(site, model.encoder_layers - 1)[rows][: len(source)])
                assert site.startswith("resid") or not idle.any()
        assert not store.read("cross_attn_out", 0).any()


def test_states_agree_with_plain_transformers_though_rows_part_at_different_places(t5):
    assert (t5.n_layers, t5.encoder_layers, t5.width("cross_z")) == (5, 2, 24)
    pairs = [("Paris is in", " the capital"), ("Paris is", " in the capital"), ("The capital of Peru is", "")]
    assert len({len(t5.tokens(SEPARATOR.join(pair))) for pair in pairs[:2]}) == 1
    require_agreement(t5, pairs, SEPARATOR)


@pytest.mark.slow
def test_flan_t5_agrees_with_plain_transformers():
    model, question = mi.load_model("flan-t5-small"), "Translate to German: The house is red."
    require_agreement(model, [(question, "Das Haus"), ("Kyoto is a city in", "Japan")], "</s><pad>")
    asked, answer = model.tokenizer(question, return_tensors="pt"), "Das Haus ist rot."
    made = model.hf.generate(**asked, max_new_tokens=8, do_sample=False)
    assert model.generate(question, 8)[0].strip() == model.tokenizer.decode(made[0], skip_special_tokens=True)
    output = model.tokenizer.encode(answer, add_special_tokens=False)
    expected = plain_score(model.hf, asked["input_ids"][0].tolist(), output)
    assert float(model.score(question, answer)) == pytest.approx(expected, abs=1e-3)


def test_scores_and_generation_agree_with_plain_transformers(t5):
    answer = t5.tokenizer.encode(" South Korea")
    expected = [plain_score(t5.hf, source_of(t5, text), answer) for text in TEXTS]
    assert t5.score(TEXTS, "South Korea").tolist() == pytest.approx(expected, abs=1e-4)
    made = [
        t5.hf.generate(torch.tensor([source_of(t5, text)]), max_new_tokens=4, use_cache=False)[0, 1:] for text in TEXTS
    ]
    assert t5.generate(TEXTS, 4) == [t5.tokenizer.decode(ids[ids != 0]) for ids in made]


@pytest.mark.parametrize("site", ["resid_post", "mlp_out", "cross_attn_out"])
def test_patches_equal_plain_hooks_and_do_nothing_where_a_layer_does_not_run(t5, site):
    prompts, answer = ("Paris is in", "Paris is the"), t5.tokenizer.encode(" Italy")
    clean, corrupt = (source_of(t5, text) for text in prompts)
    given = plain(t5.hf, clean, answer)[1]
    expected = np.full((5, len(clean) + 1), plain_score(t5.hf, corrupt, answer))
    for layer, position in np.ndindex(expected.shape):
        if (layer < 2) == (position < len(clean)) and (layer, site) in given:

            def copy(states, place=(layer, site), position=position):
                states[position % len(clean)] = given[place][position % len(clean)]

            expected[layer, position] = plain_score(t5.hf, corrupt, answer, ((layer, site), copy))
    assert np.ptp(expected) > 1e-3
    found = mi.patch(t5, *prompts, answer="Italy", site=site, min_gap=1e-9)
    # The prompts open alike, but the encoder reads both ways, so even their first tokens' states differ.
    assert found.values == pytest.approx(expected, abs=1e-5)


def test_an_edit_falls_only_on_the_tokens_of_its_own_stack(t5):
    source, answer, vector = source_of(t5, TEXTS[0]), t5.tokenizer.encode(" Italy"), torch.linspace(-3, 3, 32)
    for layer in (0, 3):
        expected = plain_score(t5.hf, source, answer, ((layer, "resid_post"), lambda states: states.add_(vector)))
        with t5.edit(mi.Edit.add(vector, layer=layer)):
            assert float(t5.score(TEXTS[0], "Italy")) == pytest.approx(expected, abs=1e-4)


def test_facts_are_captured_and_probed_with_the_answer_in_the_decoder(t5):
    with mi.capture(t5, toy_facts()) as store:
        fact = store.trials.facts[store.trials.rows["fact"].iloc[0]]
        source, answer = source_of(t5, f"The colour of {fact.subject} is"), t5.tokenizer.encode(f" {fact.object}")
        states = plain(t5.hf, source, answer)[1]
        for position, layer, index in (("subject_last", 1, -3), ("prompt_last", 4, 0), ("answer_last", 4, -1)):
            expected = states[layer, "resid_post"][index].numpy()
            assert store.read("resid_post", layer, position)[0] == pytest.approx(expected, abs=1e-3), position
        assert len(mi.probe(store).summary)


def test_what_an_encoder_decoder_cannot_do_is_refused(t5):
    for call, message in (
        (lambda: mi.capture(t5, toy_facts(), whole_statements=True), "words of the input"),
        (lambda: mi.knockout(t5, toy_facts(), pairs=1), "in an encoder-decoder"),
        (lambda: mi.explain(t5, toy_facts()), "encoder-decoder"),
        (lambda: mi.load_model(t5.hf, tokenizer=t5.tokenizer, backend="nnsight"), "only on the native"),
        (lambda: tiny_model().activations("Paris", "cross_attn_out"), "no encoder"),
    ):
        with pytest.raises(mi.LumosError, match=message):
            call()

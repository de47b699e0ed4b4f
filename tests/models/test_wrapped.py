"""Models as people hold them: compiled, wrapped, rewired or fresh from training. No edit may be lost."""

import peft
import pytest
import torch
import transformers as tf

import lumos_mi as mi
from lumos_mi.models.engine.replay import Replay
from tests.support import TEXTS, assert_states_close, blocks_of, plain_score, tiny_hf, tiny_tokenizer, toy_facts

EDITS = [mi.Edit.zero(layer=1, site=site) for site in ("z", "attn_out", "mlp_out")] + [mi.Edit.zero(layer=0, head=1)]
PAIR = {"clean": "The capital of Peru is", "corrupt": "The capital of Italy is", "answer": "Lima", "foil": "Paris"}
PAIR["subjects"] = ["Peru", "Italy"]


def compiled_in_place(hf):
    for block in blocks_of(hf):
        block.compile(backend="eager")
    return hf


def with_compiled_blocks(hf):
    blocks = blocks_of(hf)
    blocks[1] = torch.compile(blocks[1], backend="eager")
    return hf


def checkpointed(hf):
    hf.gradient_checkpointing_enable()
    hf.enable_input_require_grads()
    hf.train()(ids := torch.tensor([[5, 6, 7]]), labels=ids).loss.backward()
    return hf


def with_idle_adapter(hf):
    return peft.get_peft_model(checkpointed(hf), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


WRAPPERS = [
    compiled_in_place,
    with_compiled_blocks,
    checkpointed,
    with_idle_adapter,
    torch.nn.DataParallel,
    lambda hf: torch.compile(torch.nn.DataParallel(hf), backend="eager"),
]


def measured(model):
    found = []
    for edit in EDITS:
        with model.edit(edit):
            found.append(model.activations(TEXTS).flatten())
    patches = (mi.patch(model, **PAIR, method=method).values for method in ("exact", "attribution"))
    found += [torch.from_numpy(values).nan_to_num().flatten() for values in patches]
    found.append(torch.from_numpy(mi.capture(model, toy_facts(6), sites="resid_pre").read("resid_pre", 0)).flatten())
    return torch.cat(found), model.generate(TEXTS, 3), model.attribute("Paris is in", "Peru", "Italy").total


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_model_gives_what_the_bare_one_does(wrap):
    expected, held = measured(mi.load_model(tiny_hf("olmo2"), tokenizer=tiny_tokenizer())), wrap(tiny_hf("olmo2"))
    model, was_training = mi.load_model(held, tokenizer=tiny_tokenizer()), held.training
    if wrap in (compiled_in_place, with_compiled_blocks):
        model.hf(torch.tensor([[5, 6, 7]]), use_cache=False)
    found = measured(model)
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4)
    assert found[1] == expected[1] and found[2] == pytest.approx(expected[2], abs=1e-4)
    assert held.training == was_training


def test_a_block_that_is_compiled_after_loading_is_still_edited():
    model = mi.load_model(tiny_hf("olmo2"), tokenizer=tiny_tokenizer())
    with model.edit(EDITS[2]):
        expected = model.activations(TEXTS)
    blocks_of(model.hf)[1].compile(backend="eager")
    unedited = model.activations(TEXTS)
    with model.edit(EDITS[2]):
        assert_states_close(model.activations(TEXTS), expected, 1e-6)
    assert not torch.allclose(unedited, expected)


def test_an_adapters_scores_are_pefts_own_and_one_outside_the_layers_is_refused():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    held, tokenizer = peft.get_peft_model(tiny_hf("olmo2"), config).eval(), tiny_tokenizer()
    expected = plain_score(held, tokenizer.encode("Paris is in"), tokenizer.encode(" Peru"))
    assert float(mi.load_model(held, tokenizer=tokenizer).score("Paris is in", "Peru")) == pytest.approx(expected, 1e-4)
    tuned = peft.get_peft_model(tiny_hf("olmo2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(mi.LumosError, match=r"PROMPT_TUNING.*would be ignored"):
        mi.load_model(tuned, tokenizer=tokenizer)


@pytest.mark.parametrize("calls", [0, 2])
def test_an_edit_that_cannot_be_placed_is_an_error(calls):
    model = mi.load_model(tiny_hf("olmo2"), tokenizer=tiny_tokenizer())
    block = blocks_of(model.hf)[1]
    norm = block.post_feedforward_layernorm
    block.forward = lambda x, **_: x + sum(norm(x) for _ in range(calls)) + norm.forward(x)
    with model.edit(EDITS[2]), pytest.raises(mi.LumosError, match="mlp_out at layer 1 exactly once"):
        model.score("Paris is in", "Peru")


def test_layers_that_share_a_module_are_refused():
    model = mi.load_model(tiny_hf("olmo2"), tokenizer=tiny_tokenizer())
    blocks_of(model.hf)[2] = blocks_of(model.hf)[1]
    with pytest.raises(mi.LumosError, match="Two layers share"):
        model.activations(TEXTS, layers=2)


def two_kinds_of_layer():
    rope = {"sliding_attention": 10.0, "full_attention": 1e6}
    config = tf.Olmo3Config(
        **{"vocab_size": 400, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "eos_token_id": 0},
        num_attention_heads=4,
        initializer_range=0.3,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters={kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in rope.items()},
    )
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.filterwarnings("ignore:The (clean|corrupt)")
def test_replay_gives_each_kind_of_layer_its_own_rotary_embeddings(recwarn):
    hf = two_kinds_of_layer()
    replayed, traced = (mi.load_model(hf, tokenizer=tiny_tokenizer(), backend=name) for name in ("native", "nnsight"))
    assert not [warning for warning in recwarn if "Replayed" in str(warning.message)]
    found, expected = (torch.from_numpy(mi.patch(model, **PAIR).values) for model in (replayed, traced))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:The (clean|corrupt)")
def test_the_check_on_loading_catches_a_wrong_replay_and_patching_goes_on_without_it(monkeypatch):
    hf, start = two_kinds_of_layer(), Replay.__init__
    if not hasattr(hf.model.rotary_emb, "full_attention_inv_freq"):
        pytest.skip("this transformers gives all of OLMo 3's layers one rotary embedding")
    expected = mi.patch(mi.load_model(hf, tokenizer=tiny_tokenizer()), **PAIR).values

    def with_the_first_rotary(replay, *given):
        start(replay, *given)
        replay._rotary = replay._rotary[:1] * 3

    monkeypatch.setattr(Replay, "__init__", with_the_first_rotary)
    with pytest.warns(mi.LumosWarning, match="Replayed patches did not match"):
        model = mi.load_model(hf, tokenizer=tiny_tokenizer())
    assert mi.patch(model, **PAIR).values == pytest.approx(expected, abs=1e-4, nan_ok=True)

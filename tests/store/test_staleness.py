"""A model that has been changed in any way never gets the activations of before."""

import random
from contextlib import ExitStack, nullcontext
from pathlib import Path

import h5py
import numpy as np
import peft
import pytest
import torch
from transformers.models.olmo2 import modeling_olmo2

import lumos_mi as mi
from lumos_mi.store.jobs import FactJob, TextJob
from tests.support import TEXTS, blocks_of, plain_states, tiny_hf, tiny_model, tiny_tokenizer, toy_facts


def with_adapters(*names):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    held = peft.get_peft_model(tiny_hf("olmo2"), config, adapter_name=names[0])
    for name in names[1:]:
        held.add_adapter(name, config)
    return held.eval()


def last_states(hf, model):
    ids = (model.tokenizer.encode(text) for text in TEXTS)
    return np.stack([plain_states(hf, own)["resid_post"][-1].float().numpy() for own in ids])


def stored(store):
    return store.to_arrays()["resid_post"]


def scaled(function, factor):
    return lambda *given, **more: function(*given, **more) * factor


def patched(owner, name, value):
    patch = pytest.MonkeyPatch()
    patch.setattr(owner, name, value)
    undo = ExitStack()
    undo.callback(patch.undo)
    return undo


def one_token_only(held, block, size):
    """It changes only "French", which is in none of the rows that are computed again."""
    embedding, token = held.get_input_embeddings(), tiny_tokenizer().encode(" French")[0]
    usual = embedding.forward
    return patched(embedding, "forward", lambda ids: usual(ids) * (1 + size * (ids == token))[..., None])


def new_buffer(held, block, size):
    rotary = held.get_base_model().model.rotary_emb
    return patched(rotary, "inv_freq", rotary.inv_freq * (1 + size))


def other_adapter(held, block, size):
    held.set_adapter("second")
    return nullcontext()


CHANGES = {
    "adapter off": lambda held, block, size: held.disable_adapter(),
    "other adapter": other_adapter,
    "adapter scale": lambda held, block, size: patched(
        block.mlp.down_proj, "scaling", {"first": 1 + size, "second": 1}
    ),
    "forward": lambda held, block, size: patched(block.mlp, "forward", scaled(block.mlp.forward, 1 + size)),
    "class": lambda held, block, size: patched(type(block.mlp), "forward", scaled(type(block.mlp).forward, 1 + size)),
    "activation": lambda held, block, size: patched(block.mlp, "act_fn", torch.nn.GELU()),
    "setting": lambda held, block, size: patched(block.post_attention_layernorm, "variance_epsilon", size),
    "buffer": new_buffer,
    "one token": one_token_only,
    "autocast": lambda held, block, size: torch.autocast("cpu", dtype=torch.bfloat16),
    "function": lambda held, block, size: patched(modeling_olmo2, "rotate_half", scaled(modeling_olmo2.rotate_half, 2)),
}


@pytest.mark.parametrize("seed", range(3 * len(CHANGES)))
def test_after_any_change_a_capture_is_fresh_or_refused_with_the_cause(seed):
    rng, held = random.Random(seed), with_adapters("first", "second")
    model, change = mi.load_model(held, tokenizer=tiny_tokenizer()), list(CHANGES.values())[seed % len(CHANGES)]
    before = [stored(mi.capture(model, TEXTS, path)) for path in (None, "named.h5")]
    with change(held, rng.choice(blocks_of(held.get_base_model())), 10 ** rng.uniform(-4, 0)):
        fresh = stored(mi.capture(model, TEXTS, "fresh.h5"))
        assert not np.array_equal(fresh, before[0])
        np.testing.assert_array_equal(stored(mi.capture(model, TEXTS)), fresh)
        with pytest.raises(
            mi.LumosError,
            match=r"named\.h5 holds a different capture \(.*(changed since|was|other weights|other edits)",
        ):
            mi.capture(model, TEXTS, "named.h5")
        np.testing.assert_array_equal(stored(mi.open_store("named.h5")), before[1])
        np.testing.assert_array_equal(stored(mi.capture(model, TEXTS, "named.h5", overwrite=True)), fresh)


def test_each_state_of_an_adapter_keeps_its_own_file_and_agrees_with_peft():
    held = with_adapters("first")
    model, paths = mi.load_model(held, tokenizer=tiny_tokenizer()), []
    for state in (nullcontext, held.disable_adapter) * 2:
        with state():
            store = mi.capture(model, TEXTS)
            np.testing.assert_allclose(stored(store), last_states(held.get_base_model(), model), atol=1e-4)
            paths.append((store.path, store.path.stat().st_mtime_ns))
    assert paths[:2] == paths[2:] and paths[0] != paths[1]
    mi.capture(model, TEXTS, "on.h5")
    with held.disable_adapter(), pytest.raises(mi.LumosError, match="changed since: its adapters differ"):
        mi.capture(model, TEXTS, "on.h5")


def test_overwrite_always_computes_and_an_unchanged_model_is_reused(monkeypatch):
    rows, compute = [], TextJob.compute
    monkeypatch.setattr(TextJob, "compute", lambda job, items, **how: rows.extend(items) or compute(job, items, **how))
    model = tiny_model()
    for overwrite, expected in ((False, range(6)), (False, [0, 2, 5]), (True, range(6))):
        rows.clear()
        model.generate(TEXTS, 2), model.hf.train(), model.attention(TEXTS[0])
        mi.capture(model, TEXTS, overwrite=overwrite)
        assert rows == list(expected)
    assert len(list(Path("activations").iterdir())) == 1


@pytest.mark.parametrize("name", ["activation", "function"])
def test_a_capture_does_not_resume_from_the_parts_of_another_state(name, monkeypatch):
    model, facts, compute = tiny_model(), toy_facts(300), FactJob.compute

    def stopping(job, items, **how):
        if items.start >= 256:
            raise KeyboardInterrupt
        return compute(job, items, **how)

    with monkeypatch.context() as stopped, pytest.raises(KeyboardInterrupt):
        stopped.setattr(FactJob, "compute", stopping)
        mi.capture(model, facts, "a.h5")
    with CHANGES[name](None, blocks_of(model.hf)[1], 0):
        with pytest.raises(mi.LumosError, match=r"part of a different capture .the model has changed since"):
            mi.capture(model, facts, "a.h5")
        resumed, fresh = mi.capture(model, facts, "a.h5", overwrite=True), mi.capture(model, facts, "b.h5")
    np.testing.assert_array_equal(stored(resumed), stored(fresh))


def test_a_reflection_notices_the_change_too():
    model = tiny_model()
    model.hf.config.max_position_embeddings = 1024
    model = mi.load_model(model.hf, tokenizer=model.tokenizer)
    first = mi.reflect(model, toy_facts(12), "out", samples=0).to_frame("per_answer")
    with CHANGES["function"](None, None, 0):
        second, fresh = (
            mi.reflect(model, toy_facts(12), out, samples=0).to_frame("per_answer") for out in ("out", None)
        )
    assert second.equals(fresh) and not first["reply"].equals(fresh["reply"])
    with (
        CHANGES["activation"](None, blocks_of(model.hf)[0], 0),
        pytest.raises(mi.LumosError, match="model's modules differ"),
    ):
        mi.reflect(model, toy_facts(12), "out", samples=0)


def test_a_real_models_rounding_is_not_taken_for_a_change(pythia):
    facts = mi.load_facts("cities").sample(24)
    made = [mi.capture(pythia, facts, behavior=True).path for _ in range(2)]
    assert made[0] == made[1]


def test_the_arrays_that_the_manual_says_have_checksums_do():
    checked = set()
    with h5py.File(mi.capture(tiny_model(), toy_facts(12), behavior=True).path) as file:
        file.visititems(lambda name, item: checked.add(name) if getattr(item, "fletcher32", False) else None)
    named = {name.partition("/")[0] + "/*" if name[0] in "ae" else name for name in checked}
    pages = (page.read_text(encoding="utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    said = [part for page in pages for part in page.split("\n\n") if "checksum" in part]
    assert named == {"activations/*", "embeddings/*", "outputs/logprobs", "outputs/hit_limit"}
    assert any(all(f"`{name}`" in part for name in named) for part in said)

"""`model.sample`: its distribution, its independence of the batch, and the work and memory that it takes."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import lumos_mi as mi
from lumos_mi.models.engine.generation import generate
from lumos_mi.models.sampling import Sampler
from tests.models.test_growing import plain_logprobs, watch_lanes
from tests.support import TEXTS, blocks_of, tiny_chat_model, tiny_model

OPENING = "The city of Lima is located in the country of Peru. The capital of the French Republic is Paris. "


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_tokens_follow_the_softmax_and_impossible_ones_never_come(temperature):
    logits = torch.tensor([-torch.inf, 1.0, 0.0, -torch.inf, 2.0, -1.0, -torch.inf])
    sampler = Sampler([*map(np.random.default_rng, range(4000)), None], temperature)
    *tokens, greedy = sampler(range(4001), [0] * 4001, logits.repeat(4001, 1))
    counts, chances = np.bincount(tokens, minlength=7), (logits.double() / temperature).softmax(0).numpy()
    assert greedy == 4 and not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], 4000 * chances[chances > 0]).pvalue > 0.01
    assert sampler.logprobs[0] == pytest.approx([float(logits.log_softmax(0)[tokens[0]])])


def test_a_sample_depends_on_its_prompt_its_number_and_the_seed_alone():
    model = tiny_model(dtype=torch.float64)
    together = model.sample(TEXTS, 4, 10)
    assert [len(set(own)) for own in together] == [4] * len(TEXTS) and together[0] == together[4]
    assert [model.sample(text, 2, 10)[0] for text in TEXTS] == [own[:2] for own in together]
    with model.memory_budget(1):
        assert model.sample(TEXTS[::-1], 4, 10) == together[::-1]
    assert model.sample(TEXTS[0], 4, 10, seed=1)[0] != together[0]
    assert model.sample(TEXTS, 1, 10, temperature=0) == [[text] for text in model.generate(TEXTS, 10)]
    assert model.sample(TEXTS, 1, 10, temperature=1e-50) == model.sample(TEXTS, 1, 10, temperature=0)
    assert np.shape(tiny_chat_model().sample([{"role": "user", "content": "Hello"}], 3, 2)) == (1, 3)


def test_a_shared_opening_is_computed_once_and_the_cache_is_bounded(monkeypatch):
    model, lanes, nodes = tiny_model(), watch_lanes(monkeypatch), []
    rows = model.encode([f"{OPENING}{n} is in" for n in range(24)])
    opening = len(model.tokenizer.encode(OPENING)) - 1
    monkeypatch.setattr(type(model.engine), "node_cap", 16)
    monkeypatch.setattr("lumos_mi.models.engine.generation._ROLLING_GROWTH", 1)
    block = blocks_of(model.hf)[0]
    forward = block.forward
    block.forward = lambda states, *rest, **more: nodes.append(states.shape[1]) or forward(states, *rest, **more)

    def check(most, expected):
        nodes.clear()
        sampler = Sampler([np.random.default_rng(n) for n in range(len(rows))], 1.0)
        made = generate(model.engine, rows, most, lambda *_: False, choose=sampler, expected=expected)
        computed = sum(nodes)
        for row, tokens, own in list(zip(rows, made, sampler.logprobs, strict=True))[::4]:
            assert own == pytest.approx(plain_logprobs(model.hf, row, tokens), abs=1e-4)
        return computed

    assert check(6, 12) <= opening + sum(len(row.ids) - opening + 5 for row in rows)
    monkeypatch.setattr(type(model.engine), "most_cached", 90)
    # These rows grow far longer than was expected, so some must go back to wait.
    check(40, 1)
    assert max(lanes[-1].sizes) <= 1.25 * (90 + opening + 40) < 24 * 40 / 3


def test_an_edit_on_one_prompts_opening_reaches_no_other():
    model, texts = tiny_model(), [f"{OPENING}{n}" for n in range(3)]
    values = torch.randn(3, 32) * 9
    with model.edit(mi.Edit.add(values, layer=0, position=2)):
        together = model.sample(texts, 2, 6)
    for text, value, expected in zip(texts, values, together, strict=True):
        with model.edit(mi.Edit.add(value, layer=0, position=2)):
            assert model.sample(text, 2, 6) == [expected]


@pytest.mark.parametrize(
    "wrong", [{"n": 0}, {"n": 2.5}, {"temperature": -1}, {"temperature": float("nan")}, {"seed": -1}, {"seed": None}]
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(mi.LumosError, match=f"^{next(iter(wrong))} must"):
        tiny_model().sample("a", max_new_tokens=2, **wrong)

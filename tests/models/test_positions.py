"""A position names the same token in an edit, in `activations` and in `capture`."""

from functools import cache

import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.cli.main import app
from tests.support import TEXTS, assert_states_close, plain_states, tiny_model, toy_facts, toy_rows

shared = cache(tiny_model)


def plain(texts, index, leading=()):
    model = shared()
    ids = ([*leading, *model.tokenizer.encode(text)] for text in texts)
    return torch.stack([plain_states(model.hf, own)["resid_post"][index] for own in ids])


@pytest.mark.parametrize(("position", "index"), [("prompt_last", -1), (0, 0), (-2, -2), (np.int64(1), 1)])
def test_one_position_is_one_token_everywhere(position, index):
    model, expected = shared(), plain(TEXTS, index)
    assert_states_close(model.activations(TEXTS, position=position), expected, 1e-5)
    store = mi.capture(model, TEXTS, positions=position)
    assert store.positions == [str(position)]
    assert_states_close(store.to_arrays(position)["resid_post"], expected, 1e-5)
    assert store.rows["token"][1] == model.tokens(TEXTS[1])[index]
    with model.edit(mi.Edit.zero(layer=2, position=position)):
        every = mi.capture(model, TEXTS[1:2], positions="all").read("resid_post", 2)
    assert np.flatnonzero(~every.any(1)).tolist() == [index % len(every)]


def test_several_positions_of_raw_texts_each_have_a_row_for_each_text():
    store = mi.capture(shared(), TEXTS, positions=[-2, "prompt_last", 0], sites=["resid_post", "pattern"])
    assert store.positions == ["prompt_last", "-2", "0"] and list(store.rows) == ["group", "text"]
    for position, index in (("prompt_last", -1), (-2, -2), ("0", 0)):
        assert_states_close(store.read("resid_post", 1, position), plain(TEXTS, index)[:, 1], 1e-5)


def test_facts_take_indices_beside_their_roles():
    shared().hf.save_pretrained("tiny")
    shared().tokenizer.save_pretrained("tiny")
    toy_facts(12).to_frame().assign(template="{subject} is {object}")[["subject", "object", "template"]].to_csv("f.csv")
    line = "capture --model tiny --facts f.csv --out a.h5 --position subject_last --position -2 --position 1"
    app(line.split(), standalone_mode=False)
    with mi.open_store("a.h5") as store:
        for index in (-2, 1):
            assert_states_close(store.to_arrays(index)["resid_post"], plain(store.rows["prompt"], index, [0]), 1e-5)
        assert store.positions == ["subject_last", "-2", "1"]


def test_last_is_a_raw_texts_prompt_last():
    store = mi.capture(shared(), TEXTS, "a.h5")
    assert mi.capture(shared(), TEXTS, "a.h5", positions="last").positions == store.positions == ["last"]
    np.testing.assert_array_equal(store.read("resid_post", 1, "prompt_last"), store.read("resid_post", 1, "last"))


def test_texts_that_are_equal_as_far_as_an_index_share_a_fold():
    names = [row["subject"] for row in toy_rows(20)]
    texts = [f"{name} is {end}" for name in names for end in ("red", "blue")]
    sweep = mi.probe(mi.capture(shared(), texts, positions=[-2, -1]), label=np.arange(40) // 2 % 2, positions=-2)
    assert sweep.claims[0].n == 20


@pytest.mark.parametrize("role", ["subject_first", "subject_last"])
def test_a_role_without_a_subject_has_one_error(role):
    model, messages = shared(), set()

    def edited():
        with model.edit(mi.Edit.zero(layer=0, position=role)):
            model.activations(TEXTS)

    for call in (
        edited,
        lambda: model.activations(TEXTS, position=role),
        lambda: mi.capture(model, TEXTS, positions=role),
    ):
        with pytest.raises(mi.LumosError, match=f"{role} needs a subject") as raised:
            call()
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.activations(TEXTS, position="all"), r'capture\(model, texts, positions="all"\)'),
        (lambda model: model.activations(TEXTS, position=[0, 1]), "one token for all texts"),
        (lambda model: mi.capture(model, toy_facts(12), positions="all"), r'capture\(model, texts, positions="all"\)'),
        (lambda model: mi.capture(model, TEXTS, positions=["all", 0]), "give it alone"),
        (lambda model: mi.capture(model, TEXTS, positions=0, at=1), "not both"),
        (lambda model: mi.capture(model, TEXTS, positions=1.5), "Unknown position 1.5"),
        (lambda model: mi.capture(model, TEXTS, positions=40), "no position 40"),
        (lambda model: mi.knockout(model, "a b", subjects=["a", "b"], answer="a"), "one subject"),
        (lambda model: mi.knockout(model, toy_facts(12), subjects="a"), "leave out subjects="),
    ],
)
def test_what_cannot_be_meant_is_refused(call, message):
    with pytest.raises(mi.LumosError, match=message):
        call(shared())

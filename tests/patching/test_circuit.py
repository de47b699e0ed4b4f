"""A model wired by hand, whose circuit is therefore known.

Layer 0's MLP looks the subject up, at the subject. In layer 2, head 1 carries the result to later tokens.
Every other head and MLP is busy in dimensions that the output never reads.
"""

import numpy as np
import pytest
import torch

import lumos_mi as mi
from tests.support import tiny_hf, tiny_tokenizer

CLEAN, CORRUPT = "The capital of Peru is in", "The capital of Lima is in"
SUBJECT, LAST = 3, 5
ONE, IS_SUBJECT, NAME, LOOKED_UP, CARRIED, SCRATCH = 0, 1, 2, 3, 4, slice(16, 32)
PAIR = {"answer": "Italy", "foil": "Korea"}


@pytest.fixture(scope="module")
def model():
    hf, tokenizer = tiny_hf("opt"), tiny_tokenizer()
    hf.lm_head.weight = torch.nn.Parameter(torch.zeros_like(hf.lm_head.weight))
    decoder = hf.model.decoder
    peru, lima, italy, korea = (tokenizer.encode(f" {word}")[0] for word in ("Peru", "Lima", "Italy", "Korea"))
    with torch.no_grad():
        for norm in (module for module in hf.modules() if isinstance(module, torch.nn.LayerNorm)):
            norm.reset_parameters()
        for table in (decoder.embed_tokens.weight, decoder.embed_positions.weight):
            table[:, :16] = 0
        # A large constant, with its negative to keep the mean at zero, makes every norm nearly a fixed scale.
        decoder.embed_tokens.weight[:, [ONE, 15]] = torch.tensor([400.0, -400.0])
        decoder.embed_tokens.weight[[peru, lima], IS_SUBJECT] = 100
        decoder.embed_tokens.weight[[peru, lima], NAME] = torch.tensor([10.0, -10.0])
        decoder.embed_tokens.weight[[peru, lima], 14] = torch.tensor([-110.0, -90.0])
        for block in decoder.layers:
            for writer in (block.self_attn.out_proj, block.fc2):
                writer.weight[:16], writer.bias[:] = 0, 0
                writer.weight[SCRATCH] *= 0.1
        mlp = decoder.layers[0]
        mlp.fc1.weight[:2], mlp.fc1.bias[:2] = 0, 0
        mlp.fc1.weight[:2, NAME] = torch.tensor([100.0, -100.0])
        mlp.fc2.weight[LOOKED_UP, :2] = torch.tensor([1.0, -1.0])
        mover = decoder.layers[2].self_attn
        for projection in (mover.q_proj, mover.k_proj, mover.v_proj):
            projection.weight[8:16], projection.bias[8:16] = 0, 0
        mover.q_proj.weight[8, ONE], mover.k_proj.weight[8, IS_SUBJECT], mover.v_proj.weight[8, LOOKED_UP] = 5, 5, 100
        mover.out_proj.weight[CARRIED, 8] = 1
        hf.lm_head.weight[[italy, korea], CARRIED] = torch.tensor([30.0, -30.0])
    return mi.load_model(hf, tokenizer=tokenizer)


def cells(values):
    """The cells with the whole effect. All the others must have none."""
    assert ((np.abs(values) < 0.05) | (np.abs(values - 1) < 0.05)).all()
    return {tuple(cell) for cell in np.argwhere(values > 0.5).tolist()}


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("direction", ["restore", "corrupt"])
@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ("resid_post", {(0, SUBJECT), (1, SUBJECT), (2, LAST)}),
        ("mlp_out", {(0, SUBJECT)}),
        ("attn_out", {(2, LAST)}),
        ("z", {(2, 1)}),
    ],
)
def test_patching_finds_the_circuit_and_nothing_else(model, site, expected, direction, method):
    assert model.generate([CLEAN, CORRUPT], 1) == [" Italy", " Korea"]
    found = mi.patch(model, CLEAN, CORRUPT, site=site, direction=direction, method=method, **PAIR)
    assert cells(found.normalized) == expected


def test_knockout_attribution_attention_and_the_lens_find_the_mover(model):
    cut = mi.knockout(model, CLEAN, **PAIR)
    assert cells(cut.effects / cut.clean) == {(2, SUBJECT)}
    direct = model.attribute(CLEAN, **PAIR)
    assert cells(np.c_[direct.heads, direct.mlps] / direct.total) == {(2, 1)}
    assert model.attention(CLEAN)[2, 1, LAST, SUBJECT] > 0.99
    assert (model.lens(CLEAN, "Italy").to_frame()["probability"] > 0.03).tolist() == [False, False, True]

import pytest
import torch

from lumos_mi.patching.pairs import align, make_side
from lumos_mi.patching.sweep import sweep_pair
from tests.support import MAIN_FAMILIES, blocks_of, plain_score, plain_states, tiny_model


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_replay_equals_hooks(family):
    model = tiny_model(family, dtype=torch.float64)
    sides = [
        make_side(model, p, ["South Korea", "Italy"], None)
        for p in ("The capital of Peru is", "The capital of Lima is")
    ]
    found = sweep_pair(model, align(model, *sides), "resid_post").values
    clean = plain_states(model.hf, sides[0].prompt.ids)["resid_post"]
    for layer, block in enumerate(blocks_of(model.hf)):
        for position in range(len(clean)):

            def put(module, args, output, layer=layer, position=position):
                output[0, position] = clean[position, layer]

            with block.register_forward_hook(put):
                answer, foil = (
                    plain_score(model.hf, r.ids[: r.prompt_length], r.ids[r.prompt_length :]) for r in sides[1].rows
                )
            assert found[layer, position] == pytest.approx(answer - foil, abs=1e-5)

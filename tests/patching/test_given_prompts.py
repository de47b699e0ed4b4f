"""Prompts as users give them: answers that continue a word, long prompts, and pairs that are not independent."""

import numpy as np
import pandas as pd
import pytest
import torch

import lumos_mi as mi
from lumos_mi.patching.pairs import pair_groups
from tests.patching.oracle import brute_force, lead
from tests.support import COLOURS, tiny_hf, tiny_model, tiny_tokenizer, toy_facts

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
CLEANS = [f"From 17{year} to 17" for year in (32, 41, 53, 64, 75, 86, 97, 28)]
CORRUPT = "From 1701 to 17"


@pytest.fixture(scope="module")
def model():
    return tiny_model(dtype=torch.float64)


@pytest.mark.parametrize(
    ("answers", "space", "joined"),
    [(("58", "12"), None, ""), (("58", "12"), True, " "), (("red", "blue"), False, ""), (("red", "blue"), None, " ")],
)
def test_every_method_joins_the_answer_as_it_is_told(model, answers, space, joined):
    encode, given = model.tokenizer.encode, {"answer": answers[0], "foil": answers[1], "space": space}
    clean, corrupt, tails = encode(CLEANS[0]), encode(CORRUPT), [encode(joined + own) for own in answers]
    expected = brute_force(model.hf, clean, corrupt, *tails, "resid_pre")
    np.testing.assert_allclose(mi.patch(model, CLEANS[0], CORRUPT, **given).values, expected, atol=2e-5)
    score = pytest.approx(lead(model.hf, clean, *tails), abs=2e-5)
    assert mi.knockout(model, CLEANS[0], **given).clean == score
    assert mi.trace_paths(model, CLEANS[0], CORRUPT, **given).clean == score
    view = mi.explore(model, CLEANS[0], CORRUPT, max_new_tokens=1, **given).data
    assert view["target"] == model.label(tails[0][0]) and view["patching"]["pairs"][0]["clean"] == score


def test_a_circuit_joins_the_answer_as_it_is_told(model):
    tails = [model.tokenizer.encode(own) for own in ("red", "blue")]
    scores = {text: lead(model.hf, model.tokenizer.encode(text), *tails) for text in CLEANS}
    *cleans, corrupt = sorted(scores, key=scores.get, reverse=True)
    circuit = mi.find_circuit(model, cleans, corrupt, answer="red", foil="blue", space=False, edges=20, controls=1)
    assert circuit.pairs["clean"].tolist() == pytest.approx([scores[text] for text in cleans], abs=2e-5)
    with pytest.raises(mi.LumosError, match="leave out space="):
        mi.patch("no-such-model", toy_facts(), space=False)


def test_a_long_prompt_is_refused_with_the_way_to_narrow_it():
    hf = tiny_hf("llama")
    hf.config.max_position_embeddings = 2048
    model, rest = mi.load_model(hf, tokenizer=tiny_tokenizer()), " is" * 1000
    clean, corrupt, given = f"of Peru{rest}", f"of Lima{rest}", {"answer": "red", "min_gap": 0}
    for call, advice in (
        (lambda: mi.patch(model, clean, corrupt, **given), "positions="),
        (lambda: mi.patch(model, clean, subjects="Peru", noise=3, **given), "positions="),
        (lambda: mi.trace_paths(model, clean, corrupt, receiver="q", heads=[(2, 0)], **given), "positions="),
        (lambda: mi.knockout(model, clean, answer="red"), "subjects="),
        (lambda: mi.find_circuit(model, [own + clean for own in "abcd"], f"a{corrupt}", answer="red"), "Shorten"),
        (lambda: mi.explore(model, clean, corrupt), "second prompt"),
    ):
        with pytest.raises(mi.LumosError, match=f"at most 512 tokens .* 1,00.*{advice}"):
            call()
    assert np.isfinite(mi.patch(model, clean, corrupt, positions=-1, **given).values[:, -1]).all()
    assert mi.patch(model, f"{rest} Peru", f"{rest} Lima", **given).values.shape == (3, 1001)


def test_pairs_about_one_subject_and_mirror_images_are_one_group():
    cleans, corrupts = ["St. Orm is", "St Orm is", "a", "b", "c", "d"], ["x", "y", "b", "a", "x", "x"]
    pairs = pd.DataFrame({"clean_prompt": cleans, "corrupt_prompt": corrupts})
    assert pair_groups(pairs).tolist() == [0, 0, 1, 1, 2, 3]


def test_one_subject_under_many_names_gives_no_interval(model):
    facts = [
        mi.Fact(name, f"r{index}", COLOURS[index], templates=("{subject} is {object}",), extra={"sub_id": "Q7"})
        for index, name in enumerate(["Orm", "Kesk", "Velia"])
    ]
    cells = mi.patch(model, mi.load_facts(facts), noise=3, draws=1, min_gap=0).to_frame()
    assert cells["score"].notna().all() and cells["score_low"].isna().all()


def test_neurons_may_be_a_mask(model):
    mask = np.isin(np.arange(48), [5, 9]) * 1
    found = mi.patch(model, CLEANS[0], CORRUPT, answer="58", site="neurons", neurons=mask, min_gap=0)
    assert found.columns == ["neuron 5", "neuron 9"]

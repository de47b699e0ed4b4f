"""Each recipe of docs/recipes.md as it stands, and the notebook that trains a dictionary for the first."""

import ast
import re
from pathlib import Path

import pytest
import torch

import lumos_mi as mi
from tests.promises.interface import recorded
from tests.support import blocks_of
from tests.test_notebooks import NOTEBOOKS, run_notebook, shown_of

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
OPENING, *CODES = re.findall(r"(?s)```python\n(.*?)```", PAGE)
RECIPES = dict(zip(re.findall(r"(?m)^## (.*)", PAGE), CODES, strict=True))

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")]


@pytest.fixture(scope="module")
def opened():
    exec(OPENING, names := {})
    return names


def followed(title, opened):
    exec(RECIPES[title], names := dict(opened))
    return names


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_has_at_most_15_lines_of_public_names(title):
    public = {name.rpartition(".")[2] for name in recorded()}
    used = (node for node in ast.walk(ast.parse(RECIPES[title])) if isinstance(node, ast.Attribute))
    assert {node.attr for node in used if ast.unparse(node.value) in ("mi", "mi.Edit", "model", "features")} <= public
    assert len(RECIPES[title].splitlines()) <= 15 and "hook" not in RECIPES[title]


def test_a_feature_of_a_trained_dictionary_raises_its_answer(opened):
    (path,) = (own for own in NOTEBOOKS if own.stem == "04_features")
    notebook = run_notebook(path)
    assert notebook.quality["explained_variance"] > 0.5 and notebook.quality["loss_recovered"] > 0.5
    assert notebook.patched["estimated"].corr(notebook.patched["effect"]) > 0.5 and shown_of(notebook, mi.Explorer)
    found = followed("Clamp a feature", opened)
    assert (found["after"] - found["before"]).mean() > 0.5


def test_the_steering_vector_works_on_other_cities(opened):
    found = followed("Train a steering vector", opened)
    assert found["said"].count(" Peru") > 28
    with opened["model"].edit(mi.load_edit("peru.safetensors")):
        assert opened["model"].generate(opened["prompts"][32:], 1) == found["said"]


def test_the_subspace_carries_answers_and_equals_a_plain_hook(opened):
    found, model = followed("Distributed alignment search", opened), opened["model"]
    assert found["scores"][9] > found["scores"][0] + 1
    basis, donor = found["basis"].detach(), found["donors"][50]
    swap = mi.Edit.apply(lambda x: x + (donor - x) @ basis @ basis.T, layer=4, position=-1)
    with model.edit(swap):
        expected = model.score(opened["prompts"][50], found["wanted"][50]).item()
    with model.edit(
        mi.Edit.project_out(basis.T, **found["where"]), mi.Edit.add(donor @ basis @ basis.T, **found["where"])
    ):
        assert model.score(opened["prompts"][50], found["wanted"][50]).item() == pytest.approx(expected, abs=0.02)


def test_the_patchscope_reads_the_word(opened):
    assert " Paris" in followed("A Patchscope", opened)["read"]


def test_integrated_gradients_add_up(opened):
    found = followed("Integrated gradients", opened)
    real, base = opened["model"].score([found["prompt"], found["baseline"]], "Italy").tolist()
    assert found["shares"].sum().item() == pytest.approx(real - base, rel=0.05) and real > base + 1


def test_the_changed_layer_is_found(opened):
    changed = mi.load_model("pythia-70m")
    blocks_of(changed.hf)[3].mlp.dense_4h_to_h.weight.data *= 0.5
    changed.hf.save_pretrained("tuned")
    changed.tokenizer.save_pretrained("tuned")
    found = followed("What fine-tuning changed", opened)
    assert found["drift"][:3].max() < 1e-3 < found["drift"][3]
    largest = torch.tensor(found["patched"].effects).nan_to_num().abs().amax(1)
    assert largest[:3].max() < 0.02 < largest[3]

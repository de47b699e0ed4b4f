"""The script of docs/own-experiment.md, at a small size."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import lumos_mi as mi
from tests.promises.interface import recorded

(CODE,) = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[1] / "docs/own-experiment.md").read_text())
SMALL = {"pythia-160m": "pythia-14m", "sample(480)": "sample(240)", "range(20)": "range(3)"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def script():
    """The script's variables, once it has run."""
    code, names = CODE, {}
    for full, small in SMALL.items():
        assert code.count(full) == 1
        code = code.replace(full, small)
    exec(code, names)
    return names


def test_nothing_is_chosen_on_the_facts_that_are_scored(script):
    train, test = script["train"], script["test"]
    assert set(train["subject"]).isdisjoint(test["subject"])
    assert set(train["object"].value_counts()) == set(test["object"].value_counts()) == {5}
    assert script["sweep"].held_out()["row"].nunique() == len(train)
    assert script["prompts"] == [f"The city of {city} is located in the country of" for city in test["subject"]]


def test_the_probe_and_the_controls_remove_equally_many_dimensions(script):
    sizes = np.linalg.svd(script["probe"].directions, compute_uv=False)
    assert (sizes > 1e-4 * sizes[0]).sum() == np.linalg.matrix_rank(script["directions"]) == 23
    assert script["directions"].shape == (23, 128)
    assert script["controls"].shape == (3, 120)


def test_the_drop_is_what_a_plain_hook_gives(script):
    model, basis = script["model"], torch.linalg.qr(torch.tensor(script["directions"]).float().T).Q

    def logprob(prompt, answer, *, is_edited):
        opening = [model.tokenizer.bos_token_id, *model.tokenizer.encode(prompt, add_special_tokens=False)]
        ending, last = model.tokenizer.encode(f" {answer}", add_special_tokens=False), len(opening) - 1

        def remove(module, inputs, states):
            if is_edited:
                states[0, last] -= basis @ (basis.T @ states[0, last])

        with torch.no_grad(), model.hf.gpt_neox.layers[script["layer"]].register_forward_hook(remove):
            logprobs = model.hf(torch.tensor([opening + ending])).logits[0, last:-1].log_softmax(-1)
        return logprobs[range(len(ending)), ending].sum().item()

    for row in (0, 60, script["answers"].index("South Africa")):
        fact = script["prompts"][row], script["answers"][row]
        before, after = logprob(*fact, is_edited=False), logprob(*fact, is_edited=True)
        assert (script["before"][row], script["drop"][row]) == pytest.approx((before, before - after), abs=0.02)


def test_the_probe_beats_chance_and_the_interval_is_that_of_the_paired_difference(script):
    assert script["accuracy"] > 3 / 24
    excess = script["drop"] - script["controls"].mean(0)
    reach = 1.96 * excess.std() / np.sqrt(len(excess))
    assert (script["low"], script["high"]) == pytest.approx(excess.mean() + np.array([-reach, reach]), abs=reach / 5)


def test_the_script_touches_only_public_names(script):
    nodes = list(ast.walk(ast.parse(CODE)))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported <= {"lumos_mi", "numpy", "pandas", "scipy", "torch"}
    assert not any(isinstance(node, ast.ImportFrom) and node.module == "lumos_mi" for node in nodes)

    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert not [node.attr for node in attributes if node.attr.startswith("_")]
    assert {node.attr for node in attributes if ast.unparse(node.value) == "mi"} <= set(mi.__all__)

    ours = [script["model"], script["sweep"], script["probe"], mi.load_facts("cities"), mi.Edit.zero(layer=0)]
    used, promised = {node.attr for node in attributes}, recorded()
    for value in ours:
        # pandas has methods with some of our members' names, so a name that any of our classes promises will pass.
        assert used & set(dir(value)) <= {name.partition(".")[2] for name in promised}

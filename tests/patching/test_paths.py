"""Path patching and circuits, against plain hooks."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import lumos_mi as mi
from lumos_mi.patching.edges import EdgeRun, graph_of
from lumos_mi.patching.examples import checked_pairs, examples_of
from lumos_mi.patching.settings import Pairing
from tests.patching.oracle import head_part, head_results, patched_path, setting, states_of, touching
from tests.support import blocks_of, plain_score, tiny_model, toy_facts

pytestmark = pytest.mark.filterwarnings("ignore:The clean and corrupt scores", "ignore:The corrupt run scores")

CLEAN, CORRUPT = "The capital of Peru is in", "The capital of Korea is in"


def exact(family):
    return tiny_model(family, dtype=torch.float64)


@pytest.mark.parametrize(
    ("receiver", "through_mlps", "direction"),
    [("logits", False, "corrupt"), ("logits", True, "restore"), ("q", False, "restore"), (["k", "v"], True, "corrupt")],
)
@pytest.mark.parametrize("family", ["olmo2", "pythia", "gpt2", "qwen3"])
def test_paths_equal_frozen_passes(family, receiver, through_mlps, direction):
    model, heads = exact(family), None if receiver == "logits" else [(1, 1), (2, 0)]
    options = {"receiver": receiver, "heads": heads, "through_mlps": through_mlps, "direction": direction}
    found = mi.trace_paths(model, [CLEAN], [CORRUPT], answer="South Korea", foil="dark grey", **options)
    runs = [model.tokenizer.encode(text) for text in (CLEAN, CORRUPT)][:: 1 if direction == "restore" else -1]
    receivers = [(site, *head) for site in receiver for head in heads] if heads else []
    answers = [model.tokenizer.encode(text) for text in (" South Korea", " dark grey")]
    for layer, head in [(0, 0), (0, None), (1, 2), (1, None), (2, 3), (2, None)]:
        answer, foil = (patched_path(model.hf, *runs, own, (layer, head), receivers, through_mlps) for own in answers)
        value = found.mlps[layer] if head is None else found.values[layer, head]
        assert value == pytest.approx(answer - foil, abs=2e-5)
    assert found.values.shape == (3, 4) and np.abs(found.effects).max() > 1e-3


def test_paths_take_facts_and_refuse_bad_receivers():
    model = tiny_model()
    found = mi.trace_paths(model, toy_facts(), pairs=3, positions="prompt_last")
    assert found.examples.shape == (3, 3, 5) and list(found.to_frame()["sender"][3:5]) == ["head 3", "MLP"]
    for given, message in [
        ({"receiver": "q"}, "with heads="),
        ({"heads": [(1, 1)]}, "alone"),
        ({"receiver": "q", "heads": (1, 1)}, "list of .layer, head."),
        ({"receiver": "k", "heads": [(1, 3)]}, "0 to 1, since several queries share each"),
        ({"metric": mi.metric(torch.sum, "z", layer=1)}, "cannot change z"),
    ]:
        with pytest.raises(mi.LumosError, match=message):
            mi.trace_paths(model, CLEAN, CORRUPT, answer="Italy", **given)


def edge_run(model, answer="South Korea"):
    settings = Pairing(model, CLEAN, CORRUPT, answer=answer)
    (example,) = examples_of(model, checked_pairs(settings), settings, swap=True)
    return graph_of(model), EdgeRun(model, graph_of(model), example)


@torch.no_grad()
def only_these_edges(hf, graph, edges, clean, corrupt, answer):
    """Each receiver is computed by a plain pass of its own, from the stream that its edges give it."""
    ids = [*corrupt, *answer]

    def shares(layer, z):
        results = head_results(hf, layer, z)
        if hf.config.model_type != "olmo2":
            return list(results.unbind(1))
        norm, total = blocks_of(hf)[layer].post_attention_layernorm, results.sum(1)
        return list((results * (norm(total) / total)[:, None]).unbind(1))

    def read(site, layer, *given):
        with ExitStack() as hooks:
            for own, states in given:
                hooks.enter_context(touching(hf, own, layer, setting(states)))
            return states_of(hf, ids, site)[layer]

    def received(name, stream):
        chosen = np.flatnonzero(edges[graph.receivers.index(name)])
        return stream + sum(changes[sender] for sender in chosen)

    pre, z, mlp = (states_of(hf, ids, site) for site in ("resid_pre", "z", "mlp_out"))
    changes = [states_of(hf, [*clean, *answer], "resid_pre")[0] - pre[0]]
    for layer in range(graph.layers):
        inputs = {}
        for site in "qkv":
            inputs[site] = read(site, layer)
            for head in range(graph.heads if site == "q" else graph.key_heads):
                own = read(site, layer, ("resid_pre", received(f"{site} of {layer}.{head}", pre[layer])))
                setting(own, head_part(hf, site, head, own.shape[1]))(inputs[site])
        changes += map(torch.sub, shares(layer, read("z", layer, *inputs.items())), shares(layer, z[layer]))
        site = "resid_pre" if graph.is_parallel else "resid_mid"
        changes.append(read("mlp_out", layer, (site, received(f"MLP {layer}", read(site, layer)))) - mlp[layer])
    with touching(hf, "resid_post", 2, setting(received("logits", read("resid_post", 2)))):
        return plain_score(hf, corrupt, answer)


@pytest.mark.parametrize("family", ["olmo2", "pythia", "gpt2"])
def test_ablating_all_other_edges_equals_plain_passes(family):
    model = exact(family)
    graph, run = edge_run(model)
    some = graph.possible & (np.random.default_rng(0).random(graph.possible.shape) < 0.6)
    every, none, found = run.kept([graph.possible, graph.possible & False, some], 1024)
    assert (every, none) == pytest.approx((run.clean, run.corrupt), abs=2e-5)
    ids = map(model.tokenizer.encode, (CLEAN, CORRUPT, " South Korea"))
    assert found == pytest.approx(only_these_edges(model.hf, graph, some, *ids), abs=2e-5)
    assert min(abs(found - every), abs(found - none)) > 1e-3


@pytest.mark.parametrize("family", ["olmo2", "pythia", "gpt2"])
def test_edge_scores_add_up_and_are_exact_for_a_small_change(family):
    model = exact(family)
    graph, run = edge_run(model)
    # Integrated gradients share the whole difference out among the edges that leave the embedding.
    assert run.scores(100)[:, 0].sum() == pytest.approx(run.clean - run.corrupt, abs=0.02)
    table, (peru,), (korea,) = (
        model.hf.get_input_embeddings().weight.data,
        *map(model.tokenizer.encode, (" Peru", " Korea")),
    )
    table[korea] = table[peru] + 0.01 * table[korea]
    graph, run = edge_run(model, "Italy")
    scores, chosen = run.scores(2), np.flatnonzero(graph.possible)[::5]
    without = [graph.possible & (np.arange(scores.size) != edge).reshape(scores.shape) for edge in chosen]
    real = run.clean - run.kept(without, 1024)
    assert np.abs(real - scores.flat[chosen]).max() < 0.05 * np.abs(real).max()


def test_a_planted_circuit_is_found_and_beats_random_ones():
    model = tiny_model("gpt2")
    # Only head 1.2 writes to the stream, so the last token can learn of the subject in no other way.
    for layer, block in enumerate(blocks_of(model.hf)):
        block.mlp.c_proj.weight.data.zero_()
        block.attn.c_proj.weight.data[(torch.arange(32) // 8 != 2) | (layer != 1)] = 0
    names = ["Peru", "Korea", "Italy", "Lima", "Africa", "red", "green", "blue"]
    cleans = [f"The capital of {name} is in" for name in names]
    circuit = mi.find_circuit(model, cleans, cleans[1:] + cleans[:1], metric="kl", controls=4, edges=4)
    assert circuit.heads == [(1, 2)] and circuit.faithfulness == pytest.approx(1, abs=1e-3)
    assert set(circuit.edges["receiver"]) <= {"logits", "q of 1.2", "k of 1.2", "v of 1.2"}
    rivals = circuit.to_frame()[1:]
    assert (rivals["edges"] == len(circuit.edges)).all() and rivals["faithfulness"].median() == pytest.approx(
        0, abs=1e-3
    )
    assert circuit.pairs["held_out"].sum() == 4 == circuit.pairs["circuit"].notna().sum()
    assert "held-out" in repr(circuit) and len(circuit.plot().axes) == 1
    assert len(mi.find_circuit(model, cleans, cleans[1:] + cleans[:1], metric="kl", controls=1).edges) <= 25

"""Residual states at the end of four-option statements: lumos_mi, TransformerLens and transformers.

python benchmarks/capture.py [--model pythia-160m] [--facts cities] [--limit 128]
"""

import argparse
import copy
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from harness import default_kernels, race, report
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

import lumos_mi as mi
from lumos_mi.facts.templates import fill
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.engine.packing import trees
from lumos_mi.models.trials import encode_trials, run_trials
from lumos_mi.store.capture import DEFAULT_POSITIONS

BATCH = 64
States = Float[Tensor, "statement layer d_model"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="pythia-160m")
    parser.add_argument("--facts", default="cities")
    parser.add_argument("--limit", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)

    model = mi.load_model(args.model, device="cpu", bos=True)
    facts = mi.load_facts(args.facts).sample(args.limit)
    trials = make_trials(facts)
    statements = [
        fill(row.template, facts[row.fact].subject, answer)
        for row in trials.rows.itertuples()
        for answer in trials.answers(row.Index)[: row.options]
    ]
    hf, tokenizer = model.hf, model.tokenizer
    # Each text runs to the end of the token that a capture reads, which may include closing punctuation.
    offsets = tokenizer([statement.text for statement in statements], return_offsets_mapping=True).offset_mapping
    texts = [
        statement.text[: max(end for start, end in spans if start < statement.end)]
        for statement, spans in zip(statements, offsets, strict=True)
    ]
    bridge = build_bridge_from_module(copy.deepcopy(hf), type(hf).__name__, hf_config=hf.config)

    def batches() -> Iterator[tuple[list[int], Int[Tensor, "row token"], Int[Tensor, "row"]]]:
        """Sorted by length and padded on the right, which a causal model needs no mask for."""
        rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        for start in range(0, len(order), BATCH):
            chosen = order[start : start + BATCH]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in chosen], batch_first=True)
            yield chosen, ids, torch.tensor([len(rows[i]) - 1 for i in chosen])

    def loop(layers_of: Callable[[Tensor], list[Tensor]]) -> States:
        out = torch.empty(len(texts), model.n_layers, model.d_model)
        for chosen, ids, last in batches():
            out[chosen] = torch.stack([states[torch.arange(len(ids)), last] for states in layers_of(ids)], 1)
        return out

    def hooked(ids: Tensor) -> list[Tensor]:
        found = []
        with ExitStack() as hooks:
            for block in model.engine.backend.blocks:
                hooks.enter_context(block.register_forward_hook(lambda _, __, output: found.append(output)))
            hf.base_model(ids, use_cache=False)
        return found

    def cached(ids: Tensor, **settings: int) -> list[Tensor]:
        names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.n_layers)]
        cache = bridge.run_with_cache(ids, names_filter=names, **settings)[1]
        return [cache[name] for name in names]

    scratch, turn = tempfile.TemporaryDirectory(), itertools.count()

    def captured() -> States:
        with mi.capture(model, facts, Path(scratch.name) / f"{next(turn)}.h5") as store:
            layers = [store.read_layer("resid_post", layer, "answer_last") for layer in store.layers]
        offered = trials.is_option[:, : trials.n_options]
        return torch.stack([torch.from_numpy(states[offered]) for states in layers], 1)

    encoded = encode_trials(model.prompt(), trials, range(len(trials.rows)))

    def own_passes() -> States:
        wanted = [("resid_post", position) for position in DEFAULT_POSITIONS]
        return run_trials(model, encoded, wanted, range(model.n_layers))[0][DEFAULT_POSITIONS.index("answer_last")]

    def on_default_kernels() -> States:
        with default_kernels():
            return model.activations(texts)

    times, results = race(
        {
            "`mi.capture`: also scores, fingerprints, writes the file and reads it back": captured,
            "its own forward passes, which give the states and the scores": own_passes,
            "`model.activations`: the states alone, as the rivals give": lambda: model.activations(texts),
            "`model.activations` on torch's default kernels": on_default_kernels,
            "transformers, length-sorted, no unembedding": lambda: loop(hooked),
            "TransformerLens `run_with_cache`, length-sorted, `names_filter`": lambda: loop(cached),
            "the same, with `stop_at_layer` to skip the unembedding": lambda: loop(
                lambda ids: cached(ids, stop_at_layer=model.n_layers)
            ),
        },
        args.repeats,
    )
    rows = [row.ids for row in model.encoder.encode(texts)]
    tokens, nodes = sum(map(len, rows)), sum(tree.ids.size for tree in trees(rows, [], model.engine.node_cap))
    print(
        f"{args.model}, {facts.name}: {len(texts)} statements, "
        f"{tokens} tokens, {nodes} tree nodes ({tokens / nodes:.2f} to 1)\n"
    )
    truth = results["transformers, length-sorted, no unembedding"]
    report(
        times, {name: float(((s - truth).norm(dim=-1) / truth.norm(dim=-1)).max()) for name, s in results.items()}, 0.01
    )


if __name__ == "__main__":
    main()

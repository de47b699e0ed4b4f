"""A layer-by-position sweep of resid_pre on a Pythia model, by lumos_mi and by its rivals.

python benchmarks/patching.py [--model pythia-160m]
"""

import argparse
import copy
import os
from collections.abc import Callable
from typing import Any

import nnsight
import torch
from harness import default_kernels, race, report
from jaxtyping import Float
from torch import Tensor
from transformer_lens import patching
from transformer_lens.model_bridge.sources import build_bridge_from_module

import lumos_mi as mi

Sweep = Float[Tensor, "layer position"]

SHORT = "The people who live in {} all like to speak"
LONG = (
    "When we were young and had very little money we spent a whole summer in {} with some old friends of ours, "
    "and so we all learned to speak"
)
EARLY = (
    "In {} we spent a whole summer with some old friends of ours when we were young and had very little money, "
    "and so we all learned to speak"
)


def runners(model: Any, bridge: Any, envoy: Any, text: str, *, with_lens: bool) -> dict[str, Callable[[], Sweep]]:
    hf, prompts = model.hf, (text.format("France"), text.format("Italy"))
    clean, corrupt = (torch.tensor([model.tokenizer.encode(prompt)]) for prompt in prompts)
    (answer,), (foil,) = (model.tokenizer.encode(word) for word in (" French", " Italian"))
    blocks, length = hf.gpt_neox.layers, clean.shape[1]
    each, copies = torch.arange(length), corrupt.expand(length, -1)
    print(f"{model.name}: {length} tokens, which differ at position {int((clean != corrupt).int().argmax())}\n")

    def lead(logits: Float[Tensor, "row position vocab"]) -> Float[Tensor, "row"]:
        return logits[:, -1, answer] - logits[:, -1, foil]

    def inputs_of(ids: Tensor) -> tuple[Tensor, ...]:
        return hf.gpt_neox(ids, output_hidden_states=True, use_cache=False).hidden_states[:-1]

    def patched(states: Tensor, source: Tensor) -> Tensor:
        """Row i gets the clean state at position i."""
        states = states.clone()
        states[each, each] = source[0]
        return states

    def ours() -> Sweep:
        return torch.from_numpy(mi.patch(model, *prompts, answer="French", foil="Italian").values)

    def ours_on_default_kernels() -> Sweep:
        with default_kernels():
            return ours()

    def hooks() -> Sweep:
        found = []
        for block, source in zip(blocks, inputs_of(clean), strict=True):
            with block.register_forward_pre_hook(lambda _, args, source=source: (patched(args[0], source),)):
                found.append(lead(hf(copies, logits_to_keep=1, use_cache=False).logits))
        return torch.stack(found)

    def traces() -> Sweep:
        with envoy.trace(clean, logits_to_keep=1, use_cache=False):
            sources = torch.stack([block.input for block in envoy.gpt_neox.layers]).save()
        found = []
        for block, source in zip(envoy.gpt_neox.layers, sources, strict=True):
            with envoy.trace(copies, logits_to_keep=1, use_cache=False):
                block.input = patched(block.input, source)
                scores = lead(envoy.lm_head.output).save()
            found.append(scores)
        return torch.stack(found)

    def from_the_patched_layer() -> Sweep:
        found, head = [], hf.lm_head.weight[answer] - hf.lm_head.weight[foil]
        for layer, (source, start) in enumerate(zip(inputs_of(clean), inputs_of(corrupt), strict=True)):
            states = patched(start.expand(length, -1, -1), source)
            rotary = hf.gpt_neox.rotary_emb(states, each[None])
            for block in blocks[layer:]:
                states = block(states, position_embeddings=rotary)
            found.append(hf.gpt_neox.final_layer_norm(states[:, -1]) @ head)
        return torch.stack(found)

    def transformer_lens() -> Sweep:
        cache = bridge.run_with_cache(clean, names_filter=lambda name: name.endswith("resid_pre"))[1]
        return patching.get_act_patch_resid_pre(bridge, corrupt, cache, lambda logits: lead(logits)[0])

    return {
        "`mi.patch`": ours,
        "`mi.patch` on torch's default kernels": ours_on_default_kernels,
        "a hand-written loop that starts at the patched layer": from_the_patched_layer,
        "transformers hooks, batched one layer at a time": hooks,
        "nnsight, batched one layer at a time": traces,
    } | ({"TransformerLens `get_act_patch_resid_pre`": transformer_lens} if with_lens else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="pythia-160m")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)

    model = mi.load_model(args.model, device="cpu")
    hf = model.hf
    bridge = build_bridge_from_module(copy.deepcopy(hf), type(hf).__name__, hf_config=hf.config)
    envoy = nnsight.NNsight(copy.deepcopy(hf))
    for text in (SHORT, LONG, EARLY):
        times, results = race(runners(model, bridge, envoy, text, with_lens=text is SHORT), args.repeats)
        truth = results["transformers hooks, batched one layer at a time"]
        report(times, {name: float((found - truth).abs().max()) for name, found in results.items()}, 0.02)


if __name__ == "__main__":
    main()

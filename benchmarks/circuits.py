"""Sweeps over all of gpt2's heads for many pairs of prompts: lumos_mi, and loops over TransformerLens's hooks.

python benchmarks/circuits.py [--pairs 32] [--path-pairs 8] [--other-names]
"""

import argparse
import copy
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ioi
import numpy as np
import psutil
import torch
from harness import default_kernels, race, report
from jaxtyping import Float
from torch import Tensor
from transformer_lens.model_bridge.sources import build_bridge_from_module

import lumos_mi as mi

Sweep = Float[np.ndarray, "layer head"]
RECEIVERS = [(9, 6), (9, 9), (10, 0)]


class Loops:
    """What a TransformerLens user writes: all prompts in one batch, and a pass with hooks for each head."""

    def __init__(self, bridge: Any, tokenizer: Any, given: ioi.Prompts) -> None:
        self.bridge = bridge
        self.clean, self.corrupt = (torch.tensor(tokenizer(texts).input_ids) for texts in given[:2])
        self.names = torch.tensor([[tokenizer.encode(f" {name}")[0] for name in own] for own in given[2:]]).T
        self.z = [f"blocks.{layer}.attn.hook_z" for layer in range(bridge.cfg.n_layers)]

    def score(self, ids: Tensor, hooks: list[tuple[str, Any]]) -> float:
        logits = self.bridge.run_with_hooks(ids, fwd_hooks=hooks)[:, -1].gather(1, self.names)
        return float((logits[:, 0] - logits[:, 1]).mean())

    def each_head(self, score: Callable[[int, int], float], layers: int = 12) -> Sweep:
        return np.array([[score(layer, head) for head in range(self.bridge.cfg.n_heads)] for layer in range(layers)])

    def cache(self, ids: Tensor) -> Any:
        return self.bridge.run_with_cache(ids, names_filter=self.z, stop_at_layer=len(self.z))[1]

    def heads(self) -> Sweep:
        clean = self.cache(self.clean)
        return self.each_head(lambda i, head: self.score(self.corrupt, [(self.z[i], partial(put, clean, [head]))]))

    def paths(self, receivers: list[tuple[int, int]]) -> Sweep:
        clean, corrupt = self.cache(self.clean), self.cache(self.corrupt)
        frozen = [(name, partial(put, clean, slice(None))) for name in self.z]
        queries = {f"blocks.{i}.attn.hook_q": [head for own, head in receivers if own == i] for i, _ in receivers}

        def score(layer: int, head: int) -> float:
            hooks = [*frozen, (self.z[layer], partial(put, corrupt, [head]))]
            if not receivers:
                return self.score(self.clean, hooks)
            with self.bridge.hooks(fwd_hooks=hooks):
                sent = self.bridge.run_with_cache(self.clean, names_filter=list(queries), stop_at_layer=11)[1]
            return self.score(self.clean, [(name, partial(put, sent, own)) for name, own in queries.items()])

        return self.each_head(score, max((layer for layer, _ in receivers), default=12))


def put(source: Any, heads: Any, states: Tensor, hook: Any) -> Tensor:
    states = states.clone()
    states[:, :, heads] = source[hook.name][:, :, heads]
    return states


def peak_memory(work: Callable[[], Any]) -> float:
    """The most resident memory during the work, in GiB."""
    process, peak, thread = psutil.Process(), 0, threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    return peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--path-pairs", type=int, default=8)
    parser.add_argument("--other-names", action="store_true", help="corrupt all three names, and not only the last")
    parser.add_argument("--only", nargs="*", default=["memory", "heads", "logits", "queries"])
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)
    model = mi.load_model("gpt2", device="cpu")

    def ours(sweep: Any, count: int, **options: Any) -> Sweep:
        given = ioi.prompts(count, other_names=args.other_names)
        return sweep(model, given.cleans, given.corrupts, answer=given.answers, foil=given.foils, **options).values

    ours(mi.patch, 1, site="z")
    for name, work in (
        ("A head sweep of one layer", partial(ours, mi.patch, site="z", layers=8)),
        ("Paths to the logits", partial(ours, mi.trace_paths)),
    ):
        if "memory" in args.only:
            few, many = (peak_memory(partial(work, count)) for count in (args.pairs, 10 * args.pairs))
            print(f"{name} peaks at {few:.2f} GiB for {args.pairs} pairs, and {many:.2f} GiB for ten times as many.\n")

    bridge = build_bridge_from_module(copy.deepcopy(model.hf), type(model.hf).__name__, hf_config=model.hf.config)
    many, few = (
        Loops(bridge, model.tokenizer, ioi.prompts(n, other_names=args.other_names))
        for n in (args.pairs, args.path_pairs)
    )
    paths = partial(ours, mi.trace_paths, args.path_pairs, through_mlps=True)
    races = {
        "heads": (partial(ours, mi.patch, args.pairs, site="z"), many.heads),
        "logits": (paths, partial(few.paths, [])),
        "queries": (lambda: paths(receiver="q", heads=RECEIVERS)[:10], partial(few.paths, RECEIVERS)),
    }
    for name, (own, theirs) in ((name, races[name]) for name in races if name in args.only):
        runners = {
            "lumos_mi": own,
            "the same, on torch's default kernels": default_kernels()(own),
            "TransformerLens": theirs,
        }
        times, results = race(runners, 1, warm=False)
        print(f"{name}: the scores range over {np.ptp(results['TransformerLens']):.2f} logits\n")
        report(
            times,
            {key: float(np.abs(found - results["TransformerLens"]).max()) for key, found in results.items()},
            0.005,
        )


if __name__ == "__main__":
    main()

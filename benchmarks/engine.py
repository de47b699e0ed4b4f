"""Prompts that share no prefix, beside transformers; and each engine path's share of the matrix-product rate.

python benchmarks/engine.py [--model pythia-160m]
"""

import argparse
import os
import statistics
from typing import Any

import numpy as np
import torch
from harness import best_product_rate, default_kernels, race, report
from torch.utils._python_dispatch import TorchDispatchMode

import lumos_mi as mi
from lumos_mi.facts.templates import fill


def unshared(model: Any, count: int, lengths: tuple[int, int], repeats: int) -> None:
    """Random words, with a different one first in each prompt."""
    rng = np.random.default_rng(0)
    words = sorted(
        token[1:]
        for token in model.tokenizer.get_vocab()
        if token[0] == "\u0120" and token[1:].isalpha() and token[1:].isascii()
    )
    texts = [
        " ".join(["", first, *rng.choice(words, rng.integers(*lengths) - 1)])
        for first in rng.choice(words, count, replace=False)
    ]

    def plain() -> torch.Tensor:
        rows = model.tokenizer(texts).input_ids
        order, out = np.argsort(list(map(len, rows))), torch.empty(count, model.d_model)
        for batch in np.array_split(order, max(1, sum(map(len, rows)) // 512)):
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[i]) for i in batch], batch_first=True)
            states = model.hf.base_model(ids, use_cache=False).last_hidden_state
            out[batch] = states[torch.arange(len(batch)), [len(rows[i]) - 1 for i in batch]]
        return out

    def ours() -> torch.Tensor:
        return model.hf.base_model.final_layer_norm(model.activations(texts, layers=-1)[:, 0])

    def on_default_kernels() -> torch.Tensor:
        with default_kernels():
            return ours()

    runners = {"`model.activations`": ours, "the same, on torch's default kernels": on_default_kernels}
    times, results = race(runners | {"transformers, length-sorted, about 512 tokens a batch": plain}, repeats)
    *_, truth = results.values()
    print(f"{count} prompts of {lengths[0]} to {lengths[1] - 1} tokens\n")
    report(
        times,
        {name: float(((own - truth).norm(dim=-1) / truth.norm(dim=-1)).max()) for name, own in results.items()},
        0.01,
    )


class LinearOperations(TorchDispatchMode):
    """Those of the linear layers alone: attention over a tree is largely masked, and so is not useful work.

    torch's own counter hooks every module, which would make the engine run unpacked.
    """

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})


def shares(model: Any, repeats: int) -> None:
    facts = mi.load_facts("cities").sample(96)
    prompts = [fill(fact.templates[0], fact.subject, fact.object).prompt for fact in facts]
    pairs = [(prompt, answer) for prompt in prompts for answer in facts[0].answers[:8]]
    text = "When we were young we spent a whole summer in {} with some old friends, and so we all learned to speak"
    paths = {
        "states": lambda: model.activations([" ".join(pair) for pair in pairs]),
        "scores": lambda: model.score(*zip(*pairs, strict=True)),
        "generation": lambda: model.generate(prompts, 8),
        "patching": lambda: mi.patch(
            model, text.format("France"), text.format("Italy"), answer="French", foil="Italian", min_gap=0
        ),
    }
    times, _ = race(paths, repeats)
    peak = best_product_rate(model.d_model)
    print(f"The best matrix-product rate is {peak / 1e9:.0f} GFLOP/s.\n\n| Path | Median | Share |\n|---|---|---|")
    for name, work in paths.items():
        with default_kernels(), LinearOperations() as operations:
            work()
        seconds = statistics.median(times[name])
        print(f"| {name} | {seconds:.2f} s | {operations.count / seconds / peak:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="pythia-160m")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)
    model = mi.load_model(args.model, device="cpu")
    unshared(model, 96, (8, 25), args.repeats)
    unshared(model, 12, (100, 200), args.repeats)
    shares(model, args.repeats)


if __name__ == "__main__":
    main()

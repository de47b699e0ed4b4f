"""Capture, generation, patching and a study on a GPU, beside plain transformers and TransformerLens.

python benchmarks/gpu.py [--device cuda] [--size 7b] [--only capture sampling decoding patching study]

The weights are random, in bfloat16, and of OLMo 2's shapes. Only pythia-14m's tokenizer is read.
LUMOS_MI_FAST_CUDA is on unless you set it to 0. `--device cpu --size tiny` checks the script itself.
"""

import argparse
import copy
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from harness import race
from jaxtyping import Float, Int
from torch import Tensor

import lumos_mi as mi
from lumos_mi.models.devices import give_back
from lumos_mi.models.engine.packing import trees
from lumos_mi.models.model import Model

# Layers, width, MLP width and heads.
SIZES = {"7b": (32, 4096, 11008, 32), "1b": (16, 2048, 8192, 16), "tiny": (2, 64, 128, 2)}
PROMPT = "When we were young we spent a whole summer in {} with some old friends, and so we all learned to speak"
# The work, what it is set against, and the result.
Rows = Iterator[tuple[str, str, str]]


def random_model(size: str, device: str) -> Model:
    layers, width, mlp, heads = SIZES[size]
    tokenizer = tf.AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    shape = {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": heads, "num_hidden_layers": layers}
    config = tf.Olmo2Config(**shape, vocab_size=50304 if size == "tiny" else 100352, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        hf = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return mi.load_model(hf, tokenizer=tokenizer, bos=True)


def timed(runners: Mapping[str, Callable[[], Any]], *, warm: bool = True) -> tuple[dict[str, float], dict[str, Any]]:
    """Each runner's seconds, until the device has finished, and its result."""

    def to_the_end(run: Callable[[], Any]) -> Any:
        found = run()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return found

    times, results = race({name: partial(to_the_end, run) for name, run in runners.items()}, 1, warm=warm)
    return {name: statistics.median(own) for name, own in times.items()}, results


def require_close(found: Tensor, expected: Tensor, what: str) -> None:
    """bfloat16 rounds, so this catches a wrong result and not a slightly different one."""
    if not (error := (found.float() - expected.float()).norm() / expected.float().norm()) < 0.1:
        raise SystemExit(f"{what} differs from plain transformers by {error:.0%}.")


def capture(model: Model, scale: float) -> Rows:
    hf, facts = model.hf, mi.load_facts("cities").sample(max(int(1024 * scale), 8))
    options = sorted({fact.object for fact in facts})[:4]
    texts = [fact.templates[0].format(subject=fact.subject, object=option) for fact in facts for option in options]
    rows = [row.ids for row in model.encode(texts)]

    def hooks() -> Float[Tensor, "text layer d_model"]:
        out, order = torch.empty(len(rows), model.n_layers, model.d_model), np.argsort(list(map(len, rows)))
        for chosen in np.array_split(order, -(-len(rows) // 256)):
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[row]) for row in chosen], batch_first=True)
            last = torch.tensor([[*range(len(chosen))], [len(rows[row]) - 1 for row in chosen]], device=hf.device)
            out[chosen] = torch.stack(_outputs(hf, ids.to(hf.device), tuple(last)), 1).cpu().float()
        return out

    square = torch.randn(2 * model.d_model, 2 * model.d_model, dtype=hf.dtype, device=hf.device)
    runners = {"ours": lambda: model.activations(texts), "hooks": hooks}
    seconds, found = timed(runners | {"products": lambda: [square @ square for _ in range(10)]})
    require_close(found["ours"], found["hooks"], "A capture")
    nodes = sum(tree.ids.size for tree in trees(rows, (), model.engine.node_cap))
    rate = nodes * sum(weight.numel() for weight in hf.model.layers.parameters()) / seconds["ours"]
    work = f"The states of {len(texts):,} statements, {seconds['ours']:.2f} s"
    yield work, "the matrix rate", f"{rate / (10 * len(square) ** 3 / seconds['products']):.0%}"
    yield work, "batched hooks", f"{seconds['hooks'] / seconds['ours']:.1f} times"


def _outputs(hf: Any, ids: Int[Tensor, "row token"], at: Any) -> list[Tensor]:
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for block in hf.model.layers:
            hooks.enter_context(block.register_forward_hook(lambda _, __, output: found.append(output[at])))
        hf.model(ids, use_cache=False)
    return found


def sampling(model: Model, scale: float) -> Rows:
    count, tokens, rng = max(int(128 * scale), 2), max(int(128 * scale), 4), np.random.default_rng(0)
    words = [word for word in PROMPT.split() if len(model.tokenizer.encode(f"{word} {word}")) == 2]
    texts = [" ".join(rng.choice(words, 60)) for _ in range(count)]
    ids = torch.tensor([row.ids for row in model.encode(texts)]).repeat_interleave(8, 0).to(model.hf.device)

    def plain(batch: int) -> None:
        for part in ids.split(batch):
            model.hf.generate(part, do_sample=True, top_k=0, max_new_tokens=tokens, use_cache=True, pad_token_id=1)

    model.sample(texts[:2], 2, 2)
    # The keys and values of 512 rows take 50 GB at 7B's size.
    runners = {f"batches of {batch}": partial(plain, batch) for batch in (256, 512)}
    seconds, _ = timed({"ours": lambda: model.sample(texts, 8, tokens)} | runners, warm=False)
    best, work = min(runners, key=seconds.get), f"{count} prompts by 8 samples by {tokens} tokens"
    yield f"{work}, {seconds['ours']:.1f} s", f"`generate`, {best}", f"{seconds[best] / seconds['ours']:.1f} times"


def decoding(model: Model, scale: float) -> Rows:
    hf, tokens, rows = model.hf, max(int(128 * scale), 4), model.encode([PROMPT.format("France")])
    block = torch.empty(int(2**30 * scale), dtype=torch.uint8, device=hf.device)
    runners = {"ours": lambda: model.continue_rows(rows, tokens, lambda *_: False)}
    seconds, _ = timed(runners | {"copies": lambda: [block.clone() is None for _ in range(10)]})
    read = sum(weight.nbytes for weight in (*hf.model.layers.parameters(), hf.lm_head.weight))
    # A copy reads and writes each byte.
    share = tokens * read / seconds["ours"] / (20 * block.nbytes / seconds["copies"])
    yield f"One prompt, {tokens / seconds['ours']:.0f} tokens a second", "the memory bandwidth", f"{share:.0%}"


def patching(model: Model, scale: float) -> Rows:
    from transformer_lens import patching as lens
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    hf, prompts = model.hf, [PROMPT.format(name) for name in ("France", "Italy")]
    clean, corrupt = (torch.tensor([row.ids], device=hf.device) for row in model.encode(prompts))
    (answer,), (foil,) = (model.tokenizer.encode(word) for word in (" French", " Italian"))

    def lead(logits: Float[Tensor, "row token vocab"]) -> Float[Tensor, "row"]:
        return logits[:, -1, answer].float() - logits[:, -1, foil].float()

    def hooks(modules: list[Any], masks: Tensor) -> Tensor:
        """A batch for each layer, whose rows take the clean input where their masks say."""
        sources, found = {}, []
        with ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_pre_hook(sources.__setitem__))
            hf.model(clean, use_cache=False)
        for module in modules:
            with module.register_forward_pre_hook(lambda own, args: (torch.where(masks, sources[own][0], args[0]),)):
                found.append(lead(hf(corrupt.expand(len(masks), -1), logits_to_keep=1, use_cache=False).logits))
        return torch.stack(found).cpu()

    bridge = build_bridge_from_module(copy.deepcopy(hf), type(hf).__name__, hf_config=hf.config)
    cache, eye = bridge.run_with_cache(clean)[1], partial(torch.eye, dtype=torch.bool, device=hf.device)
    projections = [block.self_attn.o_proj for block in hf.model.layers]
    heads = eye(model.n_heads).repeat_interleave(model.d_head, 1)[:, None]
    sweeps = {
        "resid_pre": (list(hf.model.layers), eye(clean.shape[1])[..., None], lens.get_act_patch_resid_pre),
        "z": (projections, heads, lens.get_act_patch_attn_head_out_all_pos),
    }
    for site, (modules, masks, theirs) in sweeps.items():
        ours = partial(mi.patch, model, *prompts, answer="French", foil="Italian", site=site, min_gap=0)
        seconds, found = timed({"ours": ours, "batched hooks": partial(hooks, modules, masks)})
        rival = partial(theirs, bridge, corrupt, cache, lambda logits: lead(logits)[0])
        seconds |= timed({"TransformerLens": rival}, warm=False)[0]
        difference = np.abs(found["ours"].values - found["batched hooks"].numpy()).max()
        work = f"A sweep of {site}, {seconds['ours']:.2f} s, within {difference:.2f} nats of the hooks"
        yield from (
            (work, name, f"{own / seconds['ours']:.1f} times") for name, own in seconds.items() if name != "ours"
        )


def study(model: Model, scale: float) -> Rows:
    facts, is_cuda = mi.load_facts("us_cities").sample(max(int(720 * scale), 120)), model.hf.device.type == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = timed({"ours": lambda: mi.study(model, facts, Path(folder) / "study")}, warm=False)
    memory = f", in {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB" if is_cuda else ""
    yield f"`study` of {len(facts)} facts, once loaded", "", f"{seconds['ours']:.0f} s{memory}"


def main() -> None:
    parts = {part.__name__: part for part in (capture, sampling, decoding, patching, study)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", choices=SIZES, default="7b")
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    os.environ.setdefault("LUMOS_MI_FAST_CUDA", "1")
    torch.set_grad_enabled(False)
    # As lumos_mi does. The rivals would otherwise wait for a new plan at each length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = random_model(args.size, args.device)
    name = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    print(f"{name}, at the size {args.size}\n\n| Work | Against | Result |\n|---|---|---|")
    for part in args.only:
        for row in parts[part](model, 1 / 32 if args.size == "tiny" else 1):
            print(f"| {' | '.join(row)} |", flush=True)
        give_back()


if __name__ == "__main__":
    main()

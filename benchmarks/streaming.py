"""A streamed model beside the same one in memory. Each runs in a process of its own, which gives its peak memory.

python benchmarks/streaming.py 7b [--layers 4] [--limit 500]     random weights of OLMo-2-7B's dimensions
python benchmarks/streaming.py real [--limit 64]                 olmo2-1b-instruct, whose results are compared

All 32 layers fit in few machines' memory, so give `--ways streamed` with `--layers 32`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scale import peak

REAL = "allenai/OLMo-2-0425-1B-Instruct"
WAYS = ["in memory", "streamed", "offloaded"]
Results = dict[str, np.ndarray]


def write_7b(folder: Path, layers: int) -> None:
    """In bfloat16, as the instruction-tuned models are published. Every block has the same weights, to save time."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, Olmo2Config

    from lumos_mi.models.backends.streamed import without_weights

    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "vocab_size": 100352}
    config = Olmo2Config(**shape, num_hidden_layers=layers, max_position_embeddings=4096, eos_token_id=100257)
    torch.manual_seed(0)
    drawn, shards = {}, {}
    for name, weight in without_weights(config, torch.bfloat16).named_parameters():
        layer, kind = name.split(".", 3)[2:] if ".layers." in name else (name, name)
        if kind not in drawn:
            drawn[kind] = torch.randn(weight.shape).mul_(0.02).add_(weight.ndim == 1).bfloat16()
        shards.setdefault(f"{layer}.safetensors", {})[name] = drawn[kind]
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(REAL).save_pretrained(folder)
    for file, weights in shards.items():
        save_file(weights, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, weights in shards.items() for name in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def load(name: str, way: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    import lumos_mi as mi

    if way != "offloaded":
        return mi.load_model(name, device="cpu", stream=way == "streamed")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    where = {"device_map": places | {"model.layers": "disk"}, "offload_folder": "offloaded"}
    return mi.load_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **where))


def other_work(model: Any, facts: Any) -> Results:
    import lumos_mi as mi

    chats = [[{"role": "user", "content": f"Which country is {fact.subject} in?"}] for fact in facts]
    pair = ("Kyoto is a city in", "Milan is a city in")
    return {
        "lens": model.lens(pair, ["Japan", "Italy"]).to_frame()["logprob"].to_numpy(),
        "patching": mi.patch(model, *pair, answer="Japan", foil="Italy").values,
        "replies": np.array(model.generate(chats, 8)),
    }


def one_way(name: str, way: str, limit: int) -> None:
    import lumos_mi as mi

    started, facts = time.perf_counter(), mi.load_facts("cities").sample(limit)
    model = load(name, way)
    loaded = time.perf_counter()
    store = mi.capture(model, facts, f"{way}.h5", chat=False)
    seconds = time.perf_counter() - loaded
    found = {
        "scores": store.array("outputs/logprobs"),
        "states": store.read("resid_post", store.layers[-1], "prompt_last"),
    }
    found |= other_work(model, facts) if name == REAL else {}
    np.savez(f"{way}.npz", **found, measured=[loaded - started, seconds, peak()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["7b", "real"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--ways", nargs="*", choices=WAYS)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    name, limit, ways = (REAL, 64, WAYS[:2]) if args.model == "real" else ("./7b", 500, WAYS)
    if args.one:
        return (
            write_7b(Path(name), args.layers) if args.one == "write" else one_way(name, args.one, args.limit or limit)
        )
    print("| | Loading | Capture | Rate against the first | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        results: list[Results] = []
        for way in ([] if name == REAL else ["write"]) + (args.ways or ways):
            subprocess.run(
                [sys.executable, Path(__file__).resolve(), *sys.argv[1:], "--one", way], cwd=folder, check=True
            )
            if way != "write":
                results.append(dict(np.load(Path(folder) / f"{way}.npz")))
                loading, seconds, memory = results[-1]["measured"]
                rate = results[0]["measured"][1] / seconds
                print(f"| {way} | {loading:.0f} s | {seconds:.0f} s | {rate:.0%} | {memory:.2f} GiB |", flush=True)
    first, *others = results
    for what, found in ((what, own[what]) for own in others for what in own if what != "measured"):
        error = np.mean(found != first[what]) if what == "replies" else np.nanmax(np.abs(found - first[what]))
        print(f"The largest difference in {what}: {error:.0e}")
        if not error <= 1e-3:
            raise SystemExit(f"The {what} differ.")
    return None


if __name__ == "__main__":
    main()

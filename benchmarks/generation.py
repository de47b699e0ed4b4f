"""Eight samples each of sixteen GSM8K problems: `model.sample`, and transformers' `generate` at several batch sizes.

python benchmarks/generation.py GSM8K.jsonl [--model smollm2-135m-instruct] [--tokens 128] [--batches 32 64 128]
"""

import argparse
import json
import os
import statistics
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from harness import best_product_rate, default_kernels, race

import lumos_mi as mi
from lumos_mi.models.model import Model

PROBLEMS, SAMPLES = 16, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--model", default="smollm2-135m-instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="*", default=[32, 64, 128])
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)

    model = mi.load_model(args.model, device="cpu")
    lines = args.problems.read_text(encoding="utf-8").splitlines()[:PROBLEMS]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    prompts, ends = [row.ids for row in model.encode(chats)], sorted(model.end_tokens)

    def ours() -> list[list[int]]:
        made, run = [], Model.continue_rows
        with mock.patch.object(Model, "continue_rows", lambda *given, **how: made.extend(run(*given, **how)) or made):
            model.sample(chats, SAMPLES, args.tokens)
        return made

    def theirs(batch: int) -> list[list[int]]:
        """Sorted by length, so that there is little padding."""
        rows, made = [ids for ids in sorted(prompts, key=len) for _ in range(SAMPLES)], []
        settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "max_new_tokens": args.tokens}
        for start in range(0, len(rows), batch):
            given = {"input_ids": list(map(list, rows[start : start + batch]))}
            inputs = model.tokenizer.pad(given, padding_side="left", return_tensors="pt")
            out = model.hf.generate(**inputs, **settings, eos_token_id=ends, use_cache=True)
            for tokens in out[:, inputs["input_ids"].shape[1] :].tolist():
                made.append(tokens[: next((at + 1 for at, token in enumerate(tokens) if token in ends), None)])
        return made

    torch.manual_seed(0)
    model.generate(chats[:2], 2)
    runners = {"`model.sample`": ours, "the same, on torch's default kernels": default_kernels()(ours)}
    runners |= {f"`generate`, batches of {n}": partial(theirs, n) for n in args.batches}
    # A machine's speed drifts, and one slow reading of its best rate would flatter every share.
    peaks: list[float] = []
    times, results = race(
        runners, args.repeats, warm=False, between=lambda: peaks.append(best_product_rate(model.d_model))
    )
    peak = statistics.median(peaks)

    # The least work that there is: each distinct opening once, and then each new token.
    head = model.hf.get_output_embeddings().weight.numel()
    body = sum(weight.numel() for weight in model.engine.backend.blocks.parameters())
    nodes = len({ids[:length] for ids in prompts for length in range(1, len(ids) + 1)})
    print(
        f"{args.model}: prompts of {sum(map(len, prompts)) / PROBLEMS:.0f} tokens, and up to {args.tokens} new ones\n"
    )
    print(f"| | Time | Tokens | Tokens a second | Against the first | Share of {peak / 1e9:.0f} GFLOP/s |")
    print("|---|---|---|---|---|---|")
    rates = {name: sum(map(len, made)) / statistics.median(times[name]) for name, made in results.items()}
    for name, made in results.items():
        tokens, seconds = sum(map(len, made)), statistics.median(times[name])
        share = 2 * (body * (nodes + tokens - len(made)) + head * tokens) / seconds / peak
        slower = rates["`model.sample`"] / rates[name]
        print(f"| {name} | {seconds:.0f} s | {tokens:,} | {rates[name]:.0f} | {slower:.1f} | {share:.0%} |")

    # Random streams differ, so a few of our samples are set against a plain pass, which should find them likely.
    for ids, tokens in list(zip(prompts, results["`model.sample`"][::SAMPLES], strict=True))[:2]:
        plain = model.hf(torch.tensor([[*ids, *tokens[:-1]]]), logits_to_keep=len(tokens)).logits[0].log_softmax(-1)
        surprise, entropy = -plain[range(len(tokens)), tokens].mean(), -(plain.exp() * plain).sum(-1).mean()
        if abs(surprise - entropy) > 1:
            raise SystemExit(f"A sample has {surprise:.2f} nats a token, where the model expects {entropy:.2f}.")


if __name__ == "__main__":
    main()

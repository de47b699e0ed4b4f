"""Ten sampled answers to each question: lumos_mi, and transformers' `generate`.

python benchmarks/sampling.py [--model smollm2-135m-instruct] [--limit 4] [--mode zero_shot]
"""

import argparse
import os

import numpy as np
import torch
from harness import default_kernels, race, report

import lumos_mi as mi
from lumos_mi.behavior.prompts import Prompter, posed
from lumos_mi.models.engine.generation import generate
from lumos_mi.models.sampling import Sampler

SAMPLES, TOKENS = 10, 6
Drawn = tuple[list[list[int]], list[list[float]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-135m-instruct")
    parser.add_argument("--limit", type=int, default=4)
    parser.add_argument("--mode", default="zero_shot")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)

    model = mi.load_model(args.model, device="cpu")
    facts = mi.make_questions(mi.load_facts("cities").sample(args.limit))
    prompter = Prompter(model.prompt(None))
    # As `reflect` asks them: the options move on with each sample, so a question has four prompts.
    prompts = [prompter.ask(own, draw, args.mode) for own in posed(facts, 0) for draw in range(1, SAMPLES + 1)]
    rows = model.encoder.encode(prompts)

    def ours() -> Drawn:
        sampler = Sampler([np.random.default_rng(number) for number in range(len(rows))], 1.0)
        return generate(model.engine, rows, TOKENS, lambda *_: False, choose=sampler), sampler.logprobs

    def ours_on_default_kernels() -> Drawn:
        with default_kernels():
            return ours()

    def theirs(batch: int) -> Drawn:
        """Every row runs to the same length, so that the work is equal."""
        made, logprobs = [], []
        for start in range(0, len(rows), batch):
            ids = torch.tensor([row.ids for row in rows[start : start + batch]])
            settings = {"do_sample": True, "top_k": 0, "max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
            out = model.hf.generate(
                ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_logits=True, **settings
            )
            tokens = out.sequences[:, -TOKENS:]
            made += tokens.tolist()
            logprobs += torch.stack(out.logits, 1).log_softmax(-1).gather(-1, tokens[..., None])[..., 0].tolist()
        return made, logprobs

    def error(made: list[list[int]], logprobs: list[list[float]]) -> float:
        """Random streams differ, so each runner's probabilities of its own tokens are set against a plain pass."""
        worst = 0.0
        for row, tokens, own in list(zip(rows, made, logprobs, strict=True))[::3]:
            plain = model.hf(torch.tensor([[*row.ids, *tokens[:-1]]]), logits_to_keep=TOKENS).logits[0].log_softmax(-1)
            worst = max(worst, float((plain[range(TOKENS), tokens] - torch.tensor(own)).abs().max()))
        return worst

    runners = {
        "lumos_mi": ours,
        "lumos_mi, default kernels": ours_on_default_kernels,
        "10 `generate` calls a question": lambda: theirs(1),
        "one `generate` call on a batch of 10": lambda: theirs(SAMPLES),
    }
    times, results = race(runners, args.repeats)
    print(f"{args.limit} questions of about {len(rows[0].ids)} tokens, {SAMPLES} samples of {TOKENS} tokens each\n")
    report(times, {name: error(*result) for name, result in results.items()}, 0.02)


if __name__ == "__main__":
    main()

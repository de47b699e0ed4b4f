"""BEAR's scores, of every statement of each fact's answer set: lumos_mi and lm-pub-quiz.

python benchmarks/scoring.py BEAR [--model gpt2] [--limit 16]
"""

import argparse
import copy
import os

import torch
from harness import default_kernels, race, report
from lm_pub_quiz import Evaluator

import lumos_mi as mi
from lumos_mi.facts.templates import fill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bear")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--limit", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    torch.set_grad_enabled(False)

    model, facts = mi.load_model(args.model, device="cpu", bos=True), mi.load_facts(args.bear).sample(args.limit)
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    rival = Evaluator.from_model(copy.deepcopy(model.hf), model_type="CLM", tokenizer=tokenizer, device="cpu")

    def ours() -> torch.Tensor:
        return model.score("", [fill(f.templates[0], f.subject, answer).text for f in facts for answer in f.answers])

    def on_default_kernels() -> torch.Tensor:
        with default_kernels():
            return ours()

    def theirs() -> torch.Tensor:
        scores = []
        for fact in facts:
            template = fill(fact.templates[0], "[X]", "[Y]").text
            asked = {"template": template, "subject": fact.subject, "answers": fact.answers}
            scores += rival.score_answers(**asked, reduction="sum", batch_size=len(fact.answers))
        return torch.tensor(scores)

    runners = {
        "`model.score`": ours,
        "the same, on torch's default kernels": on_default_kernels,
        "lm-pub-quiz, a fact's statements in one batch": theirs,
    }
    times, results = race(runners, args.repeats)
    *_, truth = results.values()
    print(f"{args.model}: {len(facts)} facts, {len(truth)} statements\n")
    report(times, {name: float((own - truth).abs().max()) for name, own in results.items()}, 0.02)


if __name__ == "__main__":
    main()

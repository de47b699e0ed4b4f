"""The scores of ARC-Easy's options: lumos_mi, and lm-evaluation-harness at several batch sizes.

python benchmarks/arc.py ARC-EASY [--model pythia-160m] [--limit 200]

It needs `pip install lm-eval`. The prompt and the measure, `acc`, are those of that library's task `arc_easy`.
"""

import argparse
import os
from functools import partial

import numpy as np
from harness import default_kernels, race, report
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import lumos_mi as mi


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions")
    parser.add_argument("--model", default="pythia-160m")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--batches", type=int, nargs="*", default=[8, 16, 64])
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"

    model, questions = mi.load_model(args.model, device="cpu"), mi.load_facts(args.questions).sample(args.limit)
    pairs = [(f"Question: {own.subject}\nAnswer:", f" {option}") for own in questions for option in own.answers]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]

    def theirs(rival: HFLM) -> np.ndarray:
        return np.array([score for score, _ in rival.loglikelihood(requests, disable_tqdm=True)])

    def ours() -> np.ndarray:
        return model.score(*zip(*pairs, strict=True)).numpy()

    runners = {"`model.score`": ours, "the same, on torch's default kernels": default_kernels()(ours)}
    for size in args.batches:
        rival = HFLM(model.hf, tokenizer=model.tokenizer, batch_size=size)
        runners[f"lm-evaluation-harness, batches of {size}"] = partial(theirs, rival)
    model.score(*zip(*pairs[:40], strict=True))
    times, results = race(runners, args.repeats, warm=False)

    edges, right = np.cumsum([len(own.answers) for own in questions])[:-1], {}
    for name, scores in results.items():
        picks = [own.answers[part.argmax()] for own, part in zip(questions, np.split(scores, edges), strict=True)]
        right[name] = sum(pick == own.object for pick, own in zip(picks, questions, strict=True))
    print(f"{args.model}, {len(questions)} questions, {len(pairs)} options. Right answers: {list(right.values())}\n")
    *_, truth = results.values()
    report(times, {name: float(np.abs(scores - truth).max()) for name, scores in results.items()}, 0.05)
    if len(set(right.values())) > 1:
        raise SystemExit("The accuracies differ.")


if __name__ == "__main__":
    main()

"""Picks among four options in bfloat16 and in float32: the time that they take, and how often they are the same.

python benchmarks/half.py [--model olmo2-1b-instruct] [--limit 200]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers.utils import logging

import lumos_mi as mi
from lumos_mi.models.engine.kernels import is_native


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="olmo2-1b-instruct")
    parser.add_argument("--limit", type=int, default=200)
    args = parser.parse_args()
    os.environ["LUMOS_MI_QUIET"] = "1"
    logging.disable_progress_bar()
    facts, scores, seconds = mi.load_facts("cities").sample(args.limit), {}, {}
    for dtype in ("float32", "bfloat16"):
        model = mi.load_model(args.model, device="cpu", dtype=dtype)
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            with mi.capture(model, facts, Path(folder) / "states.h5", layers=-1, chat=False) as store:
                seconds[dtype], scores[dtype] = time.perf_counter() - started, store.array("outputs/logprobs")
        print(f"{dtype}: {seconds[dtype]:.1f} s. {model.rounding_error() or ''}")
        del model
    exact, half = scores.values()
    same = np.mean(np.nanargmax(exact, 1) == np.nanargmax(half, 1))
    print(f"This CPU has {'' if is_native(torch.bfloat16) else 'no '}instructions for bfloat16.")
    print(f"bfloat16 is {seconds['float32'] / seconds['bfloat16']:.2f} times as fast.")
    print(f"It picks the same option for {same:.1%} of {len(facts)} facts.")
    print(f"An option's log-probability differs by {np.nanmean(np.abs(exact - half)):.3f} nats on average.")


if __name__ == "__main__":
    main()

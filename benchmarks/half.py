"""Picks among four options in bfloat16 and in float32: the time that they take, and how often they are the same.

python benchmarks/half.py [--model olmo2-1b-instruct] [--limit 200]
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import race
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
    facts = mi.load_facts("cities").sample(args.limit)
    models = {dtype: mi.load_model(args.model, device="cpu", dtype=dtype) for dtype in ("float32", "bfloat16")}

    def capture(dtype: str) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "states.h5"
            with mi.capture(models[dtype], facts, path, layers=-1, chat=False) as store:
                return store.array("outputs/logprobs")

    times, scores = race({dtype: partial(capture, dtype) for dtype in models}, 3, warm=False)
    seconds = {dtype: statistics.median(own) for dtype, own in times.items()}
    for dtype, own in times.items():
        print(f"{dtype}: {', '.join(f'{time:.1f}' for time in own)} s. {models[dtype].rounding_error() or ''}")
    exact, half = scores.values()
    same = np.mean(np.nanargmax(exact, 1) == np.nanargmax(half, 1))
    print(f"This CPU has {'' if is_native(torch.bfloat16) else 'no '}instructions for bfloat16.")
    print(f"bfloat16 is {seconds['float32'] / seconds['bfloat16']:.2f} times as fast.")
    print(f"It picks the same option for {same:.1%} of {len(facts)} facts.")
    print(f"An option's log-probability differs by {np.nanmean(np.abs(exact - half)):.3f} nats on average.")


if __name__ == "__main__":
    main()

"""This checkout beside an earlier commit: the steps of training, and `make demo`. Each run has a process of its own.

python benchmarks/released.py [--against 21ecfa5] [--only plant diary laptop demo]
"""

import argparse
import compileall
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
DIARY = "diary --stage train --setup standard --no-checkpoints"
COMMANDS = {
    "plant": "plant",
    "diary": f"{DIARY} --epochs 30",
    "laptop": f"{DIARY} --preset laptop --epochs 5",
    "demo": "study --model pythia-160m --facts us_cities",
}


def train(name: str) -> None:
    """Run a command until its training ends, and write the steps' seconds and the last 50 steps' mean loss."""
    from lumos_mi.experiments.diary.settings import PRESETS
    from lumos_mi.training import checkpoints, trainer

    real, seconds, losses = trainer.Updater.step, [], []

    def step(*given: Any) -> float:
        started = time.perf_counter()
        losses.append(real(*given))
        seconds.append(time.perf_counter() - started)
        return losses[-1]

    def end(*_: Any) -> None:
        Path("found.json").write_text(json.dumps([sum(seconds), statistics.mean(losses[-50:])]))
        os._exit(0)

    # Both must train by one recipe, which in 0.1.0 is the default.
    recipe = ["--preset", "fragile"] if name == "diary" and "fragile" in PRESETS else []
    trainer.Updater.step, checkpoints.save_model, sys.argv = step, end, ["lumos-mi", *COMMANDS[name].split(), *recipe]
    runpy.run_module("lumos_mi", run_name="__main__")


def run(source: Path, name: str) -> tuple[float, float]:
    """The seconds, and a training's final loss."""
    command = ["-m", "lumos_mi", *COMMANDS[name].split()] if name == "demo" else [__file__, "--train", name]
    with tempfile.TemporaryDirectory() as folder:
        environment, started = os.environ | {"PYTHONPATH": str(source), "LUMOS_MI_QUIET": "1"}, time.perf_counter()
        subprocess.run([sys.executable, *command], cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        if name == "demo":
            return time.perf_counter() - started, math.nan
        return json.loads((Path(folder) / "found.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="21ecfa5")
    parser.add_argument("--only", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--train", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.train)
    with tempfile.TemporaryDirectory() as earlier:
        packed = subprocess.run(["git", "archive", args.against, "lumos_mi"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "x", "-C", earlier], input=packed.stdout, check=True)
        compileall.compile_dir(earlier, quiet=1)
        print(f"| | Now | {args.against} | Times as fast | Loss now | Loss then |\n|---|---|---|---|---|---|")
        for name in args.only:
            (now, loss), (then, old_loss) = (run(source, name) for source in (ROOT, Path(earlier)))
            print(
                f"| {name} | {now:.1f} s | {then:.1f} s | {then / now:.2f} | {loss:.4f} | {old_loss:.4f} |", flush=True
            )
    return None


if __name__ == "__main__":
    main()

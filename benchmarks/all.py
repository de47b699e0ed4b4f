"""Every benchmark in turn. It fails if any rivals' results disagree.

python benchmarks/all.py [--bear FOLDER] [--c4 FILE]
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from harness import race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bear", help="BEAR's folder, from github.com/lm-pub-quiz/BEAR")
    parser.add_argument("--c4", help="a shard of C4, as gzipped JSON Lines")
    args = parser.parse_args()
    asking = [sys.executable, "-m", "lumos_mi", "--help"]
    times, _ = race({"help": lambda: subprocess.run(asking, check=True, capture_output=True)}, 9)
    print(f"`lumos-mi --help`: {statistics.median(times['help']):.2f} s", flush=True)
    scripts = [["capture"], ["capture", "--limit", "64", "--facts", args.bear], ["scoring", args.bear], ["patching"]]
    scripts += [["probes"], ["sampling"], ["engine"], ["exposure", args.c4], ["scale"]]
    failed = []
    for name, *arguments in scripts:
        print(f"\n## {name}\n", flush=True)
        if None in arguments:
            print("Not run: it needs --bear or --c4.")
        elif subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]):
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""Every benchmark in turn. It fails if any rivals' results disagree.

python benchmarks/all.py [--bear FOLDER] [--c4 FILE] [--gsm8k FILE] [--arc FILE] [--lm-kbc FOLDER]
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
    parser.add_argument("--gsm8k", help="GSM8K's test problems, as JSON Lines")
    parser.add_argument("--arc", help="ARC-Easy's questions, as JSON Lines")
    parser.add_argument("--lm-kbc", help="LM-KBC's folder")
    args = parser.parse_args()
    asking = [sys.executable, "-m", "lumos_mi", "--help"]
    times, _ = race({"help": lambda: subprocess.run(asking, check=True, capture_output=True)}, 9)
    print(f"`lumos-mi --help`: {statistics.median(times['help']):.2f} s", flush=True)
    scripts = [["capture"], ["capture", "--limit", "64", "--facts", args.bear], ["scoring", args.bear], ["patching"]]
    scripts += [["probes"], ["sampling"], ["engine"], ["exposure", args.c4], ["scale"]]
    scripts += [["arc", args.arc], ["generation", args.gsm8k], ["streaming", "7b"], ["streaming", "real"], ["half"]]
    scripts += [["generation", args.gsm8k, "--model", "olmo2-1b-instruct", "--tokens", "48", "--batches", "64", "128"]]
    scripts += [["circuits"], ["explorer"], ["lenses", args.c4], ["released"]]
    scripts += [["everything", "--c4", args.c4, "--gsm8k", args.gsm8k, "--lm-kbc", args.lm_kbc]]
    failed = []
    for name, *arguments in scripts:
        print(f"\n## {name}\n", flush=True)
        if None in arguments:
            print("Not run: it needs --bear, --c4, --gsm8k, --arc or --lm-kbc.")
        elif subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]):
            failed.append(name)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

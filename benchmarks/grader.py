"""The grader's agreement with 200 model-labelled replies of OLMo-2-0425-1B-Instruct.

python benchmarks/grader.py runs/popqa runs/bear

docs/results.md has the commands that make the two runs, on PopQA and on BEAR.
grader_labels.csv knows each reply by a hash of its prompt and text, so that it holds none of those sets' data. A reply
that rounding has changed on another processor has no label, and is left out. It fails below 97%.
"""

import argparse
from pathlib import Path

import pandas as pd
from scipy.stats import binomtest

import lumos_mi as mi
from lumos_mi.core.files import digest

TARGET = 0.97


def keyed_replies(folders: list[str]) -> pd.DataFrame:
    replies = pd.concat([mi.load_run(folder).to_frame("per_fact") for folder in folders], ignore_index=True)
    return replies.assign(key=[digest([row.model_input, row.said])[:16] for row in replies.itertuples()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="the folders of the two studies")
    labels = pd.read_csv(Path(__file__).with_name("grader_labels.csv"), dtype=str)
    found = keyed_replies(parser.parse_args().runs).drop_duplicates("key").merge(labels, on="key")
    if found.empty:
        raise SystemExit("These runs hold none of the labelled replies. docs/results.md has the commands.")
    misses = found[found["outcome"] != found["label"]]
    result = binomtest(len(found) - len(misses), len(found))
    low, high = result.proportion_ci(method="wilson")
    print(f"Found {len(found)} of the {len(labels)} labelled replies.\n")
    print(pd.crosstab(found["label"], found["outcome"]), end="\n\n")
    for row in misses.itertuples():
        print(f"Labelled {row.label}, graded {row.outcome}: {row.prompt!r} ({row.object}) {row.said!r}")
    print(f"\nAgreement: {result.statistic:.1%} (95% interval {low:.1%} to {high:.1%})")
    if result.statistic < TARGET:
        raise SystemExit(f"That is below {TARGET:.0%}.")


if __name__ == "__main__":
    main()

"""The grader's agreement with model-labelled replies of OLMo-2-0425-1B-Instruct and gpt2-medium.

python benchmarks/grader.py DATA

DATA is a folder of the published sets, named as in grader_replies.py. grader_labels.csv knows each reply by a hash of
its prompt and text, so that it holds none of those sets' data. A reply that rounding has changed on another processor
has no label, and is left out. The label "unlisted" marks a reply that is right by a name that its set does not list.

It fails if a test part has more than one false "right", or agrees on under 95% of the replies whose answer is listed.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
from grader_replies import replies
from scipy.stats import binomtest

import lumos_mi as mi
from lumos_mi.facts.replies import Grader

TESTS = ("test1", "test2")
TARGET = 0.95
MOST_FALSE_RIGHTS = 1


def outcome(row: Any, answer: str, aliases: list[str]) -> str:
    fact = mi.Fact(row.subject, row.relation, answer, tuple(aliases), answers=tuple(row.answers))
    return Grader(fact, row.template, row.chat).outcome(row.said, hit_limit=row.hit_limit)


def share(count: int, total: int) -> str:
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return f"{count} of {total}, or {count / total:.1%} (95% interval {low:.1%} to {high:.1%})"


def show_agreement(found: pd.DataFrame) -> bool:
    """Whether it meets both targets."""
    found = found.assign(outcome=[outcome(row, row.object, row.aliases) for row in found.itertuples()])
    print(pd.crosstab(found["label"], found["outcome"]), end="\n\n")
    listed = found[found["label"] != "unlisted"]
    misses = listed[listed["outcome"] != listed["label"]]
    for row in misses.itertuples():
        print(f"Labelled {row.label}, graded {row.outcome}: {row.subject!r} ({row.object}) {row.said!r}")
    false_rights = int((misses["outcome"] == "right").sum())
    print(f"\nAgreement where the answer is listed: {share(len(listed) - len(misses), len(listed))}")
    print(f'False "right": {share(false_rights, len(found))}')
    return false_rights <= MOST_FALSE_RIGHTS and len(misses) <= (1 - TARGET) * len(listed)


def show_null(found: pd.DataFrame) -> None:
    """A right reply has given its own answer, so it should not be right for another answer of its relation."""
    pairs = [
        (row, other)
        for row in found[found["label"] == "right"].itertuples()
        for other in row.answers
        if other not in (row.object, *row.aliases)
    ]
    passed = [(row, other) for row, other in pairs if outcome(row, other, []) == "right"]
    for row, other in passed:
        print(f"Also right for {other!r}: {row.subject!r} ({row.object}) {row.said!r}")
    print(f"Right for another fact's answer: {len(passed)} of {len(pairs)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of published sets")
    parser.add_argument("--out", type=Path, default=Path("runs/grader"), help="where the replies are kept")
    parser.add_argument("--parts", nargs="+", choices=(*TESTS, "earlier"), default=TESTS)
    arguments = parser.parse_args()
    labels = pd.read_csv(Path(__file__).with_name("grader_labels.csv"), dtype=str)
    failed = []
    for part in arguments.parts:
        own = labels[labels["part"] == part]
        found = pd.DataFrame(replies(arguments.data, part, arguments.out)).drop_duplicates("key").merge(own, on="key")
        print(f"\n{part}: found {len(found)} of the {len(own)} labelled replies.\n")
        if found.empty:
            raise SystemExit("None of the replies has a label. Are the sets those that docs/grading.md names?")
        if not show_agreement(found) and part in TESTS:
            failed.append(part)
        show_null(found)
    if failed:
        raise SystemExit(f"The grader misses its targets on {' and '.join(failed)}.")


if __name__ == "__main__":
    main()

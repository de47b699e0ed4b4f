"""Cross-validation folds that keep groups whole."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int


def codes(values: Sequence[Hashable] | np.ndarray) -> Int[np.ndarray, "row"]:
    """Number the distinct values in order of first appearance."""
    return pd.factorize(pd.Series(list(values), dtype=object), use_na_sentinel=False)[0]


def assign_folds(
    groups: Int[np.ndarray, "row"], balance: Sequence[Int[np.ndarray, "row"]], count: int, seed: int
) -> Int[np.ndarray, "row"]:
    """Deal whole groups into folds, evening out each labelling in `balance`, the first above all.

    scikit-learn's StratifiedGroupKFold refuses labels that have one row each, as many relations do.
    """
    rng = np.random.default_rng(seed)
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    labellings = [*balance, np.zeros(len(groups), dtype=int)]
    tallies = [np.zeros((labels.max() + 1, count)) for labels in labellings]
    shuffled = list(members.values())
    rng.shuffle(shuffled)
    folds = np.empty(len(groups), dtype=int)
    for rows in sorted(shuffled, key=lambda rows: (-len(rows), labellings[0][rows[0]])):
        loads = [tally[labels[rows]].sum(0) for tally, labels in zip(tallies, labellings, strict=True)]
        folds[rows] = chosen = np.lexsort([rng.random(count), *reversed(loads)])[0]
        for tally, labels in zip(tallies, labellings, strict=True):
            np.add.at(tally, (labels[rows], chosen), 1)
    return folds

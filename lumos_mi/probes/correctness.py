"""A probe for whether the model's own answer is right."""

import numpy as np
from jaxtyping import Bool, Float, Int

from lumos_mi.core.names import ALL
from lumos_mi.probes.arrays import label_task
from lumos_mi.probes.readout import Part, ReadLayer, probe_each_layer

FEWEST_OF_EACH = 10


def correctness_scores(
    read: ReadLayer, n_layers: int, right: Bool[np.ndarray, "answer"], groups: Int[np.ndarray, "answer"], seed: int
) -> Float[np.ndarray, "answer"]:
    """Each answer's score, from a probe whose weights, penalty and layer never met its group. NaN if too few.

    It is trained on equally many right and wrong answers, or inner folds would favour a probe that says "wrong".
    """
    rng, train = np.random.default_rng(seed), np.zeros(len(right), dtype=bool)
    for label in (True, False):
        train[rng.permutation(np.flatnonzero(right == label))[: min(right.sum(), (~right).sum())]] = True
    if min(len(set(groups[train & (right == label)])) for label in (True, False)) < FEWEST_OF_EACH:
        return np.full(len(right), np.nan)
    task = label_task(right, groups, train, None, seed=seed)
    parts = [Part(ALL, np.arange(len(right)), task)]
    readout = probe_each_layer("correctness", "", parts, read, range(n_layers), len(right), "ridge", seed)
    scores = readout.nested_scores(0)
    margin = (scores[:, 1] - scores[:, 0]).astype(float)
    # Folds choose different penalties, and so have different scales.
    for fold in np.unique(task.splits.folds):
        in_fold = task.splits.folds == fold
        margin[in_fold] = (margin[in_fold] - margin[in_fold].mean()) / (margin[in_fold].std() + 1e-12)
    return margin

"""A probe for whether the model's own answer is right."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from lumos_mi.core.names import ALL
from lumos_mi.probes.arrays import label_task
from lumos_mi.probes.readout import Part, ReadLayer, Readout, probe_each_layer
from lumos_mi.probes.tasks import Codes, Mask, choose_penalty

FEWEST_OF_EACH = 10
_RIGHT_LESS_WRONG = np.array([-1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Correctness:
    """`scores` has each answer's score, from a probe whose weights, penalty and layer never met its group."""

    scores: Float[np.ndarray, "answer"]
    _readout: Readout

    def fitted(self) -> tuple[int, Float[np.ndarray, "d_model"], float]:
        """The layer, weights and bias of one probe for new answers. Its scores there have the scale of `scores`."""
        readout, task = self._readout, self._readout.parts[0].task
        layer = readout.layers[int(np.bincount(readout.chosen).argmax())]
        solver = task.solver(x := readout.read(layer), "ridge")
        predict, splits = task.predictor(x, solver), task.splits
        penalty = choose_penalty(predict, splits, task.right[0])
        # On the answers that it was trained on, a probe's scores are further apart than they will be on new ones.
        folds = [(fold, np.flatnonzero(splits.trainable & (splits.folds == fold))) for fold in splits.training_folds]
        held = np.concatenate([predict((fold,), items)[0, penalty] for fold, items in folds]) @ _RIGHT_LESS_WRONG
        ((weights, bias),) = solver.fit((), task.targets(solver.training_rows(()))[:1])[0].layers
        spread = held.std() + 1e-12
        direction, offset = weights[penalty] @ _RIGHT_LESS_WRONG, bias[penalty] @ _RIGHT_LESS_WRONG - held.mean()
        return layer, direction / spread, offset / spread


def probe_correctness(
    read: ReadLayer, layers: list[int], right: Bool[np.ndarray, "answer"], groups: Codes, seed: int, fit: Mask = None
) -> Correctness | None:
    """It learns from the answers in `fit`, by default all, and scores every one. None if they are too few.

    It is trained on equally many right and wrong answers, or inner folds would favour a probe that says "wrong".
    """
    rng, train = np.random.default_rng(seed), np.zeros(len(right), dtype=bool)
    classes = [np.flatnonzero((right == label) & (True if fit is None else fit)) for label in (True, False)]
    for members in classes:
        train[rng.permutation(members)[: min(map(len, classes))]] = True
    if min(len(set(groups[train & (right == label)])) for label in (True, False)) < FEWEST_OF_EACH:
        return None
    task = label_task(right, groups, train, None, seed=seed)
    parts = [Part(ALL, np.arange(len(right)), task)]
    readout = probe_each_layer("correctness", "", parts, read, layers, len(right), "ridge", seed)
    margin = readout.nested_scores(0) @ _RIGHT_LESS_WRONG
    # Folds choose different penalties, and so have different scales.
    for fold in np.unique(task.splits.folds):
        usual = margin[(in_fold := task.splits.folds == fold) & train]
        margin[in_fold] = (margin[in_fold] - usual.mean()) / (usual.std() + 1e-12)
    return Correctness(margin, readout)

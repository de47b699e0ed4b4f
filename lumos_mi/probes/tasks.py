"""What a probe can be asked, under nested cross-validation: an item's class, its quantity, or its statements' rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import issparse

from lumos_mi.core.errors import InputError
from lumos_mi.core.folds import codes
from lumos_mi.core.stats import top_hits
from lumos_mi.probes.placement import placed
from lumos_mi.probes.solvers import Fits, Solver, SparseRidge, Target

# Given the folds to hold out and the items to score: the scores under each labelling and penalty.
Predict = Callable[[Sequence[int], Int[np.ndarray, "item"]], Float[np.ndarray, "labelling candidate item choice"]]
# From scores and the right choices to what each item earns.
Earn = Callable[[Float[np.ndarray, "*batch item choice"], Int[np.ndarray, "item"]], Float[np.ndarray, "*batch item"]]
# Some of the items, if any were chosen.
Mask = Bool[np.ndarray, "item"] | None
# A number for each item, such as its group or its fold.
Codes = Int[np.ndarray, "item"]
# With fewer, some inner training split would hold no example of a class.
FEWEST_PER_CLASS = 3


@dataclass(frozen=True, eq=False)
class Splits:
    """Each item's fold, whether it may be trained on, and whether it is scored."""

    folds: Int[np.ndarray, "item"]
    trainable: Bool[np.ndarray, "item"]
    tested: Bool[np.ndarray, "item"]

    @classmethod
    def of(cls, folds: Codes, groups: Codes, train: Mask = None, test: Mask = None) -> "Splits":
        """Cross-validation, trained on `train` items only; or, given `test`, one split."""
        everything = np.ones(len(folds), dtype=bool)
        if test is None:
            return cls(folds, everything if train is None else train, everything)
        near_test = np.isin(groups, groups[test])
        if train is not None and (shared := np.flatnonzero(train & near_test)).size:
            raise InputError(
                f"{shared.size} training rows, such as row {shared[0]}, share a subject or group with a test row, "
                "or equal one. Give only test=, and they are left out; or only train=, and "
                "each row is scored by a probe that never saw its group."
            )
        return cls(np.where(test, folds.max() + 1, folds), ~near_test if train is None else train, test)

    def take(self, items: Int[np.ndarray, "n"]) -> "Splits":
        return Splits(self.folds[items], self.trainable[items], self.tested[items])

    @property
    def training_folds(self) -> list[int]:
        return np.unique(self.folds[self.trainable]).tolist()


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Scores from probes that never saw the item, NaN for items not tested.

    Attributes:
        inner: By outer fold, the total hits of the chosen penalty on the inner folds.
    """

    scores: Float[np.ndarray, "labelling item choice"]
    inner: dict[int, float]


def best(hits: Float[np.ndarray, "candidate"]) -> int:
    """The middle one of the penalties that tie for first."""
    tied = np.flatnonzero(hits >= hits.max() - 1e-9)
    return int(tied[len(tied) // 2])


def cross_validate(
    predict: Predict, splits: Splits, right: Int[np.ndarray, "labelling item"], earn: Earn = top_hits
) -> HeldOut:
    """The inner folds are the other outer folds, so one fit without a pair of folds serves both."""
    outer = np.unique(splits.folds[splits.tested]).tolist()
    inner: dict[int, np.ndarray] = {}
    for pair in sorted({tuple(sorted((f, g))) for f in outer for g in splits.training_folds if f != g}):
        items = np.flatnonzero(splits.trainable & np.isin(splits.folds, pair))
        earned = np.stack([earn(s, r[items]) for s, r in zip(predict(pair, items), right, strict=True)])
        for fold in pair:
            inner[fold] = inner.get(fold, 0) + np.nansum(earned[..., splits.folds[items] != fold], axis=-1)
    scores = None
    for fold in outer:
        items = np.flatnonzero(splits.tested & (splits.folds == fold))
        found = predict((fold,), items)
        if scores is None:
            scores = np.full((*right.shape, found.shape[-1]), np.nan, dtype=np.float32)
        for labelling, hits in enumerate(inner[fold]):
            scores[labelling, items] = found[labelling, best(hits)]
    assert scores is not None
    return HeldOut(scores, {fold: float(inner[fold][0].max()) for fold in outer})


def choose_penalty(predict: Predict, splits: Splits, right: Int[np.ndarray, "item"], earn: Earn = top_hits) -> int:
    """The penalty for a probe fitted on every trainable item."""
    hits = []
    for fold in splits.training_folds:
        items = np.flatnonzero(splits.trainable & (splits.folds == fold))
        hits.append(earn(predict((fold,), items)[0], right[items]).sum(-1))
    return best(np.sum(hits, axis=0))


class Task(ABC):
    """Items with a right choice each. `right` holds the true labelling, then a shuffled one as a control."""

    splits: Splits
    right: Int[np.ndarray, "labelling item"]
    choices: list[Any]

    @abstractmethod
    def solver(self, x: np.ndarray, method: Any, **settings: Any) -> Solver: ...

    @abstractmethod
    def targets(self, rows: Int[np.ndarray, "row"]) -> list[Target]:
        """Each labelling's target, for the solver's training rows."""

    @abstractmethod
    def apply(
        self, fits: Fits, x: np.ndarray, items: Int[np.ndarray, "n"]
    ) -> Float[np.ndarray, "candidate n choice"]: ...

    @abstractmethod
    def chance(self) -> Float[np.ndarray, "item"]:
        """Each item's expected accuracy under a guess that ignores its state."""

    def earn(self, scores: Float[np.ndarray, "*batch item choice"], right: Int[np.ndarray, "item"]) -> np.ndarray:
        """What each item's scores are worth, where 1 is perfect."""
        return top_hits(scores, right)

    def predictor(self, x: np.ndarray, solver: Solver) -> Predict:
        def predict(held: Sequence[int], items: Int[np.ndarray, "n"]) -> np.ndarray:
            fitted = solver.fit(held, self.targets(solver.training_rows(held)))
            return np.stack([self.apply(fits, x, items) for fits in fitted])

        return predict

    def held_out(self, x: np.ndarray, method: Any = "ridge", **settings: Any) -> HeldOut:
        x = placed(x) if method == "ridge" else x
        return cross_validate(self.predictor(x, self.solver(x, method, **settings)), self.splits, self.right, self.earn)

    def fit(self, x: np.ndarray, method: Any, **settings: Any) -> Fits:
        """One probe, on every trainable item."""
        solver = self.solver(x, method, **settings)
        penalty = choose_penalty(self.predictor(x, solver), self.splits, self.right[0], self.earn)
        return solver.fit((), self.targets(solver.training_rows(()))[:1])[0].only(penalty)


class Classification(Task):
    """States are [item, d_model]. Sparse features always get an unscaled ridge."""

    def __init__(self, labels: Codes, classes: Sequence[Any], groups: Codes, splits: Splits, seed: int | None) -> None:
        """Without a seed there is no shuffled control."""
        self.splits, self.choices = splits, list(classes)
        self.right = labels[None]
        if seed is not None:
            # Rows that repeat a group's label move together, as they would if the labels meant nothing.
            units = codes(list(zip(groups, labels, splits.folds, strict=True)))
            first = np.unique(units, return_index=True)[1]
            shuffled, rng = labels[first], np.random.default_rng(seed)
            for fold in np.unique(splits.folds):
                within = splits.folds[first] == fold
                shuffled[within] = rng.permutation(shuffled[within])
            self.right = np.stack([labels, shuffled[units]])

    def solver(self, x: np.ndarray, method: Any, **settings: Any) -> Solver:
        if issparse(x):
            return SparseRidge(x, self.splits.folds, self.splits.trainable)
        return Solver(x, self.splits.folds, self.splits.trainable, method, **settings)

    def targets(self, rows: Int[np.ndarray, "row"]) -> list[Target]:
        return [Target(labels[rows], len(self.choices)) for labels in self.right]

    def apply(self, fits: Fits, x: np.ndarray, items: Int[np.ndarray, "n"]) -> Float[np.ndarray, "candidate n choice"]:
        return fits(x[items])

    def chance(self) -> Float[np.ndarray, "item"]:
        """Always naming the commonest class, which is 1 / classes where they are balanced."""
        counts = np.bincount(self.right[0, self.splits.tested], minlength=len(self.choices))
        commonest = counts == counts.max()
        return commonest[self.right[0]] / commonest.sum()


class Regression(Classification):
    """The "classes" are the distinct values of a quantity. What the items earn averages to R squared."""

    def targets(self, rows: Int[np.ndarray, "row"]) -> list[Target]:
        return [Target(np.take(self.choices, labels[rows]), 1) for labels in self.right]

    def earn(self, scores: Float[np.ndarray, "*batch item 1"], right: Int[np.ndarray, "item"]) -> np.ndarray:
        return 1 - (scores[..., 0] - np.take(self.choices, right)) ** 2 / self._tested().var()

    def chance(self) -> Float[np.ndarray, "item"]:
        """Always naming the mean."""
        return self.earn(np.full((1, 1), self._tested().mean()), self.right[0])

    def _tested(self) -> Float[np.ndarray, "tested"]:
        return np.take(self.choices, self.right[0, self.splits.tested])


def with_singles_pooled(objects: Int[np.ndarray, "item option"]) -> Int[np.ndarray, "item option"]:
    """Options that are offered only once count as one object. Each alone is always true or always false, and so
    would get no weight in a `Ranking`: on a quiz whose options never repeat, nothing would be learned.
    """
    _, index, counts = np.unique(objects, return_inverse=True, return_counts=True)
    return np.where((counts[index.reshape(objects.shape)] == 1) & (objects >= 0), objects.max() + 1, objects)


class Ranking(Task):
    """States are [item, option, d_model], and option 0 is the true one."""

    def __init__(self, objects: Int[np.ndarray, "item option"], units: Codes, splits: Splits, seed: int | None) -> None:
        """`objects` numbers each option's object within its relation, and is -1 where there is no option.

        Items of one unit, the wordings of a fact, share their shuffled label.
        """
        self.splits, self.choices = splits, ["true"]
        self._offered: Bool[np.ndarray, "item option"] = objects >= 0
        self._item, self._option = np.nonzero(self._offered)
        self._objects = objects[self._offered]
        self.right = np.zeros((1, len(objects)), dtype=int)
        if seed is not None:
            draws = np.random.default_rng(seed).random(units.max() + 1)[units]
            self.right = np.stack([self.right[0], (draws * self._offered.sum(1)).astype(int)])

    def solver(self, x: np.ndarray, method: Any, **settings: Any) -> Solver:
        splits = self.splits.take(self._item)
        return Solver(x[self._offered], splits.folds, splits.trainable, method, **settings)

    def targets(self, rows: Int[np.ndarray, "row"]) -> list[Target]:
        """Weights make every object true in the same share of its statements, where the options could not."""
        objects, found = self._objects[rows], []
        for right in self.right:
            true = self._option[rows] == right[self._item[rows]]
            share = (np.bincount(objects, true) / np.maximum(np.bincount(objects), 1))[objects]
            overall = true.mean()
            weights = np.where(true, overall, 1 - overall) / np.where(true, share, 1 - share)
            found.append(Target(true.astype(int), 1, weights * (share > 0) * (share < 1)))
        return found

    def apply(self, fits: Fits, x: np.ndarray, items: Int[np.ndarray, "n"]) -> Float[np.ndarray, "candidate n choice"]:
        offered = self._offered[items]
        found = fits(x[items][offered])[..., 0]
        scores = np.full((len(found), *offered.shape), np.nan)
        scores[:, offered] = found
        return scores

    def chance(self) -> Float[np.ndarray, "item"]:
        return 1 / self._offered.sum(1)


class PairedRanking(Ranking):
    """It learns from the true option and the first wrong one alone, and then ranks them all."""

    def targets(self, rows: Int[np.ndarray, "row"]) -> list[Target]:
        option = self._option[rows]
        return [Target((option == 0).astype(int), 1, (option < 2).astype(float))]

"""Nested cross-validation: whatever scores a fold was chosen without it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from lumos_mi.core.errors import InputError
from lumos_mi.core.stats import top_hits

# Given the folds to hold out and the items to score: the scores under each labelling and penalty.
Predict = Callable[[Sequence[int], Int[np.ndarray, "item"]], Float[np.ndarray, "labelling candidate item choice"]]
# From scores and the right choices to what each item earns.
Earn = Callable[[Float[np.ndarray, "*batch item choice"], Int[np.ndarray, "item"]], Float[np.ndarray, "*batch item"]]
# Some of the items, if any were chosen.
Mask = Bool[np.ndarray, "item"] | None
# A number for each item, such as its group or its fold.
Codes = Int[np.ndarray, "item"]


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

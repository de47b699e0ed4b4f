"""`probe_layers`: the layer sweep on any array."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from lumos_mi.core.errors import InputError, require_at_least, some
from lumos_mi.core.folds import assign_folds, codes, text_groups
from lumos_mi.core.masks import chosen_indices
from lumos_mi.core.names import ALL
from lumos_mi.facts.trials import FOLDS
from lumos_mi.probes.estimators import require_method
from lumos_mi.probes.fitted import as_array
from lumos_mi.probes.readout import Part, probe_each_layer
from lumos_mi.probes.repeats import equal_rows, with_equal_rows, with_near_copies
from lumos_mi.probes.settings import ProbeMethod
from lumos_mi.probes.sweep import ProbeSweep
from lumos_mi.probes.tasks import FEWEST_PER_CLASS, Classification, Codes, Mask, Regression, Splits


def probe_layers(
    x: Any,
    labels: Any,
    groups: Any = None,
    *,
    method: ProbeMethod | Any = "ridge",
    train: Any = None,
    test: Any = None,
    numeric: bool | None = None,
    seed: int = 0,
) -> ProbeSweep:
    """Predict `labels` from each layer of `x`, with nested cross-validation.

    Args:
        x: An array or tensor [row, layer, d_model].
        groups: Rows that must share a fold, such as the wordings of one subject. Equal rows always do.
        method: "ridge" is fast. "logistic", "mean_difference" and "mlp" are there to compare with, and so is
            any scikit-learn classifier.
        train: A mask or indices of the rows to train on. Alone, it leaves every row scored.
        test: A mask or indices of the rows to score, in one split instead of five.
        numeric: Whether the labels are a quantity. By default, if they are numbers too varied to be classes.
    """
    x = as_array(x)
    if x.ndim != 3 or 0 in x.shape:
        raise InputError(f"x must be [row, layer, d_model], and its shape is {x.shape}. For one layer, use x[:, None].")
    for layer in range(x.shape[1]):
        if (bad := np.flatnonzero(~np.isfinite(x[:, layer]).all(-1))).size:
            raise InputError(f"x is not finite at row {bad[0]}, layer {layer}.")
    labels = per_row(labels, len(x), "labels")
    train, test = row_mask(train, len(x), "train"), row_mask(test, len(x), "test")
    task_of = partial(own_task, labels, test=test, method=method, numeric=numeric, seed=seed)
    # Faults in what was given come first, since the groups that equal rows make would obscure them.
    task = task_of(given := _given_groups(groups, len(x)), train)
    clusters, is_shared = with_equal_rows(given, equal_rows(x))
    if is_shared.any():
        task = task_of(clusters, _unshared(clusters, is_shared, train, test))
    elif not np.array_equal(clusters := with_near_copies(clusters, x, task), given):
        task = task_of(clusters, train)
    parts = [Part(ALL, np.arange(len(x)), task)]
    readout = probe_each_layer("label", "", parts, lambda i: x[:, i], range(x.shape[1]), len(x), method, seed)
    shared = f"{is_shared.sum():,} rows equal rows of other groups, so they are scored but never trained on."
    notes = [shared] if is_shared.any() else []
    return ProbeSweep.of([readout], pd.DataFrame({"group": clusters}), {"method": method, "seed": seed}, notes)


def _given_groups(groups: Any, count: int) -> Codes:
    if groups is None:
        return np.arange(count)
    names = per_row(groups, count, "groups").tolist()
    return text_groups(names) if all(isinstance(name, str) for name in names) else codes(names)


def _unshared(groups: Codes, is_shared: Bool[np.ndarray, "row"], train: Mask, test: Mask) -> Bool[np.ndarray, "row"]:
    """The rows to train on, less those that another group holds too."""
    trainable = Splits.of(np.zeros_like(groups), groups, train, test).trainable & ~is_shared
    if len(set(groups[trainable])) < FOLDS:
        raise InputError(
            f"{is_shared.sum():,} of the {len(groups):,} rows, such as row {is_shared.argmax()}, equal rows of other "
            "groups, which leaves too few to train on. Remove the repeats, or give equal rows one group."
        )
    return trainable


def per_row(values: Any, count: int, name: str) -> np.ndarray:
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    if array.shape != (count,):
        raise InputError(f"{name} must have one value for each of the {count} rows, and has shape {array.shape}.")
    if (missing := np.flatnonzero(pd.isna(array))).size:
        raise InputError(f"{name} has no value at row {missing[0]}. Leave such rows out, or give them a class.")
    return array


def row_mask(chosen: Any, count: int, name: str) -> Mask:
    if chosen is None:
        return None
    mask = np.zeros(count, dtype=bool)
    mask[chosen_indices(chosen, count, name)] = True
    if not mask.any():
        raise InputError(f"{name} selects no rows.")
    return mask


def own_task(
    labels: np.ndarray, groups: Codes, train: Mask, test: Mask, *, method: Any, numeric: bool | None, seed: int
) -> Classification:
    """The user's labels as classes, or as a quantity with folds that are balanced by its fifths."""
    odd = next((label for label in labels if not isinstance(label, Real) or not np.isfinite(float(label))), None)
    if numeric is None:
        numeric = odd is None and len(set(labels)) > max(len(set(groups)) / FEWEST_PER_CLASS, FOLDS)
    require_method(method, numeric=numeric)
    if not numeric:
        return label_task(labels, groups, train, test, seed=seed)
    if odd is not None:
        raise InputError(f"With numeric=True every label must be a finite number, and one is {odd!r}.")
    values, numbers = np.unique(labels.astype(float), return_inverse=True)
    splits = _balanced_splits(numbers * FOLDS // len(values), groups, train, test, seed)
    if len(set(numbers[splits.tested])) < 2:
        raise InputError("Every label that is scored is the same, so there is no variance to explain.")
    return Regression(numbers, values.tolist(), groups, splits, seed)


def _balanced_splits(numbers: Codes, groups: Codes, train: Mask, test: Mask, seed: int) -> Splits:
    require_at_least("The seed", seed, 0)
    trainable = Splits.of(np.zeros(len(numbers), dtype=int), groups, train, test).trainable
    if (found := len(set(groups[trainable]))) < FOLDS:
        raise InputError(
            f"A probe needs at least {FOLDS} groups of rows to train on, and there are {found}. Equal rows or texts "
            "count as one group."
        )
    return Splits.of(assign_folds(groups, [np.where(trainable, numbers + 1, 0)], FOLDS, seed), groups, train, test)


def label_task(labels: np.ndarray, groups: Codes, train: Mask, test: Mask, *, seed: int) -> Classification:
    """A classification with folds of its own, balanced by label."""
    numbers, classes = pd.factorize(pd.Series(labels), sort=True)
    splits = _balanced_splits(numbers, groups, train, test, seed)
    trainable = splits.trainable
    if len(classes) < 2:
        raise InputError(f"A probe needs at least 2 classes, and every label is {classes[0]!r}.")
    counts = pd.Series(groups[trainable]).groupby(numbers[trainable]).nunique()
    counts = counts.reindex(range(len(classes)), fill_value=0)
    if small := [f"{classes[i]!r} has {n}" for i, n in counts.items() if n < FEWEST_PER_CLASS]:
        raise InputError(
            f"Each class needs at least {FEWEST_PER_CLASS} training rows from different groups: {some(small)}. "
            "Merge those classes or leave them out. For a quantity, give numeric=True."
        )
    return Classification(numbers, classes.tolist(), groups, splits, seed)

"""`probe_layers`: the layer sweep on any array."""

from typing import Any, get_args

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from lumos_mi.core.errors import InputError, require_at_least, require_choice, some
from lumos_mi.core.folds import assign_folds, codes
from lumos_mi.core.names import ALL
from lumos_mi.facts.trials import FOLDS
from lumos_mi.probes.crossval import Splits
from lumos_mi.probes.fitted import as_array
from lumos_mi.probes.readout import Part, probe_each_layer
from lumos_mi.probes.settings import ProbeMethod
from lumos_mi.probes.sweep import ProbeSweep
from lumos_mi.probes.tasks import FEWEST_PER_CLASS, Classification


def probe_layers(
    x: Any,
    labels: Any,
    groups: Any = None,
    *,
    method: ProbeMethod = "ridge",
    train: Any = None,
    test: Any = None,
    seed: int = 0,
) -> ProbeSweep:
    """Classify `labels` from each layer of `x`, with nested cross-validation.

    Args:
        x: An array or tensor [row, layer, d_model].
        groups: Rows that must share a fold, such as the wordings of one subject. Without them, repeats of
            a row leak its label into the training folds.
        method: "ridge" is fast. "logistic", "mean_difference" and "mlp" are there to compare with.
        train: A mask or indices of the rows to train on. Alone, it leaves every row scored.
        test: A mask or indices of the rows to score, in one split instead of five.
    """
    require_choice("method", method, get_args(ProbeMethod))
    x = as_array(x)
    if x.ndim != 3 or 0 in x.shape:
        raise InputError(f"x must be [row, layer, d_model], and its shape is {x.shape}. For one layer, use x[:, None].")
    for layer in range(x.shape[1]):
        if (bad := np.flatnonzero(~np.isfinite(x[:, layer]).all(-1))).size:
            raise InputError(f"x is not finite at row {bad[0]}, layer {layer}.")
    clusters = np.arange(len(x)) if groups is None else codes(per_row(groups, len(x), "groups"))
    masks = [row_mask(chosen, len(x), name) for chosen, name in ((train, "train"), (test, "test"))]
    task = label_task(per_row(labels, len(x), "labels"), clusters, *masks, seed=seed)
    parts = [Part(ALL, np.arange(len(x)), task)]
    readout = probe_each_layer("label", "", parts, lambda i: x[:, i], range(x.shape[1]), len(x), method, seed)
    return ProbeSweep.of([readout], pd.DataFrame({"group": clusters}), {"method": method, "seed": seed})


def per_row(values: Any, count: int, name: str) -> np.ndarray:
    array = np.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    if array.shape != (count,):
        raise InputError(f"{name} must have one value for each of the {count} rows, and has shape {array.shape}.")
    if (missing := np.flatnonzero(pd.isna(array))).size:
        raise InputError(f"{name} has no value at row {missing[0]}. Leave such rows out, or give them a class.")
    return array


def row_mask(chosen: Any, count: int, name: str) -> Bool[np.ndarray, "row"] | None:
    if chosen is None:
        return None
    mask = np.zeros(count, dtype=bool)
    try:
        mask[np.asarray(chosen)] = True
    except IndexError as error:
        raise InputError(f"{name} must be a mask or indices of the {count} rows: {error}") from error
    if not mask.any():
        raise InputError(f"{name} selects no rows.")
    return mask


def label_task(
    labels: np.ndarray,
    groups: Int[np.ndarray, "row"],
    train: Bool[np.ndarray, "row"] | None,
    test: Bool[np.ndarray, "row"] | None,
    *,
    seed: int,
) -> Classification:
    """A classification with folds of its own, balanced by label."""
    require_at_least("The seed", seed, 0)
    numbers, classes = pd.factorize(pd.Series(labels), sort=True)
    trainable = Splits.of(np.zeros(len(labels), dtype=int), groups, train, test).trainable
    folds = assign_folds(groups, [np.where(trainable, numbers + 1, 0)], FOLDS, seed)
    if (found := len(set(groups[trainable]))) < FOLDS:
        raise InputError(f"A probe needs at least {FOLDS} groups of rows to train on, and there are {found}.")
    if len(classes) < 2:
        raise InputError(f"A probe needs at least 2 classes, and every label is {classes[0]!r}.")
    counts = (
        pd.Series(groups[trainable]).groupby(numbers[trainable]).nunique().reindex(range(len(classes)), fill_value=0)
    )
    if small := [f"{classes[i]!r} has {n}" for i, n in counts.items() if n < FEWEST_PER_CLASS]:
        raise InputError(
            f"Each class needs at least {FEWEST_PER_CLASS} training rows from different groups: {some(small)}. "
            "Merge those classes or leave them out."
        )
    return Classification(numbers, classes.tolist(), groups, Splits.of(folds, groups, train, test), seed)

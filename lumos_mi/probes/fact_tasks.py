"""The tasks that trials set: an answer probe for each relation that allows one, and one truth probe."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lumos_mi.core.errors import InputError
from lumos_mi.core.folds import codes
from lumos_mi.core.names import ALL
from lumos_mi.facts.trials import FOLDS, Trials
from lumos_mi.probes.readout import Part
from lumos_mi.probes.tasks import FEWEST_PER_CLASS, Classification, Mask, Ranking, Splits, with_singles_pooled

_FEWEST_TRAINED = 2 * FOLDS


def trial_splits(trials: Trials, train: Mask = None, test: Mask = None) -> Splits:
    """The trials' own folds, for which their options are balanced. Raises if there is too little to probe."""
    groups = trials.rows["group"].to_numpy()
    splits = Splits.of(trials.rows["fold"].to_numpy(), groups, train, test)
    if not trials.testable.any():
        raise InputError(
            f"No fact in {trials.facts.name} has a wrong answer to set against its object. A relation needs at "
            "least 2 different objects, or an answers column."
        )
    usable = splits.trainable & trials.testable
    if (found := len(set(groups[usable]))) < _FEWEST_TRAINED or len(set(splits.folds[usable])) < FEWEST_PER_CLASS:
        raise InputError(
            f"Probes need facts about at least {_FEWEST_TRAINED} different subjects to train on, spread over "
            f"the folds, and {trials.facts.name} has {found}. Hundreds are needed for narrow intervals."
        )
    return splits


def relation_rows(trials: Trials) -> dict[str, Int[np.ndarray, "n"]]:
    testable = trials.frame[trials.testable]
    return {name: rows.index.to_numpy() for name, rows in testable.groupby("relation", sort=False)}


def answer_part(trials: Trials, name: str, rows: Int[np.ndarray, "n"], splits: Splits, seed: int | None) -> Part | None:
    """The classification of those rows whose objects have enough subjects, if two objects do."""
    objects = trials.candidates[:, 0]
    training = rows[splits.trainable[rows]]
    folds_with = pd.Series(splits.folds[training]).groupby(objects[training]).nunique()
    classes = folds_with.index[folds_with >= FEWEST_PER_CLASS].to_numpy()
    rows = rows[np.isin(objects[rows], classes)]
    if len(classes) < 2 or not splits.tested[rows].any():
        return None
    labels, names = np.searchsorted(classes, objects[rows]), [trials.names[index] for index in classes]
    groups = trials.rows["group"].to_numpy()[rows]
    return Part(name, rows, Classification(labels, names, groups, splits.take(rows), seed))


def answer_parts(trials: Trials, splits: Splits, seed: int | None) -> list[Part]:
    """Only rows with a prompt: where the object comes first, the subject's state has already seen it."""
    asked = trials.rows["prompt"].to_numpy() != ""
    parts = (answer_part(trials, name, rows[asked[rows]], splits, seed) for name, rows in relation_rows(trials).items())
    return [part for part in parts if part is not None]


def truth_part(trials: Trials, splits: Splits, seed: int | None) -> Part:
    rows = np.flatnonzero(trials.testable)
    options = slice(trials.n_options)
    objects = codes(trials.frame["relation"])[:, None] * len(trials.names) + trials.candidates[:, options]
    objects = np.unique(objects, return_inverse=True)[1].reshape(objects.shape)
    objects = np.where(trials.is_option[:, options], objects, -1)
    objects = with_singles_pooled(objects) if trials.facts.questions else objects
    return Part(ALL, rows, Ranking(objects[rows], trials.rows["fact"].to_numpy()[rows], splits.take(rows), seed))


def class_columns(trials: Trials, part: Part) -> Int[np.ndarray, "name"]:
    """For each of the trials' answer names, its class in an answer probe, or -1; and -1 again for padding."""
    columns = np.full(len(trials.names) + 1, -1)
    columns[trials.candidates[part.rows, 0]] = part.task.right[0]
    return columns


def on_candidates(
    trials: Trials, part: Part, scores: Float[np.ndarray, "item class"]
) -> Float[np.ndarray, "item candidate"]:
    """An answer probe's scores in the order of each row's candidates; NaN for an answer that is no class."""
    columns = class_columns(trials, part)[trials.candidates[part.rows]]
    return np.where(columns >= 0, np.take_along_axis(scores, columns, axis=1), np.nan)

"""What the model picks once its liking for each answer, whatever the subject, is taken away."""

import numpy as np
from jaxtyping import Bool, Float, Int

from lumos_mi.core.folds import codes
from lumos_mi.facts.trials import Trials

_ROUNDS = 50


def corrected(
    trials: Trials, logprobs: Float[np.ndarray, "row candidate"]
) -> tuple[Float[np.ndarray, "row candidate"], Bool[np.ndarray, "row"]]:
    """The scores less each answer's prior, and which rows had a prior for every candidate.

    A prior is the answer's mean score in that relation and wording, over the training folds' rows for which
    it is wrong. Counting the rows for which it is right would handicap just the answers that a held-out
    row cannot have, where each object has one subject. Rows that lack a prior stay uncorrected.
    """
    row, column = np.nonzero(trials.candidates >= 0)
    context = codes(list(zip(trials.frame["relation"], trials.rows["wording"], strict=True)))
    answer = np.unique(context[row] * len(trials.names) + trials.candidates[row, column], return_inverse=True)[1]
    folds, values = trials.rows["fold"].to_numpy()[row], logprobs[row, column].astype(float)
    priors = np.full(logprobs.shape, np.nan)
    for fold in np.unique(folds):
        train, test = (folds != fold) & (column > 0), folds == fold
        effects = _answer_effects(values[train], row[train], answer[train], answer.max() + 1)
        priors[row[test], column[test]] = effects[answer[test]]
    complete = ~(np.isnan(priors) & (trials.candidates >= 0)).any(1)
    return np.where(complete[:, None], logprobs - priors, logprobs), complete


def _answer_effects(
    values: Float[np.ndarray, "n"], row: Int[np.ndarray, "n"], answer: Int[np.ndarray, "n"], count: int
) -> Float[np.ndarray, "answer"]:
    """Fit score = row's level + answer's prior, since answers are not all scored on the same rows."""
    uses, sizes = np.bincount(answer, minlength=count), np.maximum(np.bincount(row), 1)
    effects = np.zeros(count)
    for _ in range(_ROUNDS):
        levels = np.bincount(row, values - effects[answer]) / sizes
        effects = np.bincount(answer, values - levels[row], minlength=count) / np.maximum(uses, 1)
    return np.where(uses > 0, effects, np.nan)

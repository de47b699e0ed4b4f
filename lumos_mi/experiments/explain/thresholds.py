"""How much evidence luck gives: what other subjects show under the lens, and what wrong options pass."""

from bisect import bisect_left

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from lumos_mi.core.folds import codes
from lumos_mi.facts.trials import Trials

FALSE_RATE = 0.05
# Thresholds are set on some facts and used on others, where the rate is a little higher or lower.
_AIM = 0.9 * FALSE_RATE
_FEWEST_OTHERS = 3
_LEVELS = np.linspace(1 - FALSE_RATE, 1, 101)


def beyond_other_subjects(
    trials: Trials, margins: Float[np.ndarray, "row layer candidate"]
) -> Float[np.ndarray, "row layer option"]:
    """Each option's margin, less the margin that the same answer has at that layer for subjects that do not have it.

    Middle layers have favourites: a frequent token leads whatever the subject. The bars are at least zero, and so high
    that at most 5% of the other folds' subjects exceed one at any layer. An answer that too few other subjects were
    scored on has no evidence.
    """
    keys = codes(trials.frame["relation"])[:, None] * len(trials.names) + trials.candidates
    folds, count = trials.rows["fold"].to_numpy(), trials.n_options
    beyond = np.full((*margins.shape[:2], count), np.nan)
    level = 1 - FALSE_RATE / margins.shape[1]
    for fold in np.unique(folds):
        others = margins[folds != fold, :, 1:].transpose(0, 2, 1).reshape(-1, margins.shape[1])
        wrong = pd.DataFrame(others, keys[folds != fold, 1:].ravel()).dropna().groupby(level=0)
        bars = wrong.quantile(level, interpolation="higher")[wrong.size() >= _FEWEST_OTHERS].clip(lower=0)
        fold_keys = keys[folds == fold, :count]
        bar = bars.reindex(fold_keys.ravel()).to_numpy(dtype=float).reshape(*fold_keys.shape, -1).transpose(0, 2, 1)
        beyond[folds == fold] = margins[folds == fold, :, :count] - bar
    return beyond


def joint_thresholds(
    evidence: dict[str, Float[np.ndarray, "row option"]],
    folds: Int[np.ndarray, "row"],
    fitting: Bool[np.ndarray, "row"],
) -> dict[str, Float[np.ndarray, "row"]]:
    """For each test and row, a margin of at least zero. At most 5% of the other folds' wrong options exceed any.

    Every test gets the same quantile of its own wrong options: the lowest that keeps to that rate.
    """
    found = np.full((len(evidence), len(folds)), np.inf)
    for fold in np.unique(folds):
        wrong = np.stack([margins[fitting & (folds != fold), 1:].ravel() for margins in evidence.values()])
        if (wrong := wrong[:, ~np.isnan(wrong).all(0)]).size:
            found[:, folds == fold] = _lowest_bars(wrong)[:, None]
    return dict(zip(evidence, found, strict=True))


def _lowest_bars(wrong: Float[np.ndarray, "test option"]) -> Float[np.ndarray, "test"]:
    scored = [test[~np.isnan(test)] for test in wrong]

    def bars(level: float) -> Float[np.ndarray, "test"]:
        return np.array([max(0, np.quantile(test, level, method="higher")) if test.size else np.inf for test in scored])

    def is_strict_enough(level: float) -> bool:
        # Each threshold sits on an option that does not pass, and a new option would pass there half the time or more.
        passed = (wrong > bars(level)[:, None]).any(0).sum() + len(wrong)
        return bool(passed <= _AIM * (wrong.shape[1] + 1))

    return bars(_LEVELS[min(bisect_left(_LEVELS, True, key=is_strict_enough), len(_LEVELS) - 1)])

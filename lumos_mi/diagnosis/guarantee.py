"""A threshold that bounds the share of wrong answers among those that are given, by Learn then Test.

Each threshold is tested by the binomial tail of its errors, from one start towards ever more answers, until one fails.
The order never looks at the labels, so the chance of passing a bad threshold is at most `RISK`, however poor the scores
(Angelopoulos et al., arXiv 2110.01052).
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.stats import binom

from lumos_mi.core.names import ALL, by_stratum

RISK = 0.05


def fewest_answers(error_rate: float) -> int:
    """With fewer, not even a perfect record would pass."""
    return math.ceil(math.log(RISK) / math.log1p(-error_rate))


def threshold_for(p_right: Float[np.ndarray, "answer"], right: Bool[np.ndarray, "answer"], error_rate: float) -> float:
    """The lowest score that may be answered, or infinity if none can be. The answers must be independent."""
    order = np.argsort(-p_right, kind="stable")
    scores = p_right[order]
    # Equal scores are answered together.
    counts = 1 + np.flatnonzero(np.diff(scores, append=-np.inf))
    if not len(counts := counts[counts >= fewest_answers(error_rate)]):
        return np.inf
    passes = binom.cdf(np.cumsum(~right[order])[counts - 1], counts, error_rate) <= RISK
    # The start is where the scores themselves, as probabilities, expect the clearest pass.
    start = int(np.argmax((error_rate * counts - np.cumsum(1 - scores)[counts - 1]) / np.sqrt(counts)))
    passed = int(np.logical_and.accumulate(passes[start:]).sum())
    return float(scores[counts[start + passed - 1] - 1]) if passed else np.inf


def one_of_each(groups: Int[np.ndarray, "row"], rng: np.random.Generator) -> Int[np.ndarray, "group"]:
    """A random row of each subject, since a subject's answers are not independent."""
    order = rng.permutation(len(groups))
    return np.sort(order[np.unique(groups[order], return_index=True)[1]])


def thresholds(answers: pd.DataFrame, error_rate: float, seed: int) -> pd.DataFrame:
    """For all `answers` together, and for each stratum. They have a `p_right`, `right`, `stratum` and `group`."""
    table, rng = list[dict[str, Any]](), np.random.default_rng(seed)
    for stratum, chosen in ({ALL: slice(None)} | by_stratum(answers["stratum"].to_numpy())).items():
        own = answers[chosen].iloc[one_of_each(answers["group"].to_numpy()[chosen], rng)]
        threshold = threshold_for(own["p_right"].to_numpy(float), own["right"].to_numpy(bool), error_rate)
        given, problem = own[own["p_right"] >= threshold], ""
        if np.isinf(threshold):
            is_few = len(own) < (fewest := fewest_answers(error_rate))
            problem = f"it takes at least {fewest} subjects" if is_few else "too few answers are reliably right"
        row = {"stratum": stratum, "error_rate": error_rate, "threshold": np.nan if problem else threshold}
        table.append(
            row | {"n": len(own), "answered": len(given), "wrong": int((given["right"] == 0).sum()), "problem": problem}
        )
    return pd.DataFrame(table)

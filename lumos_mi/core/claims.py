"""When a result may be stated as a finding: only if it would not be found of a model that knows nothing.

A report makes a dozen comparisons, so a 95% interval would pass one of them by luck in many runs. A claim needs its
interval to clear the bar even when stretched by half, which is about three standard errors.
"""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lumos_mi.core.stats import Estimate, means

STRETCH = 1.5
FEWEST_SUBJECTS = 10


def is_above(found: Estimate | Any, bar: float = 0.0) -> bool:
    """`found` is an estimate, or a table's row with `value` and `low`."""
    value, low = (found.value, found.low) if isinstance(found, Estimate) else (found["value"], found["low"])
    return bool(value - STRETCH * (value - low) > bar)


def is_below(found: Estimate | Any, bar: float = 0.0) -> bool:
    value, high = (found.value, found.high) if isinstance(found, Estimate) else (found["value"], found["high"])
    return bool(value + STRETCH * (high - value) < bar)


def has_enough(values: Float[np.ndarray, "row"], groups: Int[np.ndarray, "row"]) -> bool:
    """Whether the rows that are not NaN are about enough different subjects for a claim."""
    return len(np.unique(groups[~np.isnan(values)])) >= FEWEST_SUBJECTS


def beats(
    values: Float[np.ndarray, "row"], rivals: Float[np.ndarray, "row rival"], groups: Int[np.ndarray, "row"], seed: int
) -> bool:
    """Whether the hits are reliably above those of every rival, on the rows that both have."""
    if not has_enough(values, groups):
        return False
    return all(is_above(gain) for gain in means(values[:, None] - rivals, groups, seed, bounds=(-1, 1)) if gain.n)

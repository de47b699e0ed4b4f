"""A user's choice of rows or neurons, as a mask or as indices, in any kind of array."""

from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Int

from lumos_mi.core.errors import InputError


def chosen_indices(chosen: Any, count: int, name: str, noun: str = "row") -> Int[np.ndarray, "chosen"]:
    """A mask may hold 0 and 1 in place of booleans. A pandas Series counts by position, and not by its index."""
    chosen = range(count)[chosen] if isinstance(chosen, slice) else chosen
    chosen = chosen.tolist() if hasattr(chosen, "tolist") else chosen
    given = np.array(list(chosen) if isinstance(chosen, set | frozenset) else chosen, dtype=object)
    must = f"{name} must be a mask or indices of the {count} {noun}s"
    if given.ndim == 0 or given.size not in given.shape:
        raise InputError(f"{must}, in one list, and not {str(chosen)[:60]}.")
    for value in given.flat:
        if not isinstance(value, Real | np.bool_) or not float(value).is_integer():
            raise InputError(f"{must}, and it holds {value!r}.")

    values = given.ravel().astype(float)
    is_binary, has_repeats = np.isin(values, (0, 1)).all(), len(np.unique(values)) < len(values)
    if is_binary and len(values) == count:
        return np.flatnonzero(values)
    if is_binary and (has_repeats or any(isinstance(value, bool | np.bool_) for value in given.flat)):
        raise InputError(f"{must}, and this mask has {len(values)} values.")
    if has_repeats and len(values) == count:
        raise InputError(f"{must}. It has a value for each, but not only 0 and 1. Compare it with the one to choose.")
    if (outside := values[(values < -count) | (values >= count)]).size:
        raise InputError(f"{must}, and it holds {outside[0]:.0f}: the {noun}s are 0 to {count - 1}.")
    return values.astype(int) % count

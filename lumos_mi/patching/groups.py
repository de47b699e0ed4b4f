"""Pairs that are not independent. They count once in an interval, and stay on one side of a split."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
from jaxtyping import Int

from lumos_mi.core.folds import linked, text_groups


def pair_groups(pairs: pd.DataFrame) -> Int[np.ndarray, "pair"]:
    """From a table of pairs. They are joined by their subject or clean prompt, or as each other's mirror image."""
    labellings: list[Iterable[Hashable]] = [pairs["group"]] if "group" in pairs else []
    for clean, corrupt in (("subject", "partner"), ("clean_prompt", "corrupt_prompt")):
        if clean in pairs:
            texts = pairs.filter([clean, corrupt]).to_numpy()
            sides = text_groups(texts.ravel().tolist()).reshape(texts.shape)
            labellings += [sides[:, 0], map(frozenset, sides.tolist())]
    return linked(*labellings) if labellings else np.zeros(len(pairs), dtype=int)

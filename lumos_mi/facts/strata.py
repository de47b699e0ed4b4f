"""Cutting facts into rare, mid and common thirds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from lumos_mi.core.errors import require_choice
from lumos_mi.core.names import UNKNOWN
from lumos_mi.facts.fact import Fact

SCOPES = ("relation", "object", "global")


def cut_strata(facts: Sequence[Fact], within: str) -> list[Fact]:
    """Give each fact its third of the exposure counts within its relation, its object or the whole set.

    Ties stay together, in the third that holds their middle, except that the lowest count is always rare
    and the highest always common. Facts with no count, or no different count to compare with, are unknown.
    """
    require_choice("scope for strata", within, SCOPES)
    frame = pd.DataFrame(
        [(fact.exposure, fact.relation, fact.object, "") for fact in facts], columns=["count", *SCOPES]
    ).astype({"count": float})
    counts = frame["count"]
    scopes = frame.groupby(["relation", "object"] if within == "object" else within)["count"]
    middle, total = scopes.rank() - 0.5, scopes.transform("count")
    lowest, highest = counts == scopes.transform("min"), counts == scopes.transform("max")
    strata = np.select(
        [counts.isna() | (lowest & highest), lowest, highest, 3 * middle < total, 3 * middle > 2 * total],
        [UNKNOWN, "rare", "common", "rare", "common"],
        "mid",
    )
    return [replace(fact, stratum=str(stratum)) for fact, stratum in zip(facts, strata, strict=True)]

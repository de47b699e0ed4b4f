"""Cutting facts into strata by their exposure: quantiles, thirds of the total mass, or fixed bins."""

from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.names import UNKNOWN, UNSEEN, ordered_strata, unpooled
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.factset import FactSet, columns_of

SCOPES = ("relation", "object", "global")
Bins: TypeAlias = str | int | Sequence[float]


def parse_bins(bins: Bins) -> str:
    """The bins in one spelling: "thirds", "mass", a number of quantiles, or edges with a comma after each."""
    text = str(bins).strip() if isinstance(bins, str | Integral | float | int) else ",".join(map(str, bins)) + ","
    if text in ("thirds", "mass"):
        return text
    if text.isdecimal() and 2 <= int(text) <= 100:
        return "thirds" if int(text) == 3 else str(int(text))
    try:
        edges = _edges(text) if "," in text else []
    except ValueError:
        edges = []
    if not edges or not all(low < high for low, high in pairwise([0, *edges, np.inf])):
        raise InputError(
            f"Cannot cut strata by {bins!r}. Give thirds, mass, a number of quantiles from 2 to 100, or rising edges "
            "above 0, such as 1,10,100."
        )
    return "".join(f"{edge:.15g}," for edge in edges)


def _edges(text: str) -> list[float]:
    return [float(edge) for edge in text.removesuffix(",").split(",")]


def scope_for(bins: str, asked: str | None, before: FactSet) -> str:
    """The scope asked for, or else the one `before` had. Fixed edges have no scope but the whole set."""
    if asked is not None:
        require_choice("scope for strata", asked, SCOPES)
    if "," not in bins:
        usual = "" if "," in before.bins else before.strata_within
        return asked or usual or "relation"
    if asked not in (None, "global"):
        raise InputError(f"Fixed bins are the same for all facts, so they cannot be cut within each {asked}.")
    return "global"


def cut_strata(facts: Sequence[Fact], within: str, bins: str = "thirds") -> list[Fact]:
    """Give each fact its stratum within its relation, its object or the whole set.

    Ties stay together. Facts with no count, or no different count to compare with, are unknown, and those that
    an exposure table calls unseen stay so.
    """
    frame = columns_of(facts, "exposure", "relation", "object").assign(**{"global": ""})
    unseen = np.array([fact.stratum == UNSEEN for fact in facts])
    strata = np.where(unseen, UNSEEN, UNKNOWN).astype(object)
    counted = frame[frame["exposure"].notna() & ~unseen]
    for _, scope in counted.groupby(["relation", "object"] if within == "object" else within)["exposure"]:
        strata[scope.index] = _cut(scope.to_numpy(), bins)
    return [changed(fact, stratum=str(stratum)) for fact, stratum in zip(facts, strata, strict=True)]


def strata_table(facts: FactSet) -> pd.DataFrame:
    """What each stratum is made of, since rarity is easily confounded with relation."""
    frame = columns_of(facts, "stratum", "relation", "exposure")
    frame["stratum"] = frame["stratum"].map(unpooled)
    table = frame.groupby(["stratum", "relation"])["exposure"].agg(
        n="size", lowest="min", median="median", highest="max"
    )
    return table.loc[ordered_strata(frame["stratum"])].reset_index()


def _cut(counts: Float[np.ndarray, "fact"], bins: str) -> np.ndarray:
    if "," in bins:
        edges = _edges(bins)
        names = [f"[{low:.15g}, {high:.15g})" for low, high in pairwise([0, *edges, np.inf])]
        return np.array(names)[np.searchsorted(edges, counts, side="right")]
    if counts.min() == counts.max():
        return np.full(len(counts), UNKNOWN)
    if bins == "mass":
        return by_mass(counts)
    names = ["rare", "mid", "common"] if bins == "thirds" else [f"q{n + 1}" for n in range(int(bins))]
    return np.array(names)[_quantiles(counts, len(names))]


def _quantiles(counts: Float[np.ndarray, "fact"], parts: int) -> np.ndarray:
    """A tie goes to the part that holds its middle, but the lowest count is always first and the highest last."""
    place = (pd.Series(counts).rank().to_numpy() - 0.5) * parts
    # A middle that falls on a border goes to the part nearer the centre.
    part = np.where(2 * place > parts * len(counts), np.ceil(place / len(counts)) - 1, place // len(counts))
    return np.select([counts == counts.min(), counts == counts.max()], [0, parts - 1], part).astype(int)


def by_mass(counts: Float[np.ndarray, "fact"]) -> np.ndarray:
    """The head is the fewest commonest facts that hold a third of the total, and the tail the fewest rarest."""
    values, index, ties = np.unique(counts, return_inverse=True, return_counts=True)
    mass = values * ties
    below, total = np.cumsum(mass) - mass, mass.sum()
    above = total - below - mass
    return np.select([values == 0, 3 * above < total, 3 * below < total], ["zero", "head", "tail"], "torso")[index]

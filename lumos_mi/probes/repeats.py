"""Rows that repeat one another. A probe that was trained on one would only be remembering the other."""

from itertools import accumulate

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from lumos_mi.core.folds import MOST_SPELLINGS, codes, linked, text_groups
from lumos_mi.facts.trials import FOLDS

_SKETCH_WIDTH = 16
# As shares of the distance between typical rows: what another batch's rounding does in full and in half precision.
_ROUNDING, _HALF_ROUNDING = 1e-3, 3e-2


def equal_rows(x: Float[np.ndarray, "row layer d_model"]) -> Int[np.ndarray, "row"]:
    """A number that rows share if they are equal but for rounding."""
    points, index = np.unique(_sketch(x), axis=0, return_inverse=True)
    typical = np.median(np.linalg.norm(points - points.mean(0), axis=1))
    tree = KDTree(points)
    same = _neighbourhoods(tree, _ROUNDING * typical, len(points))
    # Many rows this close are a tight class, and no copies.
    alike = _neighbourhoods(tree, _HALF_ROUNDING * typical, MOST_SPELLINGS)
    return linked(same, alike)[index.ravel()]


def _sketch(x: Float[np.ndarray, "row layer d_model"]) -> Float[np.ndarray, "row sketch"]:
    """A random projection, which keeps distances roughly and is narrow enough to search."""
    rng, sketch = np.random.default_rng(0), np.zeros((len(x), _SKETCH_WIDTH))
    for states in x.swapaxes(0, 1):
        centre = states.mean(0)
        # A feature that varies only by rounding must not be scaled up.
        scale = states.std(0) + 0.01 * np.abs(centre) + 1e-30
        sketch += (states - centre) / scale @ rng.standard_normal((len(scale), _SKETCH_WIDTH), dtype=np.float32)
    return sketch


def _neighbourhoods(tree: KDTree, radius: float, most: int) -> Int[np.ndarray, "point"]:
    """Each point's first neighbour. Neighbours' neighbours are not joined, or a smooth curve would be one group."""
    leaders = np.arange(tree.n)
    is_free = np.isfinite(tree.query(tree.data, [2], distance_upper_bound=radius)[0][:, 0])
    for point in np.flatnonzero(is_free):
        if is_free[point]:
            near = np.array(tree.query_ball_point(tree.data[point], radius))
            if len(near) <= most:
                leaders[near[is_free[near]]] = point
            is_free[near] = False
    return leaders


def with_equal_rows(
    groups: Int[np.ndarray, "row"], equal: Int[np.ndarray, "row"]
) -> tuple[Int[np.ndarray, "row"], Bool[np.ndarray, "row"]]:
    """Groups that are joined where they hold equal rows, and the rows that are still in several, so not to train on.

    Texts that open alike share their first states, which would chain them all into one group. Then only groups that
    are equal throughout are joined.
    """
    joined = linked(groups, equal)
    if np.bincount(joined).max() > max(np.bincount(groups).max(), len(groups) / FOLDS):
        joined = codes(pd.Series(equal).groupby(groups).agg(frozenset)[groups])
    return joined, pd.Series(joined).groupby(equal).transform("nunique").to_numpy() > 1


def token_groups(rows: pd.DataFrame) -> Int[np.ndarray, "row"]:
    """The groups of a store of raw texts: texts that are the same, or that are stored whole and mostly the same."""
    texts = rows["group"].to_numpy()
    same = text_groups(rows["text"].tolist())
    if len(set(texts)) == len(rows):
        return same
    tokens = rows.groupby("group")["token_id"]
    openings = pd.Series(codes(key for _, own in tokens for key in accumulate(own, lambda *both: hash(both))))
    is_late = 2 * (rows["position"] + 1) > tokens.transform("size")
    # An opening that many texts share is their template.
    is_rare = pd.Series(same).groupby(openings).transform("nunique") <= MOST_SPELLINGS
    return linked(same, openings.where(is_late & is_rare, -1 - np.arange(len(rows))))

"""Rows that repeat one another. A probe that was trained on one would only be remembering the other."""

from itertools import accumulate

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree
from sklearn.metrics import euclidean_distances

from lumos_mi.core.folds import MOST_SPELLINGS, codes, linked, text_groups
from lumos_mi.facts.trials import FOLDS
from lumos_mi.probes.tasks import FEWEST_PER_CLASS, Classification, Codes, Regression

_SKETCH_WIDTH, _WIDE_SKETCH = 16, 64
# As shares of the distance between typical rows: what another batch's rounding does in full and in half precision.
_ROUNDING, _HALF_ROUNDING = 1e-3, 3e-2
# How many times farther than its own rows all others are from a cluster: to show that there are copies, and to be one.
_CLEAR_GAP, _GAP = 3, 1.4
_SAMPLE, _FEWEST_COPIES = 200, 10


def equal_rows(x: Float[np.ndarray, "row layer d_model"]) -> Codes:
    """A number that rows share if they are equal but for rounding."""
    points, index = np.unique(_sketch(x, _SKETCH_WIDTH), axis=0, return_inverse=True)
    typical = np.median(np.linalg.norm(points - points.mean(0), axis=1))
    tree = KDTree(points)
    same = _neighbourhoods(tree, _ROUNDING * typical, len(points))
    # Many rows this close may be a tight class, which only their labels can tell.
    alike = _neighbourhoods(tree, _HALF_ROUNDING * typical, MOST_SPELLINGS)
    return linked(same, alike)[index.ravel()]


def _sketch(x: Float[np.ndarray, "row layer d_model"], width: int) -> Float[np.ndarray, "row sketch"]:
    """A random projection, which keeps distances roughly and is narrow enough to search."""
    rng, sketch = np.random.default_rng(0), np.zeros((len(x), width))
    for states in x.swapaxes(0, 1):
        centre = states.mean(0)
        # A feature that varies only by rounding must not be scaled up.
        scale = states.std(0) + 0.01 * np.abs(centre) + 1e-30
        sketch += (states - centre) / scale @ rng.standard_normal((len(scale), width), dtype=np.float32)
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


def with_equal_rows(groups: Codes, equal: Codes) -> tuple[Codes, Bool[np.ndarray, "row"]]:
    """Groups that are joined where they hold equal rows, and the rows that are still in several, so not to train on.

    Texts that open alike share their first states, which would chain them all into one group. Then only groups that
    are equal throughout are joined.
    """
    joined = linked(groups, equal)
    if _is_chained(joined, groups):
        joined = codes(pd.Series(equal).groupby(groups).agg(frozenset)[groups])
    return joined, pd.Series(joined).groupby(equal).transform("nunique").to_numpy() > 1


def _is_chained(joined: Codes, groups: Codes) -> bool:
    return bool(np.bincount(joined).max() > max(np.bincount(groups).max(), len(groups) / FOLDS))


def with_near_copies(groups: Codes, x: Float[np.ndarray, "row layer d_model"], task: Classification) -> Codes:
    """Groups that are joined where they share a cluster of rows that stands apart from all others.

    bfloat16 can move a copy a third of the way to other rows, so no radius finds copies. Comparing every pair is slow,
    and chance makes a few such clusters. So a sample must first show that they are common, and keep to one label.
    """
    points, labels, count = _sketch(x, _WIDE_SKETCH).astype(np.float32), task.right[0], len(x)
    points /= np.median(np.linalg.norm(points, axis=1)) + 1e-30
    # A cluster that holds much of the set, or of its class, is a class or a template, and no copy.
    most = np.full(count, count // _FEWEST_COPIES)
    if not isinstance(task, Regression):
        most = np.minimum(most, np.bincount(labels)[labels] // FEWEST_PER_CLASS)
    rows = np.random.default_rng(0).permutation(count)[:_SAMPLE]
    apart = euclidean_distances(points[rows], points)
    alike = (apart < np.where(labels == labels[rows, None], np.inf, apart).min(1, keepdims=True)).sum(1)
    near = _clusters(apart, np.minimum(most[rows], alike), _CLEAR_GAP)
    if (near & (groups != groups[rows, None])).any(1).sum() < _FEWEST_COPIES:
        return groups
    most, leaders = np.minimum(most, 2 * near.sum(1).max()), np.arange(count)
    for block in np.array_split(np.arange(count), -(-count // _SAMPLE)):
        if (rows := block[leaders[block] == block]).size:
            near = _clusters(euclidean_distances(points[rows], points), most[rows], _GAP)
            leaders = np.minimum(leaders, np.where(near, near.argmax(1)[:, None], count).min(0))
    joined = linked(groups, leaders, leaders[leaders])
    return groups if _is_chained(joined, groups) else joined


def _clusters(
    apart: Float[np.ndarray, "some row"], most: Int[np.ndarray, "some"], gap: float
) -> Bool[np.ndarray, "some row"]:
    """Around each of some rows, the largest cluster of at most so many rows that has this gap to all others."""
    rising = np.sort(apart, axis=1)[:, : most.max() + 1]
    inner, outer = rising[:, :-1], rising[:, 1:]
    is_edge = (outer > gap * (inner + 2 * _HALF_ROUNDING)) & (np.arange(inner.shape[1]) < most[:, None])
    return apart <= inner.max(1, initial=-1, where=is_edge, keepdims=True)


def token_groups(rows: pd.DataFrame) -> Codes:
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

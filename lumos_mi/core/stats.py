"""Accuracy with ties, and 95% intervals that resample clusters of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lumos_mi.core.names import by_stratum

RESAMPLES = 2000
_Z = 1.959964
_FEW = 10
_MOST_KEPT = 256

Weights = Float[np.ndarray, "resample row"]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    n: int

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


NO_ESTIMATE = Estimate(np.nan, np.nan, np.nan, 0)


def top_hits(
    scores: Float[np.ndarray, "*batch row option"], right: Int[np.ndarray, "row"] | int = 0
) -> Float[np.ndarray, "*batch row"]:
    """1 where the right option scores highest, shared equally in a tie, so that order never counts.

    NaN marks an option that is not on offer. A row whose right option is NaN gets NaN.
    """
    rows = np.arange(scores.shape[-2])
    best = scores == np.fmax.reduce(scores, axis=-1, keepdims=True)
    share = best[..., rows, right] / np.maximum(best.sum(-1), 1)
    return np.where(np.isnan(scores[..., rows, right]), np.nan, share)


def margins(scores: Float[np.ndarray, "*batch choice"]) -> Float[np.ndarray, "*batch choice"]:
    """Each choice's score less the best of the others': positive only for an outright winner."""
    second, first = np.split(np.sort(np.nan_to_num(scores, nan=-np.inf))[..., -2:], 2, axis=-1)
    rival = np.where(scores == first, second, first)
    return scores - np.where(np.isinf(rival), np.nan, rival)


def resample_means(
    values: Float[np.ndarray, "row column"], clusters: Int[np.ndarray, "row"], seed: int
) -> Float[np.ndarray, "resample column"]:
    """Column means under a cluster bootstrap. Columns share their resamples, so differences are paired."""
    _, index = np.unique(clusters, return_inverse=True)
    count = index.max() + 1
    sums = np.zeros((count, values.shape[1]))
    np.add.at(sums, index, values)
    sizes = np.bincount(index)
    return np.concatenate([weights @ sums / (weights @ sizes)[:, None] for weights in _resamples(count, seed)])


def _resamples(count: int, seed: int) -> Iterable[Float[np.ndarray, "resample cluster"]]:
    """How often each cluster is drawn, a hundred resamples at a time. A study asks for the same few again and again."""
    return _kept(count, seed) if count <= _MOST_KEPT else _drawn(count, seed)


@lru_cache(maxsize=8)
def _kept(count: int, seed: int) -> list[Float[np.ndarray, "resample cluster"]]:
    return list(_drawn(count, seed))


def _drawn(count: int, seed: int) -> Iterator[Float[np.ndarray, "resample cluster"]]:
    rng = np.random.default_rng(seed)
    for _ in range(RESAMPLES // 100):
        drawn = rng.integers(count, size=(100, count)) + count * np.arange(100)[:, None]
        yield np.bincount(drawn.ravel(), minlength=100 * count).reshape(100, count).astype(float)


def _unmet(value: float, bounds: tuple[float, float], count: int) -> tuple[float, float]:
    """Where `count` clusters all agree: room for the share of other clusters that Wilson's bound allows."""
    share = _Z**2 / (count + _Z**2)
    return value + share * (bounds[0] - value), value + share * (bounds[1] - value)


def bootstrap(
    statistics: Callable[[Weights], dict[str, Float[np.ndarray, "resample"]]],
    clusters: Int[np.ndarray, "row"],
    seed: int,
    *,
    bounds: tuple[float, float],
) -> dict[str, Estimate]:
    """Any statistics of weighted rows, each within `bounds`. Resamples in which one is undefined are left out."""
    distinct, index = np.unique(clusters, return_inverse=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        whole = statistics(np.ones((1, len(index))))
        drawn = [statistics(weights[:, index]) for weights in _resamples(len(distinct), seed)]
    found = dict.fromkeys(whole, Estimate(np.nan, np.nan, np.nan, len(distinct)))
    for name, (value,) in whole.items():
        if np.isfinite(value):
            low, high = np.nanquantile(np.concatenate([batch[name] for batch in drawn]), [0.025, 0.975])
            low, high = _unmet(value, bounds, len(distinct)) if high - low < 1e-12 else (low, high)
            found[name] = Estimate(float(value), float(min(low, value)), float(max(high, value)), len(distinct))
    return found


def means(
    values: Float[np.ndarray, "row column"],
    clusters: Int[np.ndarray, "row"],
    seed: int,
    *,
    bounds: tuple[float, float] | None = None,
) -> list[Estimate]:
    """Each column's mean over its rows that are not NaN, with a percentile interval.

    When every row agrees the bootstrap has no width, though the next row might differ. With `bounds`, the
    range of one value, such an interval allows for the share of other rows that Wilson's bound allows.
    """
    found = [NO_ESTIMATE] * values.shape[1]
    present = ~np.isnan(values)
    patterns: dict[bytes, list[int]] = {}
    for column in np.flatnonzero(present.any(0)).tolist():
        patterns.setdefault(present[:, column].tobytes(), []).append(column)
    # A sweep over neurons has tens of thousands of columns, whose resamples would fill the memory.
    for columns in (own[start : start + 1024] for own in patterns.values() for start in range(0, len(own), 1024)):
        rows = present[:, columns[0]]
        block = values[rows][:, columns].astype(float)
        count = len(np.unique(clusters[rows]))
        lows, highs = np.quantile(resample_means(block, clusters[rows], seed), [0.025, 0.975], axis=0)
        for column, value, low, high in zip(columns, block.mean(0), lows, highs, strict=True):
            if bounds is not None and high - low < 1e-12:
                low, high = _unmet(value, bounds, count)
            elif count < 2:
                low = high = np.nan
            found[column] = Estimate(float(value), float(min(low, value)), float(max(high, value)), len(block))
    return found


def rates(values: Float[np.ndarray, "row column"], clusters: Int[np.ndarray, "row"], seed: int) -> list[Estimate]:
    """`means` for values between 0 and 1. Near either end the bootstrap is too narrow, so Wilson's widens it."""
    found = means(values, clusters, seed, bounds=(0, 1))
    rows_each = len(clusters) / max(len(np.unique(clusters)), 1)
    for index, rate in enumerate(found):
        rarer = min(rate.value, 1 - rate.value)
        if rarer * rate.n < _FEW * rows_each:
            count = len(np.unique(clusters[~np.isnan(values[:, index])]))
            centre = (count * rate.value + _Z**2 / 2) / (count + _Z**2)
            reach = _Z * np.sqrt(count * max(rarer * (1 - rarer), 0) + _Z**2 / 4) / (count + _Z**2)
            found[index] = rate._replace(
                low=float(min(rate.low, max(centre - reach, 0))), high=float(max(rate.high, min(centre + reach, 1)))
            )
    return found


def ratio(
    top: Float[np.ndarray, "row"], bottom: Float[np.ndarray, "row"], clusters: Int[np.ndarray, "row"], seed: int
) -> Estimate:
    """One mean as a share of another. It has no value unless the second is reliably above zero."""
    tops, bottoms = resample_means(np.c_[top, bottom], clusters, seed).T
    if not np.quantile(bottoms, 0.025) > 0:
        return Estimate(np.nan, np.nan, np.nan, len(top))
    low, high = np.quantile(tops / np.maximum(bottoms, 1e-12), [0.025, 0.975])
    return Estimate(float(top.mean() / bottom.mean()), float(low), float(high), len(top))


def exact(values: Float[np.ndarray, "row"]) -> Estimate:
    """A mean that is known by construction, such as the chance level."""
    value = float(values.mean())
    return Estimate(value, value, value, len(values))


def wide(estimates: dict[str, Estimate]) -> dict[str, float]:
    """Named estimates as the columns of one row."""
    return {column: value for name, estimate in estimates.items() for column, value in estimate.columns(name).items()}


def rate_columns(values: Mapping[str, Any], clusters: Int[np.ndarray, "row"], seed: int) -> dict[str, float]:
    """The rate of each named column, as the columns of one row."""
    block = np.column_stack(list(values.values())).astype(float)
    return wide(dict(zip(values, rates(block, clusters, seed), strict=True)))


def share_table(
    rows: pd.DataFrame, column: str, kinds: Sequence[str], clusters: Int[np.ndarray, "row"], seed: int
) -> pd.DataFrame:
    """In each stratum, how many of the rows have each of `kinds` in a column, and what share of them that is."""
    table = []
    for stratum, chosen in by_stratum(rows["stratum"].to_numpy()).items():
        has = rows[column].to_numpy()[chosen, None] == np.array(kinds, dtype=object)
        for name, count, share in zip(kinds, has.sum(0), rates(has * 1.0, clusters[chosen], seed), strict=True):
            table.append({"stratum": stratum, column: name, "count": count} | share._asdict())
    return pd.DataFrame(table)

"""A read-out's held-out accuracy as tidy tables, overall and by stratum and relation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from lumos_mi.core.claims import beats
from lumos_mi.core.names import ALL, UNKNOWN, compared_strata, ordered_strata, unpooled
from lumos_mi.core.stats import Estimate, exact, means, rates, resample_means
from lumos_mi.probes.readout import Readout

Table = list[dict[str, Any]]
Onset = tuple[dict[str, Any], Int[np.ndarray, "resample"]]

# A smaller stratum gets no onset, rather than cutting the others down to its size.
_FEWEST_FOR_ONSET = 10


def _first_of_two(above: Bool[np.ndarray, "*batch layer"]) -> Int[np.ndarray, "*batch"]:
    """The index of the first of two consecutive layers that are above, or the number of layers for never."""
    count = above.shape[-1]
    starts = np.where(above[..., :-1] & above[..., 1:], np.arange(count - 1), count)
    return starts.min(-1, initial=count)


def onset(
    gain: Float[np.ndarray, "row layer"], clusters: Int[np.ndarray, "row"], layers: Sequence[int], seed: int
) -> tuple[dict[str, Any], Int[np.ndarray, "resample"]]:
    """The first of two consecutive layers whose simultaneous 95% band lies above zero.

    None means never. `half_peak` is the first layer to reach half the peak gain, where there is an onset.
    Each resample's onset comes too, with never counted as one layer past the last.
    """
    mean, resampled = gain.mean(0), resample_means(gain, clusters, seed)
    # Rows that all agree have no spread; one row's worth keeps a handful of them from proving anything.
    spread = np.maximum(resampled.std(0), 1 / len(np.unique(clusters)))
    reach = spread * max(np.quantile((np.abs(resampled - mean) / spread).max(1), 0.95), 1.96)
    index, indices = int(_first_of_two(mean > reach)), _first_of_two(resampled > reach)
    named = [*layers, None]
    found = {
        "onset": named[index],
        "low": named[min(index, int(np.quantile(indices, 0.025, method="lower")))],
        "high": named[max(index, int(np.quantile(indices, 0.975, method="higher")))],
        "never": float((indices == len(layers)).mean()),
        "half_peak": layers[int(np.argmax(mean >= mean.max() / 2))] if index < len(layers) else None,
        "n": len(gain),
    }
    return found, np.array([*layers, layers[-1] + 1])[indices]


def _slices(readout: Readout, rows: pd.DataFrame) -> Iterator[tuple[str, str, Int[np.ndarray, "n"]]]:
    tested = rows[readout.chosen >= 0]
    yield ALL, ALL, tested.index.to_numpy()
    if "stratum" in rows and set(rows["stratum"]) != {UNKNOWN}:
        for stratum in ordered_strata(tested["stratum"]):
            yield stratum, ALL, tested.index[tested["stratum"] == stratum].to_numpy()
    if "relation" in rows and rows["relation"].nunique() > 1:
        for relation, relation_rows in tested.groupby("relation", sort=False):
            yield ALL, unpooled(relation), relation_rows.index.to_numpy()


def tabulate(readout: Readout, rows: pd.DataFrame, seed: int) -> tuple[Table, Table, Table, Table]:
    """The curves, the nested estimates, the onsets, and the differences between the strata's onsets."""
    curves: Table = []
    summary: Table = []
    onsets: Table = []
    by_stratum: dict[str, Onset] = {}
    groups, layers = rows["group"].to_numpy(), readout.layers
    controls = {name: values for name, values in readout.controls.items() if name != "chance"}
    slices = list(_slices(readout, rows))
    sizes = [len(set(groups[members])) for stratum, _, members in slices if stratum not in (ALL, UNKNOWN)]
    equal_size = min((size for size in sizes if size >= _FEWEST_FOR_ONSET), default=0)
    strongest = _strongest(readout, slices[0][2])
    measure, estimate = ("r2", means) if readout.is_numeric else ("accuracy", rates)

    for stratum, relation, members in slices:
        key = {"probe": readout.probe, "position": readout.position, "stratum": stratum, "relation": relation}
        blocks = [readout.nested[:, None], readout.hits, *controls.values()]
        found = iter(estimate(np.hstack([block[members] for block in blocks]), groups[members], seed))
        (nested,), by_layer, *by_control = ([next(found) for _ in block.T] for block in blocks)
        chance = exact(readout.controls["chance"][members, 0]).value
        usual = layers[int(np.bincount(readout.chosen[members]).argmax())]
        is_sound = beats(readout.nested[members], _nested_controls(readout, members), groups[members], seed)
        summary.append(key | _columns(nested, measure) | {"chance": chance, "layer": usual, "beats_controls": is_sound})
        for index, layer in enumerate(layers):
            row = key | {"layer": layer} | _columns(by_layer[index], measure) | {"chance": chance}
            for name, estimates in zip(controls, by_control, strict=True):
                row |= estimates[index % len(estimates)].columns(name)
            curves.append(row)

        if stratum != ALL:
            distinct = np.unique(groups[members])
            if len(distinct) < max(equal_size, _FEWEST_FOR_ONSET):
                continue
            kept = np.random.default_rng(seed).permutation(distinct)[: equal_size or None]
            members = members[np.isin(groups[members], kept)]
        for against, control in (("chance", "chance"), ("strongest", strongest)):
            gain = readout.hits[members] - readout.controls[control][members]
            first, drawn = onset(gain, groups[members], layers, seed)
            claimed = is_sound and against == "strongest" and first["onset"] is not None
            onsets.append(key | {"against": against, "control": control} | first | {"claimed": claimed})
        if relation == ALL:
            by_stratum[stratum] = onsets[-1], drawn
    return curves, summary, onsets, list(_contrasts(by_stratum))


def _nested_controls(readout: Readout, rows: Int[np.ndarray, "n"]) -> Float[np.ndarray, "n control"]:
    """Each control's hits, at the probe's own layer where it has layers."""
    return np.stack(
        [control[rows, readout.chosen[rows] % control.shape[1]] for control in readout.controls.values()], axis=1
    )


def _contrasts(onsets: dict[str, Onset]) -> Iterator[dict[str, Any]]:
    """Each stratum's onset against the strongest control, less the least exposed stratum's."""
    names = compared_strata(onsets)
    for name in names[1:]:
        (upper, upper_drawn), (lower, lower_drawn) = onsets[name], onsets[names[0]]
        gaps = upper_drawn - lower_drawn
        low, high = np.quantile(gaps, 0.025, method="lower"), np.quantile(gaps, 0.975, method="higher")
        value = np.nan if None in (upper["onset"], lower["onset"]) else upper["onset"] - lower["onset"]
        claimed = bool((high < 0 and upper["claimed"]) or (low > 0 and lower["claimed"]))
        key = {"probe": upper["probe"], "position": upper["position"], "between": f"{name} - {names[0]}"}
        if upper["onset"] is not None or lower["onset"] is not None:
            bounds = {"low": float(np.fmin(low, value)), "high": float(np.fmax(high, value))}
            yield key | {"value": value} | bounds | {"n": upper["n"] + lower["n"], "claimed": claimed}


def _columns(found: Estimate, measure: str) -> dict[str, Any]:
    return {measure: found.value, "low": found.low, "high": found.high, "n": found.n}


def _strongest(readout: Readout, rows: Int[np.ndarray, "n"]) -> str:
    """One control for all strata, so that their onsets compare."""
    return max(readout.controls, key=lambda name: readout.controls[name][rows].mean())

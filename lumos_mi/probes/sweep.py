"""The result of a layer sweep: held-out accuracy as tidy tables, overall and by stratum and relation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from lumos_mi.core.arrays import labelled
from lumos_mi.core.claims import FEWEST_SUBJECTS, Claim, Claims
from lumos_mi.core.errors import InputError, require_choice, some
from lumos_mi.core.names import ALL, UNKNOWN, compared_strata, ordered_strata, unpooled
from lumos_mi.core.stats import Estimate, estimate, exact, means, rates, resample_means, top_hits
from lumos_mi.probes.depth import depth_rows
from lumos_mi.probes.fitted import Probe
from lumos_mi.probes.readout import Readout
from lumos_mi.probes.tasks import Ranking
from lumos_mi.views.curves import plot_curves
from lumos_mi.views.explorer.rows import probed_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, Size, display
from lumos_mi.views.panels import Names, drawn

if TYPE_CHECKING:
    import xarray as xr
Table = list[dict[str, Any]]
Onset = tuple[dict[str, Any], Int[np.ndarray, "resample"]]
_LAYER_COLUMNS = ("onset", "low", "high", "half_peak")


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


def tabulate(readout: Readout, rows: pd.DataFrame, claims: Claims) -> tuple[Table, Table, Table, Table, Table]:
    """The curves, the nested estimates, the onsets, the differences between the strata's onsets, and their depths."""
    curves: Table = []
    summary: Table = []
    onsets: Table = []
    by_stratum: dict[str, Onset] = {}
    groups, layers, seed = rows["group"].to_numpy(), readout.layers, claims.seed
    controls = {name: values for name, values in readout.controls.items() if name != "chance"}
    slices = list(_slices(readout, rows))
    sizes = [len(set(groups[members])) for stratum, _, members in slices if stratum not in (ALL, UNKNOWN)]
    # A smaller stratum gets no onset, rather than cutting the others down to its size.
    equal_size = min((size for size in sizes if size >= FEWEST_SUBJECTS), default=0)
    strongest = _strongest(readout, slices[0][2])
    measure, averaged = ("r2", means) if readout.is_numeric else ("accuracy", rates)

    for stratum, relation, members in slices:
        key = {"probe": readout.probe, "position": readout.position, "stratum": stratum, "relation": relation}
        blocks = [readout.nested[:, None], readout.hits, *controls.values()]
        found = iter(averaged(np.hstack([block[members] for block in blocks]), groups[members], seed))
        (nested,), by_layer, *by_control = ([next(found) for _ in block.T] for block in blocks)
        chance = exact(readout.controls["chance"][members, 0]).value
        usual = layers[int(np.bincount(readout.chosen[members]).argmax())]
        # Each control at the probe's own layer, where it has layers.
        rivals = {name: own[members, readout.chosen[members] % own.shape[1]] for name, own in readout.controls.items()}
        here = claims.at(**key)
        is_sound = here.beats("probe_beats_controls", readout.nested[members], rivals, groups[members], found=nested)
        summary.append(key | _columns(nested, measure) | {"chance": chance, "layer": usual, "beats_controls": is_sound})
        for index, layer in enumerate(layers):
            row = key | {"layer": layer} | _columns(by_layer[index], measure) | {"chance": chance}
            for name, estimates in zip(controls, by_control, strict=True):
                row |= estimates[index % len(estimates)].columns(name)
            curves.append(row)

        if stratum != ALL:
            distinct = np.unique(groups[members])
            if len(distinct) < max(equal_size, FEWEST_SUBJECTS):
                continue
            kept = np.random.default_rng(seed).permutation(distinct)[: equal_size or None]
            members = members[np.isin(groups[members], kept)]
        for against, control in (("chance", "chance"), ("strongest", strongest)):
            gain = readout.hits[members] - readout.controls[control][members]
            first, drawn = onset(gain, groups[members], layers, seed)
            needs = {"a probe that beats its controls": is_sound, "two layers above them": first["onset"] is not None}
            layer_found, count = estimate(first, "onset"), len(set(groups[members]))
            claimed = against == "strongest" and here.test("separable", layer_found, {}, n=count, needs=needs)
            onsets.append(key | {"against": against, "control": control} | first | {"claimed": claimed})
        if relation == ALL:
            by_stratum[stratum] = onsets[-1], drawn
    is_beaten = {row["stratum"]: row["beats_controls"] for row in summary if row["relation"] == ALL}
    depths = list(depth_rows(readout, rows, {name: is_beaten[name] for name in compared_strata(is_beaten)}, claims))
    return (
        curves,
        summary,
        onsets,
        list(_contrasts(by_stratum, layers[-1] + 1, {row["than"]: row for row in depths})),
        depths,
    )


def _contrasts(onsets: dict[str, Onset], never: int, depths: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each stratum's onset against the strongest control, less the least exposed stratum's.

    Fewer known facts give a later onset too, so a row is marked as claimed only where the depth is shown to differ.
    """
    names = compared_strata(onsets)
    for name in names[1:]:
        (upper, upper_drawn), (lower, lower_drawn) = onsets[name], onsets[names[0]]
        gaps, key = upper_drawn - lower_drawn, {"probe": upper["probe"], "position": upper["position"]}
        low, high = np.quantile(gaps, 0.025, method="lower"), np.quantile(gaps, 0.975, method="higher")
        later, earlier = (never if own["onset"] is None else own["onset"] for own in (lower, upper))
        if min(earlier, later) < never:
            value = earlier - later if max(earlier, later) < never else np.nan
            bounds = {"low": float(np.fmin(low, value)), "high": float(np.fmax(high, value))}
            row = key | {"between": f"{name} - {names[0]}", "value": value} | bounds
            yield row | {"n": upper["n"] + lower["n"], "claimed": name in depths and depths[name]["claimed"]}


def _columns(found: Estimate, measure: str) -> dict[str, Any]:
    return {measure: found.value, "low": found.low, "high": found.high, "n": found.n}


def _strongest(readout: Readout, rows: Int[np.ndarray, "n"]) -> str:
    """One control for all strata, so that their onsets compare."""
    return max(readout.controls, key=lambda name: readout.controls[name][rows].mean())


@dataclass(frozen=True, eq=False, repr=False)
class ProbeSweep:
    """Held-out accuracy by layer, with controls.

    Attributes:
        summary: The nested estimates, for which the layer too was chosen on inner folds. Quote these: the
            highest point of a curve was chosen on the rows that it is scored on.
        onsets: The first layer that is detectable at this sample size, against chance and against the strongest
            control; missing means never.
        depths: How much deeper, in layers, the least exposed stratum's facts lie than each other's.
        notes: What was left out, and why.
        contrasts: How much later, in layers, each stratum's onset is than the least exposed stratum's.
        claims: All that was tested, each with its controls and its verdict.
    """

    summary: pd.DataFrame
    onsets: pd.DataFrame
    notes: tuple[str, ...]
    _curves: pd.DataFrame
    _readouts: Sequence[Readout]
    _rows: pd.DataFrame
    _meta: dict[str, Any]
    contrasts: pd.DataFrame
    claims: Sequence[Claim]
    depths: pd.DataFrame
    _alterations: Sequence[str] = ()

    @classmethod
    def of(
        cls, readouts: Sequence[Readout], rows: pd.DataFrame, meta: dict[str, Any], notes: Sequence[str] = ()
    ) -> "ProbeSweep":
        claims = Claims(meta["seed"])
        tables = zip(*(tabulate(readout, rows, claims) for readout in readouts), strict=True)
        curves, summary, onsets, contrasts, depths = (pd.DataFrame([*chain(*table)]) for table in tables)
        onsets = onsets.astype(dict.fromkeys(_LAYER_COLUMNS, "Int64"))
        return cls(summary, onsets, tuple(notes), curves, readouts, rows, meta, contrasts, claims.tested, depths)

    @property
    def accuracy(self) -> float:
        """The nested estimate on all rows: of the answer probe at prompt_last, where there are several."""
        return self._nested("accuracy")

    @property
    def r2(self) -> float:
        """The same for a numeric label: the share of its variance that is explained."""
        return self._nested("r2")

    def _nested(self, measure: str) -> float:
        main, table = self._readout(None, None), self.summary
        if measure not in table:
            kind, other = ("a quantity", "r2") if main.is_numeric else ("classes", "accuracy")
            raise InputError(f"These labels were probed as {kind}, so the sweep has {other} and no {measure}.")
        return float(table[measure][(table["probe"] == main.probe) & (table["position"] == main.position)].iloc[0])

    def to_frame(self) -> pd.DataFrame:
        """One row per probe, position, stratum, relation and layer, with each control beside it."""
        return self._curves.copy()

    def to_xarray(self) -> "xr.Dataset":
        """`to_frame`, as arrays by probe, position, stratum, relation and layer."""
        return labelled(self._curves, ["probe", "position", "stratum", "relation", "layer"])

    def held_out(self, probe: str | None = None, position: str | None = None) -> pd.DataFrame:
        """A line for each tested row and each layer, from probes that never saw the row's group.

        `row` is its index in the store or the array. `correct` is 1 or 0, or a fraction in a tie. `score` is the
        right class's score, `margin` that less the best wrong one's, and `predicted` the class that scores highest.
        `nested` marks the layer that was chosen without the row. A numeric label has `label` and `predicted` instead.
        """
        readout, frames = self._readout(probe, position), []
        for part, scores in zip(readout.parts, readout.scores, strict=True):
            tested = part.task.splits.tested
            rows, scores, right = part.rows[tested], scores[tested], part.task.right[0, tested]
            frame = {"row": rows[:, None], "layer": np.array(readout.layers)}
            nested = {"nested": readout.chosen[rows, None] == np.arange(len(readout.layers))}
            if readout.is_numeric:
                frame |= {"label": np.take(part.task.choices, right)[:, None], "predicted": scores[..., 0]} | nested
            else:
                is_right = np.arange(scores.shape[-1]) == right[:, None, None]
                frame["correct"] = top_hits(scores.swapaxes(0, 1), right).T
                frame["score"] = np.where(is_right, scores, 0).sum(-1)
                frame |= {"margin": frame["score"] - np.nanmax(np.where(is_right, -np.inf, scores), -1)} | nested
                if not isinstance(part.task, Ranking):
                    frame["predicted"] = np.array(part.task.choices, dtype=object)[scores.argmax(-1)]
            frames.append(pd.DataFrame({key: np.broadcast_to(v, scores.shape[:2]).ravel() for key, v in frame.items()}))
        return pd.concat(frames).sort_values(["row", "layer"], ignore_index=True)

    def fit(
        self,
        layer: int | None = None,
        *,
        probe: str | None = None,
        position: str | None = None,
        relation: str | None = None,
    ) -> Probe:
        """A probe fitted on all training rows, by default at the layer that most folds chose."""
        readout = self._readout(probe, position)
        parts = {part.name: part for part in readout.parts}
        if relation is None and len(parts) > 1:
            raise InputError(f"Each relation has its own answer probe. Give relation=, one of {some(parts)}.")
        name = next(iter(parts)) if relation is None else relation
        require_choice("relation", name, parts)
        if layer is None:
            layer = readout.layers[int(np.bincount(readout.chosen[readout.chosen >= 0]).argmax())]
        require_choice("layer", layer, readout.layers)
        task, x, method = parts[name].task, readout.read(layer)[parts[name].rows], self._meta["method"]
        fits = task.fit(x, method, seed=self._meta["seed"])
        where = {"probe": readout.probe, "position": readout.position, "layer": layer, "relation": name}
        where |= {} if isinstance(method, str) else {"method": str(method), "width": x.shape[-1]}
        where |= {"numeric": True} if readout.is_numeric else {}
        return Probe(["value"] if readout.is_numeric else task.choices, self._meta | where, fits)

    def fit_all(self, probe: str | None = None, position: str | None = None) -> list[Probe]:
        """`fit`, for every relation that has its own probe."""
        parts = self._readout(probe, position).parts
        return [self.fit(probe=probe, position=position, relation=part.name) for part in parts]

    def _readout(self, probe: str | None, position: str | None) -> Readout:
        found = [r for r in self._readouts if probe in (None, r.probe) and position in (None, r.position)]
        if not found:
            held = [f"{readout.probe} at {readout.position}" for readout in self._readouts]
            raise InputError(f"This sweep has no probe={probe!r} at position={position!r}. It has {some(held)}.")
        return next((readout for readout in found if readout.position == "prompt_last"), found[0])

    def plot(
        self, relation: str = ALL, *, ax: Any = None, size: Size = None, panels: Names = None, strata: Names = None
    ) -> Figure:
        require_choice("relation", relation, self._curves["relation"].unique())
        return drawn(lambda: plot_curves(self._curves, relation), ax, size, panels=panels, strata=strata)

    def explore(self, probe: str | None = None, position: str | None = None) -> Explorer:
        """An interactive view, which leads from a point of the curve to the rows behind it."""
        readout = self._readout(probe, position)
        curves = self._curves[(self._curves["probe"] == readout.probe) & (self._curves["position"] == readout.position)]
        held = self.held_out(probe, position)
        rows = held[held["nested"]].merge(self._rows, "left", left_on="row", right_index=True, suffixes=("", "_given"))
        return probed_view(rows, curves, held).noting(self._alterations)

    def __repr__(self) -> str:
        return f"ProbeSweep\n{self.summary[self.summary['relation'] == ALL].round(3).to_string(index=False)}"

    def _repr_html_(self) -> str:
        return display(self.plot(), self.summary[self.summary["relation"] == ALL], self.notes)

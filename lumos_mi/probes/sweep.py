"""The result of a layer sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import Claim, Claims
from lumos_mi.core.errors import InputError, require_choice, some
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import top_hits
from lumos_mi.probes.fitted import Probe
from lumos_mi.probes.readout import Readout
from lumos_mi.probes.tables import tabulate
from lumos_mi.probes.tasks import Ranking
from lumos_mi.views.curves import plot_curves
from lumos_mi.views.explorer.rows import probed_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, display
from lumos_mi.views.placing import Size, drawn

_LAYER_COLUMNS = ("onset", "low", "high", "half_peak")


@dataclass(frozen=True, eq=False, repr=False)
class ProbeSweep:
    """Held-out accuracy by layer, with controls.

    Attributes:
        summary: The nested estimates, for which the layer too was chosen on inner folds. Quote these: the
            highest point of a curve was chosen on the rows that it is scored on.
        onsets: The onset layer against chance and against the strongest control; missing means never.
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

    @classmethod
    def of(
        cls, readouts: Sequence[Readout], rows: pd.DataFrame, meta: dict[str, Any], notes: Sequence[str] = ()
    ) -> "ProbeSweep":
        claims = Claims(meta["seed"])
        tables = zip(*(tabulate(readout, rows, claims) for readout in readouts), strict=True)
        curves, summary, onsets, contrasts = (pd.DataFrame([row for part in table for row in part]) for table in tables)
        onsets = onsets.astype(dict.fromkeys(_LAYER_COLUMNS, "Int64"))
        return cls(summary, onsets, tuple(notes), curves, readouts, rows, meta, contrasts, claims.tested)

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

    def plot(self, relation: str = ALL, *, ax: Any = None, size: Size = None) -> Figure:
        require_choice("relation", relation, self._curves["relation"].unique())
        return drawn(lambda: plot_curves(self._curves, relation), ax, size)

    def explore(self, probe: str | None = None, position: str | None = None) -> Explorer:
        """An interactive view, which leads from a point of the curve to the rows behind it."""
        readout = self._readout(probe, position)
        curves = self._curves[(self._curves["probe"] == readout.probe) & (self._curves["position"] == readout.position)]
        held = self.held_out(probe, position)
        rows = held[held["nested"]].merge(self._rows, "left", left_on="row", right_index=True, suffixes=("", "_given"))
        return probed_view(curves, rows, held)

    def __repr__(self) -> str:
        return f"ProbeSweep\n{self.summary[self.summary['relation'] == ALL].round(3).to_string(index=False)}"

    def _repr_html_(self) -> str:
        return display(self.plot(), self.summary[self.summary["relation"] == ALL], self.notes)

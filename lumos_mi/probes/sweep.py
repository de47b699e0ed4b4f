"""The result of a layer sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError, require_choice, some
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import top_hits
from lumos_mi.probes.fitted import Probe
from lumos_mi.probes.readout import Readout
from lumos_mi.probes.tables import tabulate
from lumos_mi.probes.tasks import Ranking
from lumos_mi.views.curves import plot_curves
from lumos_mi.views.figure import Figure, display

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
    """

    summary: pd.DataFrame
    onsets: pd.DataFrame
    notes: tuple[str, ...]
    _curves: pd.DataFrame
    _readouts: Sequence[Readout]
    _rows: pd.DataFrame
    _meta: dict[str, Any]
    contrasts: pd.DataFrame

    @classmethod
    def of(
        cls, readouts: Sequence[Readout], rows: pd.DataFrame, meta: dict[str, Any], notes: Sequence[str] = ()
    ) -> "ProbeSweep":
        tables = zip(*(tabulate(readout, rows, meta["seed"]) for readout in readouts), strict=True)
        curves, summary, onsets, contrasts = (pd.DataFrame([row for part in table for row in part]) for table in tables)
        onsets = onsets.astype(dict.fromkeys(_LAYER_COLUMNS, "Int64"))
        return cls(summary, onsets, tuple(notes), curves, readouts, rows, meta, contrasts)

    @property
    def accuracy(self) -> float:
        """The nested estimate on all rows: of the answer probe at prompt_last, where there are several."""
        main, table = self._readout(None, None), self.summary
        return float(table["accuracy"][(table["probe"] == main.probe) & (table["position"] == main.position)].iloc[0])

    def to_frame(self) -> pd.DataFrame:
        """One row per probe, position, stratum, relation and layer, with each control beside it."""
        return self._curves.copy()

    def held_out(self, probe: str | None = None, position: str | None = None) -> pd.DataFrame:
        """Each tested row's result at each layer. `margin` is the right score less the best wrong one."""
        readout, frames = self._readout(probe, position), []
        for part, scores in zip(readout.parts, readout.scores, strict=True):
            tested = part.task.splits.tested
            rows, scores, right = part.rows[tested], scores[tested], part.task.right[0, tested]
            is_right = np.arange(scores.shape[-1]) == right[:, None, None]
            right_score = np.where(is_right, scores, 0).sum(-1)
            frame = {
                "row": rows[:, None],
                "layer": np.array(readout.layers),
                "correct": top_hits(scores.swapaxes(0, 1), right).T,
                "score": right_score,
                "margin": right_score - np.nanmax(np.where(is_right, -np.inf, scores), -1),
                "nested": readout.chosen[rows, None] == np.arange(len(readout.layers)),
            }
            if not isinstance(part.task, Ranking):
                frame["predicted"] = np.array(part.task.choices, dtype=object)[scores.argmax(-1)]
            frames.append(
                pd.DataFrame({key: np.broadcast_to(v, right_score.shape).ravel() for key, v in frame.items()})
            )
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
        task = parts[name].task
        fits = task.fit(readout.read(layer)[parts[name].rows], self._meta["method"], seed=self._meta["seed"])
        where = {"probe": readout.probe, "position": readout.position, "layer": layer, "relation": name}
        return Probe(task.choices, self._meta | where, fits)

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

    def plot(self, relation: str = ALL) -> Figure:
        require_choice("relation", relation, self._curves["relation"].unique())
        return plot_curves(self._curves, relation)

    def __repr__(self) -> str:
        return f"ProbeSweep\n{self.summary[self.summary['relation'] == ALL].round(3).to_string(index=False)}"

    def _repr_html_(self) -> str:
        return display(self.plot(), self.summary[self.summary["relation"] == ALL], self.notes)

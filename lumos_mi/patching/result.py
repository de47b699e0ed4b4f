"""The result of a patching sweep: every example's values, and the means and intervals that follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.arrays import labelled
from lumos_mi.core.errors import require_choice, warn
from lumos_mi.core.stats import means
from lumos_mi.patching.pairs import pair_groups
from lumos_mi.prompts.rows import Row
from lumos_mi.views.explorer.patching import patching_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, Size, display
from lumos_mi.views.heatmap import plot_patching
from lumos_mi.views.panels import drawn

if TYPE_CHECKING:
    import xarray as xr


def _mean(values: Float[np.ndarray, "example layer column"]) -> Float[np.ndarray, "layer column"]:
    count = (~np.isnan(values)).sum(0)
    return np.where(count > 0, np.nansum(values, 0) / np.maximum(count, 1), np.nan)


@dataclass(frozen=True, eq=False, repr=False)
class Patching:
    """Scores after each patch. NaN marks a token with no counterpart, or a role that a prompt lacks.

    Attributes:
        examples: The score for each pair, averaged over noise draws and over the tokens of a role.
        columns: Tokens of the patched prompt, token roles, spans, heads or neurons; `axis` says which.
        pairs: Each pair, its `clean` and `corrupt` scores, and whether they are `flagged` as too alike.
        confirmed: For attribution patching, the cells that were also patched for real.
        first_prompt: The first clean prompt, which a report shows.
        notes: The edits that were active, in words.
    """

    examples: Float[np.ndarray, "example layer column"]
    layers: Sequence[int]
    columns: Sequence[str]
    axis: str
    pairs: pd.DataFrame
    settings: dict[str, Any]
    confirmed: pd.DataFrame = field(default_factory=pd.DataFrame)
    first_prompt: Row | None = None
    notes: Sequence[str] = ()

    def _shown(self, values: Float[np.ndarray, "layer column"]) -> Float[np.ndarray, "layer column"]:
        return values

    @property
    def values(self) -> Float[np.ndarray, "layer column"]:
        """The score after each patch: log P(answer) - log P(foil), unless the metric is another."""
        return self._shown(_mean(self.examples))

    @property
    def effects(self) -> Float[np.ndarray, "layer column"]:
        """The score that a restoring patch gains, or that a corrupting patch or a knockout loses."""
        return self._shown(_mean(self._measures()["effect"]))

    @property
    def normalized(self) -> Float[np.ndarray, "layer column"]:
        """Each effect as a share of its pair's clean less corrupt score, over the pairs that are not flagged."""
        return self._shown(_mean(self._measures()["normalized"]))

    @property
    def clean(self) -> float:
        return float(self.pairs["clean"].mean())

    @property
    def corrupt(self) -> float:
        return float(self.pairs["corrupt"].mean())

    @property
    def agreement(self) -> pd.DataFrame:
        """How attribution's effects agree with real ones: in its top cells, in random others, and in both."""
        rows = []
        for name, cells in [*self.confirmed.groupby("chosen"), ("all", self.confirmed)] if len(self.confirmed) else ():
            estimated, real = cells["estimated"], cells["real"]
            varies = min(estimated.nunique(), real.nunique()) > 1
            rows.append(
                {"cells": name, "n": len(cells)}
                | {kind: estimated.corr(real, method=kind) if varies else np.nan for kind in ("pearson", "spearman")}
                | {"same_sign": (np.sign(estimated) == np.sign(real)).mean()}
                | {"relative_error": (estimated - real).abs().sum() / max(real.abs().sum(), 1e-30)}
            )
        return pd.DataFrame(rows)

    def _measures(self) -> dict[str, Float[np.ndarray, "example layer column"]]:
        clean, corrupt, flagged = (self.pairs[c].to_numpy()[:, None, None] for c in ("clean", "corrupt", "flagged"))
        effect = self.examples - corrupt if self.settings["direction"] == "restore" else clean - self.examples
        normalized = effect / np.where(flagged, np.nan, clean - corrupt)
        return {"score": self.examples, "effect": effect, "normalized": normalized}

    def to_frame(self, *, per_example: bool = False) -> pd.DataFrame:
        """A row per layer and column, with 95% intervals that resample subjects or prompts; or one per pair too."""
        measures = {name: values.reshape(len(values), -1) for name, values in self._measures().items()}
        names = self.columns if self.axis in ("role", "span", "sender") else range(len(self.columns))
        columns: list[dict[str, Any]] = [{self.axis: name} for name in self.settings.get("neurons") or names]
        if self.axis == "position":
            columns = [column | {"token": name} for column, name in zip(columns, self.columns, strict=True)]
        cells = pd.DataFrame([{"layer": layer} | column for layer in self.layers for column in columns])
        if per_example:
            frame = pd.concat([cells] * len(self.pairs), keys=range(len(self.pairs)), names=["pair"]).reset_index(0)
            frame = frame.assign(**{name: values.ravel() for name, values in measures.items()})
            return frame.dropna(subset="score").reset_index(drop=True)
        clusters = pair_groups(self.pairs)
        for name, values in measures.items():
            found = pd.DataFrame(means(values, clusters, self.settings["seed"]))
            cells[[name, f"{name}_low", f"{name}_high", f"{name}_n"]] = found
        cells = cells.rename(columns={"score_n": "n"}).drop(columns="effect_n")
        return cells.assign(site=self.settings["site"], direction=self.settings["direction"])

    def to_xarray(self, *, per_example: bool = False) -> "xr.Dataset":
        """`to_frame`, as arrays by layer and column; or by pair too."""
        return labelled(self.to_frame(per_example=per_example), [*["pair"] * per_example, "layer", self.axis])

    def plot(self, measure: str | None = None, *, ax: Any = None, size: Size = None) -> Figure:
        """A heat map of "normalized" (the default, where there is one), "effect" or "score"."""
        if measure is not None:
            require_choice("measure", measure, ("normalized", "effect", "score"))
        return drawn(lambda: plot_patching(self.to_frame(), measure), ax, size)

    def explore(self) -> Explorer:
        """An interactive view, which leads from each cell to its pairs."""
        return patching_view(self.to_frame(), self.to_frame(per_example=True), self.pairs).noting(self.notes)

    def __repr__(self) -> str:
        flagged = int(self.pairs["flagged"].sum())
        return (
            f"Patching({self.settings['direction']} {self.settings['site']}: {len(self.layers)} layers by "
            f"{len(self.columns)} {self.axis}s; {len(self.pairs)} pairs, {flagged} flagged; "
            f"clean {self.clean:.3g}, corrupt {self.corrupt:.3g})"
        )

    def _repr_html_(self) -> str:
        return display(self.plot(), self.agreement if len(self.confirmed) else None, [repr(self), *self.notes])


def warn_of_weak_pairs(result: Patching) -> None:
    if result.pairs["flagged"].all():
        warn(
            f"The clean and corrupt scores barely differ ({result.clean:.3g} and {result.corrupt:.3g}), so no "
            "effect is normalised. Choose prompts that the model tells apart, or lower min_gap."
        )
    elif result.clean < result.corrupt and result.settings["metric"] in ("logprob", "probability"):
        warn(
            f"The corrupt run scores higher than the clean one ({result.corrupt:.3g} against {result.clean:.3g}), "
            "so there is no margin to restore. Check that the answer is the clean prompt's and the model knows it."
        )

"""The one rule for when a result may be stated as a finding.

A claim must beat every one of its controls, on at least ten subjects. A report makes dozens of comparisons, so a 95%
interval would pass one of them by luck in many runs. Each lead over a control must therefore stay above zero even when
its interval is stretched by half, which is about three standard errors. `make calibrate` measures how often that errs.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import NormalDist
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import stdtrit

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import Estimate, means, rates

FEWEST_SUBJECTS = 10
_STRETCH, _ROUNDING = 1.5, 1e-12
_COLUMNS = "name stratum value low high control n claimed against lead lead_low lead_high verdict n_needed controls"
_DRAWN = re.compile(r"control \d+")
_POWER = 0.8

Side = Literal["above", "below", "either"]


def subjects_in(values: Any, groups: Int[np.ndarray, "row"]) -> int:
    """How many subjects the rows that are not NaN are about."""
    return len(np.unique(np.asarray(groups)[pd.notna(np.asarray(values))]))


def _side_by_side(values: Any, controls: Any, groups: Any) -> Float[np.ndarray, "row column"]:
    """The values, and then each control. A control may be one number for all rows."""
    if not isinstance(controls, Mapping) or not controls:
        raise InputError('controls must name at least one control, as in {"shuffled": its_scores}.')
    columns = []
    for name, given in (("values", values), *((f"The control {key!r}", own) for key, own in controls.items())):
        try:
            columns.append(np.broadcast_to(np.asarray(given, float), np.shape(groups)))
        except (TypeError, ValueError):
            raise InputError(f"{name} must have a number for each of the {np.size(groups)} rows of groups.") from None
        if np.isinf(columns[-1]).any():
            raise InputError(f"{name} holds infinity, which has no mean. Use NaN for a row that has no score.")
    return np.column_stack(columns)


def _stands_out(leads: Float[np.ndarray, "control"]) -> bool:
    """Whether it would lead 97.5% of further random controls. Leading five of them happens by luck one time in six."""
    if (count := len(leads)) < 2:
        return False
    return bool(leads.mean() > stdtrit(count - 1, 0.975) * leads.std(ddof=1) * np.sqrt(1 + 1 / count))


@dataclass(frozen=True)
class Claim:
    """An estimate with its controls and its verdict. `str` gives a sentence, and `format` takes "share" or "points".

    Attributes:
        value, low, high: The estimate, and its 95% interval over subjects.
        n: The number of subjects.
        controls: What each control scored.
        leads: How far the estimate is beyond each control, on the side that is claimed.
        where: What it applies to, such as the stratum, the layer or the edit that was chosen.
        needs: Other things that must hold, by name.
        among: Of how many alike it was picked. A pick among many needs a wider margin.
    """

    name: str
    value: float
    low: float
    high: float
    n: int
    controls: Mapping[str, float] = field(default_factory=dict)
    leads: Mapping[str, Estimate] = field(default_factory=dict, repr=False)
    where: Mapping[str, Any] = field(default_factory=dict)
    needs: Mapping[str, Any] = field(default_factory=dict)
    among: int = 1

    @classmethod
    def of(cls, name: str, found: Estimate, controls: Mapping[str, float], side: Side = "above", **more: Any) -> Self:
        """An estimate against fixed bars, such as zero or chance. `found.n` must count subjects, unless `n` does."""
        require_choice("side", side, get_args(Side))
        bars = {control: float(bar) for control, bar in controls.items()}
        is_below = side == "below" or (side == "either" and found.value < min(bars.values()))
        leads = {control: found.less(bar).times(-1 if is_below else 1) for control, bar in bars.items()}
        return cls(name, found.value, found.low, found.high, int(more.pop("n", found.n)), bars, leads, **more)

    @classmethod
    def paired(
        cls,
        name: str,
        values: Float[np.ndarray, "row"],
        controls: Mapping[str, Any],
        groups: Any,
        seed: int = 0,
        side: Literal["above", "below"] = "above",
        bounds: tuple[float, float] | None = None,
        **more: Any,
    ) -> Self:
        """A mean over rows against controls on the same rows. A group is one subject. `found` is the mean, if known.

        `bounds` is the range of one value, such as (0, 1) for shares. Zeros and ones need none. Controls named
        "control 1", "control 2" and so on are random draws, and the mean must also stand out from their spread.
        """
        require_choice("side", side, ("above", "below"))
        scores, groups = _side_by_side(values, controls, groups), np.unique(np.asarray(groups), return_inverse=True)[1]
        own, rivals = scores[:, :1], np.where(np.isnan(scores[:, :1]), np.nan, scores[:, 1:])
        bounds = bounds or ((0, 1) if np.isin(scores[~np.isnan(scores)], (0, 1)).all() else None)
        mean = rates if bounds == (0, 1) else partial(means, bounds=bounds)
        found, sign = more.pop("found", None) or mean(own, groups, seed)[0], -1 if side == "below" else 1
        spread = bounds and (bounds[0] - bounds[1], bounds[1] - bounds[0])
        leads = dict(zip(controls, means(sign * (own - rivals), groups, seed, bounds=spread), strict=True))
        table = pd.DataFrame(rivals, columns=list(controls))
        sparse = (control for control in controls if subjects_in(table[control], groups) < FEWEST_SUBJECTS)
        needs = {f"more subjects for {control}": False for control in sparse} | dict(more.pop("needs", {}))
        if drawn := [lead.value for control, lead in leads.items() if _DRAWN.fullmatch(str(control))]:
            needs["a lead over the spread of two or more random controls"] = _stands_out(np.array(drawn))
        count = subjects_in(own[:, 0], groups)
        return cls(name, found.value, found.low, found.high, count, table.mean().to_dict(), leads, needs=needs, **more)

    @property
    def _stretch(self) -> float:
        return max(_STRETCH, NormalDist().inv_cdf(0.005 / self.among) / NormalDist().inv_cdf(0.025))

    def _objections(self) -> Iterator[str]:
        if self.n < FEWEST_SUBJECTS:
            yield "too few subjects"
        if not (self.leads or self.needs):
            yield "needs a control"
        for control, lead in sorted(self.leads.items(), key=lambda pair: pair[1].value):
            if not lead.value - self._stretch * (lead.value - lead.low) > _ROUNDING:
                yield f"not shown to beat {control}"
        yield from (f"needs {premise}" for premise, holds in self.needs.items() if not holds)

    @property
    def verdict(self) -> str:
        """The word "claimed", or the first reason why it is not."""
        return next(self._objections(), "claimed")

    @property
    def claimed(self) -> bool:
        return self.verdict == "claimed"

    def __bool__(self) -> bool:
        return self.claimed

    @property
    def n_needed(self) -> float:
        """How many subjects would earn the claim in 80% of runs, if its leads are real.

        It is NaN unless a lack of power is all that stands in the way, and a hundred times as many would do.
        """
        leads = self.leads.values()
        if self.claimed or not (leads and all(self.needs.values()) and all(own.low < own.value > 0 for own in leads)):
            return np.nan
        reach = self._stretch + NormalDist().inv_cdf(_POWER) / NormalDist().inv_cdf(0.975)
        shortfall = max(reach * (lead.value - lead.low) / lead.value for lead in leads)
        return max(FEWEST_SUBJECTS, math.ceil(self.n * shortfall**2)) if shortfall <= 10 else np.nan

    @property
    def against(self) -> str:
        """The name of the strongest control."""
        return min(self.leads, key=lambda control: self.leads[control].value, default="")

    @property
    def control(self) -> float:
        """What the strongest control scored."""
        return self.controls.get(self.against, np.nan)

    def _controls_in_words(self) -> str:
        drawn = {name: score for name, score in self.controls.items() if _DRAWN.fullmatch(str(name))}
        named = [f"{name}: {score:.3g}" for name, score in self.controls.items() if name not in drawn]
        if drawn:
            named.append(f"{len(drawn)} random: {min(drawn.values()):.3g} to {max(drawn.values()):.3g}")
        return "; ".join(named)

    def __format__(self, kind: str) -> str:
        return format(Estimate(self.value, self.low, self.high, self.n), kind) if kind else str(self)

    def __str__(self) -> str:
        rival = f", against {self.control:.3g} for {self.against}" if self.leads else ""
        return f"{self.name}: {self:cell} on {self.n:,} subjects{rival} ({self.verdict})."

    def to_latex(self) -> str:
        return f"${self:cell}$"

    def to_row(self) -> dict[str, Any]:
        """Its row of the table `claims`."""
        lead = self.leads[self.against].columns("lead") if self.leads else {}
        own = {name: getattr(self, name) for name in _COLUMNS.split() if hasattr(self, name)}
        return {"stratum": ALL} | dict(self.where) | own | lead | {"controls": self._controls_in_words()}


class Claims:
    """All that a run has tested, claimed or not. Each test gives its verdict back."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.tested: list[Claim] = []
        self._where: dict[str, Any] = {}

    def at(self, **where: Any) -> "Claims":
        """The same list, for claims about one stratum, layer or mode."""
        view = Claims(self.seed)
        view.tested, view._where = self.tested, self._where | where
        return view

    def add(self, claim: Claim) -> bool:
        self.tested.append(replace(claim, where=self._where | dict(claim.where)))
        return claim.claimed

    def test(self, name: str, found: Estimate, controls: Mapping[str, float] | None = None, **more: Any) -> bool:
        """As `Claim.of`. The control is zero by default."""
        return self.add(Claim.of(name, found, {"zero": 0} if controls is None else controls, **more))

    def beats(self, name: str, values: Any, controls: Any, groups: Int[np.ndarray, "row"], **more: Any) -> bool:
        """As `Claim.paired`. The controls may be a table's columns, and one that no row has does not apply."""
        rivals = {control: own for control, own in controls.items() if pd.notna(np.array(values) * np.array(own)).any()}
        rivals = rivals or dict(controls.items())
        are_shares = not (np.abs(_side_by_side(values, rivals, groups) - 0.5) > 0.5).any()
        bounds = (0, 1) if are_shares else None
        return self.add(Claim.paired(name, values, rivals, groups, self.seed, bounds=bounds, **more))

    def to_frame(self) -> pd.DataFrame:
        table = pd.DataFrame([claim.to_row() for claim in self.tested])
        return table.reindex(columns=list(dict.fromkeys([*_COLUMNS.split(), *table]))).astype({"claimed": bool})

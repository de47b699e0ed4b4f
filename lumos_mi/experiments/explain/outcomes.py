"""What the interventions did to held-out facts: by diagnosis, as verdicts, and as repairs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from lumos_mi.core.names import ALL, DIAGNOSES, EXPRESSED
from lumos_mi.core.stats import NO_ESTIMATE, Estimate, means, rates, ratio, wide
from lumos_mi.experiments.explain.search import Tuned

Outcome = Float[np.ndarray, "item"]

# With fewer facts than this, a diagnosis is neither borne out nor refuted.
FEWEST_FOR_VERDICT = 10


@dataclass(frozen=True, eq=False)
class Trial:
    """One tuned intervention on the scored facts: whether each is said after it, and after each control."""

    tuned: Tuned
    after: Outcome
    controls: Float[np.ndarray, "control item"]


def _gain(before: Outcome, after: Outcome, groups: Int[np.ndarray, "item"], seed: int) -> Estimate:
    return means((after - before)[:, None], groups, seed, bounds=(-1, 1))[0]


def intervention_rows(
    trial: Trial, before: Outcome, diagnoses: np.ndarray, groups: Int[np.ndarray, "item"], seed: int
) -> Iterator[dict[str, Any]]:
    """`control_high` is the best of the controls on the same facts."""
    tuned = trial.tuned
    for diagnosis in (*DIAGNOSES, EXPRESSED, ALL):
        if not (chosen := (diagnoses == diagnosis) | (diagnosis == ALL)).any():
            continue
        (after,), controls = rates(trial.after[chosen, None], groups[chosen], seed), trial.controls[:, chosen].mean(1)
        yield (
            {"diagnosis": diagnosis, "intervention": tuned.intervention.name, "before": before[chosen].mean()}
            | after.columns("after")
            | _gain(before[chosen], trial.after[chosen], groups[chosen], seed).columns("gain")
            | {"control_mean": controls.mean(), "control_high": controls.max(), "n": after.n}
            | {"oracle": tuned.intervention.oracle, "layer": tuned.layer, "strength": tuned.strength}
        )


def verdict_row(
    trial: Trial, before: Outcome, diagnoses: np.ndarray, groups: Int[np.ndarray, "item"], seed: int, *, knows: bool
) -> dict[str, Any]:
    """A diagnosis is borne out if its intervention beats every control, and helps it more than other diagnoses.

    None is unless the model `knows` more of these facts than guessing gives.
    """
    intervention = trial.tuned.intervention
    targeted = diagnoses == intervention.treats
    others = ~targeted & (diagnoses != EXPRESSED)
    row = {"diagnosis": intervention.treats, "intervention": intervention.name, "oracle": intervention.oracle}
    row |= {"n": targeted.sum(), "n_others": others.sum()}
    if not targeted.any() or not others.any():
        return row | {"verdict": "too few facts"}
    gain, gain_others = (_gain(before[mask], trial.after[mask], groups[mask], seed) for mask in (targeted, others))
    # The two sets of facts are independent, so their intervals combine as in Newcombe's method.
    value = gain.value - gain_others.value
    low = value - np.hypot(gain.value - gain.low, gain_others.high - gain_others.value)
    high = value + np.hypot(gain.high - gain.value, gain_others.value - gain_others.low)
    beats_controls = trial.after[targeted].mean() > trial.controls[:, targeted].mean(1).max()
    verdict = "borne out" if knows and low > 0 and gain.low > 0 and beats_controls else "not borne out"
    row |= wide({"gain": gain, "gain_others": gain_others, "difference": Estimate(value, low, high, 0)})
    enough = min(targeted.sum(), others.sum()) >= FEWEST_FOR_VERDICT
    return row | {"beats_controls": beats_controls, "verdict": verdict if enough else "too few facts"}


@dataclass(frozen=True, eq=False)
class Baseline:
    """The held-out facts before any repair. Picks and the probe are over the full answer set, or NaN."""

    says: Outcome
    picks: Outcome
    probe: Outcome
    groups: Int[np.ndarray, "item"]


def repair_row(
    base: Baseline, says: Outcome, picks: Outcome | None, mask: Bool[np.ndarray, "item"], seed: int
) -> dict[str, Any]:
    """Its gain, its harm to facts that were right, and the share that it closes of each gap that there was."""

    def closed(gain: Outcome, gap: Outcome) -> Estimate:
        rows = mask & ~np.isnan(gain + gap)
        return ratio(gain[rows], gap[rows], base.groups[rows], seed) if rows.any() else NO_ESTIMATE

    picks = np.full(len(says), np.nan) if picks is None else np.where(np.isnan(base.picks), np.nan, picks)
    measures = {"before": base.says, "after": says, "harm": np.where(base.says == 1, 1 - says, np.nan)}
    measures |= {"picks_before": base.picks, "picks_after": picks, "probe": base.probe}
    found = dict(zip(measures, rates(np.stack(list(measures.values()), 1)[mask], base.groups[mask], seed), strict=True))
    found["gain"] = _gain(base.says[mask], says[mask], base.groups[mask], seed)
    found["surfacing_closed"] = closed(says - base.says, base.picks - base.says)
    found["retrieval_closed"] = closed(picks - base.picks, base.probe - base.picks)
    return wide(found) | {"n": int(mask.sum()), "n_right_before": found["harm"].n}


def outcome_table(
    trials: list[Trial], items: Int[np.ndarray, "item"], before: Outcome, diagnoses: np.ndarray
) -> pd.DataFrame:
    columns = {trial.tuned.intervention.name: trial.after for trial in trials}
    return pd.DataFrame({"row": items, "diagnosis": diagnoses, "before": before} | columns)

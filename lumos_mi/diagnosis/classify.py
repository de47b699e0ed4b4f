"""From evidence to a diagnosis, with thresholds that a wrong option seldom passes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from lumos_mi.core.folds import codes
from lumos_mi.core.names import ALL, DIAGNOSES, EXPRESSED, UNKNOWN, ordered_strata
from lumos_mi.core.stats import rates
from lumos_mi.diagnosis.evidence import Leads
from lumos_mi.facts.trials import Trials

FALSE_RATE = 0.05


def middle_layers(count: int) -> slice:
    """The lens is unreadable in the first quarter, and the last layer is the output itself."""
    return slice(count // 4, max(count - 1, count // 4 + 1))


def thresholds(
    leads: Float[np.ndarray, "row option"], folds: Int[np.ndarray, "row"], fitting: Bool[np.ndarray, "row"]
) -> Float[np.ndarray, "row"]:
    """For each row, the lead that at most 5% of the other folds' wrong options exceed; at least zero."""
    found = np.zeros(len(leads))
    for fold in np.unique(folds):
        wrong = leads[fitting & (folds != fold), 1:]
        if (wrong := wrong[~np.isnan(wrong)]).size:
            found[folds == fold] = max(0, np.quantile(wrong, 1 - FALSE_RATE, method="higher"))
    return found


def answer_thresholds(trials: Trials, leads: Float[np.ndarray, "row candidate"]) -> Float[np.ndarray, "row option"]:
    """For each option, the lead that its own answer exceeds for at most 5% of other folds' subjects that lack it.

    Middle layers have favourites: under pythia-160m's lens, one country leads whatever the city. That is
    under 5% of wrong options, so a pooled threshold would call all of that country's facts overwritten.
    """
    keys = codes(trials.frame["relation"])[:, None] * len(trials.names) + trials.candidates
    folds, found = trials.rows["fold"].to_numpy(), np.zeros((len(leads), trials.n_options))
    for fold in np.unique(folds):
        wrong = pd.Series(leads[folds != fold, 1:].ravel(), keys[folds != fold, 1:].ravel()).dropna()
        bars = wrong.groupby(level=0).quantile(1 - FALSE_RATE, interpolation="higher")
        own = keys[folds == fold, : trials.n_options]
        found[folds == fold] = bars.reindex(own.ravel(), fill_value=0).to_numpy().reshape(own.shape)
    return found


def diagnose(
    trials: Trials, leads: Leads, says: Float[np.ndarray, "row"], said: Sequence[str], seed: int
) -> dict[str, pd.DataFrame]:
    """The tables `per_diagnosis` (a row for each fact that has a prompt), `trajectories`, `diagnoses`, `evidence`."""
    layers = leads.lens.shape[1]
    lens = np.fmax.reduce(leads.lens[:, middle_layers(layers)], axis=1)
    evidence = {
        "output": leads.output,
        "corrected": leads.corrected,
        "lens": lens[:, : trials.n_options],
        "subject_probe": leads.subject.nested,
        "last_probe": leads.last.nested,
    }
    evidence = {name: np.where(trials.is_option[:, : trials.n_options], own, np.nan) for name, own in evidence.items()}
    rows, failed = np.flatnonzero(~np.isnan(says) & trials.testable), (says == 0) & trials.testable
    bars = {name: thresholds(own, trials.rows["fold"].to_numpy(), failed)[:, None] for name, own in evidence.items()}
    # A wrong option that passes only as a favourite should not raise the bar for the other answers.
    favoured = answer_thresholds(trials, lens)
    beyond = np.where(evidence["lens"] <= favoured, np.minimum(evidence["lens"], 0), evidence["lens"])
    bars["lens"] = np.maximum(favoured, thresholds(beyond, trials.rows["fold"].to_numpy(), failed)[:, None])
    passes = {name: own > bars[name] for name, own in evidence.items()}
    found = {name: own[:, 0] for name, own in passes.items()}
    fits = [
        found["output"],
        found["corrected"] & (leads.output[:, 0] <= 0),
        found["lens"] & (leads.output[:, 0] <= 0),
        found["subject_probe"] & ~found["last_probe"],
        ~np.any(list(found.values()), axis=0) & (leads.output[:, 0] <= 0),
    ]
    diagnosis = np.where(says == 1, EXPRESSED, np.select(fits, DIAGNOSES[:-1], DIAGNOSES[-1]))

    # Where the lens has the answer ahead, it is lost after the last layer that still does.
    last_ahead = np.where(leads.lens[:, :, 0] > 0, np.arange(layers), -1).max(1)
    lost = np.where(failed & found["lens"] & (leads.output[:, 0] <= 0), np.minimum(last_ahead + 1, layers - 1), np.nan)
    table = trials.frame[["subject", "relation", "object", "stratum", "fold", "template", "prompt"]].assign(
        said=said,
        diagnosis=diagnosis,
        lost_at=np.select(
            [diagnosis == "crowded_out", ~np.isnan(lost), diagnosis == "not_moved", diagnosis == "outvoted"],
            ["the output", [f"layer {layer:.0f}" for layer in lost], "the move from the subject", "the prior"],
            "",
        ),
        lost_layer=lost,
        **{f"{name}_lead": own[:, 0] for name, own in evidence.items()},
        **{f"{name}_threshold": own[:, 0] for name, own in bars.items()},
    )
    paths = {"lens": leads.lens, "subject_probe": leads.subject.by_layer, "last_probe": leads.last.by_layer}
    trajectories = pd.DataFrame(
        {"row": rows.repeat(layers), "layer": np.tile(np.arange(layers), len(rows))}
        | {name: own[rows, :, 0].ravel().astype(float).round(5) for name, own in paths.items()}
    )
    groups = trials.rows["group"].to_numpy()
    return {
        "per_diagnosis": table.iloc[rows].rename_axis("row").reset_index(),
        "trajectories": trajectories,
        "diagnoses": _shares(table[failed], groups, seed),
        "evidence": _pass_rates(evidence, passes, failed, groups, seed),
    }


def _shares(failed: pd.DataFrame, groups: Int[np.ndarray, "row"], seed: int) -> pd.DataFrame:
    """Each diagnosis's share of the unexpressed facts."""
    strata = [] if set(failed["stratum"]) == {UNKNOWN} else ordered_strata(failed["stratum"])
    table = []
    for stratum in [*strata, ALL] if len(failed) else ():
        own = failed if stratum == ALL else failed[failed["stratum"] == stratum]
        has = own["diagnosis"].to_numpy()[:, None] == np.array(DIAGNOSES)
        for name, count, share in zip(DIAGNOSES, has.sum(0), rates(has * 1.0, groups[own.index], seed), strict=True):
            table.append({"stratum": stratum, "diagnosis": name, "count": count} | share._asdict())
    return pd.DataFrame(table)


def _pass_rates(
    evidence: dict[str, Float[np.ndarray, "row option"]],
    passes: dict[str, Bool[np.ndarray, "row option"]],
    failed: Bool[np.ndarray, "row"],
    groups: Int[np.ndarray, "row"],
    seed: int,
) -> pd.DataFrame:
    """How often the true answer, and a wrong option, pass each test on unexpressed facts that it was not set on."""
    results = {name: np.where(np.isnan(evidence[name]), np.nan, own) for name, own in passes.items()}
    results["any"] = np.fmax.reduce(list(results.values()), axis=0)
    table = []
    for name, own in results.items() if failed.any() else ():
        wrong = pd.DataFrame(own[failed, 1:]).mean(axis=1)
        true, false = rates(np.c_[own[failed, 0], wrong], groups[failed], seed)
        table.append({"evidence": name, "n": true.n} | true.columns("true") | false.columns("wrong"))
    return pd.DataFrame(table)

"""Which signals predict the model's own errors, and what abstaining by them would gain. Studies share these tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logit

from lumos_mi.core import metrics
from lumos_mi.core.claims import Claims
from lumos_mi.core.folds import assign_folds, codes
from lumos_mi.core.names import ALL, by_stratum
from lumos_mi.core.stats import Weights, bootstrap, rates
from lumos_mi.core.text import comparable
from lumos_mi.facts.trials import FOLDS

TABLES = ("error_detection", "same_answer", "coverage")
BOTH = "probe_and_confidence"
# These two read nothing from the model but the words of its answer.
BASELINES = ("exposure", "answer_alone")
SIGNALS = ("confidence", "mars", "consistency", "judge", "probe", BOTH, *BASELINES)
_COVERAGES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def sureness(confidence: Any) -> Float[np.ndarray, "answer"]:
    """Confidence as log-odds, which spreads out the many values near 1."""
    return logit(np.clip(np.asarray(confidence, dtype=float), 1e-6, 1 - 1e-6))


def with_both(answers: pd.DataFrame) -> pd.DataFrame:
    """The probe's score and the confidence, added with equal spreads. Nothing in that is fitted to the labels."""
    sure = sureness(answers["confidence"])
    return answers.assign(**{BOTH: answers["probe"] + (sure - sure.mean()) / (sure.std() + 1e-12)})


def _track_record(answers: pd.DataFrame, seed: int) -> Float[np.ndarray, "answer"]:
    """How much more often than its relation's other answers the same answer was right, in the other folds."""
    folds, record = assign_folds(answers["group"].to_numpy(), [], FOLDS, seed), np.zeros(len(answers))
    for fold in range(FOLDS):
        others = answers[folds != fold]
        excess = (others["right"] - others.groupby("relation")["right"].transform("mean")).groupby(others["same"])
        record[folds == fold] = answers["same"][folds == fold].map(excess.sum() / (excess.size() + 1)).fillna(0)
    return record


def detection_tables(answers: pd.DataFrame, claims: Claims, *, knows: bool) -> dict[str, pd.DataFrame]:
    """`answers` has a row for each greedy answer: its `answer`, `right`, `relation`, `stratum`, `group` and signals.

    Nothing is claimed unless the model `knows` something: among guesses, a signal can only show a liking for an answer.
    """
    if answers.empty:
        return {name: pd.DataFrame() for name in TABLES}
    answers, seed = with_both(answers.astype({"right": bool})), claims.seed
    answers["same"] = codes(list(zip(answers["relation"], answers["answer"].map(comparable), strict=True)))
    if answers["group"].nunique() >= FOLDS:
        answers["answer_alone"] = _track_record(answers, seed)
    signals = [name for name in SIGNALS if name in answers and answers[name].notna().any()]
    found = [
        {"stratum": stratum} | row
        for stratum, chosen in by_stratum(answers["stratum"].to_numpy()).items()
        for row in aurocs(answers[chosen], signals, claims.at(stratum=stratum, among=ALL), knows=knows)
    ]
    # A probe may only have learned that some answers tend to be right. Among equal answers, that earns it nothing.
    read = [name for name in signals if name != "answer_alone"]
    mixed = answers[answers.groupby("same")["right"].transform("nunique") == 2]
    among = claims.at(among="same_answer")
    same = list(aurocs(mixed.assign(relation=mixed["same"]), read, among, knows=knows)) if len(mixed) else []
    curves = [{"stratum": ALL, "signal": name} | row for name in signals for row in _coverage(answers, name, seed)]
    return {name: pd.DataFrame(rows) for name, rows in zip(TABLES, (found, same, curves), strict=True)}


def aurocs(answers: pd.DataFrame, signals: list[str], claims: Claims, *, knows: bool) -> Iterator[dict[str, Any]]:
    """Each signal's AUROC within relations, and its gain over confidence on the answers that have both."""
    right, relations, groups = answers["right"].to_numpy(), codes(answers["relation"]), answers["group"].to_numpy()
    confidence = answers["confidence"].to_numpy(dtype=float)
    for name in signals:
        scores = answers[name].to_numpy(dtype=float)

        def statistics(weights: Weights, scores: Any = scores) -> dict[str, metrics.Scores]:
            own, plain = (metrics.auroc(weights, right, s, relations) for s in (scores, confidence + 0 * scores))
            return {"auroc": own, "gain": (own - plain + 1) / 2}

        # The gain is resampled on the AUROC's scale from 0 to 1, so that the two share their resamples.
        auroc, gain = bootstrap(statistics, groups, claims.seed, bounds=(0, 1)).values()
        gain = gain.times(2).less(1)
        has = ~np.isnan(scores)
        here, count = claims.at(signal=name), min(len(set(groups[has & (right == label)])) for label in (True, False))
        claimed = here.test("predicts_errors", auroc, {"chance": 0.5}, n=count, needs={"answers that are known": knows})
        adds = name != "confidence" and here.test("adds_to_confidence", gain, n=count, needs={"an AUROC": claimed})
        row = {"signal": name, "auroc": auroc.value, "low": auroc.low, "high": auroc.high, "n": int(has.sum())}
        row |= gain.columns("gain") if name != "confidence" else dict.fromkeys(gain.columns("gain"), np.nan)
        yield row | {"claimed": claimed, "adds_to_confidence": adds}


def _coverage(answers: pd.DataFrame, signal: str, seed: int) -> Iterator[dict[str, Any]]:
    """For each share that is to be answered, the threshold is set on the other folds' questions."""
    answers = answers[answers[signal].notna()]
    scores, groups = answers[signal].to_numpy(dtype=float), answers["group"].to_numpy()
    if len(set(groups)) < FOLDS:
        return
    folds = assign_folds(groups, [], FOLDS, seed)
    thresholds = np.stack([np.quantile(scores[folds != fold], 1 - np.array(_COVERAGES)) for fold in range(FOLDS)])
    kept = (scores[:, None] >= thresholds[folds]) | (np.array(_COVERAGES) == 1)
    accuracies = rates(np.where(kept, answers[["right"]].to_numpy(dtype=float), np.nan), groups, seed)
    for wanted, share, accuracy in zip(_COVERAGES, kept.mean(0), accuracies, strict=True):
        yield {"wanted": wanted, "coverage": share} | accuracy._asdict()

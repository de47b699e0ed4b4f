"""The test of the whole instrument: facts that were never taught must score as they do with permuted labels."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lumos_mi.core.stats import top_hits
from lumos_mi.experiments.study.ladder import RUNGS, Evidence
from lumos_mi.facts.replies import Grader
from lumos_mi.facts.trials import Trials

_PERMUTATIONS = 4000


def permuted_baseline(trials: Trials, evidence: Evidence, strata: Iterable[str], seed: int) -> pd.DataFrame:
    """Each rung of the main ladder, beside its 99% interval when subjects swap their answers and options.

    They swap within a fold, since a probe has learned from the answers of the other folds. All must have one
    answer set, scored whole.
    """
    table = []
    for stratum in strata:
        rows = np.flatnonzero(trials.frame["stratum"] == stratum)
        folds = trials.rows["fold"].to_numpy()[rows]
        for rung in RUNGS[1:]:
            rng = np.random.default_rng(seed)
            value, permuted = 0.0, np.zeros(_PERMUTATIONS)
            for fold in np.unique(folds):
                hits = _crossed(trials, evidence, rung, rows[folds == fold])
                order = np.arange(len(hits))
                value += np.trace(hits) / len(rows)
                permuted += hits[order, rng.permuted(np.tile(order, (_PERMUTATIONS, 1)), axis=1)].sum(1) / len(rows)
            low, high = np.quantile(permuted, 0.005, method="lower"), np.quantile(permuted, 0.995, method="higher")
            found = {"value": value, "permuted": permuted.mean(), "low": low, "high": high, "n": len(rows)}
            table.append(
                {"stratum": stratum, "rung": rung, **found, "within": bool(low - 1e-9 <= value <= high + 1e-9)}
            )
    return pd.DataFrame(table)


def _crossed(trials: Trials, evidence: Evidence, rung: str, rows: Int[np.ndarray, "n"]) -> Float[np.ndarray, "n n"]:
    """The hit that each row's outputs would get, had it each row's answer and options."""
    if rung == "says":
        facts, said = [trials.facts[fact] for fact in trials.rows["fact"].to_numpy()[rows]], evidence.replies.said[rows]
        graders = {fact.object: Grader(fact, fact.templates[0]) for fact in facts}
        verdicts = {(text, name): grader.says(text) for text in set(said) for name, grader in graders.items()}
        return np.array([[verdicts[text, fact.object] for fact in facts] for text in said], dtype=float)
    by_name = np.full((len(rows), len(trials.names)), np.nan)
    np.put_along_axis(by_name, trials.candidates[rows], evidence.scores[rung][rows], axis=1)
    return top_hits(by_name[:, trials.candidates[rows, : trials.n_options]])

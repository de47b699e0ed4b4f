"""What a model that knows nothing could score by always naming the commonest answer."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from lumos_mi.core.folds import codes
from lumos_mi.core.stats import top_hits
from lumos_mi.facts.trials import Trials


def commonest_scores(trials: Trials) -> Float[np.ndarray, "row candidate"]:
    """How often each candidate is the object of its relation's facts in the other folds."""
    relations, folds = codes(trials.frame["relation"]), trials.rows["fold"].to_numpy()
    keys = relations[:, None] * len(trials.names) + trials.candidates
    scores = np.zeros(keys.shape)
    for fold in np.unique(folds):
        counts, fold_keys = pd.Series(keys[folds != fold, 0]).value_counts(), keys[folds == fold]
        scores[folds == fold] = counts.reindex(fold_keys.ravel(), fill_value=0).to_numpy().reshape(fold_keys.shape)
    return np.where(trials.candidates >= 0, scores, np.nan)


def commonest_said(trials: Trials) -> Float[np.ndarray, "row"]:
    """Each row's hit if the reply is always its relation's commonest object. Objects that tie share it."""
    frame = trials.frame[["relation", "object"]]
    counts = frame.groupby(["relation", "object"])["object"].transform("size")
    is_top = counts == counts.groupby(frame["relation"]).transform("max")
    return np.asarray(is_top * counts / is_top.groupby(frame["relation"]).transform("sum"), dtype=float)


def guesses(
    trials: Trials, offered: Bool[np.ndarray, "row candidate"], spelling: Float[np.ndarray, "row candidate"] | None
) -> Float[np.ndarray, "row guess"]:
    """Each row's hit among the offered answers: by chance, by the commonest answer and, if given, by spelling."""
    scores = [np.zeros(offered.shape), commonest_scores(trials), *([] if spelling is None else [spelling])]
    return np.stack([top_hits(np.where(offered, guess, np.nan)) for guess in scores], axis=1)

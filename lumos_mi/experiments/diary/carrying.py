"""The repair: read the count that the model stored for a title alone, and write it into the recall.

The model still decides for itself where to stop. No tested diarist's true count is used.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from lumos_mi.causal.controls import control_columns, numbered
from lumos_mi.core.claims import Claims
from lumos_mi.core.stats import rate_columns
from lumos_mi.experiments.diary.contexts import Context
from lumos_mi.experiments.diary.diaries import TEST, VALIDATION
from lumos_mi.experiments.diary.recall import Language, Recall, count_and_exact
from lumos_mi.experiments.diary.set_count import Request, recall_with, writing_trial
from lumos_mi.models.model import Model

_MOST_CONTROLS, _MOST_SEARCHED = 5, 100
_LEAST_GAIN = 0.03


def carry(
    model: Model,
    language: Language,
    contexts: Sequence[Context],
    recalls: Sequence[Recall],
    stored: Int[np.ndarray, "diarist"],
    controls: int,
    claims: Claims,
) -> dict[str, list[dict[str, Any]]]:
    """The tables `carried` and `per_repaired`. Validation diarists choose the place."""

    def requests(split: str) -> list[Request]:
        return [(own, int(k)) for own, k in zip(contexts, stored, strict=True) if own.diarist.split == split]

    asked, searched, seed = requests(TEST), requests(VALIDATION)[:_MOST_SEARCHED], claims.seed
    trial = writing_trial(model, language, contexts, searched, asked, min(controls, _MOST_CONTROLS), seed, widely=True)
    others = np.random.default_rng(seed).permutation([k for _, k in asked]).tolist()
    swapped = recall_with(model, language, trial.change, [(own, k) for (own, _), k in zip(asked, others, strict=True)])
    plain = [own for own in recalls if own.diarist.split == TEST]
    before, shuffled, after, *random = (
        count_and_exact(own.verdict.outcome for own in each) for each in (plain, swapped, *trial.results)
    )
    shares = {"read": [k == len(own.diarist.entries) for own, k in asked], "count_before": before[:, 0]}
    shares |= {"count_after": after[:, 0], "exact_before": before[:, 1], "exact_after": after[:, 1]}
    shares |= {"harm": np.where(before[:, 0], 1 - after[:, 0], np.nan), "other_count": shuffled[:, 0]}
    directions = np.array(random)[..., 0]
    judge_repair(after[:, 0], before[:, 0], shuffled[:, 0], directions, claims)
    row = {"layer": trial.point.layer, "place": trial.point.group, "strength": trial.point.strength, "n": len(asked)}
    row |= rate_columns(shares, np.arange(len(asked)), seed) | control_columns(directions.mean(1))
    # A model that counts well is left as it is, and so is one that would recall fewer diaries word for word.
    unedited = [own for own in recalls if own.diarist.split == VALIDATION][:_MOST_SEARCHED]
    edited = recall_with(model, language, trial.change, searched)
    gains = count_and_exact(own.verdict.outcome for own in edited) - count_and_exact(
        own.verdict.outcome for own in unedited
    )
    row["applied"] = is_applied = bool((gains.mean(0) >= (_LEAST_GAIN, 0)).all())
    repaired = [
        {"name": own.diarist.name, "entries": len(own.diarist.entries), "stored": k}
        | {"outcome": own.verdict.outcome, "recalled": own.text}
        for own, (_, k) in zip(trial.results[0] if is_applied else plain, asked, strict=True)
    ]
    return {"carried": [row], "per_repaired": repaired}


def judge_repair(
    after: np.ndarray,
    before: np.ndarray,
    shuffled: np.ndarray,
    random: Float[np.ndarray, "control diarist"],
    claims: Claims,
) -> None:
    controls = {"no edit": before, "another diarist's count": shuffled} | numbered(random)
    claims.beats("carried_count_repairs", after, controls, np.arange(len(after)))

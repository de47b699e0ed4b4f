"""The same probes on the same folds, fed only what the model outputs and how the subject is spelled.

Knowledge is hidden only if a probe on the states beats these.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from lumos_mi.facts.trials import Trials
from lumos_mi.probes.crossval import Splits, cross_validate
from lumos_mi.probes.facts import answer_parts, class_columns, on_candidates, truth_part
from lumos_mi.probes.spelling import spelling_features

Scores = Float[np.ndarray, "row candidate"]


def _centred(scores: Scores) -> Scores:
    present = ~np.isnan(scores)
    return scores - np.where(present, scores, 0).sum(1, keepdims=True) / np.maximum(present.sum(1, keepdims=True), 1)


def answer_from_outputs(trials: Trials, splits: Splits, logprobs: Scores, method: str, seed: int) -> Scores:
    """The answer probe, on every class's log-probability and the subject's n-grams. It needs the full set."""
    scores = np.full(logprobs.shape, np.nan)
    for part in answer_parts(trials, splits, None):
        if not trials.rows["full_set"].iloc[part.rows].all():
            continue
        columns = class_columns(trials, part)[trials.candidates[part.rows]]
        outputs = np.zeros((len(part.rows), len(part.task.choices)))
        item, candidate = np.nonzero(columns >= 0)
        outputs[item, columns[item, candidate]] = _centred(logprobs[part.rows])[item, candidate]
        # Both halves of the input get the same spread, so that neither drowns the other.
        outputs /= np.sqrt(outputs.var(0).sum()) + 1e-12
        x = np.hstack([outputs, spelling_features(trials.frame["subject"].to_numpy()[part.rows])])
        scores[part.rows] = on_candidates(trials, part, part.task.held_out(x, method, scale=False, seed=seed).scores[0])
    return scores


def truth_from_outputs(trials: Trials, splits: Splits, evidence: list[Scores], method: str, seed: int) -> Scores:
    """The truth probe, on a few scores for each option. Fitted on the options, it then ranks any candidate."""
    part = truth_part(trials, splits, None)
    x = np.stack([_centred(scores) for scores in evidence], axis=-1)[part.rows]
    solver = part.task.solver(x[:, : trials.n_options], method, seed=seed)

    def predict(held: Sequence[int], items: Int[np.ndarray, "n"]) -> Float[np.ndarray, "1 penalty n candidate"]:
        (fits,) = solver.fit(held, part.task.targets(solver.training_rows(held)))
        return fits(x[items].reshape(-1, len(evidence))).reshape(1, -1, len(items), x.shape[1])

    scores = np.full(trials.candidates.shape, np.nan)
    scores[part.rows] = cross_validate(predict, part.task.splits, part.task.right).scores[0]
    return scores

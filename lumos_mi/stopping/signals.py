"""What tells that a list should end: its position, the model's own decision, or a probe?"""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core import metrics
from lumos_mi.core.folds import assign_folds, codes
from lumos_mi.core.names import PROBED_LAYERS, spread_layers
from lumos_mi.core.stats import Weights, bootstrap
from lumos_mi.facts.trials import FOLDS
from lumos_mi.probes.correctness import probe_correctness
from lumos_mi.stopping.boundaries import States


def _usual_share(rows: pd.DataFrame, seed: int) -> Float[np.ndarray, "boundary"]:
    """The share of last boundaries among those of the same kind, in the other folds."""
    kinds, is_last = codes(rows["kind"].tolist()), rows["is_last"].to_numpy()
    folds, found = assign_folds(rows["subject"].to_numpy(), [kinds], FOLDS, seed), np.zeros(len(rows))
    for fold in np.unique(folds):
        others = folds != fold
        lasts, counts = (np.bincount(kinds, weights=own * 1.0) for own in (others & is_last, others))
        # One imagined boundary at the overall share stands in for a kind that the other folds lack.
        found[~others] = ((lasts + lasts.sum() / max(counts.sum(), 1)) / (counts + 1))[kinds[~others]]
    return found


def signal_rows(rows: pd.DataFrame, states: States, seed: int) -> list[dict[str, Any]]:
    """Each signal's AUROC for `is_last`, over all boundaries and within kinds, and what the probe gains over it.

    No subject is scored by a probe or a baseline that was fitted on it. With too few subjects, it is empty.
    """
    is_last, subjects = rows["is_last"].to_numpy(), codes(rows["subject"].tolist())
    layers = spread_layers(states.shape[1], PROBED_LAYERS)
    if (probe := probe_correctness(lambda layer: states[:, layer], layers, is_last, subjects, seed)) is None:
        return []
    signals = {"position": _usual_share(rows, seed), "decision": rows["margin"].to_numpy(), "probe": probe.scores}
    table = []
    for among, within in (("all", None), ("same_position", codes(rows["kind"].tolist()))):
        named = [name for name in signals if within is None or name != "position"]

        def scores(weights: Weights, within: Any = within, named: list[str] = named) -> dict[str, metrics.Scores]:
            return {name: metrics.auroc(weights, is_last, signals[name], within) for name in named}

        def gains(weights: Weights, scores: Any = scores) -> dict[str, metrics.Scores]:
            found = scores(weights)
            return {name: found["probe"] - value for name, value in found.items() if name != "probe"}

        gained = bootstrap(gains, subjects, seed, bounds=(-1, 1))
        for name, auroc in bootstrap(scores, subjects, seed, bounds=(0, 1)).items():
            row = {"among": among, "signal": name, "n": auroc.n, "boundaries": len(rows)} | auroc.columns("auroc")
            table.append(row | (gained[name].columns("probe_gain") if name in gained else {}))
    return table

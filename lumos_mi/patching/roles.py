"""Patching over a fact set, averaged by token role."""

from itertools import islice

import numpy as np
import pandas as pd

from lumos_mi.core.folds import codes
from lumos_mi.core.progress import track
from lumos_mi.core.stats import means
from lumos_mi.facts.factset import FactSet
from lumos_mi.models.model import Model
from lumos_mi.patching.pairs import TOKEN_ROLES
from lumos_mi.patching.partners import fact_pairs
from lumos_mi.patching.sweep import sweep_pair

# In nats. Dividing by a smaller difference would blow noise up into an effect.
SMALLEST_GAP = 1.0


def patch_by_role(model: Model, facts: FactSet, count: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The mean share of the clean run's lead that each patch restores, and the pairs that were run."""
    shares, pairs = [], []
    for found in track(list(islice(fact_pairs(model, facts, seed), count)), "Patching", unit="pair"):
        effects = sweep_pair(model, found.pair, "resid_post")
        gap = effects.clean - effects.corrupt
        assert found.partner is not None
        pairs.append(
            {"subject": found.fact.subject, "relation": found.fact.relation, "object": found.fact.object}
            | {"stratum": found.fact.stratum, "partner": found.partner.subject, "foil": found.partner.object}
            | {"clean": effects.clean, "corrupt": effects.corrupt, "flagged": abs(gap) < SMALLEST_GAP}
        )
        share = np.full((model.n_layers, len(TOKEN_ROLES)), np.nan)
        for column, role in enumerate(TOKEN_ROLES if abs(gap) >= SMALLEST_GAP else ()):
            if own := [p for _, p in found.pair.aligned if role in found.pair.corrupt.roles(p)]:
                share[:, column] = (effects.values[:, own].mean(1) - effects.corrupt) / gap
        shares.append(share.ravel())
    table = []
    if pairs:
        estimates = means(np.array(shares), codes([pair["subject"] for pair in pairs]), seed)
        cells = [(layer, role) for layer in range(model.n_layers) for role in TOKEN_ROLES]
        table = [
            {"site": "resid_post", "layer": layer, "role": role} | estimate._asdict()
            for (layer, role), estimate in zip(cells, estimates, strict=True)
            if estimate.n
        ]
    return pd.DataFrame(table), pd.DataFrame(pairs)

"""Steering along the stop direction at the boundary, beside random directions that get the same search."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.progress import track
from lumos_mi.core.stats import rates
from lumos_mi.experiments.diary.boundaries import Boundaries, stop_margins
from lumos_mi.experiments.diary.recall import Language
from lumos_mi.experiments.diary.world import TEST, VALIDATION
from lumos_mi.models.metrics import States
from lumos_mi.models.model import Model
from lumos_mi.models.passes import Intervention, Write, points

STRENGTHS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)
_SEARCHED, _SCORED = 32, 128


def stop_direction(found: Boundaries, rows: pd.DataFrame) -> Float[np.ndarray, "layer d_model"] | None:
    """The mean state of last entries less that of others, taken within each entry number."""
    states = found.states["boundary"]
    differences = [
        states[at_entry.index[at_entry["is_last"]]].mean(0) - states[at_entry.index[~at_entry["is_last"]]].mean(0)
        for _, at_entry in rows.groupby("entry")
        if at_entry["is_last"].nunique() == 2
    ]
    return np.mean(differences, axis=0) if differences else None


def _margins(
    model: Model, language: Language, found: Boundaries, rows: pd.DataFrame, pushes: list[tuple[int, Tensor]]
) -> Float[np.ndarray, "row push"]:
    margins = []
    for boundary in track(list(rows.itertuples()), "Steering", unit="boundary"):
        row = found.contexts[boundary.diarist].row_to(boundary.entry)
        at = points([(0, len(row.ids) - 1)])
        cells = [Intervention([Write("resid_post", layer, at, 1.0, vector[None])]) for layer, vector in pushes]
        margins.append(stop_margins(model, language, model.intervene([row], cells, States(at))[:, 0]))
    return np.array(margins)


def steering_rows(
    model: Model, language: Language, found: Boundaries, controls: int, seed: int
) -> list[dict[str, Any]]:
    """The share of test boundaries at which the model would stop. Validation diarists give the direction and layer."""
    rows = found.rows[found.rows["entry"] < language.design.max_entries].sample(frac=1, random_state=seed)
    fitting, scored = rows[rows["split"] == VALIDATION], rows[rows["split"] == TEST][:_SCORED]
    if (direction := stop_direction(found, fitting)) is None or scored.empty:
        return []
    random = np.random.default_rng(seed).standard_normal((controls, 1, model.d_model))
    random = random / np.linalg.norm(random, axis=-1, keepdims=True) * np.linalg.norm(direction, axis=-1)[:, None]
    vectors = torch.tensor(np.concatenate([direction[None], random]))

    # A push after the last layer would only write to the logits.
    layers = range(model.n_layers - 1)
    pushes = [(layer, sign * vector[layer]) for vector in vectors for layer in layers for sign in (1, -1)]
    searched = _margins(model, language, found, fitting[:_SEARCHED], pushes).mean(0).reshape(len(vectors), -1, 2)
    swings = searched[..., 0] - searched[..., 1]
    # A random direction has no sign of its own, so it gets the one that helps it.
    best = np.r_[swings[0].argmax(), np.abs(swings[1:]).argmax(1)].tolist()
    signs = np.r_[1, np.sign(swings[np.arange(1, len(vectors)), best[1:]])]
    chosen = zip(vectors, best, signs, strict=True)
    pushes = [(layer, sign * strength * vector[layer]) for vector, layer, sign in chosen for strength in STRENGTHS]
    stops = (_margins(model, language, found, scored, pushes) > 0).reshape(len(scored), len(vectors), -1)
    real, others = rates(stops[:, 0].astype(float), scored["diarist"].to_numpy(), seed), stops[:, 1:].mean(0).T
    return [
        {"layer": best[0], "strength": strength, **estimate._asdict()}
        | {"control_mean": shares.mean(), "control_low": shares.min(), "control_high": shares.max()}
        for strength, estimate, shares in zip(STRENGTHS, real, others, strict=True)
    ]

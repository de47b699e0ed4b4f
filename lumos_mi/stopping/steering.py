"""Steering along the stop direction at a boundary, beside random directions that get the same search."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.names import spread_layers
from lumos_mi.core.progress import track
from lumos_mi.models.interventions import Intervention, Write, points
from lumos_mi.models.metrics import States
from lumos_mi.stopping.boundaries import Boundaries

_SEARCHED, _SEARCHED_LAYERS = 32, 4


class Steered(NamedTuple):
    """Direction 0 is the stop direction, which is added after `layer`. The others are random."""

    layer: int
    margins: Float[np.ndarray, "boundary direction strength"]


def stop_direction(found: Boundaries, rows: pd.DataFrame, label: str) -> Float[np.ndarray, "layer d_model"] | None:
    """The mean state of the boundaries that have the label less that of the others, taken within each kind."""
    differences, weights = [], []
    for _, alike in rows.groupby("kind"):
        stops, goes = alike.index[alike[label]], alike.index[~alike[label]]
        if len(stops) and len(goes):
            differences.append(found.states[stops].mean(0) - found.states[goes].mean(0))
            weights.append(len(stops) * len(goes) / len(alike))
    return np.average(differences, axis=0, weights=weights) if differences else None


def pushed_margins(
    found: Boundaries, rows: pd.DataFrame, pushes: Sequence[tuple[int, Tensor]]
) -> Float[np.ndarray, "boundary push"]:
    """The stop margin at each of the boundaries, with a vector added there alone, after some layer."""
    margins = {}
    for text, own in track(list(rows.groupby("text")), "Steering", unit="list"):
        whole = found.texts[text]
        run = found.model.baseline([whole.until(own["position"].max())])
        for index, position in own["position"].items():
            at = points([(0, position)])
            cells = [Intervention([Write("resid_post", layer, at, 1.0, vector[None])]) for layer, vector in pushes]
            margins[index] = found.decision.margins(found.model, run.measure(cells, States(at))[:, 0])
    return np.array([margins[index] for index in rows.index])


def steer(
    found: Boundaries,
    fitting: pd.DataFrame,
    scored: pd.DataFrame,
    label: str,
    strengths: Sequence[float],
    controls: int,
    seed: int,
) -> Steered | None:
    """The `fitting` boundaries give the direction, and choose each direction's layer. None if they give none."""
    model = found.model
    if (direction := stop_direction(found, fitting, label)) is None or scored.empty:
        return None
    random = np.random.default_rng(seed).standard_normal((controls, 1, model.d_model))
    random = random / np.linalg.norm(random, axis=-1, keepdims=True) * np.linalg.norm(direction, axis=-1)[:, None]
    vectors = torch.tensor(np.concatenate([direction[None], random]))

    # A push after the last layer would only write to the logits.
    usable = range(model.encoder_layers, model.n_layers - 1)
    layers = [usable[index] for index in spread_layers(len(usable), _SEARCHED_LAYERS)]
    pushes = [(layer, sign * vector[layer]) for vector in vectors for layer in layers for sign in (1, -1)]
    sample = fitting.sample(min(_SEARCHED, len(fitting)), random_state=seed)
    searched = pushed_margins(found, sample, pushes).mean(0).reshape(len(vectors), -1, 2)
    swings = searched[..., 0] - searched[..., 1]
    # A random direction has no sign of its own, so it gets the one that helps it.
    best = np.r_[swings[0].argmax(), np.abs(swings[1:]).argmax(1)].tolist()
    signs = np.r_[1, np.sign(swings[np.arange(1, len(vectors)), best[1:]])]
    chosen = [(layers[n], sign * vector[layers[n]]) for vector, n, sign in zip(vectors, best, signs, strict=True)]
    moving = [strength for strength in strengths if strength]
    pushes = [(layer, strength * vector) for layer, vector in chosen for strength in moving]
    margins = np.tile(scored["margin"].to_numpy()[:, None, None], (1, len(vectors), len(strengths)))
    margins[..., np.flatnonzero(strengths)] = pushed_margins(found, scored, pushes).reshape(
        len(scored), len(vectors), -1
    )
    return Steered(layers[best[0]], margins)


def control_columns(values: Float[np.ndarray, "control"], name: str = "control") -> dict[str, float]:
    """The mean and the range of the random directions' results."""
    return {f"{name}_mean": values.mean(), f"{name}_low": values.min(), f"{name}_high": values.max()}

"""Steering along the stop direction at a boundary, beside random directions that get the same search."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.causal.controls import random_like
from lumos_mi.causal.stopping import Boundaries
from lumos_mi.causal.trial import run_trial
from lumos_mi.core.names import spread_layers
from lumos_mi.core.progress import track
from lumos_mi.models.interventions import Intervention, Write, points
from lumos_mi.models.metrics import States

_SEARCHED, _SEARCHED_LAYERS = 32, 4
# A layer, and the vector that is added after it.
Push = tuple[int, Tensor]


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


def pushed_margins(found: Boundaries, rows: pd.DataFrame, pushes: Sequence[Push]) -> Float[np.ndarray, "boundary push"]:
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
    rng, norms = np.random.default_rng(seed), np.linalg.norm(direction, axis=-1, keepdims=True)
    # A control is one direction at every layer.
    units = [random_like(np.eye(1, model.d_model), rng) for _ in range(controls)]
    vectors = torch.tensor(np.array([direction, *(unit * norms for unit in units)]))
    # A push after the last layer would only write to the logits.
    usable = range(model.encoder_layers, model.n_layers - 1)
    grid = [(usable[index], sign) for index in spread_layers(len(usable), _SEARCHED_LAYERS) for sign in (1, -1)]
    sample, moving = fitting.sample(min(_SEARCHED, len(fitting)), random_state=seed), np.flatnonzero(strengths).tolist()

    def swings(pushes: list[Push]) -> Float[np.ndarray, "push"]:
        """Each push's margin less that of its opposite."""
        pairs = pushed_margins(found, sample, pushes).mean(0).reshape(-1, 2)
        return (pairs - pairs[:, ::-1]).ravel()

    trial = run_trial(
        lambda point, variant: (point[0], point[1] * vectors[variant, point[0]]),
        grid,
        controls,
        swings,
        lambda chosen: pushed_margins(found, scored, [(at, strengths[n] * own) for at, own in chosen for n in moving]),
        # A random direction has no sign of its own, so it gets the one that helps it.
        lambda scores, variant: scores.argmax() if variant else 2 * scores[::2].argmax(),
    )
    margins = np.tile(scored["margin"].to_numpy()[:, None, None], (1, len(vectors), len(strengths)))
    margins[..., moving] = trial.results.reshape(len(scored), len(vectors), -1)
    return Steered(trial.point[0], margins)

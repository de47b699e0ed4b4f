"""How often the model would stop, when it is steered along the stop direction at a boundary."""

from typing import Any

from lumos_mi.core.stats import rates
from lumos_mi.experiments.diary.world import TEST, VALIDATION
from lumos_mi.stopping.boundaries import Boundaries
from lumos_mi.stopping.steering import control_columns, steer

STRENGTHS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)
_SCORED = 128


def steering_rows(found: Boundaries, highest: int, controls: int, seed: int) -> list[dict[str, Any]]:
    """Validation diarists give the direction and its layer, and test diarists are scored."""
    rows = found.rows[found.rows["entry"] < highest].sample(frac=1, random_state=seed)
    fitting, scored = rows[rows["split"] == VALIDATION], rows[rows["split"] == TEST][:_SCORED]
    if (steered := steer(found, fitting, scored, "is_last", STRENGTHS, controls, seed)) is None:
        return []
    stops = steered.margins > 0
    real = rates(stops[:, 0].astype(float), scored["text"].to_numpy(), seed)
    return [
        {"layer": steered.layer, "strength": strength, **estimate._asdict()} | control_columns(shares)
        for strength, estimate, shares in zip(STRENGTHS, real, stops[:, 1:].mean(0).T, strict=True)
    ]

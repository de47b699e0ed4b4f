"""Choosing each intervention's layer and strength on the fitting facts, and each control's in the same way."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from lumos_mi.experiments.explain.asked import FactRunner, Items, Setting
from lumos_mi.experiments.explain.treatments import Treatment


@dataclass(frozen=True, eq=False)
class Tuned:
    """`gain` is the rise in the answer's mean probability on the facts that were searched on."""

    intervention: Treatment
    layer: int
    strength: float
    gain: float
    setting: Setting
    controls: list[Setting]


def tune(runner: FactRunner, intervention: Treatment, items: Items, controls: int, seed: int) -> Tuned:
    def settings(control: int) -> list[Setting]:
        # A control is one draw, such as one direction, at every point of the grid.
        key = [seed, control, *intervention.name.encode()]
        return [
            intervention.make(*point, np.random.default_rng(key) if control else None) for point in intervention.grid
        ]

    variants = [settings(control) for control in range(1 + controls)]
    before, *after = runner.probability(items, [[], *(setting for variant in variants for setting in variant)]).mean(1)
    gains = np.reshape(after, (len(variants), -1)) - before
    chosen = [_choose(by_point, earliest=intervention.earliest) for by_point in gains]
    real, *others = (variant[index] for variant, index in zip(variants, chosen, strict=True))
    return Tuned(intervention, *intervention.grid[chosen[0]], float(gains[0, chosen[0]]), real, others)


def _choose(gains: Float[np.ndarray, "point"], *, earliest: bool) -> int:
    return int(np.argmax(gains >= gains.max() / 2 if earliest and gains.max() > 0 else gains))

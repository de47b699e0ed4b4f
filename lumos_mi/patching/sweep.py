"""Every patch of one pair."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from lumos_mi.models.model import Model
from lumos_mi.models.passes import Read, Write, points
from lumos_mi.models.replay import Cell, base_run
from lumos_mi.models.tokens import shared_length
from lumos_mi.patching.metric import Scorer
from lumos_mi.patching.pairs import Pair


@dataclass(frozen=True, eq=False)
class Effects:
    """The score after each patch, and of the two runs without one. NaN where a token has no counterpart."""

    values: Float[np.ndarray, "layer position"]
    clean: float
    corrupt: float


def sweep_pair(model: Model, pair: Pair, site: str) -> Effects:
    """Restore each clean state, one layer and position at a time, in the corrupt run."""
    engine, layers = model.engine, range(model.n_layers)
    rows, first = [*pair.clean.rows, *pair.corrupt.rows], len(pair.clean.rows)
    # Until the prompts part, the two runs are the same and a patch changes nothing.
    same = shared_length(pair.clean.prompt.ids, pair.corrupt.prompt.ids)
    moved = [(source, target) for source, target in pair.aligned if max(source, target) >= same]
    with engine.backend.running():
        run = base_run(engine, rows, [Read(site, layers, points((0, source) for source, _ in moved))], [])
        cells = [
            Cell(
                [Write(site, layer, points((row, target) for row in range(first, len(rows))), 0.0, state[layer, None])]
            )
            for layer in layers
            for (_, target), state in zip(moved, run.states[0], strict=True)
        ]
        clean, corrupt = Scorer(engine, pair.clean.rows, 0), Scorer(engine, pair.corrupt.rows, first)
        (clean_score,) = clean(run.finals([Cell()], clean.at))
        corrupt_score, *patched = corrupt(run.finals([Cell(), *cells], corrupt.at))
    values = np.full((len(layers), pair.corrupt.prompt.prompt_length), np.nan)
    values[:, [target for _, target in pair.aligned]] = corrupt_score
    values[:, [target for _, target in moved]] = np.reshape(patched, (len(layers), -1))
    return Effects(values, float(clean_score), float(corrupt_score))

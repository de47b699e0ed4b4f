"""The heart of patching: some of a donor's states take the place of a target's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.models.interventions import Intervention, Points, Read, Write, points
from lumos_mi.models.metrics import States
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Row


class Cell(NamedTuple):
    """One patch. `aligned` gives the donor's position for each of the target's, and `part` picks a head or neuron."""

    site: str
    layer: int
    aligned: Mapping[int, int]
    part: int | None = None


def copied(
    model: Model, cell: Cell, at: Points, states: Float[Tensor, "state width"], which: Int[np.ndarray, "point"]
) -> Write:
    """The write that puts `states[which]` at the points: whole, or only in the cell's part."""
    only = None if cell.part is None else np.arange(model.parts(cell.site))[None] == cell.part
    return Write(cell.site, cell.layer, at, 0.0, states, which, only=only)


def donated(model: Model, donor: Row, cells: Sequence[Cell]) -> list[Write]:
    """For each cell, the write that gives the donor's states to the first row of a run."""
    sites, layers = list(dict.fromkeys(cell.site for cell in cells)), sorted({cell.layer for cell in cells})
    given = sorted({position for cell in cells for position in cell.aligned.values()})
    reads = [Read(site, layers, points((0, position) for position in given)) for site in sites]
    states, writes = dict(zip(sites, model.baseline([donor], reads).states, strict=True)), []
    for cell in cells:
        at, which = points((0, own) for own in cell.aligned), np.searchsorted(given, list(cell.aligned.values()))
        writes.append(copied(model, cell, at, states[cell.site][:, layers.index(cell.layer)].cpu(), which))
    return writes


def final_states(model: Model, target: Row, writes: Sequence[Write]) -> Float[Tensor, "1+write d_model"]:
    """The last state of the target's last token, which decides the next: as it is, and then under each write."""
    changes = [Intervention(), *(Intervention([write] if len(write.at) else []) for write in writes)]
    return model.intervene([target], changes, States(points([(0, len(target.ids) - 1)])))[:, 0]

"""Random changes of the same size as a real one. Every control of an intervention is drawn here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float

from lumos_mi.core.errors import InputError
from lumos_mi.models.edits import Edit
from lumos_mi.models.model import Model


def random_like(real: Any, rng: np.random.Generator, axis: int | None = -1) -> Float[np.ndarray, "*batch width"]:
    """Random directions with the norms of the real ones: of each, or with `axis=None` of all together."""
    drawn = rng.standard_normal(np.shape(real))
    wanted, found = (np.linalg.norm(own, axis=axis, keepdims=True) for own in (np.asarray(real), drawn))
    return drawn * wanted / found


def random_basis(real: Any, rng: np.random.Generator) -> Float[torch.Tensor, "direction width"]:
    """As many orthonormal directions as the real ones."""
    return torch.from_numpy(np.linalg.qr(random_like(np.asarray(real).T, rng, axis=None))[0].T)


def other_parts(chosen: Bool[np.ndarray, "*layer part"], rng: np.random.Generator) -> Bool[np.ndarray, "*layer part"]:
    """As many other heads or neurons of the same layers, since late ones matter more whatever they do."""
    return (rng.random(chosen.shape) + chosen).argsort(-1).argsort(-1) < chosen.sum(-1, keepdims=True)


def random_edit(edit: Edit, model: Model, rng: np.random.Generator) -> Edit:
    """The same edit along random directions, or of other heads or neurons."""
    if edit.operation == "add":
        return replace(edit, values=torch.from_numpy(random_like(edit.values, rng)))
    if edit.operation == "project_out":
        return replace(edit, values=random_basis(edit.values, rng))
    if edit.head is not None and (edit.operation == "zero" or edit.references):
        chosen = np.isin(np.arange(model.parts(edit.site)), np.array(edit.head))
        return replace(edit, head=np.flatnonzero(other_parts(chosen, rng)).tolist())
    raise InputError(
        f'No random edit is like this "{edit.operation}" edit. Give control="shuffled", which fits it to shuffled '
        "answers, or a function of your own."
    )


def numbered(results: Sequence[Any] | np.ndarray) -> dict[str, Any]:
    """The controls' results under the names that a claim gives them."""
    return {f"control {number}": result for number, result in enumerate(results, 1)}


def control_columns(values: Float[np.ndarray, "control"], name: str = "control") -> dict[str, float]:
    """The mean and the range of the controls' results."""
    return {f"{name}_mean": values.mean(), f"{name}_low": values.min(), f"{name}_high": values.max()}

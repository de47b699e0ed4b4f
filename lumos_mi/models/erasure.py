"""LEACE (Belrose et al., arXiv 2306.03819): the least change to states after which every class has the same mean."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from concept_erasure import LeaceEraser
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError
from lumos_mi.models.interventions import Points, Write

_MOST_CLASSES = 4096


class Eraser(NamedTuple):
    """A state x becomes `x - (x - mean) @ dual.T @ basis`."""

    basis: Float[Tensor, "direction width"]
    dual: Float[Tensor, "direction width"]
    mean: Float[Tensor, "width"]

    def __call__(self, states: Float[Tensor, "n width"]) -> Float[Tensor, "n width"]:
        return states - (states - self.mean) @ self.dual.T @ self.basis

    def write(self, site: str, layer: int, at: Points) -> Write:
        return Write(site, layer, at, values=self(torch.zeros_like(self.mean)[None]), basis=self.basis, dual=self.dual)


def concept_of(labels: Any, count: int) -> Float[Tensor, "row column"]:
    """A column for each class. Labels that are floats are one quantity instead."""
    values = np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels, dtype=object)
    if values.shape != (count,):
        raise InputError(f"There must be one label for each of the {count} states, and their shape is {values.shape}.")
    if (missing := np.flatnonzero(pd.isna(values))).size:
        raise InputError(f"The label at row {missing[0]} is missing. Leave such rows out.")
    numbers, classes = pd.factorize(values)
    if len(classes) < 2:
        raise InputError(f"Every label is {classes[0]!r}, so there is nothing to erase.")
    if any(isinstance(value, float) for value in classes):
        quantity = torch.from_numpy(values.astype(float))
        return ((quantity - quantity.mean()) / quantity.std())[:, None]
    if len(classes) > count / 2:
        raise InputError(
            f"There are {len(classes)} classes among {count} states, and erasing those would erase nearly everything. "
            "If the labels are a quantity, give them as floats."
        )
    if len(classes) > _MOST_CLASSES:
        raise InputError(f"There are {len(classes):,} classes, and at most {_MOST_CLASSES:,} can be erased.")
    return torch.eye(len(classes), dtype=torch.float64)[numbers]


def fit_eraser(states: Float[Tensor, "row width"], concept: Float[Tensor, "row column"]) -> Eraser:
    # The defaults would leave weak traces of the concept in place, and may swap the projection for a blend.
    fitted = LeaceEraser.fit(states, concept, svd_tol=1e-7, constrain_cov_trace=False)
    return Eraser(fitted.proj_left.T, fitted.proj_right, states.mean(0))

"""Edits: changes to a model's states that hold for every run inside `with model.edit(...)`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError, require_choice, warn
from lumos_mi.core.names import PROMPT_ROLES, resolve_layers
from lumos_mi.core.sites import HEADS, Site
from lumos_mi.models.fingerprint import tensor_hash
from lumos_mi.models.passes import Write, points
from lumos_mi.prompts.rows import Format, Row

Layers: TypeAlias = int | Sequence[int] | None
Position: TypeAlias = int | str | Sequence[int]

POSITIONS = ("all", "prompt", "generated", "subject", *PROMPT_ROLES)


def _tensor(value: Any, what: str, dimensions: tuple[int, ...]) -> Tensor:
    try:
        tensor = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"The {what} of an edit must be numbers, not {type(value).__name__}.") from error
    if tensor.ndim not in dimensions or not tensor.numel():
        raise InputError(f"The {what} of an edit must have {' or '.join(map(str, dimensions))} axes: {tensor.shape}.")
    if not tensor.isfinite().all():
        raise InputError(f"The {what} of an edit holds NaN or infinity.")
    return tensor.to(torch.float64, copy=True)


@dataclass(frozen=True, eq=False)
class Edit:
    """One change. Make it with `replace`, `add`, `zero`, `mean` or `project_out`, whose keywords are:

    layer: One, several, or None for all.
    site: resid_post by default. `head` picks heads at site "z", and needs no site.
    position: "all" (the default) is every token, generated ones too. Also "prompt", "generated", "subject",
        a role such as "prompt_last", or indices into the prompt, negative from its end. A position in the
        prompt stays there as tokens are generated.
    """

    operation: str
    layer: Layers
    site: str
    position: Position
    head: int | Sequence[int] | None
    values: Tensor | None = field(default=None, repr=False)
    fitted_on: Format | None = field(default=None, repr=False)

    @classmethod
    def _make(
        cls,
        operation: str,
        values: Tensor | None,
        *,
        layer: Layers | str = "unset",
        site: str | None = None,
        position: Position = "all",
        head: int | Sequence[int] | None = None,
    ) -> Self:
        if isinstance(layer, str):
            raise InputError("An edit needs layer=: a number, a list of them, or None for all.")
        site = site or ("resid_post" if head is None else HEADS)
        if Site.named(site).parts != "head" and head is not None:
            raise InputError(f'Heads are separate only at site "{HEADS}", not at {site}.')
        if isinstance(position, str):
            require_choice("position", position, POSITIONS)
        elif not (listed := _listed(position)) or not all(isinstance(index, Integral) for index in listed):
            raise InputError(f"A position is an index, a list of them, or one of {POSITIONS}; not {position!r}.")
        return cls(operation, layer, site, position, head, values)

    @classmethod
    def replace(cls, value: Any, **where: Any) -> Self:
        """Set the state to `value`: [d_model], or [text, d_model] for one each."""
        return cls._make("replace", _tensor(value, "value", (1, 2)), **where)

    @classmethod
    def add(cls, value: Any, *, scale: float = 1.0, **where: Any) -> Self:
        """Add `scale * value`: [d_model], or [text, d_model] for one each."""
        return cls._make("add", scale * _tensor(value, "value", (1, 2)), **where)

    @classmethod
    def zero(cls, **where: Any) -> Self:
        return cls._make("zero", None, **where)

    @classmethod
    def mean(cls, states: Any, **where: Any) -> Self:
        """Set the state to the mean of reference states: [row, d_model], or [row, layer, d_model] for all layers."""
        return cls._make("mean", _tensor(states, "reference", (2, 3)).mean(0), **where)

    @classmethod
    def project_out(cls, directions: Any, **where: Any) -> Self:
        """Remove the part along a direction [d_model], several [n, d_model], or a probe's, at its own layer."""
        fitted_on = getattr(directions, "format", None)
        if hasattr(directions, "directions"):
            where = {key: directions.meta[key] for key in ("layer", "site") if key in directions.meta} | where
            directions = directions.directions
        _, sizes, basis = torch.linalg.svd(torch.atleast_2d(_tensor(directions, "direction", (1, 2))), False)
        if not sizes[0] > 0:
            raise InputError("The direction to project out is zero.")
        # A probe's class directions sum to zero, which leaves one of them as rounding noise.
        return replace(cls._make("project_out", basis[sizes > 1e-6 * sizes[0]], **where), fitted_on=fitted_on)

    @property
    def texts(self) -> int | None:
        """How many texts this edit has a value each for, if it has."""
        per_text = self.operation in ("replace", "add") and self.values is not None and self.values.ndim == 2
        return len(self.values) if per_text and self.values is not None and len(self.values) > 1 else None

    def describe(self) -> dict[str, Any]:
        where = {name: str(getattr(self, name)) for name in ("operation", "layer", "site", "position", "head")}
        return where | {"values": None if self.values is None else tensor_hash(self.values)}

    def writes(self, rows: Sequence[Row], n_layers: int, n_heads: int, width: int) -> list[Write]:
        """This edit on some rows. Raises if it does not fit the model or a row."""
        if self.fitted_on and (used := next((r.format for r in rows if r.format not in (None, self.fitted_on)), None)):
            warn(f"This edit was fitted on {self.fitted_on}, and may not work on {used}. {self.fitted_on.advice(used)}")
        at = points((index, position) for index, row in enumerate(rows) for position in self._positions(row))
        mask = torch.ones(width) if self.head is None else self._heads(n_heads, width).flatten()
        values = None if self.values is None else self._widened(torch.atleast_2d(self.values), mask)
        which = None if self.texts is None else np.array([row.source for row in rows], dtype=int)[at[:, 0]]
        by_layer = self.operation == "mean" and self.values is not None and self.values.ndim == 2
        if by_layer and values is not None and len(values) != n_layers:
            raise InputError(f"The reference states have {len(values)} layers, and the model has {n_layers}.")
        found = []
        for layer in dict.fromkeys(resolve_layers(self.layer, n_layers)):
            if self.operation == "project_out":
                found.append(Write(self.site, layer, at, basis=values))
            else:
                at_layer = values[layer, None] if by_layer and values is not None else values
                found.append(Write(self.site, layer, at, 1.0 if self.operation == "add" else 1 - mask, at_layer, which))
        return found

    def _heads(self, n_heads: int, width: int) -> Float[Tensor, "head d_head"]:
        mask = torch.zeros(n_heads, width // n_heads)
        for head in _listed(self.head):
            require_choice("head", head, range(n_heads))
            mask[head] = 1
        return mask

    def _widened(self, values: Float[Tensor, "n given"], mask: Float[Tensor, "width"]) -> Float[Tensor, "n width"]:
        """Values at the site's full width, from either that width or the chosen heads' own."""
        head_width = int(mask.sum())
        if values.shape[1] == head_width:
            return values.new_zeros(len(values), len(mask)).index_copy_(1, mask.nonzero()[:, 0], values)
        if values.shape[1] != len(mask) or self.operation == "project_out":
            raise InputError(f"This edit's values have width {values.shape[1]}, and {self.site} here has {head_width}.")
        return values * mask

    def _positions(self, row: Row) -> Iterable[int]:
        length = row.prompt_length
        if not isinstance(self.position, str):
            if outside := [index for index in _listed(self.position) if not -length <= index < length]:
                raise InputError(f"The prompt of {row.text[:60]!r} has {length} tokens, so no position {outside[0]}.")
            return sorted({index % length for index in _listed(self.position)})
        spans = {"all": (0, len(row.ids)), "prompt": (0, length), "generated": (length, len(row.ids))}
        if self.position == "subject":
            return row.subject_tokens()
        return range(*spans[self.position]) if self.position in spans else [row.position(self.position)]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) else [value]

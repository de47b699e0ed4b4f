"""A block's heads and MLP as functions of their own inputs, for following one path while the rest stays frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import ModelError
from lumos_mi.core.sites import HEAD_INPUTS
from lumos_mi.models.attribution import back_through
from lumos_mi.models.backends.native import NativeBackend
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.engine.heads import affine, each_result, unfused

_ROWS_AT_ONCE = 2048


class Components:
    """Use it inside `with model.components()`. Results are on the device and in the dtype of what is given.

    Attributes:
        mlp_input: The site that the MLP reads, which is resid_pre where it runs beside attention.
    """

    def __init__(self, engine: Engine) -> None:
        if not isinstance(engine.backend, NativeBackend):
            raise engine.backend.cannot("follow paths between heads")
        if reason := engine.backend.missing.get("attn_out"):
            raise ModelError(f"This model has no separate paths between its heads: {reason}.")
        if engine.edits or engine.backend.has_user_hooks():
            raise ModelError("Paths are followed on the model as it is. Leave `model.edit`, and remove your own hooks.")
        self._backend, self._family, self._heads = engine.backend, engine.backend.family, engine.n_heads
        self.mlp_input = "resid_pre" if "resid_mid" in engine.backend.missing else "resid_mid"

    def _through(self, layer: int, paths: Sequence[str | None], states: Tensor) -> Tensor:
        block, found = self._backend.block(layer), []
        for passed in states.flatten(0, -2).to(self._backend.device, self._backend.dtype).split(_ROWS_AT_ONCE):
            for path in filter(None, paths):
                passed = block.get_submodule(path)(passed)
            found.append(passed.to(states))
        return torch.cat(found).unflatten(0, states.shape[:-1])

    def mlp(self, layer: int, stream: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """What the MLP would add, if it read this stream."""
        return self._through(layer, self._family.mlp, stream)

    def project(self, layer: int, site: str, stream: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch width"]:
        """The queries, keys or values that the heads would have, if they read this stream."""
        family, index = self._family, HEAD_INPUTS.index(site)
        states = self._through(layer, [family.attn_norm, family.projections[index]], stream)
        if family.fused:
            return unfused(states, family.fused_groups(self._heads))[..., index, :].flatten(-2)
        if (path := family.head_norms[index]) is None:
            return states
        # OLMo 2 normalises all heads together, and Qwen 3 each apart.
        norm: Any = self._backend.block(layer).get_submodule(path)
        return self._through(layer, [path], states.unflatten(-1, (-1, norm.weight.numel()))).flatten(-2)

    def project_each(
        self, layer: int, site: str, streams: Float[Tensor, "*batch head d_model"]
    ) -> Float[Tensor, "*batch head d_head"]:
        """`project`, where each head reads a stream of its own."""
        family, index, count = self._family, HEAD_INPUTS.index(site), streams.shape[-2]
        if family.head_norms[index]:
            # The norm may need what the other heads would make of this head's stream.
            return self.project(layer, site, streams).unflatten(-1, (count, -1)).diagonal(0, -3, -2).mT
        matrix, bias = affine(self._backend.block(layer).get_submodule(family.projections[index]), streams)
        both = [matrix, matrix.new_zeros(matrix.shape[1]) + bias]
        if family.fused:
            both = [unfused(own, family.fused_groups(count))[..., index, :].flatten(-2) for own in both]
        matrix, bias = (own.unflatten(-1, (count, -1)) for own in both)
        return torch.einsum("...hd,dhs->...hs", self._through(layer, [family.attn_norm], streams), matrix) + bias

    def _results(self, layer: int, z: Float[Tensor, "n width"]) -> Float[Tensor, "n head d_model"]:
        return each_result(self._backend.block(layer).get_submodule(self._family.z), z, self._heads)

    def head_changes(
        self, layer: int, z: Float[Tensor, "n width"], other: Float[Tensor, "n width"]
    ) -> Float[Tensor, "n head d_model"]:
        """How attn_out changes when one head at a time has its z from `other`. A norm after attention is run again."""
        changes = self._results(layer, other - z)
        if not self._family.normalises_attention:
            return changes
        written = self._through(layer, [self._family.z], z)[:, None]
        normed = self._through(layer, [self._family.attn_out], torch.cat([written, written + changes], 1))
        return normed[:, 1:] - normed[:, :1]

    def head_shares(self, layer: int, z: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch head d_model"]:
        """Each head's part of attn_out. A norm after attention scales them all as it scales their sum."""
        flat = z.flatten(0, -2)
        shares = self._results(layer, flat)
        if self._family.normalises_attention:
            norm = self._backend.block(layer).get_submodule(self._family.attn_out)
            written = self._through(layer, [self._family.z], flat)
            # A bias is scaled too, so the heads share it.
            shares = shares + (written - shares.sum(1))[:, None] / self._heads
            shares = shares * back_through(norm, written, flat.new_ones(1, 1))[:, None]
        return shares.unflatten(0, z.shape[:-1])

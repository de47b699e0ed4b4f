"""A block's heads and MLP: what each writes straight to the logits, and each as a function of its own input."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import align_module_device
from jaxtyping import Float, Int
from torch import Tensor, nn

from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.sites import HEAD_INPUTS
from lumos_mi.core.text import shared_length
from lumos_mi.models.backends.base import finite_logits
from lumos_mi.models.backends.native import Hook, NativeBackend
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.engine.heads import affine, each_result, unfused
from lumos_mi.models.interventions import Read, points
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.prompts.rows import Row
from lumos_mi.views.figure import Figure, Size, display
from lumos_mi.views.heatmap import plot_heatmap
from lumos_mi.views.panels import drawn

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects:
    """Parts of `total`, the logit of `tokens[0]` less that of `tokens[1]`.

    Attributes:
        rest: What no head, MLP or embedding accounts for: biases, and any edits to the stream.
    """

    heads: Float[np.ndarray, "layer head"]
    mlps: Float[np.ndarray, "layer"]
    embedding: float
    total: float
    tokens: tuple[str, str]

    @property
    def rest(self) -> float:
        return float(self.total - self.embedding - self.heads.sum() - self.mlps.sum())

    def to_frame(self) -> pd.DataFrame:
        rows: list[tuple[Any, ...]] = [("embedding", None, None, self.embedding)]
        for layer, (heads, mlp) in enumerate(zip(self.heads, self.mlps, strict=True)):
            rows += [*(("head", layer, head, value) for head, value in enumerate(heads)), ("mlp", layer, None, mlp)]
        frame = pd.DataFrame([*rows, ("rest", None, None, self.rest)], columns=["component", "layer", "head", "value"])
        return frame.astype({"layer": "Int64", "head": "Int64"})

    def plot(self, *, ax: Any = None, size: Size = None) -> Figure:
        columns = [*(f"head {head}" for head in range(self.heads.shape[1])), "MLP"]
        title = f"Direct effects on {self.tokens[0]!r} against {self.tokens[1]!r} (total {self.total:.2f})"
        values = np.c_[self.heads, self.mlps]
        return drawn(lambda: plot_heatmap(values, range(len(values)), columns, title, "logits"), ax, size)

    def __repr__(self) -> str:
        largest = self.to_frame().sort_values("value", key=abs, ascending=False).head(8)
        return f"DirectEffects(total {self.total:.3f})\n{largest.to_string(index=False)}"

    def _repr_html_(self) -> str:
        return display(self.plot())


def attribute_pair(engine: Engine, encoder: Encoder, answer: Row, foil: Row) -> DirectEffects:
    split = shared_length(answer.ids, foil.ids)
    if split in (len(answer.ids), len(foil.ids)):
        raise InputError(f"{answer.text!r} and {foil.text!r} have no token at which they differ. Add a full stop.")
    tokens = np.array([[answer.ids[split], foil.ids[split]]])
    parts, embedding, total = direct_effects(engine, [replace(answer, ids=answer.ids[:split])], tokens)
    names = (encoder.piece(answer, split), encoder.piece(foil, split))
    return DirectEffects(parts[0, :, :-1], parts[0, :, -1], float(embedding[0]), float(total[0]), names)


def direct_effects(
    engine: Engine, rows: Sequence[Row], tokens: Int[np.ndarray, "row 2"]
) -> tuple[Float[np.ndarray, "row layer head+1"], Float[np.ndarray, "row"], Float[np.ndarray, "row"]]:
    """At each row's last token: each head's part and then the MLP's; the embedding's; and the whole difference."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return direct_effects(engine, rows, tokens)
    backend = engine.backend
    if not isinstance(backend, NativeBackend):
        raise backend.cannot("attribute logits to heads")
    if not backend.is_streamed:
        backend.require_gradients()
    layers, at = range(engine.n_layers), points((index, len(row.ids) - 1) for index, row in enumerate(rows))
    reads = [Read("z", layers, at), Read("mlp_out", layers, at), Read("resid_pre", [0], at)]
    states = engine.run(rows, [*reads, Read("resid_post", layers[-1:], at)]).states
    z, mlp, embedding, final = (part.to(backend.device) for part in states)
    norm, *head = backend.readout()
    with backend.running():
        with torch.enable_grad():
            normed = backend.through([norm], final[:, 0]).detach().requires_grad_()
            logits = finite_logits(backend.through(head, normed), final[:, 0])
            logits = logits.gather(1, torch.from_numpy(tokens).to(logits.device))
            total = logits[:, 0] - logits[:, 1]
            (toward,) = torch.autograd.grad(total.sum(), normed)
        toward = back_through(norm, final[:, 0], toward)
        parts = []
        for layer in layers:
            block = backend.block(layer)
            project, toward_written = block.get_submodule(backend.family.z), toward
            with torch.enable_grad():
                heads = z[:, layer].clone().requires_grad_()
                written = project(heads.to(backend.dtype)).to(heads)
            if backend.family.normalises_attention:
                toward_written = back_through(block.get_submodule(backend.family.attn_out), written.detach(), toward)
            (reach,) = torch.autograd.grad(written, heads, toward_written.to(written))
            by_head = (reach * heads).unflatten(1, (engine.n_heads, -1)).sum(2)
            parts.append(torch.cat([by_head, (mlp[:, layer] * toward).sum(1, keepdim=True)], 1))
        found = torch.stack(parts, 1), (embedding[:, 0] * toward).sum(1), total.detach()
    first, second, third = (part.cpu().double().numpy() for part in found)
    return first, second, third


def _acting(norm: nn.Module, inputs: Float[Tensor, "row d_model"]) -> nn.Module:
    """The norm itself; or, where an adapter has wrapped it with tuned copies, the one that a call reaches."""
    if not list(norm.children()):
        return norm
    reached: list[nn.Module] = []
    with ExitStack() as hooks:
        for inner in (module for module in norm.modules() if not list(module.children())):
            hooks.enter_context(inner.register_forward_pre_hook(Hook(lambda module, _: reached.append(module))))
        norm(inputs[:1].to(next(norm.parameters()).dtype))
    if len(reached) != 1:
        raise ModelError(f"Nothing can be attributed through a {type(norm).__name__}, which is not one plain norm.")
    return reached[0]


def back_through(
    norm: Any, inputs: Float[Tensor, "row d_model"], toward: Float[Tensor, "row d_model"]
) -> Float[Tensor, "row d_model"]:
    """A direction on a norm's output as one on its input. With its scale frozen, a norm is affine."""
    norm = _acting(norm, inputs)
    toward = toward.to(inputs)
    if isinstance(norm, nn.LayerNorm):
        with align_module_device(norm):
            toward = toward if norm.weight is None else toward * norm.weight.to(inputs)
        return (toward - toward.mean(1, keepdim=True)) / (inputs.var(1, correction=0, keepdim=True) + norm.eps).sqrt()
    # An RMS norm's gain is its weight, or in Gemma one more than that. `forward` fires no hook.
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0
    gain, opposite = norm.forward(torch.stack([ones := torch.ones_like(inputs[0]), -ones])).detach().to(inputs)
    if not gain.any() or not torch.equal(gain, -opposite):
        raise ModelError(f"Nothing can be attributed through a {type(norm).__name__}, which is no RMS norm.")
    return toward * gain * ((1 + epsilon) / (inputs.square().mean(1, keepdim=True) + epsilon)).sqrt()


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
                # Experts take only a batch of sequences.
                passed = block.get_submodule(path)(passed[None])[0]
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

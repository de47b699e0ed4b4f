"""TransformerLens's bridge, through its own hook points."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.core.errors import ModelError
from lumos_mi.core.sites import SITES
from lumos_mi.models.backends.base import Backend
from lumos_mi.models.families import missing_sites, native_sites
from lumos_mi.models.fingerprint import fingerprint, identify, parameter_hashes
from lumos_mi.models.packing import Batch
from lumos_mi.models.taps import Place, Taps


def build_bridge(hf: Any, *, ours: bool) -> Any:
    """TransformerLens rewrites the model it wraps, so a user's model is copied first."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    try:
        return build_bridge_from_module(hf if ours else copy.deepcopy(hf), type(hf).__name__, hf_config=hf.config)
    except ValueError as error:
        raise ModelError(f"TransformerLens cannot wrap {type(hf).__name__}: {error}") from error


class BridgeBackend(Backend):
    name = "transformer_lens"
    unembeds_in_float32 = False

    def __init__(self, bridge: Any) -> None:
        super().__init__(bridge.original_model)
        self.bridge = bridge
        self.missing = missing_sites(self.config, parallel=bridge.cfg.parallel_attn_mlp) | native_sites()

    def forward(self, batch: Batch, taps: Taps) -> None:
        def visit(place: Place, tensor: Tensor, hook: Any) -> Tensor:
            return taps.visit(*place, tensor)

        stops = taps.stops()
        hooks = [(SITES[site].hook_name(layer), partial(visit, (layer, site))) for layer, site in stops]
        with self.bridge.hooks(fwd_hooks=hooks):
            self.bridge(torch.from_numpy(batch.ids).to(self.device), stop_at_layer=stops[-1][0] + 1)
        if missed := set(stops) - set(taps.visits):
            raise self.cannot(f"reach {min(missed)[1]} on this architecture")

    def unembed(self, states: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocab"]:
        states = states.to(self.device, self.dtype)[None]
        for name in ("ln_final", "project_out", "unembed"):
            if (module := getattr(self.bridge, name, None)) is not None:
                states = module(states)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(states[0] / cap) if cap else states[0]

    def attention(self, batch: Batch, taps: Taps) -> Float[Tensor, "layer head query key"]:
        patterns = []

        def keep(pattern: Tensor, hook: Any) -> None:
            patterns.append(pattern[0].cpu())

        names = [f"blocks.{layer}.attn.hook_pattern" for layer in range(self.config.num_hidden_layers)]
        with self.bridge.hooks(fwd_hooks=[(name, keep) for name in names]):
            self.forward(batch, taps)
        if not patterns:
            raise self.cannot("read attention patterns on this architecture")
        return torch.stack(patterns)

    def plain_logits(self, ids: Int[Tensor, "1 token"]) -> Float[Tensor, "token vocab"]:
        return self.bridge(ids.to(self.device))[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        training = self.bridge.training
        try:
            self.bridge.training = False
            with super().running():
                yield
        finally:
            self.bridge.training = training

    def has_user_hooks(self) -> bool:
        return any(point.fwd_hooks for point in self.bridge.hook_dict.values())

    def weights(self) -> dict[str, Any]:
        """The fingerprint covers transformers' own parameters, so that it agrees with the other backends."""
        hashes = parameter_hashes(self.hf)
        with torch.device("meta"):
            bare = type(self.hf)(self.hf.config)
        return {
            "parameters": sum(parameter.numel() for parameter in bare.parameters()),
            **identify({name: hashes.get(name, "") for name, _ in bare.named_parameters(remove_duplicate=False)}),
            "bridge_fingerprint": fingerprint(hashes),
            "processed": bool(getattr(self.bridge, "_weights_processed", False)),
        }

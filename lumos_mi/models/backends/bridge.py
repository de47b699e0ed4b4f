"""TransformerLens's bridge, through its own hook points."""

import copy
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lumos_mi.core.errors import LumosError, ModelError
from lumos_mi.core.sites import PATTERN, SITES
from lumos_mi.models.backends.base import Backend, user_hooks
from lumos_mi.models.engine.packing import Batch
from lumos_mi.models.engine.taps import Stop, Taps
from lumos_mi.models.engine.threads import Turn
from lumos_mi.models.families import missing_sites, native_sites
from lumos_mi.models.fingerprint import fingerprint, identify

# TransformerLens has an attention of its own, which these settings never reach. Half precision could hide that.
_ASSUMED = {"scale_attn_weights": True, "is_causal": True}
_CHECKED_TOKENS = 16


def bridged(hf: Any, *, ours: bool) -> "BridgeBackend":
    """TransformerLens rewrites the model it wraps, so a user's model is copied first, and each is run beforehand."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    _require_no_hooks(hf)
    wrapped, config = (hf if ours else copy.deepcopy(hf)).eval(), hf.config.get_text_config()
    length = min(_CHECKED_TOKENS, getattr(config, "max_position_embeddings", _CHECKED_TOKENS))
    ids = torch.linspace(0, config.vocab_size // 2, length).long()[None]
    with torch.no_grad():
        plain = wrapped(input_ids=ids.to(wrapped.device), use_cache=False).logits[0]
    adapted = {module for module in wrapped.modules() if hasattr(module, "base_layer")}
    try:
        bridge = build_bridge_from_module(wrapped, type(hf).__name__, hf_config=hf.config)
        backend = BridgeBackend(bridge, None if ours else hf)
        backend.built_with = backend.added_hooks()
        with backend.running(), ExitStack() as hooks:
            for module in adapted:
                hooks.enter_context(module.register_forward_pre_hook(lambda own, _: adapted.discard(own)))
            logits = backend.plain_logits(ids)
            backend.unchecked_logits(torch.zeros(1, config.hidden_size))
    except LumosError:
        raise
    except Exception as error:
        raise ModelError(f"TransformerLens cannot run this {type(hf).__name__}: {error!r}") from error
    if not backend.is_precise:
        # Rounding alone may spoil one token, so all are judged together.
        logits, plain = ((own.float() - own.float().mean(-1, keepdim=True)).view(1, -1) for own in (logits, plain))
    if adapted:
        raise backend.cannot("apply this model's adapter, unless it is merged first")
    if plain.isfinite().all() and not backend.agree(logits, plain):
        rounding = "" if backend.is_precise else ", or else half precision is too coarse for this model"
        raise ModelError(
            f"TransformerLens gives this {config.model_type} model other logits than transformers does. It ignores a "
            f'setting of the config or a module that you have changed{rounding}. Load the model with backend="native".'
        )
    return backend


def _require_no_hooks(hf: nn.Module) -> None:
    if user_hooks(hf.modules()):
        raise ModelError(
            "The model has hooks of your own, and TransformerLens runs a rewritten copy that may pass them by. Remove "
            'them, or load the model with backend="native".'
        )


class BridgeBackend(Backend):
    name = "transformer_lens"
    unembeds_in_float32 = False

    def __init__(self, bridge: Any, original: nn.Module | None = None) -> None:
        """`original` is the user's model, of which the bridge has a copy."""
        super().__init__(bridge.original_model)
        self.bridge, self._original = bridge, original and weakref.ref(original)
        self.wrappers = [bridge]
        # On some families, TransformerLens needs hooks of its own.
        self.built_with: set[int] = set()
        for setting, assumed in _ASSUMED.items():
            if (given := getattr(self.config, setting, assumed)) != assumed:
                raise self.cannot(f"honour {setting}={given} in the config")
        self.missing = missing_sites(self.config, parallel=bridge.cfg.parallel_attn_mlp) | native_sites()

    def forward(self, batch: Batch, taps: Taps) -> None:
        def visit(place: Stop, tensor: Tensor, hook: Any) -> Tensor:
            return taps.visit(*place, tensor)

        stops = taps.stops()
        hooks = [(SITES[site].hook_name(layer), partial(visit, (layer, site))) for layer, site in stops]
        with self.bridge.hooks(fwd_hooks=hooks):
            self.bridge(torch.from_numpy(batch.ids).to(self.device), stop_at_layer=stops[-1][0] + 1)
        if missed := set(stops) - set(taps.visits):
            raise self.cannot(f"reach {min(missed)[1]} on this architecture")

    def readout(self) -> list[nn.Module]:
        modules = (getattr(self.bridge, name, None) for name in ("ln_final", "project_out", "unembed"))
        return [module for module in modules if module is not None]

    def unchecked_logits(self, states: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocab"]:
        states = states.to(self.device, self.dtype)[None]
        for module in self.readout():
            states = module(states)
        return self.bridge.adapter.apply_output_logits_transform(states[0])

    def attention(self, batch: Batch, taps: Taps) -> Float[Tensor, "layer head query key"]:
        patterns = []

        def keep(pattern: Tensor, hook: Any) -> None:
            patterns.append(pattern[0].cpu())

        with self.bridge.hooks(fwd_hooks=[(SITES[PATTERN].hook_name(layer), keep) for layer in range(self.n_layers)]):
            self.forward(batch, taps)
        if not patterns:
            raise self.cannot("read attention patterns on this architecture")
        return torch.stack(patterns)

    def plain_logits(self, ids: Int[Tensor, "1 token"]) -> Float[Tensor, "token vocab"]:
        return self.bridge(ids.to(self.device))[0]

    def require_hooks_heard(self) -> None:
        if self._original and (original := self._original()):
            _require_no_hooks(original)
        super().require_hooks_heard()

    def added_hooks(self) -> set[int]:
        return super().added_hooks().union(user_hooks(self.bridge.hook_dict.values())) - self.built_with

    def weights(self) -> dict[str, Any]:
        """The fingerprint covers transformers' own parameters, so that it agrees with the other backends."""
        with Turn():
            hashes = self.parameter_hashes()
            with torch.device("meta"):
                bare = type(self.hf)(self.hf.config)
        return {
            "parameters": sum(parameter.numel() for parameter in bare.parameters()),
            **identify({name: hashes.get(name, "") for name, _ in bare.named_parameters(remove_duplicate=False)}),
            "bridge_fingerprint": fingerprint(hashes),
            "processed": bool(getattr(self.bridge, "_weights_processed", False)),
        }

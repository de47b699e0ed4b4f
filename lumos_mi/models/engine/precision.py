"""The final norm and the unembedding of a half-precision model, computed in float32.

Logits can be large, while only their differences matter. Pythia's are near 1,000, where bfloat16 counts in fours.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from jaxtyping import Float
from torch import Tensor, nn

from lumos_mi.models.engine.taps import is_fast_cuda
from lumos_mi.models.loading.weight_files import WeightFiles

# The unembedding is widened this many numbers at a time, so that no float32 copy of it is ever held.
_CPU_PIECE, _ACCELERATOR_PIECE = 1 << 21, 1 << 26


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its weights alone say what it does."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return type(module) is nn.Linear and not module.weight.is_meta and not has_hooks


def _has_wide_products(weight: Any, states: Tensor) -> bool:
    """Whether torch can multiply in half precision here, and give the float32 sums. That has no gradient."""
    has_them = is_fast_cuda(weight.device) and weight.itemsize == 2 and hasattr(torch.ops.aten.mm, "dtype")
    needs_gradient = torch.is_grad_enabled() and (states.requires_grad or weight.requires_grad)
    return has_them and not needs_gradient and torch.cuda.get_device_capability(weight.device) >= (8, 0)


class WideReadout:
    """The model's own modules and weights stay as they are."""

    def __init__(self) -> None:
        # By weight; or by module and name where accelerate has offloaded it, and so makes it anew for each use.
        self._lost: dict[Any, Tensor] = {}

    def restore(self, hf: Any, modules: Sequence[nn.Module], files: WeightFiles) -> None:
        """Keep what rounding took from these modules' weights, where their files hold more digits."""
        named = ((module, own, weight) for module in modules for own, weight in module.named_parameters())
        keys = {weight: (module, own) if weight.is_meta else weight for module, own, weight in named}
        for name, weight in hf.named_parameters():
            if weight in keys and name in files and files[name].dtype != weight.dtype:
                lost = [(p.float() - p.to(weight.dtype).float()).bfloat16() for _, p in files.pieces(name)]
                self._lost[keys[weight]] = torch.cat(lost).to("cpu" if weight.is_meta else weight.device)

    def weight(self, weight: Tensor, rows: Any = slice(None), key: Any = None) -> Tensor:
        wide, lost = weight[rows].float(), self._lost.get(key or weight)
        return wide if lost is None else wide + lost[rows].to(wide.device)

    def _offloaded(self, module: nn.Module, states: Float[Tensor, "n width"]) -> Float[Tensor, "n out"]:
        """accelerate's own forward would put the half-precision weights back, so a copy without it runs."""
        twin = copy.copy(module)
        vars(twin).pop("forward")
        with align_module_device(module):
            wide = {own: self.weight(weight, key=(module, own)) for own, weight in module.named_parameters()}
        vars(twin)["_parameters"] = module._parameters | wide
        return twin(states.to(wide["weight"].device))

    def through(self, modules: Sequence[Any], states: Float[Tensor, "n width"]) -> Float[Tensor, "n out"]:
        states = states.float()
        for module in modules:
            if is_plain_linear(module) and _has_wide_products(module.weight, states):
                states = self._in_halves(module, states.to(module.weight.device))
            elif is_plain_linear(module):
                step = (_CPU_PIECE if states.is_cpu else _ACCELERATOR_PIECE) // states.shape[-1]
                starts = range(0, len(module.weight), step)
                states = torch.cat([self.linear(module, states, slice(at, at + step)) for at in starts], -1)
            elif has_offloaded_params(module):
                states = self._offloaded(module, states)
            else:
                weights = {name: self.weight(weight) for name, weight in module.named_parameters()}
                states = torch.func.functional_call(module, weights, (states,))
        return states

    def _in_halves(self, module: Any, states: Float[Tensor, "n width"]) -> Float[Tensor, "n out"]:
        """Each state as the sum of two in half precision, whose products a GPU makes ten times as fast."""
        weight, high = module.weight, states.to(module.weight.dtype)
        both = torch.mm(torch.cat([high, (states - high).to(high)]), weight.T, out_dtype=torch.float32)
        found = both[: len(states)] + both[len(states) :]
        if weight in self._lost:
            found += torch.mm(states.bfloat16(), self._lost[weight].T, out_dtype=torch.float32)
        return found if module.bias is None else found.add_(self.weight(module.bias))

    def linear(self, module: Any, states: Float[Tensor, "n width"], rows: Any) -> Float[Tensor, "n row"]:
        """Some of a plain linear layer's outputs."""
        bias = None if module.bias is None else self.weight(module.bias, rows)
        return nn.functional.linear(states.to(module.weight.device), self.weight(module.weight, rows), bias)

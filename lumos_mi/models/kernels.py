"""fp32 linear layers through oneDNN, which torch ships but does not use for them by default.

MKL, the default, leaves AVX-512 unused on AMD processors. With AVX2 alone it is as fast, except on a wide model's
products of few rows, which are most of generation. The arithmetic is fp32 either way.
LUMOS_MI_ONEDNN=0 keeps the default.
"""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode

# Below this many weights, the call costs more than it saves.
_SMALLEST = 1 << 16
_MOST_ROWS = {"AVX512": math.inf, "AVX2": 128}
_NARROWEST_FOR_AVX2 = 768


class _OneDnnLinear(TorchFunctionMode):
    is_over = False

    def __init__(self, most_rows: float) -> None:
        super().__init__()
        self._most_rows = most_rows

    def _suits(self, inputs: Any, weight: Any) -> bool:
        return (
            type(weight) is torch.nn.Parameter
            and type(inputs) is torch.Tensor
            and weight.dtype == inputs.dtype == torch.float32
            and weight.is_cpu
            and weight.numel() >= _SMALLEST
            and inputs.shape[:-1].numel() <= self._most_rows
            and not torch.is_grad_enabled()
        )

    def __exit__(self, *details: object) -> None:
        """After Ctrl-C, garbage collection may end this mode late, when another is on top of torch's stack."""
        self.is_over = True
        while isinstance(top := _get_current_function_mode(), _OneDnnLinear) and top.is_over:
            super().__exit__(*details)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if kwargs or self.is_over:
            return func(*args, **(kwargs or {}))
        if func is torch.nn.functional.linear and len(args) == 3 and self._suits(args[0], args[1]):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        # GPT-2 stores its weights transposed and calls addmm.
        if func is torch.addmm and len(args) == 3 and args[0].ndim == 1 and self._suits(args[1], args[2]):
            return torch.ops.mkldnn._linear_pointwise(args[1], args[2].T, args[0], "none", [], "")
        return func(*args)


def fast_linear(device: torch.device, d_model: int) -> AbstractContextManager[Any]:
    capability = torch.backends.cpu.get_cpu_capability()
    usable = (
        device.type == "cpu"
        and (capability == "AVX512" or (capability == "AVX2" and d_model >= _NARROWEST_FOR_AVX2))
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and os.environ.get("LUMOS_MI_ONEDNN") != "0"
    )
    return _OneDnnLinear(_MOST_ROWS[capability]) if usable else nullcontext()

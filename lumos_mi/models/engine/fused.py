"""Modules that transformers writes as many operations, and that torch has as one kernel."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def _gelu(module: Any, x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:
        return type(module).forward(module, x)
    return nn.functional.rms_norm(x, module.weight.shape, module.weight, module.variance_epsilon)


_ON_ANY_DEVICE = {"NewGELUActivation": _gelu}
_ON_CUDA = _ON_ANY_DEVICE | {
    f"{own}RMSNorm": _rms_norm for own in ("Olmo2", "Olmo3", "Llama", "Mistral", "Qwen2", "Qwen3")
}


class _Fused:
    """A module's forward, for this thread alone."""

    def __init__(self, module: nn.Module, kernel: Callable[[Any, Tensor], Tensor]) -> None:
        self._module, self._kernel, self._thread = module, kernel, threading.current_thread()

    def __call__(self, x: Tensor) -> Tensor:
        is_ours = threading.current_thread() is self._thread
        return (self._kernel if is_ours else type(self._module).forward)(self._module, x)


def is_stock(module: nn.Module) -> bool:
    """Whether it runs torch's or transformers' own code. functools.wraps copies a name, but not the globals."""
    library = getattr(type(module).forward, "__globals__", {}).get("__name__", "").partition(".")[0]
    return library in ("torch", "transformers") and isinstance(vars(module).get("forward"), _Fused | None)


def unfuse(hf: nn.Module) -> None:
    for module in hf.modules():
        if isinstance(vars(module).get("forward"), _Fused):
            del vars(module)["forward"]


@contextmanager
def fusing(hf: nn.Module, *, on_cuda: bool) -> Iterator[None]:
    """Hooks fire as before, and results differ only by rounding. Blocks nest."""
    kernels = _ON_CUDA if on_cuda else _ON_ANY_DEVICE
    known = (module for module in hf.modules() if type(module).__name__ in kernels)
    chosen = [module for module in known if "forward" not in vars(module) and is_stock(module)]
    try:
        for module in chosen:
            vars(module)["forward"] = _Fused(module, kernels[type(module).__name__])
        yield
    finally:
        for module in chosen:
            vars(module).pop("forward", None)

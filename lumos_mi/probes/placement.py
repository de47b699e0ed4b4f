"""Where ridge probes are fitted. Large ones go to a GPU, as float64 tensors, and pass through the same code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

# Below these a CPU is as fast.
_FEWEST_NUMBERS, _SHORTEST_SIDE = 1 << 20, 512
# A fit holds about this many copies of the states, and of their Gram matrix.
_COPIES, _GRAMS = 6, 32

_named: ContextVar[Any] = ContextVar("device", default=None)


@contextmanager
def fitting_on(device: Any) -> Iterator[None]:
    """In this block probes may use only that device. With None, as outside it, they take the best one present."""
    before = _named.set(device)
    try:
        yield
    finally:
        _named.reset(before)


def gpu_for(x: Any) -> Any:
    """The GPU on which these states are worth fitting and have room, if there is one."""
    if not isinstance(x, np.ndarray) or x.size < _FEWEST_NUMBERS:
        return None
    if (side := min(x.size // x.shape[-1], x.shape[-1])) < _SHORTEST_SIDE:
        return None
    import torch

    from lumos_mi.models import devices

    device = torch.device(_named.get() or ("cuda" if torch.cuda.is_available() else "cpu"))
    suits = device.type != "cpu" and devices.has_float64(device)
    return device if suits and 8 * (_COPIES * x.size + _GRAMS * side**2) < devices.free_memory(device) else None


def placed(x: Any) -> Any:
    if (device := gpu_for(x)) is None:
        return x
    import torch

    return torch.from_numpy(np.require(x, requirements=["C", "W"])).to(device).double()


def library_of(x: Any) -> Any:
    """numpy or torch, which name their functions alike."""
    if isinstance(x, np.ndarray):
        return np
    import torch

    return torch


def beside(x: Any, array: np.ndarray) -> Any:
    """An array of float64, where `x` is."""
    return array if isinstance(x, np.ndarray) else library_of(x).tensor(array).to(x)


def on_host(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()

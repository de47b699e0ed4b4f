"""A step of generation as a CUDA graph. Python takes longer to launch a step's kernels than a GPU takes to run them."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lumos_mi.models.engine.fused import is_stock
from lumos_mi.models.engine.taps import Array, is_fast_cuda, on_device
from lumos_mi.models.families import steady_length

Step = Callable[[Sequence[Tensor]], Tensor]
# While it records, torch cannot get memory by giving back what it has cached.
_ROOM_TO_RECORD = 2 << 30
# Each device's newest graph, whose working memory the next one uses again.
_newest: dict[torch.device, Any] = {}


def can_record(hf: Any) -> bool:
    """A graph repeats kernels and not Python, so only the libraries' own code may run, on one GPU."""
    devices = {weight.device for weight in hf.parameters()}
    return (
        list(map(is_fast_cuda, devices)) == [True]
        and not torch.is_autocast_enabled("cuda")
        and steady_length(hf.config) == np.inf
        and all(map(is_stock, hf.modules()))
    )


@cache
def _stream(device: torch.device) -> Any:
    """cuBLAS takes memory for each stream at its first use, which must not be in a graph."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        square = torch.ones(16, 16, device=device)
        nn.functional.linear(square @ square, square, square[0])
    return stream


def record(device: torch.device, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Note the kernels that a step launches, without running them. The result runs them, on the same memory."""
    graph, shared = torch.cuda.CUDAGraph(), _newest[device].pool() if device in _newest else None
    if torch.cuda.mem_get_info(device)[0] < _ROOM_TO_RECORD:
        torch.cuda.empty_cache()
    with torch.cuda.stream(_stream(device)):
        try:
            graph.capture_begin(shared, capture_error_mode="thread_local")
            found = step()
        finally:
            graph.capture_end()
    _newest[device] = graph

    def again() -> Tensor:
        graph.replay()
        return found

    return again


class Recorded:
    """Runs steps. One that comes twice running is recorded, and after that only its arrays are swapped."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._last: Hashable = None
        self._recorded: Hashable = None
        self._given: Sequence[Array] = ()
        self._buffers: list[Tensor] = []

    def run(self, step: Step, arrays: Sequence[Array], outline: Hashable) -> Tensor:
        """The `outline` is all that decides the step's kernels, besides the arrays' shapes."""
        outline = outline, *(array.shape for array in arrays)
        if outline == self._recorded:
            for buffer, old, new in zip(self._buffers, self._given, arrays, strict=True):
                if new is not old and not np.array_equal(new, old):
                    buffer.copy_(on_device(new, torch.device("cpu"), self._dtype), non_blocking=True)
        else:
            buffers = [on_device(array, self._device, self._dtype).clone() for array in arrays]
            if outline != self._last:
                self._last = outline
                return step(buffers)
            self._again, self._recorded, self._buffers = record(self._device, lambda: step(buffers)), outline, buffers
        self._given = arrays
        return self._again()

"""The devices that there are: which to use, how much room each has, and what to do when it runs out."""

import gc
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from lumos_mi.core.errors import InputError, ModelError, require_choice, warn
from lumos_mi.models.engine.taps import is_fast_cuda

AUTO = "auto"
# In order of preference.
ACCELERATORS = ["cuda", "mps"]
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _count(kind: str) -> int:
    module = torch.get_device_module(kind)
    return module.device_count() if module.is_available() else 0


def devices_like(device: str | torch.device) -> list[torch.device]:
    """Every device of the same kind."""
    kind = torch.device(device).type
    return [torch.device("cpu")] if kind == "cpu" else [torch.device(kind, index) for index in range(_count(kind))]


def choose_device(asked: str | torch.device | None) -> str:
    """The name of the device that was asked for, which may be "auto"; or else that of the best one present."""
    best = next((kind for kind in ACCELERATORS if _count(kind)), "cpu")
    if asked in (None, AUTO) and best == "cpu" and (reason := _why_no_cuda()):
        warn(f"This machine has an NVIDIA GPU, but the CPU will be used. {reason}")
    # accelerate would cast the weights on their way to a Mac's GPU, which can crash.
    if asked is None or (asked == AUTO and best == "mps"):
        return best
    kind, colon, index = str(asked).partition(":")
    if kind.lower() == "gpu":
        raise InputError(f"Unknown device {str(asked)!r}. An NVIDIA GPU is cuda, and a Mac's is mps.")
    require_choice("device", kind, [*ACCELERATORS, "cpu", AUTO])
    if colon and (kind == AUTO or not index.isdecimal()):
        raise InputError(f"Unknown device {str(asked)!r}. A device is named like cpu, cuda or cuda:1.")
    if kind in ACCELERATORS and (count := _count(kind)) <= int(index or 0):
        found = f"only {count}, counted from 0" if count else "none"
        reason = _why_no_cuda() if kind == "cuda" and not count else ""
        raise ModelError(f"The device {asked} was asked for, but torch finds {found} on this machine. {reason}".strip())
    return str(asked)


def _why_no_cuda() -> str:
    """Why torch cannot use a GPU that the driver lists; or "" if there is none, or it was hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    if not listed.startswith(b"GPU"):
        return ""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it."
    return (
        f"torch was built for CUDA {torch.version.cuda}, and the driver may be older. Install a torch for the CUDA "
        "version that nvidia-smi shows, and check CUDA_VISIBLE_DEVICES."
    )


def free_memory(device: str | torch.device) -> int:
    """In bytes. A Mac's GPU shares the CPU's memory, and may use only a part of it."""
    device = torch.device(device)
    if device.type not in ("cpu", "mps"):
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    limits = [psutil.virtual_memory().available, *_left_in_cgroups()]
    if device.type == "mps":
        limits.append(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return max(min(limits), 0)


def _left_in_cgroups() -> Iterator[int]:
    """A container or a Slurm job may have far less than its machine. Cached files give way, so they do not count."""
    with suppress(OSError):
        own = Path(_OWN_CGROUP.read_text().rpartition("::/")[2].strip())
        for group in (own, *own.parents):
            with suppress(OSError, ValueError, KeyError):
                used = dict(map(str.split, (_CGROUPS / group / "memory.stat").read_text().splitlines()))["anon"]
                yield int((_CGROUPS / group / "memory.max").read_text()) - int(used)


def fits(weights: float, room: float) -> bool:
    """Whether weights of this many bytes leave enough to work in: a tenth of their size, and up to 1 GiB."""
    return 1.1 * weights + min(weights, 2**30) <= room


def has_float64(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def stacked(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """On the first one's device, since each layer's states lie where its weights do."""
    return torch.stack([tensor.to(tensors[0].device) for tensor in tensors], dim)


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Begin a copy to the CPU. The result waits for that alone, and not for work that CUDA is given meanwhile."""
    if not is_fast_cuda(tensor.device):
        found = tensor.cpu()
        return lambda: found
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream(tensor.device).record_event()
    return lambda: done.synchronize() or copy


def ran_out(error: BaseException) -> bool:
    """Whether the error is a lack of memory, which each kind of device reports in its own way."""
    is_said = isinstance(error, RuntimeError) and any(message in str(error).lower() for message in _OUT_OF_MEMORY)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def give_back() -> None:
    """Call it outside the `except` block, whose traceback keeps the failed pass's tensors alive."""
    gc.collect()
    for kind in filter(_count, ACCELERATORS):
        torch.get_device_module(kind).empty_cache()

"""What a model is now, which no name or revision settles: hashes of its weights, and of its wiring."""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import transformers as tf
import xxhash
from accelerate.utils import align_module_device
from torch import Tensor, nn

from lumos_mi.core.files import digest
from lumos_mi.models.devices import fetch
from lumos_mi.models.engine.threads import Turn
from lumos_mi.models.families import is_scratch

# Their code is known by its name, so that a new version of one does not make every capture stale.
_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "transformer_lens", "nnsight")
# The first two do nothing in evaluation mode, and dynamic rotary embeddings keep their own state in the last.
_IDLE = ("training", "gradient_checkpointing", "max_seq_len_cached")
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter")
_DEEPEST = 4
# A GPU hands its weights over this many numbers at a time, to each of a few threads.
_PIECE, _MOST_THREADS = 1 << 23, 8


def tensor_hash(tensor: Tensor) -> str:
    return pieces_hash(
        tensor.detach().reshape(-1).split(_PIECE) if tensor.is_cuda else [tensor], tensor.dtype, tensor.shape
    )


def pieces_hash(pieces: Iterable[Tensor], dtype: torch.dtype, shape: torch.Size) -> str:
    """The hash of the tensor whose rows these are."""
    whole = xxhash.xxh3_128()
    for piece in pieces:
        whole.update(fetch(piece.detach())().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"{whole.hexdigest()}:{dtype}:{list(shape)}"


def parameter_hashes(model: nn.Module, known: Mapping[str, str] | None = None) -> dict[str, str]:
    """A hash of every byte of each parameter, under its transformers name. Those that are `known` are not read."""
    known, hashes = known or {}, dict[str, Future[str]]()
    done: dict[nn.Module, dict[str, Future[str]]] = {}
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
        for path, module in model.named_modules(remove_duplicate=False):
            if module not in done:
                own = module.named_parameters(recurse=False)
                wanted = {name: weight for name, weight in own if f"{clean_path(path)}.{name}" not in known}
                is_offloaded = any(weight.is_meta for weight in wanted.values())
                with align_module_device(module, "cpu" if is_offloaded else None):
                    done[module] = {name: pool.submit(tensor_hash, module.get_parameter(name)) for name in wanted}
                    wait(done[module].values() if is_offloaded else ())
            hashes |= {f"{clean_path(path)}.{name}": value for name, value in done[module].items()}
    return {**known, **{name: value.result() for name, value in hashes.items()}}


def clean_path(path: str) -> str:
    """A module's path without the wrappers that TransformerLens and torch.compile put round it."""
    return path.replace("._original_component", "").replace("._orig_mod", "")


def fingerprint(hashes: dict[str, str]) -> str:
    return digest(hashes)[:16]


def identify(hashes: dict[str, str]) -> dict[str, str]:
    """The fingerprint of the whole, and of each block: a checkpoint may carry only some of another's shards."""
    blocks: dict[int, list[str]] = defaultdict(list)
    for name in sorted(hashes):
        if number := re.search(r"\.(\d+)\.", name):
            blocks[int(number[1])].append(hashes[name])
    each = " ".join(digest(blocks[number])[:10] for number in sorted(blocks))
    return {"fingerprint": fingerprint(hashes), "block_fingerprints": each}


def wiring(hf: nn.Module, device: torch.device, end_tokens: Collection[int]) -> dict[str, str]:
    """Hashes that change when a live model is altered in a way that leaves its parameters as they were."""
    with Turn():
        found = _parts(hf)
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else "off"
    return {name: digest(part)[:12] for name, part in found.items()} | {
        "autocast": str(autocast).removeprefix("torch."),
        "end tokens": " ".join(map(str, sorted(end_tokens))),
    }


def _parts(hf: nn.Module) -> dict[str, Any]:
    kinds, settings, adapters, buffers = {}, {}, {}, {}
    for name, module in hf.named_modules(remove_duplicate=False):
        if "_orig_mod" in module._modules:
            continue
        path, held = clean_path(name), vars(module)
        kinds[path] = type(module).__name__, _described(module.forward)
        adapters[path] = [_described(held[switch]) for switch in _ADAPTER_SWITCHES if switch in held]
        if not isinstance(module, tf.PreTrainedModel):
            public = (key for key in held if key[0] != "_" and key not in (*_IDLE, "forward"))
            settings[path] = {key: _described(held[key]) for key in public if not is_scratch(module, key)}
        # Frequencies that have been set back to the original ones are one tensor under two names.
        named = module.named_buffers(recurse=False, remove_duplicate=False)
        buffers[path] = [_described(buffer) for key, buffer in named if not is_scratch(module, key)]
    return {"modules": kinds, "adapters": adapters, "module settings": settings, "buffers": buffers}


def _described(value: Any, depth: int = 0) -> Any:
    """A value as plain data that is the same in every process. Any other object is known only by its class."""
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if isinstance(value, Tensor):
        return "" if value.is_meta else tensor_hash(value)
    inner = partial(_described, depth=depth + 1)
    if depth < _DEEPEST and isinstance(value, list | tuple | dict):
        return [inner(item) for item in (value.items() if isinstance(value, dict) else value)]
    if depth < _DEEPEST and isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    function = getattr(value, "_torchdynamo_orig_callable", value)
    function = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(function):
        return function.__name__ if inspect.isroutine(function) else type(value).__name__
    # functools.wraps copies a function's name and module, but not its globals.
    if depth >= _DEEPEST or function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return function.__qualname__
    code, outer = function.__code__, []
    # A variable of the enclosing function may not have a value yet.
    with suppress(ValueError):
        outer = [*inspect.getclosurevars(function)[:2]]
    return [code.co_code.hex(), *map(inner, (code.co_consts, code.co_names, function.__defaults__, *outer))]

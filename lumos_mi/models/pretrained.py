"""Reading a published or saved model's weights: onto one device, over several, or as a stream."""

import tempfile
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from lumos_mi.core.errors import ModelError, some
from lumos_mi.core.progress import notify, size_text
from lumos_mi.models.backends.streamed import StreamedBackend
from lumos_mi.models.devices import AUTO, choose_device, devices_like, fits, free_memory
from lumos_mi.models.streaming import without_weights
from lumos_mi.models.weight_files import WeightFiles


class Placement(NamedTuple):
    """What `load_model` was asked for. `stream` is None if the weights are to be streamed only where they must."""

    device: str | torch.device | None
    dtype: torch.dtype
    stream: bool | None


def load_weights(name: str, revision: str | None, config: Any, asked: Placement) -> tuple[Any, WeightFiles | None]:
    """The transformers model, and its files where they may be needed again."""
    device, dtype = choose_device(asked.device), asked.dtype
    if dtype == torch.float64 and device.startswith("mps"):
        raise ModelError('A Mac\'s GPU has no float64. Use float32, or device="cpu".')
    if asked.stream and device == AUTO:
        raise ModelError('A streamed model runs on one device, so leave out device="auto".')
    if asked.stream is not False and device != AUTO:
        empty = without_weights(config, dtype)
        size, room = empty.num_parameters() * dtype.itemsize, free_memory(device)
        shortage = f"The weights of {name} take {size_text(size)}, and {device} has {size_text(room)} free."
        if asked.stream or not fits(size, room):
            others = devices_like(device) if asked.device is None and not asked.stream else []
            if len(others) > 1 and fits(size, sum(map(free_memory, others))):
                notify(f"{shortage} They will be spread over {len(others)} devices.")
                device = AUTO
            elif files := WeightFiles.of(name, revision, empty.base_model_prefix):
                reason = "" if asked.stream else f"{shortage} stream=False (--no-stream) would load them anyway. "
                notify(f"{reason}Streaming {name} on {device} in {_named(dtype)}, one block at a time.")
                return _streamed(empty, name, revision, files, device), files
            elif asked.stream:
                raise ModelError(f"Streaming reads safetensors files, and {name} has none. save_pretrained makes them.")
    hf = _whole(name, revision, config, device, dtype)
    places = dict.fromkeys(map(str, getattr(hf, "hf_device_map", {"": hf.device}).values()))
    notify(f"Loaded {name} on {', '.join(f'cuda:{p}' if p.isdecimal() else p for p in places)} in {_named(dtype)}.")
    return hf, WeightFiles.of(name, revision, hf.base_model_prefix) if dtype.itemsize < 4 else None


def _named(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _streamed(hf: Any, name: str, revision: str | None, files: WeightFiles, device: str) -> Any:
    # As in transformers, a model without this file ends its text as its config says.
    with suppress(OSError):
        hf.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
    StreamedBackend(hf, files, torch.empty(0, device=device).device)
    return hf


def _whole(name: str, revision: str | None, config: Any, device: str, dtype: torch.dtype) -> Any:
    # Casting on the way to a Mac's GPU can crash, so only CUDA gets its weights directly.
    placement: dict[str, Any] = {"device_map": device} if device.startswith(("cuda", AUTO)) else {}
    if device == AUTO:
        # What fits in no memory goes to disk, for as long as the model lives.
        spill = tempfile.TemporaryDirectory(prefix="lumos_mi-")
        placement["offload_folder"] = spill.name
    kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    hf, report = kind.from_pretrained(
        name, dtype=dtype, output_loading_info=True, revision=revision, trust_remote_code=False, **placement
    )
    if device == AUTO:
        weakref.finalize(hf, spill.cleanup)
    if report["missing_keys"]:
        raise ModelError(f"{name} lacks weights, which would be random: {some(sorted(report['missing_keys']), 4)}.")
    return hf if placement else hf.to(device)

"""Giving a model memory of its own. transformers leaves a weight mapped from its file, if it needs no cast or move."""

from bisect import bisect
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lumos_mi.core.errors import ModelError
from lumos_mi.core.progress import size_text
from lumos_mi.models.devices import free_memory
from lumos_mi.models.weight_files import WeightFiles


def unmap(hf: Any, files: WeightFiles | None = None) -> None:
    """Each parameter stays the same object. Give `files` only if the model is as they left it.

    Reading a weight from them again leaves the mapped pages untouched, so it is never in memory twice.
    """
    for name, own in _mapped(hf).items():
        with torch.inference_mode(own.is_inference()):
            if files is not None and name in files and _is_as_stored(own, name, files):
                own.data = files.read(name, own.dtype)
            else:
                own.data = own.data.clone()


def require_room_to_unmap(hf: Any) -> None:
    if (size := sum(own.nbytes for own in _mapped(hf).values())) > (room := free_memory("cpu")):
        raise ModelError(
            f"The model's weights are mapped from its files, and would change with them. They take {size_text(size)}, "
            f"and {size_text(room)} are free. Give the model's name or folder instead, so that it is streamed."
        )


def _is_as_stored(weight: Tensor, name: str, files: WeightFiles) -> bool:
    return (files[name].shape, files[name].dtype) == (weight.shape, weight.dtype) and weight.is_contiguous()


def _mapped(hf: Any) -> dict[str, Tensor]:
    """torch cannot resize memory that it does not own. Linux also tells which of that belongs to a file."""
    tensors = dict(hf.named_parameters()) | dict(hf.named_buffers())
    plain = {name: own for name, own in tensors.items() if type(own) in (Tensor, nn.Parameter) and own.is_cpu}
    lent = {name: own for name, own in plain.items() if not own.is_sparse and not own.untyped_storage().resizable()}
    with suppress(OSError):
        lines = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines() if lent else ())
        spans = (span for span, mode, _, _, inode, *_ in lines if mode.endswith(b"p") and int(inode))
        edges = [int(edge, 16) for span in spans for edge in span.split(b"-")]
        return {name: own for name, own in lent.items() if bisect(edges, own.data_ptr()) % 2}
    return lent

"""A model whose blocks stay on disk. Two are in memory at a time: the one that is running, and the next."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from lumos_mi.core.errors import ModelError, some
from lumos_mi.models.families import family_of
from lumos_mi.models.fingerprint import pieces_hash, tensor_hash
from lumos_mi.models.weight_files import WeightFiles

Weights = dict[str, nn.Parameter]


def set_weights(module: nn.Module, weights: Weights) -> None:
    for name, weight in weights.items():
        owner, _, own = name.rpartition(".")
        module.get_submodule(owner)._parameters[own] = weight


def _empty(like: Tensor, device: torch.device | str) -> nn.Parameter:
    return nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device=device), requires_grad=False)


def without_weights(config: Any, dtype: torch.dtype) -> Any:
    """The model's modules and buffers, with parameters that take no memory."""
    with init_empty_weights(include_buffers=False):
        hf = AutoModelForCausalLM.from_config(config, dtype=dtype)
    hf.tie_weights()
    return hf.eval()


class Stream:
    """Gives a model from `without_weights` all that lies outside its blocks, and then one block at a time.

    The input embedding, unless the unembedding shares it, stays in its file, and is read where it is needed.
    """

    def __init__(self, hf: Any, files: WeightFiles, device: torch.device) -> None:
        self._files, self._device, self._path = files, device, family_of(hf.config).blocks
        self._blocks = hf.get_submodule(self._path)
        self.dtype: torch.dtype = hf.get_input_embeddings().weight.dtype
        self._hashes: dict[str, str] = {}
        self._fill_the_rest(hf)
        self._absent = [dict(block.named_parameters()) for block in self._blocks]
        self._staged = [self._room("cpu"), self._room("cpu")]
        self._on_device = None if device.type == "cpu" else self._room(device)
        self._reader = ThreadPoolExecutor(1)
        self._present: int | None = None
        self._ahead: tuple[int, Future[None]] | None = None

    def _room(self, device: torch.device | str) -> Weights:
        return {name: _empty(weight, device) for name, weight in self._absent[0].items()}

    def _fill_the_rest(self, hf: Any) -> None:
        names: dict[Tensor, list[str]] = {}
        for name, weight in hf.named_parameters(remove_duplicate=False):
            names.setdefault(weight, []).append(name)
        stored = {weight: next((n for n in own if n in self._files), None) for weight, own in names.items()}
        if wrong := [names[w][0] for w, n in stored.items() if n is None or self._files.mapped(n).shape != w.shape]:
            raise ModelError(f"{hf.name_or_path} lacks weights, or holds them in another shape: {some(wrong, 4)}.")
        embedding = hf.get_input_embeddings().weight
        for weight, name in stored.items():
            assert name is not None
            if weight is embedding and len(names[weight]) == 1:
                cast = (piece.to(self.dtype) for _, piece in self._files.pieces(name))
                self._hashes[name] = pieces_hash(cast, self.dtype, weight.shape)
                set_weights(hf, {name: nn.Parameter(self._files.mapped(name), requires_grad=False)})
            elif not name.startswith(f"{self._path}."):
                self._files.fill(name, filled := _empty(weight, self._device))
                set_weights(hf, dict.fromkeys(names[weight], filled))
        for module in hf.modules():
            module._buffers.update({name: own.to(self._device) for name, own in module.named_buffers(recurse=False)})

    def _read(self, layer: int, room: Weights) -> None:
        for own, weight in room.items():
            self._files.fill(name := f"{self._path}.{layer}.{own}", weight)
            if name not in self._hashes:
                self._hashes[name] = tensor_hash(weight)

    def fetch(self, layer: int) -> None:
        """Give this block its weights, take the last one's away, and begin to read the next."""
        if layer == self._present:
            return
        leaving, self._present = self._present, None
        if leaving is not None:
            set_weights(self._blocks[leaving], self._absent[leaving])
        if self._ahead is not None:
            self._ahead[1].exception()
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[0] == layer:
            ahead[1].result()
        else:
            self._read(layer, self._staged[1])
        self._staged.reverse()
        for name, weight in (self._on_device or {}).items():
            weight.copy_(self._staged[0][name])
        set_weights(self._blocks[layer], self._on_device or self._staged[0])
        self._present, following = layer, (layer + 1) % len(self._blocks)
        self._ahead = following, self._reader.submit(self._read, following, self._staged[1])

    def hashes(self) -> dict[str, str]:
        """Those of the weights that stay on disk, as they would be in memory. Each is taken when it is first read."""
        for layer, weights in enumerate(self._absent):
            if any(f"{self._path}.{layer}.{own}" not in self._hashes for own in weights):
                self.fetch(layer)
        return dict(self._hashes)

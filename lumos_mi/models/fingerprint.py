"""Hashes of the weights as they are now, since a name or revision does not settle what they are."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
import xxhash
from accelerate.utils import align_module_device
from torch import Tensor, nn

from lumos_mi.core.files import digest


def tensor_hash(tensor: Tensor) -> str:
    return pieces_hash([tensor], tensor.dtype, tensor.shape)


def pieces_hash(pieces: Iterable[Tensor], dtype: torch.dtype, shape: torch.Size) -> str:
    """The hash of the tensor whose rows these are."""
    whole = xxhash.xxh3_128()
    for piece in pieces:
        whole.update(piece.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return f"{whole.hexdigest()}:{dtype}:{list(shape)}"


def parameter_hashes(model: nn.Module, known: Mapping[str, str] | None = None) -> dict[str, str]:
    """A hash of every byte of each parameter, under its transformers name. Those that are `known` are not read."""
    hashes = dict(known or {})
    done: dict[nn.Module, dict[str, str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if module not in done:
            own = module.named_parameters(recurse=False)
            wanted = {name: weight for name, weight in own if f"{clean_path(path)}.{name}" not in (known or {})}
            is_offloaded = any(weight.is_meta for weight in wanted.values())
            with align_module_device(module, "cpu" if is_offloaded else None):
                done[module] = {name: tensor_hash(module.get_parameter(name)) for name in wanted}
        hashes |= {f"{clean_path(path)}.{name}": value for name, value in done[module].items()}
    return hashes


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

"""Attention over a tree, in bands of neighbouring nodes. Each band meets only the keys that it can see.

A node sees little but its own ancestors, so attention over all pairs would be mostly masked work.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# One band for this many keys, unless it would then have fewer queries than make a call worth its cost.
_KEYS, _FEWEST_QUERIES = 64, 8
# Gathering keys costs time too, so bands must spare this share of the pairs.
_LEAST_SAVING = 0.3


class _Bands(NamedTuple):
    """`keys` are those of each band in turn, and a band's mask tells how many queries and keys it has."""

    keys: Int[Tensor, "seen"]
    masks: list[Float[Tensor, "1 1 query key"]]


def _gathered(
    tensor: Float[Tensor, "1 head key d_head"], keys: Int[Tensor, "seen"], sizes: list[int]
) -> Iterable[Float[Tensor, "1 head own d_head"]]:
    """One band at a time, since a long prompt's would fill the memory. A gradient keeps them all anyway."""
    if tensor.requires_grad:
        return tensor.index_select(2, keys).split(sizes, 2)
    return (tensor.index_select(2, own) for own in keys.split(sizes))


class _BandedMask(Tensor):
    """An ordinary additive mask to everything but torch's fused attention, which it runs band by band."""

    bands: _Bands

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        mask = kwargs.get("attn_mask")
        with torch._C.DisableTorchFunctionSubclass():
            if func is not scaled_dot_product_attention or not isinstance(mask, cls):
                return func(*args, **kwargs)
            (query, *frozen), (keys, masks) = args, mask.bands
            # One split has a cheap gradient, where each slice's would be as large as the whole.
            queries = query.split([own.shape[2] for own in masks], 2)
            seen = (_gathered(tensor, keys, [own.shape[3] for own in masks]) for tensor in frozen)
            parts = [
                func(*own, **kwargs | {"attn_mask": part}) for *own, part in zip(queries, *seen, masks, strict=True)
            ]
            # In the memory order that the fused kernel gives, which the model then reads without a copy.
            return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)


def banded(mask: Float[Tensor, "1 1 node key"], sees: Bool[np.ndarray, "node key"]) -> Float[Tensor, "1 1 node key"]:
    """The same mask, which brings its bands where they save work."""
    count = min(sees.shape[1] // _KEYS, len(sees) // _FEWEST_QUERIES)
    spans = [slice(*ends) for ends in pairwise(np.linspace(0, len(sees), count + 1, dtype=int).tolist())]
    seen = [torch.from_numpy(np.flatnonzero(sees[span].any(0))) for span in spans]
    pairs = sum((span.stop - span.start) * len(keys) for span, keys in zip(spans, seen, strict=True))
    if count < 2 or pairs > (1 - _LEAST_SAVING) * sees.size:
        return mask
    carrier = mask.as_subclass(_BandedMask)
    masks = [mask[:, :, span].index_select(3, keys) for span, keys in zip(spans, seen, strict=True)]
    carrier.bands = _Bands(torch.cat(seen), masks)
    return carrier

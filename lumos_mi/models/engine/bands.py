"""Attention over a tree, in bands of neighbouring nodes. Each band meets only the keys that it can see.

A node sees little but its own ancestors, so attention over all pairs would be mostly masked work. The bands are of one
size, so one call of torch's attention serves them all.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

from lumos_mi.models.engine.taps import on_device

_FEWEST_QUERIES = 64
# A GPU's kernel would otherwise copy the mask in every layer, to align its rows.
ALIGNED = 16
# Gathering keys costs time too, so bands must spare this share of the pairs.
_LEAST_SAVING = 0.3
_ABOUT_SHAPE = (Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.dtype.__get__, Tensor.dim, Tensor.size)  # type: ignore[attr-defined]


def additive(sees: Bool[Tensor, "*pairs"], dtype: torch.dtype) -> Float[Tensor, "*pairs"]:
    """Eager attention misreads a boolean mask, and Pythia's scores outgrow a small constant."""
    return (~sees).to(dtype).mul_(torch.finfo(dtype).min)


class _Bands(NamedTuple):
    keys: Int[Tensor, "band*key"]
    mask: Float[Tensor, "band 1 query key"]

    def attend(
        self,
        query: Float[Tensor, "1 head node d_head"],
        keys: Float[Tensor, "1 head all d_head"],
        values: Float[Tensor, "1 head all d_head"],
        **options: Any,
    ) -> Float[Tensor, "1 head node d_head"]:
        (count, _, height, _), nodes = self.mask.shape, query.shape[2]
        query, keys, values = (own[0].transpose(0, 1) for own in (query, keys, values))
        seen = (own.index_select(0, self.keys.to(own.device)) for own in (keys, values))
        parts = pad(query, (0, 0, 0, 0, 0, count * height - nodes)), *seen
        options["attn_mask"] = self.mask.to(query.device)
        found = scaled_dot_product_attention(
            *(own.unflatten(0, (count, -1)).transpose(1, 2) for own in parts), **options
        )
        return found.transpose(1, 2).flatten(0, 1)[None, :nodes].transpose(1, 2)


class _BandedMask(Tensor):
    """torch's fused attention runs its bands. Anything else gets the whole mask, which is made only then."""

    bands: _Bands
    whole: Callable[[], Float[Tensor, "1 1 node key"]]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and isinstance(mask := kwargs.get("attn_mask"), cls):
            return mask.bands.attend(*args, **kwargs)
        if func is Tensor.to and isinstance(args[-1], torch.device | str | int):
            # accelerate moves each block's arguments to its device.
            return args[0]
        if func not in _ABOUT_SHAPE:
            args, kwargs = tree_map_only(cls, lambda own: own.whole(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def tree_mask(
    sees: Bool[np.ndarray, "node key"], device: torch.device, dtype: torch.dtype, *, in_bands: bool
) -> Float[Tensor, "1 1 node key"]:
    """An additive mask, which brings its bands where they save work."""

    def whole() -> Float[Tensor, "1 1 node key"]:
        return additive(on_device(sees, device), dtype)[None, None]

    # With as many queries in a band as each has keys, no key is gathered more than a few times.
    count = len(sees) // max(_FEWEST_QUERIES, int(np.count_nonzero(sees)) // len(sees)) if in_bands else 0
    if count < 2:
        return whole()
    height = -(-len(sees) // count)
    bands = [sees[start : start + height] for start in range(0, len(sees), height)]
    seen = np.stack([band.any(0) for band in bands])
    width = -(-int(seen.sum(1).max()) // ALIGNED) * ALIGNED
    if width > (1 - _LEAST_SAVING) * sees.shape[1]:
        return whole()
    # A band is filled up with keys that it does not see, and the last with queries that see all.
    keys, visible = np.argsort(~seen, 1, kind="stable")[:, :width], np.ones((len(bands), 1, height, width), dtype=bool)
    for band, own, out in zip(bands, keys, visible, strict=True):
        out[0, : len(band)] = band.take(own, 1)
    carrier = torch.empty((), dtype=dtype).expand(1, 1, *sees.shape).as_subclass(_BandedMask)
    carrier.bands = _Bands(on_device(keys.ravel(), device), additive(on_device(visible, device), dtype))
    carrier.whole = cache(whole)
    return carrier

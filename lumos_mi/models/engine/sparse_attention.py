"""Attention for rows in the midst of generation, which reads each row's own keys where they lie in the cache.

A row sees a few hundred of the cache's thousands of keys. Masking the others wastes nearly all the work, and gathering
its own into one tensor takes as long as the rest of the model.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "lumos_mi_sparse"


class Sight:
    """What one step's nodes attend to. The rows' nodes come first, and then those of a tree that joins.

    Args:
        sees: The places in the cache that each row attends to.
        tree: The places that the tree's nodes attend to, under `tree_mask`: its stem's, and their own.
    """

    def __init__(
        self,
        sees: Bool[np.ndarray, "row place"],
        tree: Int[np.ndarray, "key"],
        tree_mask: Float[Tensor, "1 1 node key"] | None,
    ) -> None:
        self._places = [np.flatnonzero(own) for own in sees]
        self._tree, self._tree_mask = torch.from_numpy(tree), tree_mask
        self._pattern: Tensor | None = None

    def attend(
        self,
        module: nn.Module,
        query: Float[Tensor, "1 head node d_head"],
        keys: Float[Tensor, "1 key_head place d_head"],
        values: Float[Tensor, "1 key_head place d_head"],
        **options: Any,
    ) -> Float[Tensor, "1 node head d_head"]:
        count, parts = len(self._places), []
        if count:
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            own = self._of_rows(query[0, :, :count].to(keys.dtype) * scale, keys[0], values[0])
            parts.append(own.transpose(0, 1)[None].to(query.dtype))
        if self._tree_mask is not None:
            theirs = (cached.index_select(2, self._tree).to(query.dtype) for cached in (keys, values))
            parts.append(sdpa_attention_forward(module, query[:, :, count:], *theirs, self._tree_mask, **options)[0])
        return torch.cat(parts, 1)

    def _of_rows(
        self,
        query: Float[Tensor, "head row d_head"],
        keys: Float[Tensor, "key_head place d_head"],
        values: Float[Tensor, "key_head place d_head"],
    ) -> Float[Tensor, "head row d_head"]:
        # The heads that share a row's keys come one after another, and so find them in the processor's cache.
        grouped = query.unflatten(0, (len(keys), -1)).transpose(1, 2)
        if self._pattern is None:
            self._pattern = self._pairs(grouped.shape[2], keys)
        starts, columns = self._pattern.crow_indices(), self._pattern.col_indices()
        scores = torch.sparse.sampled_addmm(self._pattern, grouped.flatten(0, 2), keys.flatten(0, 1).T, beta=0).values()
        # numpy reduces runs of numbers three times as fast as torch does. `flat` shares its memory with `scores`.
        flat, edges = scores.numpy(), starts.numpy()
        flat -= np.repeat(np.maximum.reduceat(flat, edges[:-1]), np.diff(edges))
        sums = nn.functional.embedding_bag(
            columns,
            values.flatten(0, 1),
            starts,
            mode="sum",
            per_sample_weights=scores.exp_(),
            include_last_offset=True,
        )
        sums /= torch.from_numpy(np.add.reduceat(flat, edges[:-1]))[:, None]
        return sums.view(grouped.shape).transpose(1, 2).flatten(0, 1)

    def _pairs(self, sharing: int, keys: Float[Tensor, "key_head place d_head"]) -> Tensor:
        """A sparse matrix with an entry for each query and each key that it sees. `sharing` heads use each key."""
        key_heads, room, _ = keys.shape
        places = torch.from_numpy(np.concatenate([np.tile(own, sharing) for own in self._places]))
        columns = (torch.arange(key_heads)[:, None] * room + places).flatten()
        lengths = torch.tensor(list(map(len, self._places))).repeat_interleave(sharing)
        starts = nn.functional.pad(lengths.repeat(key_heads).cumsum(0), (1, 0))
        shape = (len(starts) - 1, key_heads * room)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(starts, columns, keys.new_zeros(len(columns)), shape, check_invariants=False)

    def as_mask(self) -> Tensor:
        """transformers hands a four-dimensional mask to each layer's attention as it is, so one carries the sight."""
        mask: Any = torch.empty(1, 1, 0, 0)
        mask.sight = self
        return mask


def _attend(
    module: nn.Module, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not hasattr(attention_mask, "sight"):
        # A user is calling the transformers model in another thread.
        return sdpa_attention_forward(module, query, keys, values, attention_mask, **options)
    return attention_mask.sight.attend(module, query, keys, values, **options), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)


@contextmanager
def attending_sparsely(configs: Sequence[Any]) -> Iterator[None]:
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation = _NAME
        yield
    finally:
        for config, usual in zip(configs, before, strict=True):
            config._attn_implementation = usual

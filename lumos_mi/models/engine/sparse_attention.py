"""A CPU's attention for rows in the midst of generation, which reads each row's own keys alone.

It is nearly twice as fast there as attention by lanes. torch's sparse products do not take half precision.
"""

import warnings

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")


def pairs(sees: Bool[Tensor, "row reached"], sharing: int, keys: Float[Tensor, "key_head place d_head"]) -> Tensor:
    """A sparse matrix with an entry for each query and each key that it sees. `sharing` heads use each key."""
    (key_heads, room, _), seen = keys.shape, [np.flatnonzero(own) for own in sees.numpy()]
    places = torch.from_numpy(np.concatenate([np.tile(own, sharing) for own in seen]))
    columns = (torch.arange(key_heads)[:, None] * room + places).flatten()
    lengths = torch.tensor(list(map(len, seen))).repeat_interleave(sharing)
    starts = nn.functional.pad(lengths.repeat(key_heads).cumsum(0), (1, 0))
    shape = (len(starts) - 1, key_heads * room)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(starts, columns, keys.new_zeros(len(columns)), shape, check_invariants=False)


def attend(
    query: Float[Tensor, "row head d_head"],
    keys: Float[Tensor, "key_head place d_head"],
    values: Float[Tensor, "key_head place d_head"],
    pattern: Tensor,
) -> Float[Tensor, "row head d_head"]:
    """The query is scaled already, and `pattern` is from `pairs`."""
    # The heads that share a row's keys come one after another, and so find them in the processor's cache.
    grouped = query.unflatten(1, (len(keys), -1)).transpose(0, 1)
    starts, columns = pattern.crow_indices(), pattern.col_indices()
    scores = torch.sparse.sampled_addmm(pattern, grouped.flatten(0, 2), keys.flatten(0, 1).T, beta=0).values()
    # numpy reduces runs of numbers three times as fast as torch does. `flat` shares its memory with `scores`.
    flat, edges = scores.numpy(), starts.numpy()
    flat -= np.repeat(np.maximum.reduceat(flat, edges[:-1]), np.diff(edges))
    sums = nn.functional.embedding_bag(
        columns, values.flatten(0, 1), starts, mode="sum", per_sample_weights=scores.exp_(), include_last_offset=True
    )
    sums /= torch.from_numpy(np.add.reduceat(flat, edges[:-1]))[:, None]
    return sums.view(grouped.shape).transpose(0, 1).flatten(1, 2)

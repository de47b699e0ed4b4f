"""Rotary embeddings whose frequencies depend on the length of the input: longrope and dynamic NTK scaling."""

import math
from typing import Any


def steady_length(config: Any) -> float:
    """The most tokens at which a token's state is the same whatever else is in the batch, or comes after it."""
    given = getattr(config, "rope_parameters", None) or {}
    # A model with several kinds of layer may have parameters for each.
    kinds = [own for own in given.values() if isinstance(own, dict)] or [given]
    return min(_steady_length(config, kind) for kind in kinds)


def _steady_length(config: Any, parameters: dict[str, Any]) -> float:
    kind = parameters.get("rope_type") or ""
    if kind == "longrope":
        return parameters["original_max_position_embeddings"]
    return config.max_position_embeddings if "dynamic" in kind else math.inf


def is_scratch(module: Any, name: str) -> bool:
    """Whether such an embedding rewrites this attribute of its own for each input."""
    is_state = name.endswith(("inv_freq", "max_seq_len_cached")) and "original" not in name
    return is_state and steady_length(getattr(module, "config", None)) < math.inf

"""Whether a checkpoint's weights are the ones that its config describes. transformers only logs a difference."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from lumos_mi.core.errors import ModelError, some
from lumos_mi.core.progress import notify

# Masks and constants that older libraries saved among the weights.
_CONSTANTS = re.compile(
    r"\.((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|position_ids|version|_extra_state)$"
)


def require_fitting(what: str, missing: Collection[str], reshaped: Collection[str], unused: Collection[str]) -> None:
    if missing:
        raise ModelError(f"{what} lacks weights, which would be random: {some(sorted(missing), 4)}.")
    if reshaped:
        raise ModelError(f"{what} holds weights in another shape than its config gives: {some(sorted(reshaped), 4)}.")
    if unused:
        raise ModelError(
            f"{what} holds weights that its config leaves unused, so it would not be the model that was saved: "
            f"{some(sorted(unused), 4)}. Correct the config; or, if that is meant, load it yourself and pass the model."
        )


def unused_within(hf: Any, keys: Iterable[str]) -> list[str]:
    """Of keys that the model has no place for, those within its own modules. Others, like a value head, lie apart."""
    own = {name for module in (hf, hf.base_model) for name, _ in module.named_children()} | {"embed_out"}
    weights = {key for key in keys if not _CONSTANTS.search(key)}
    within = {key for key in weights if key.removeprefix(f"{hf.base_model_prefix}.").partition(".")[0] in own}
    if apart := weights - within:
        notify(f"Left out, as no part of the language model: {some(sorted(apart), 4)}.")
    return list(within)

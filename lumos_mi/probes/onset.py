"""The onset layer: where a probe first beats a control, allowing for having looked at every layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from lumos_mi.core.stats import resample_means


def _first_of_two(above: Bool[np.ndarray, "*batch layer"]) -> Int[np.ndarray, "*batch"]:
    """The index of the first of two consecutive layers that are above, or the number of layers for never."""
    count = above.shape[-1]
    starts = np.where(above[..., :-1] & above[..., 1:], np.arange(count - 1), count)
    return starts.min(-1, initial=count)


def onset(
    gain: Float[np.ndarray, "row layer"], clusters: Int[np.ndarray, "row"], layers: Sequence[int], seed: int
) -> tuple[dict[str, Any], Int[np.ndarray, "resample"]]:
    """The first of two consecutive layers whose simultaneous 95% band lies above zero.

    None means never. `half_peak` is the first layer to reach half the peak gain, where there is an onset.
    Each resample's onset comes too, with never counted as one layer past the last.
    """
    mean, resampled = gain.mean(0), resample_means(gain, clusters, seed)
    # Rows that all agree have no spread; one row's worth keeps a handful of them from proving anything.
    spread = np.maximum(resampled.std(0), 1 / len(np.unique(clusters)))
    reach = spread * max(np.quantile((np.abs(resampled - mean) / spread).max(1), 0.95), 1.96)
    index, indices = int(_first_of_two(mean > reach)), _first_of_two(resampled > reach)
    named = [*layers, None]
    found = {
        "onset": named[index],
        "low": named[min(index, int(np.quantile(indices, 0.025, method="lower")))],
        "high": named[max(index, int(np.quantile(indices, 0.975, method="higher")))],
        "never": float((indices == len(layers)).mean()),
        "half_peak": layers[int(np.argmax(mean >= mean.max() / 2))] if index < len(layers) else None,
        "n": len(gain),
    }
    return found, np.array([*layers, layers[-1] + 1])[indices]

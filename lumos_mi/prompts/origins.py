"""Which format recent states came from, so that a probe can warn when it is given states of another.

States reach a probe as bare arrays, sliced and converted on the way, so they cannot carry a label. Instead, the first
two numbers of each state serve as its signature: they survive slicing, stacking and conversion between libraries.
"""

from collections import deque

import numpy as np
from jaxtyping import Float, UInt64

from lumos_mi.prompts.rows import Format

_MOST_STATES = 1 << 22
_MOST_CALLS = 4096
_CHECKED = 64

_recent: deque[tuple[Format, UInt64[np.ndarray, "state"]]] = deque(maxlen=_MOST_CALLS)


def _signatures(states: Float[np.ndarray, "*batch width"]) -> UInt64[np.ndarray, "state"]:
    if states.shape[-1] < 2:
        return np.zeros(0, np.uint64)
    pairs = np.array(states[..., :2], np.float32, order="C").reshape(-1, 2)
    return pairs[np.isfinite(pairs).all(1) & pairs.all(1)].view(np.uint64).ravel()


def remember(states: Float[np.ndarray, "*batch width"], used: Format) -> None:
    _recent.append((used, _signatures(states)))
    held = sum(len(signatures) for _, signatures in _recent)
    while held > _MOST_STATES and len(_recent) > 1:
        held -= len(_recent.popleft()[1])


def other_format(states: Float[np.ndarray, "*batch width"], expected: Format) -> Format | None:
    """A format that some of these states are known to come from, if they are not also known from the expected one."""
    signatures = _signatures(states)
    signatures = signatures[:: max(1, len(signatures) // _CHECKED)]
    # The expected format goes first, since a state early in a prompt can be the same in two formats.
    for used, known in sorted(_recent, key=lambda entry: entry[0] != expected):
        found = np.isin(signatures, known)
        if used != expected and found.any():
            return used
        if not len(signatures := signatures[~found]):
            break
    return None

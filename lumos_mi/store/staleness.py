"""Whether states that were stored earlier are still what the model computes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lumos_mi.core.errors import differences
from lumos_mi.core.files import digest
from lumos_mi.store.jobs import Job
from lumos_mi.store.layout import Array

# Gives the stored values of an array for some of its rows.
Stored = Callable[[Array, slice], np.ndarray]
# The mean relative error that is put down to rounding, which differs by batch, number of threads and processor.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.2


def request_id(request: dict[str, Any]) -> str:
    """The wiring is compared apart, so that a capture which does not record it can still be checked and reused."""
    return digest(request | {"model": {key: value for key, value in request["model"].items() if key != "wiring"}})


def rewiring(old: dict[str, Any], new: dict[str, Any]) -> str:
    """How the model has been altered between two requests, for a message; or ""."""
    before, after = old.get("model", {}).get("wiring"), new["model"]["wiring"]
    return f"the model has changed since: {differences(before, after)}" if before and before != after else ""


def drift(job: Job, items: Iterable[int], stored: Stored) -> str:
    """Compute some items again, and say where they differ from what is stored; or ""."""
    for item in sorted(set(items)):
        fresh, rows = job.compute(range(item, item + 1), replies=False), slice(*job.starts[item : item + 2])
        for array in (array for array in job.arrays if array.name in fresh):
            old, new = (np.nan_to_num(values.astype(float)) for values in (stored(array, rows), fresh[array.name]))
            error = np.linalg.norm(new - old, axis=-1) / np.maximum(np.linalg.norm(old, axis=-1), 1e-6)
            if not error.mean() <= (_TOLERANCE if job.is_precise else _HALF_TOLERANCE):
                return (
                    f"the model has changed since: {array.name} of row {rows.start} now differs by {error.mean():.1%}"
                )
    return ""

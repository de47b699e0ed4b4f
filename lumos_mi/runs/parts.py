"""Long work on a model, done in parts that are saved as they come, so that the same request resumes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lumos_mi.core.files import digest, read_record, write_json
from lumos_mi.core.progress import track
from lumos_mi.core.version import COMPUTED_AS
from lumos_mi.runs.work import Work

Item = TypeVar("Item")


def in_parts(
    work: Work,
    model: Any,
    label: str,
    items: Sequence[Item],
    size: int,
    compute: Callable[[Sequence[Item]], list[Any]],
    depends_on: object = None,
) -> list[Any]:
    """What `compute` makes of each `size` items, end to end. Its results must be plain data.

    Each part is saved under a hash of the whole request, the model and its items, so no other request can take it for
    its own. `depends_on` is whatever else decides it. `model` is None where no studied model does the work.
    """
    work.begin()
    # There is no telling what a hook did last time. One score shows a change that a description does not.
    described, check = (model.describe(), float(model.score("One, two,", "three"))) if model else ({}, 0.0)
    folder, found = None if described.get("user_hooks") or work.has_user_hooks else work.parts, []
    made_of = digest([COMPUTED_AS, work.request, described, label, depends_on])
    for first in track(range(0, len(items), size), label, unit="part"):
        some = items[first : first + size]
        path = folder and folder / f"{digest([made_of, some])}.json"
        part = read_record(path) if path and not work.is_overwriting else {}
        if not math.isclose(part.get("check", math.nan), check, rel_tol=1e-3):
            part = {"check": check, "found": compute(some)}
            if path:
                write_json(path, part)
        found += part["found"]
    return found

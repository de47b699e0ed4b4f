"""The options of `compare`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lumos_mi.core.settings import Overwriting, PathLike, option


@dataclass(frozen=True)
class CompareSettings(Overwriting):
    runs: Any
    out: PathLike | None = None
    _: KW_ONLY
    by: Literal["parameters", "step"] | None = option(
        None, "What to plot against. By default it is the training step, if the runs' revisions name several."
    )
    allow_unlike: bool = option(False, "Go on, with a warning, where the runs differ in their facts or settings.")

"""The options of `compare`."""

from dataclasses import dataclass
from typing import Literal

from lumos_mi.core.settings import Overwriting, option


@dataclass(frozen=True, kw_only=True)
class CompareSettings(Overwriting):
    by: Literal["parameters", "step"] | None = option(
        None, "What to plot against. By default it is the training step, if the runs' revisions name several."
    )
    allow_unlike: bool = option(False, "Go on, with a warning, where the runs differ in their facts or settings.")

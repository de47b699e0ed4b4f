"""The options of `lists`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lumos_mi.core.errors import require_texts
from lumos_mi.core.settings import Overwriting, PathLike, Reading, option
from lumos_mi.prompts.settings import Asking

# A saved request holds the lists that these give.
_reading = partial(option, None, saved=False, panel="Facts")


@dataclass(frozen=True)
class ListsSettings(Asking, Reading, Overwriting):
    model: Any
    facts: Any
    out: PathLike | None = None
    _: KW_ONLY
    question: str | None = _reading("One question for all subjects, such as 'Which countries border {subject}?'.")
    separator: str | None = _reading("What parts the objects within a cell, where that is not |, ; or a line break.")
    aliases: PathLike | None = _reading("A table of further names, with a name and an aliases column.", flag_type=Path)
    relation: str | Sequence[str] | None = _reading("Keep only this relation.")
    limit: int | None = _reading(
        "Use a seeded sample of this many lists, spread evenly over the relations.", least=1, most=10_000_000
    )
    max_new_tokens: int = option(
        160, "The longest reply. One that reaches it is counted as cut off.", least=2, most=100_000
    )
    steered: int = option(
        100, "The most lists on which steering is scored. 0 leaves steering out.", least=0, most=100_000
    )
    controls: int = option(20, "How many random directions to steer along.", least=1, most=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_texts(question=self.question, separator=self.separator)

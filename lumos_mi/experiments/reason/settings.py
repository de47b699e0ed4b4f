"""The options of `reason`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from lumos_mi.behavior.wordings import Wording, require_slots
from lumos_mi.core.settings import Overwriting, PathLike, option
from lumos_mi.prompts.settings import Asking


@dataclass(frozen=True)
class ReasonSettings(Wording, Asking, Overwriting):
    """Sample solutions to word problems: pass@k and self-verification."""

    usual_model = "smollm2-135m-instruct"
    model: Any
    facts: Any
    out: PathLike | None = None
    _: KW_ONLY
    problems: int | None = option(
        None, "Use a seeded sample of this many problems from each stratum.", least=1, most=10_000_000
    )
    samples: int = option(8, "Sampled solutions to each problem, beside the greedy one.", least=1, most=1000)
    temperature: float = option(1.0, "The temperature of the samples.", least=1e-3, most=100)
    max_new_tokens: int = option(
        512, "The longest solution. One that reaches it is counted as cut off.", least=1, most=1_000_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer_prompt is not None:
            require_slots("answer_prompt", self.answer_prompt, ["question"])

"""The options of `reflect`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from lumos_mi.behavior.wordings import Wording
from lumos_mi.core.errors import InputError
from lumos_mi.core.names import MODES, reasons
from lumos_mi.core.settings import OnFacts, Overwriting, option
from lumos_mi.prompts.settings import Asking

Mode = Literal["zero_shot", "few_shot", "zero_shot_cot", "few_shot_cot", "all"]
# A saved request holds these for each mode, under "drawing".
_drawing = partial(option, saved=False)


@dataclass(frozen=True, kw_only=True)
class ReflectSettings(OnFacts, Wording, Asking, Overwriting):
    """Ask questions, have the model judge itself, predict its errors, and repair its letters."""

    usual_model = "smollm2-135m-instruct"
    modes: Mode | Sequence[Mode] = option(
        "zero_shot", "How to ask. Those ending in cot reason first.", flag="--mode", noun="prompt mode"
    )
    samples: int = _drawing(10, "Sampled answers to each question, beside the greedy one.", least=0, most=1000)
    reasoning_samples: int | None = _drawing(
        None, "The same for a chain of thought, if it differs.", least=0, most=1000
    )
    reasoning_tokens: int = _drawing(
        128, "The longest chain of thought. The answer is asked for after it.", least=1, most=100_000
    )
    temperature: float = _drawing(1.0, "The temperature of the samples.")
    open_ended: bool = option(False, "Ask without options, and grade the model's own words.", flag="--open")
    mars: str | None = option(None, "Also give the MARS score, with this importance model, such as duygunuryldz/MARS.")
    option_probe: Literal["options", "linear", "saplma", "none"] = option(
        "options", "The probe of the expression gap: at each option's end, or one of LUMOS's two, which are slower."
    )
    pairs: int = option(
        24, "How many questions to patch, to find where the right option is lost.", least=0, most=100_000
    )
    controls: int = option(20, "How many random directions the repair is set against.", least=1, most=1000)

    def __post_init__(self) -> None:
        asked = [str(mode).replace("-", "_") for mode in ([self.modes] if isinstance(self.modes, str) else self.modes)]
        object.__setattr__(self, "modes", asked or [""])
        super().__post_init__()
        object.__setattr__(self, "modes", [mode for mode in MODES if mode in asked or "all" in asked])
        if not 1e-3 <= self.temperature < math.inf:
            raise InputError(
                f"The temperature must be at least 0.001, not {self.temperature}. One answer is always greedy."
            )
        if self.shots and any(map(reasons, self.modes)):
            raise InputError(
                "Examples from your questions have no reasoning to show. For that, use the mode few_shot_cot."
            )

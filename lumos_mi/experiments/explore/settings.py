"""The options of `explore`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lumos_mi.core.settings import Settings, option
from lumos_mi.patching.settings import SPACE


@dataclass(frozen=True)
class ExploreSettings(Settings):
    model: Any
    prompt: Any
    corrupt: Any = None
    _: KW_ONLY
    answer: str | None = option(None, "The answer whose first token is followed. By default, the model's own.")
    foil: str | None = option(None, "The answer to set against it. By default, the likeliest other word.")
    space: bool | None = option(None, SPACE)
    subjects: Sequence[str] | None = option(None, "With two prompts of unequal length, their subjects, as for `patch`.")
    lens: Any = option(None, "A tuned lens, or the path of one, in place of the logit lens.")
    chat: bool | None = option(None, "Put a text through the chat template. Messages always go through it.")
    system: str | None = option(None, "The system text for that.")
    max_new_tokens: int = option(12, "The most tokens of the reply.", least=1, most=4096)

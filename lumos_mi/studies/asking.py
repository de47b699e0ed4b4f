"""The settings that say how a study or an explanation asks the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lumos_mi.core.errors import require_at_least
from lumos_mi.core.names import REPLY_TOKENS
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.models.model import Model
from lumos_mi.prompts.examples import check_asking, set_aside
from lumos_mi.prompts.prompt import Prompt


@dataclass(frozen=True)
class Asking:
    """The fields are `capture`'s keywords of the same names."""

    chat: bool | None = None
    shots: int = 0
    system: str | None = None
    max_new_tokens: int = REPLY_TOKENS

    def __post_init__(self) -> None:
        check_asking(self.chat, self.shots, self.system)
        require_at_least("max_new_tokens", self.max_new_tokens, 1)

    def set_aside(self, facts: FactSet, seed: int) -> tuple[FactSet, tuple[Fact, ...]]:
        return set_aside(facts, self.shots, seed)

    def prompt(self, model: Model, examples: Sequence[Fact]) -> Prompt:
        return Prompt.of(model, self.chat, self.system, self.shots, examples)

    def request(self, model: Model, examples: Sequence[Fact]) -> dict[str, Any]:
        """What it adds to a run's saved request. None stands for the default, as a missing key does in older runs."""
        limit = None if self.max_new_tokens == REPLY_TOKENS else self.max_new_tokens
        return {"format": None, "max_new_tokens": limit} | self.prompt(model, examples).request()

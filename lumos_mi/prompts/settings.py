"""The options that say how a model is asked."""

from dataclasses import dataclass
from functools import partial
from numbers import Integral

from lumos_mi.core.errors import InputError
from lumos_mi.core.settings import Seeded, option

# A saved request holds these as its "format", once the model has settled what None means.
_asking = partial(option, saved=False, panel="Asking")


@dataclass(frozen=True, kw_only=True)
class Asking(Seeded):
    chat: bool | None = _asking(None, "Ask through the chat template. By default, facts are if the model has one.")
    shots: int = _asking(
        0, "Worked examples before each fact. They are set aside, and never scored.", least=0, most=1000
    )
    system: str | None = _asking(None, "Text that goes before everything else; in a chat, the system message.")

    def __post_init__(self) -> None:
        if self.chat is not None and not isinstance(self.chat, bool):
            raise InputError(f"chat must be True, False or None, not {self.chat!r}.")
        if not isinstance(self.shots, Integral) or self.shots < 0:
            raise InputError(f"shots is a number of worked examples, from 0 up, not {self.shots!r}.")
        if not isinstance(self.system, str | None):
            raise InputError(f"system must be one text, not {str(self.system)[:60]!r}.")
        super().__post_init__()

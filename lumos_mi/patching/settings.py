"""The options of `patch` and `knockout`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from lumos_mi.core.errors import InputError
from lumos_mi.core.names import DEFAULT_MEMORY_MB
from lumos_mi.core.settings import option
from lumos_mi.core.sites import SITES, SiteName
from lumos_mi.prompts.settings import Asking

# A function is given the logits after the prompt, as [run, vocab], and returns one number for each run.
Score: TypeAlias = Literal["logprob", "probability"] | Callable[[Any], Any]


def _roles_and_indices(given: list[str]) -> list[int | str]:
    return [int(position) if position.lstrip("-").isdecimal() else position for position in given]


@dataclass(frozen=True, kw_only=True)
class KnockoutSettings(Asking):
    answer: str | None = option(None, "For a prompt of your own, the continuation to score.")
    foil: str | None = option(None, "The continuation to set against it. Either may be several tokens.")
    layers: int | Iterable[int] | None = option(None, "The layers to try; by default all.", flag="--layer")
    window: int = option(1, "Change this many layers together, round each of those.", least=1)
    metric: Score = option("logprob", "The score. In Python, also a function from logits [run, vocab] to [run].")
    pairs: int | None = option(None, "How many of the facts to sample: 64 on the command line, or else all.", least=1)
    answered: bool = option(False, "Take only facts that the model says.")


@dataclass(frozen=True, kw_only=True)
class PatchSettings(KnockoutSettings):
    site: SiteName = option("resid_pre", "Columns are heads at z, and otherwise tokens or, for facts, token roles.")
    subjects: str | Sequence[str] | None = option(
        None,
        "The clean prompt's subject, then the corrupt one's, which align prompts of unequal length. Noise needs one.",
        flag="--subject",
    )
    direction: Literal["restore", "corrupt"] = option(
        "restore", "Restoring clean states tests whether they suffice, and corrupting them whether they are needed."
    )
    positions: int | str | Sequence[int | str] | None = option(
        None,
        "Patch only these roles or indices. A head is patched at all of them together.",
        flag="--position",
        flag_type=list[str],
        parse=_roles_and_indices,
    )
    noise: float | None = option(
        None, "Corrupt the subject's embeddings with this many standard deviations of Gaussian noise. ROME uses 3."
    )
    draws: int = option(10, "Scores are averaged over this many draws of noise.", least=1)
    method: Literal["exact", "attribution"] = option(
        "exact", "Attribution estimates every patch from one gradient. The command also takes knockout.", flag=False
    )
    confirm: int = option(10, "Check attribution by really patching this many top cells, and as many others.", least=0)
    min_gap: float | None = option(
        None,
        "Flag, and never normalise, pairs whose two scores differ by less. By default it is 1 for logprob, 0.01 for "
        "probability, and a hundredth of the larger score for a function.",
    )
    memory_mb: float = option(
        DEFAULT_MEMORY_MB, "Roughly the most working memory for a batch of patches.", least=1, flag_type=int
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise is not None and not self.noise > 0:
            raise InputError(f"noise must be above 0, not {self.noise}.")
        if self.method == "attribution" and self.window > 1 and SITES[self.site].is_residual:
            raise InputError("Attribution adds up a window's layers, which would count one residual change many times.")

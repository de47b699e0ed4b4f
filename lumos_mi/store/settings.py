"""The options of `capture`, some of which the experiments share."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lumos_mi.core.names import MOST_TOKENS, REPLY_TOKENS
from lumos_mi.core.settings import Overwriting, PathLike, option
from lumos_mi.core.sites import SiteName
from lumos_mi.prompts.settings import Asking


@dataclass(frozen=True, kw_only=True)
class Answering(Asking, Overwriting):
    max_answers: int = option(100, "The largest set of possible answers that is scored whole.", least=0, most=100_000)
    max_new_tokens: int = option(
        REPLY_TOKENS, "The most tokens of a reply, any thought included.", least=1, most=MOST_TOKENS, panel="Asking"
    )


@dataclass(frozen=True, kw_only=True)
class Scoring(Answering):
    wordings: int = option(1, "How many of each fact's templates to use.", least=1, most=1000)
    options: int = option(4, "How many options each fact gets, the true one included.", least=2, most=1000)
    whole_statements: bool = option(False, "Score each whole statement, and not only its answer.")


@dataclass(frozen=True)
class CaptureSettings(Scoring):
    model: Any
    facts: Any
    out: PathLike | None = None
    _: KW_ONLY
    sites: SiteName | Sequence[SiteName] = option("resid_post", "Where in each block to read.", flag="--site")
    layers: int | Iterable[int] | None = option(None, "The layers to keep; by default all.", flag="--layer")
    positions: int | str | Sequence[int | str] | None = option(
        None,
        "The tokens to keep: prompt_last, indices, or for raw texts all. Facts also have subject_first, subject_last "
        "and answer_last. The default is each raw text's last; or subject_last, prompt_last and answer_last.",
        flag="--position",
        flag_type=list[str],
    )
    at: Any = option(
        None,
        "For raw texts, a list with a place for each: an index, a slice or some words. Its last token is kept.",
        flag=False,
    )
    behavior: bool = option(False, "Also generate, and score every possible answer, as a study needs.")
    dtype: Literal["float32", "float16"] = option(
        "float32",
        "How states are stored. A value that float16 cannot hold is an error.",
        flag="--store-dtype",
        noun="storage dtype",
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", str(self.dtype).removeprefix("torch."))
        super().__post_init__()

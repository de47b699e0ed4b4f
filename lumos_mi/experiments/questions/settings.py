"""The options of `questions`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lumos_mi.core.errors import InputError, require_local
from lumos_mi.core.executor import MOST_WORKERS
from lumos_mi.core.settings import Overwriting, PathLike, Seeded, option


@dataclass(frozen=True)
class QuestionsSettings(Seeded, Overwriting):
    model: Any
    corpus: PathLike | Iterable[PathLike]
    entities: PathLike | Iterable[str]
    out: PathLike | None = None
    _: KW_ONLY
    endpoint: str | None = option(
        None,
        "An OpenAI-compatible address, such as http://localhost:8000/v1. Passages are sent to it.",
        saved=False,
    )
    api_key_env: str | None = option(
        None,
        "The name of the variable that holds the endpoint's key. Without it, OPENAI_API_KEY is sent to OpenAI or to "
        "OPENAI_BASE_URL, and no key to any other.",
        saved=False,
    )
    reader: str | None = option(None, "The model that checks each question. By default, the writer itself.")
    scorer: str = option("cross-encoder/ms-marco-MiniLM-L6-v2", "The cross-encoder that ranks passages, or none.")
    per_entity: int = option(2, "How many of each entity's best passages to write from.", least=1, most=50)
    passages: int | None = option(None, "Write from at most this many passages in all.", least=1, most=10_000_000)
    excerpt: int = option(
        400, "Show the writer this many characters of a passage, round a mention; 0 for all.", least=0, most=1_000_000
    )
    text_field: str = option("text", "The JSON field or Parquet column that holds the text.")
    text_unit: Literal["line", "paragraph", "file"] = option("line", "What a document is in plain text.")
    workers: int | None = option(
        None, "Processes for the scan; by default one for each core.", least=1, most=MOST_WORKERS, saved=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.endpoint is not None and not self.endpoint.startswith(("http://", "https://")):
            raise InputError("The endpoint's address must start with http:// or https://.")
        if self.api_key_env is not None and self.endpoint is None:
            raise InputError("--api-key-env names an endpoint's key. Give --endpoint too.")
        require_local(scorer=self.scorer, reader=None if self.endpoint else self.reader)

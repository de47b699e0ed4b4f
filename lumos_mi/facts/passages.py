"""The passage that a question is about, which is shown before it; and texts that would only give its answer away."""

import re
from collections.abc import Sequence
from itertools import islice

from lumos_mi.core.errors import some
from lumos_mi.core.progress import notify
from lumos_mi.facts.columns import prose
from lumos_mi.facts.mentions import is_unspaced
from lumos_mi.facts.records import Record

# `--column passage=NAME` gives a column this key.
NAMED = "shown_passage"
PASSAGE = (
    NAMED,
    *("passage", "passages", "flores_passage", "reading_passage", "passage_text"),
    *("context", "contexts", "paragraph", "paragraphs", "article"),
    *("story", "body", "narrative", "scenario", "premise", "dialogue", "vignette", "situation"),
)
# A closed-book question may keep the text that it was written from, as RealTimeQA and SciQ do.
_SOURCES = ("evidence", "support", "document", "documents", "background", "hint", "table", "text", "fact1", "ctxs")
# `lumos-mi questions` writes closed-book questions, with this column.
_WRITTEN_BY = "model_written_by"
_WORD_BREAK = re.compile(r"\S\s+\S")


def _texts(records: Sequence[Record], key: str) -> list[str]:
    """Enough of a column to tell what it holds."""
    return list(islice(filter(None, (prose(record.values.get(key)) for record in records)), 200))


def _is_text(records: Sequence[Record], key: str) -> bool:
    """A column named article may also hold numbers, links or "the"."""
    texts = _texts(records, key)
    return 2 * sum(bool(_WORD_BREAK.search(text)) or is_unspaced(text[-1]) for text in texts) > len(texts)


def passage_keys(records: Sequence[Record], keys: Sequence[str]) -> list[str]:
    """The columns that are shown, in the table's order."""
    if _WRITTEN_BY in keys:
        return [NAMED] if NAMED in keys else []
    return [key for key in keys if key == NAMED or (key in PASSAGE and _is_text(records, key))]


def announce(records: Sequence[Record], keys: Sequence[str], shown: Sequence[str]) -> None:
    if NAMED in shown or any(f"{key}_given" in keys for key in PASSAGE):
        return
    table = records[0].place.rpartition(", ")[0] or "The table"
    if shown:
        notify(f"{table}: each question is shown after its {some(shown)}. To ask without it, pass --column passage=.")
    elif hidden := [key for key in keys if key in (*PASSAGE, *_SOURCES) and _texts(records, key)]:
        notify(f"{table}: the model is not shown {some(hidden)}. To show it, pass --column passage={hidden[0]}.")


def passage_of(record: Record, shown: Sequence[str]) -> str:
    return prose([record.values.get(key) for key in shown]) if shown else ""


def after(passage: str, question: str) -> str:
    """Some sets have written the passage into the question too."""
    is_within = not passage or " ".join(question.split()).startswith(" ".join(passage.split()))
    return question if is_within else f"{passage}\n{question}"

"""From a built-in name, a file, a folder, a table or a list to facts, which are not yet checked."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from lumos_mi.core.errors import InputError, some, suggestion
from lumos_mi.core.files import PathLike
from lumos_mi.core.names import Decimal
from lumos_mi.facts import answer_sets, cities, open_questions, published, quiz_layouts, quizzes
from lumos_mi.facts.bad_rows import each
from lumos_mi.facts.columns import (
    EXPECTED,
    column,
    facts_of,
    is_fact_header,
    warn_of_rivals,
    with_counts,
    with_whole_numbers,
)
from lumos_mi.facts.exports import rows_in_memory
from lumos_mi.facts.fact import ExposureSource, Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.grids import Header
from lumos_mi.facts.records import Record, keys_of, read_json
from lumos_mi.facts.roles import Roles
from lumos_mi.facts.tables import SUFFIXES, read_records, records_in_memory
from lumos_mi.facts.us_cities import us_cities

FactSource: TypeAlias = PathLike | FactSet | pd.DataFrame | Iterable[Fact | Mapping[str, Any]]
BUILT_IN = {"cities": cities.cities, "us_cities": us_cities}
_HEADERS = (is_fact_header, quizzes.is_question_header, quiz_layouts.is_header, open_questions.is_header)
_HEADER = Header(lambda keys: any(fits(keys) for fits in _HEADERS), EXPECTED, quiz_layouts.guess_header)
# What BEAR, LAMA and datasets keep beside their tables.
_NOT_TABLES = (
    published.BEAR_METADATA,
    published.LAMA_RELATIONS,
    "dataset_info.json",
    "dataset_dict.json",
    "state.json",
)
_SHARD = re.compile(r".*-\d{5}-of-\d{5}.*")


class TableOptions(NamedTuple):
    """How a user's tables are to be read."""

    roles: Roles
    decimal: Decimal | None
    count_column: str | None = None


class _Part(NamedTuple):
    """What one file or list holds. `unit` names its count column."""

    facts: list[Fact]
    unit: str
    questions: bool = False


def read_source(source: FactSource, how: TableOptions, unnamed: str = "") -> FactSet:
    """`unnamed` is the relation of a lone table that names none."""
    if isinstance(source, FactSet) or (isinstance(source, str) and source in BUILT_IN):
        if how.count_column:
            raise InputError("count_column names a column of a file: give that file as counts.")
        if isinstance(source, FactSet):
            return source
        return FactSet(BUILT_IN[source](), source, cities.SOURCE, "object", cities.CREDIT, "thirds")
    header = how.roles.header(_HEADER)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        files = fact_files(path)
        name = path.resolve().name if path.is_dir() else path.stem
        # The shards of one dataset are one table.
        relations = [name if _SHARD.fullmatch(file.stem) else file.stem for file in files]
        relations = [unnamed] if unnamed and files == [path] else relations
        parts = [_read_file(file, header, how, relation) for file, relation in zip(files, relations, strict=True)]
    else:
        name, files, items = "facts", [], rows_in_memory(source, header)
        if any(isinstance(item, str | os.PathLike) for item in items):
            raise InputError(f"Give one file or folder of facts, not the list {some(items, 3)}.")
        if all(isinstance(item, Fact) for item in items):
            parts = [_Part(items, "exposure", all(item.templates == (quizzes.TEMPLATE,) for item in items))]
        else:
            parts = [_from_records(records_in_memory(items, header), unnamed or name, how)]
    if len(kinds := {part.questions for part in parts if part.facts}) > 1:
        raise InputError(f"{name} mixes files of facts with files of questions. Keep them apart.")
    facts, unit = tuple(fact for part in parts for fact in part.facts), max(part.unit for part in parts)
    origin = ExposureSource("Wikipedia", "page views", "proxy") if unit == "s_pop" else None
    origin = origin or ExposureSource(name, unit, "proxy")
    return FactSet(facts, name, origin, questions=any(kinds), files=tuple(file.absolute() for file in files))


def fact_files(path: Path) -> list[Path]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise InputError(
            f"There is no file or folder {path}, and the built-in sets are {' and '.join(BUILT_IN)}."
            f"{suggestion(path, BUILT_IN)}"
        )
    if not path.is_dir():
        return [path]
    folder = published.fact_folder(path)
    # LRE sorts its relations into one level of folders, and datasets its splits.
    for pattern in ("*", "*/*"):
        named = (file for file in sorted(folder.glob(pattern)) if not file.name.startswith((".", "~$", "cache-")))
        if files := [file for file in named if file.suffix.lower() in SUFFIXES and file.name not in _NOT_TABLES]:
            return files
    raise InputError(f"{path} holds no CSV, TSV, xlsx, JSON, JSON Lines, Parquet or Arrow files.")


def _read_file(path: Path, header: Header, how: TableOptions, relation: str) -> _Part:
    if path.suffix.lower() == ".json" and len(found := read_json(path)) == 1 and published.is_lre(found[0][0]):
        return _Part(published.read_lre(found[0][0], path), "count")
    part = _from_records(read_records(path, header), relation, how)
    is_plain = path.suffix != ".jsonl" or part.questions
    return part if is_plain else part._replace(facts=published.with_companions(part.facts, path))


def _from_records(records: Sequence[Record], relation: str, how: TableOptions) -> _Part:
    rows = each(lambda record: quiz_layouts.unpacked(published.flatten(record)), how.roles.applied(records))
    keys = keys_of(rows)
    if rows and how.count_column and how.count_column not in keys:
        raise InputError(f"{rows[0].place}: there is no column {how.count_column!r}. There are: {some(keys, 20)}.")
    count = how.count_column or column(keys, "count")
    rows = with_counts(with_whole_numbers(rows, column(keys, "object")), count, how.decimal)
    for reader in (quizzes, open_questions):
        if rows and reader.holds_questions(rows, keys):
            return _Part(reader.questions_of(rows, count), count or "", True)
    warn_of_rivals(keys, [] if how.count_column else ["count"])
    rows = answer_sets.with_lists(rows, column(keys, "answers"), column(keys, "object"))
    facts = answer_sets.shared_sets(facts_of(rows, relation, count))
    answer_sets.require_not_aliases(facts, keys)
    truth = answer_sets.truth_column(rows)
    return _Part(answer_sets.without_false(facts, truth) if truth else facts, count or "")

"""From a built-in name, a file, a folder, a table or a list to facts, which are not yet checked."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from lumos_mi.core.errors import InputError, some, suggestion, warn
from lumos_mi.core.files import PathLike
from lumos_mi.core.names import Decimal
from lumos_mi.facts.cities import BUILT_IN, CREDIT, SOURCE
from lumos_mi.facts.fact import ExposureSource, Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.readers import answer_sets, columns, published, quizzes
from lumos_mi.facts.readers.columns import Read, column
from lumos_mi.facts.readers.files import read_json
from lumos_mi.facts.readers.grids import Header
from lumos_mi.facts.readers.published import BEAR_METADATA, LAMA_RELATIONS
from lumos_mi.facts.readers.quizzes import QUESTION, TEMPLATE
from lumos_mi.facts.readers.records import Record, each, first_of, keys_of
from lumos_mi.facts.readers.roles import Roles
from lumos_mi.facts.readers.tables import SUFFIXES, read_records, records_in_memory, rows_in_memory

FactSource: TypeAlias = PathLike | FactSet | pd.DataFrame | Iterable[Fact | Mapping[str, Any]]
_HEADERS = (columns.is_fact_header, published.is_header, quizzes.is_quiz_header, quizzes.is_open_header)
_HEADER = Header(lambda keys: any(fits(keys) for fits in _HEADERS), columns.EXPECTED, published.guess_header)
# What BEAR, LAMA and datasets keep beside their tables.
_NOT_TABLES = (BEAR_METADATA, LAMA_RELATIONS, "dataset_info.json", "dataset_dict.json", "state.json")
# Where LAMA and ParaRel keep their facts.
_FACT_FOLDERS = ("facts", "trex_lms_vocab", "TREx")
_UNREAD = re.compile(r"(?i)(.+\.(?:csv|tsv|jsonl?|ndjson))\.(?:gz|bz2|xz|zst|zip)|.+\.(?:xls|xlsm|ods)")
_HIDDEN = re.compile(r"\.|~\$|cache-")
_SHARD = re.compile(r".*-\d{5}-of-\d{5}.*")


class TableOptions(NamedTuple):
    """How a user's tables are to be read. `counts` is False where exposure comes from elsewhere."""

    roles: Roles
    decimal: Decimal | None
    count_column: str | None = None
    counts: bool = False


class _Part(NamedTuple):
    """What one file or list holds. `unit` names its count column."""

    facts: list[Fact]
    unit: str
    questions: bool = False


def read_source(source: FactSource, how: TableOptions, unnamed: str = "") -> FactSet:
    """`unnamed` is the relation of a lone table that names none."""
    if isinstance(source, FactSet) or (isinstance(source, str) and source in BUILT_IN):
        _require_no_count_column(how)
        if isinstance(source, FactSet):
            return source
        return FactSet(BUILT_IN[source](), source, SOURCE, "object", CREDIT, "thirds")
    header = how.roles.header(_HEADER)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        files = fact_files(path)
        if path.is_dir():
            _require_readable(files)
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
            _require_no_count_column(how)
            parts = [_Part(items, "exposure", all(item.templates == (TEMPLATE,) for item in items))]
        else:
            parts = [_from_records(records_in_memory(items, header), unnamed or name, how)]
    if len(kinds := {part.questions for part in parts if part.facts}) > 1:
        raise InputError(f"{name} mixes files of facts with files of questions. Keep them apart.")
    facts, unit = tuple(fact for part in parts for fact in part.facts), max(part.unit for part in parts)
    origin = ExposureSource("Wikipedia", "page views", "proxy") if unit == "s_pop" else None
    origin = origin or ExposureSource(name, unit, "proxy")
    return FactSet(facts, name, origin, questions=any(kinds), files=tuple(file.absolute() for file in files))


def _require_no_count_column(how: TableOptions) -> None:
    if how.count_column:
        raise InputError("count_column names a column of a file: give that file as counts.")


def fact_files(path: Path) -> list[Path]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise InputError(
            f"There is no file or folder {path}, and the built-in sets are {' and '.join(BUILT_IN)}."
            f"{suggestion(path, BUILT_IN)}"
        )
    if not path.is_dir():
        return [path]
    folder = next((path / name for name in _FACT_FOLDERS if (path / name).is_dir()), path)
    # LRE sorts its relations into one level of folders, and datasets its splits.
    for pattern in ("*", "*/*"):
        if files := _tables(folder, pattern):
            if pattern == "*" and (deeper := _tables(folder, "*/*")):
                warn(f"Only the files in {folder} itself are read, and not {some(deeper, 3)}.")
            return files
    raise InputError(f"{path} holds no CSV, TSV, xlsx, JSON, JSON Lines, Parquet or Arrow files.")


def _tables(folder: Path, pattern: str) -> list[Path]:
    found = (file for file in folder.glob(pattern) if file.suffix.lower() in SUFFIXES and file.name not in _NOT_TABLES)
    return sorted(file for file in found if not any(map(_HIDDEN.match, file.relative_to(folder).parts)))


def _require_readable(files: Sequence[Path]) -> None:
    """A table that is packed or in another format would be left out of its folder's set, unless it has a twin there."""
    stems = {(file.parent, file.stem) for file in files}
    for other in (other for folder in {file.parent for file in files} for other in sorted(folder.iterdir())):
        found = None if other.name.startswith((".", "~$")) else _UNREAD.fullmatch(other.name)
        if found and (other.parent, Path(found[1] or found[0]).stem) not in stems:
            raise InputError(
                f"{other} cannot be read with the rest. Unpack it, save it as CSV or xlsx, or move it away."
            )


def _read_file(path: Path, header: Header, how: TableOptions, relation: str) -> _Part:
    if path.suffix.lower() == ".json" and len(found := read_json(path)) == 1 and published.is_lre(found[0][0]):
        return _from_records(published.lre_records(found[0][0], path), relation, how)
    part = _from_records(read_records(path, header), relation, how)
    is_plain = path.suffix != ".jsonl" or part.questions
    return part if is_plain else part._replace(facts=published.with_companions(part.facts, path))


def _from_records(records: Sequence[Record], relation: str, how: TableOptions) -> _Part:
    """A published layout says what the columns are, the user's roles overrule it, and each role must then be read."""
    records = [row for record in records for row in published.rows_within(record)]
    opened = each(published.opened, records)
    rows = each(lambda row: published.with_options(row, how.roles.given), how.roles.applied(records, opened))
    if not rows:
        how.roles.served.update(how.roles.keys)
        return _Part([], "")
    rows, count = _with_counts(_as_questions(rows), how)
    keys = keys_of(rows)
    needs_passage = _needs_passage(rows, keys)
    if quizzes.is_quiz_header(keys) and (needs_passage or quizzes.holds_quiz(rows, keys)):
        kind, read = "a question", quizzes.quiz_of(rows, count, how.roles.given)
    elif quizzes.is_open_header(keys) and (needs_passage or quizzes.holds_open_questions(rows, keys)):
        kind, read = "an open question", quizzes.open_questions_of(rows, count, how.roles.given)
    else:
        kind, read = "a fact", _facts(rows, keys, count, relation)
    # A role whose key is gone went into another column. A cut-off reads the dates later, from among the extras.
    served = {*read.keys, *how.roles.keys.keys() - set(keys), "date"}
    used = [key for key in keys if key in read.keys]
    how.roles.require_served(served, f"{rows[0].place} is read as {kind}, from the columns {some(used, 12)}")
    how.roles.served.update(served)
    # `lumos-mi facts` prints questions in the columns of facts.
    were_questions = all(f.templates == (TEMPLATE,) and f.answers for f in read.facts) and "subject_aliases" in keys
    return _Part(read.facts, count or "", kind != "a fact" or were_questions)


def _with_counts(rows: list[Record], how: TableOptions) -> tuple[list[Record], str | None]:
    """The rows with their counts as numbers, and the key of those."""
    keys = keys_of(rows)
    count = how.count_column or column(keys, "count")
    if count and count not in keys:
        raise InputError(f"{rows[0].place}: there is no column {count!r}. There are: {some(keys, 20)}.")
    rows = list(columns.with_whole_numbers(rows, column(keys, "object")))
    if count and not how.counts:
        return [row.having({count: None}) for row in rows], count
    if not how.count_column:
        columns.require_one_column(rows, "count")
    return columns.with_counts(rows, count, how.decimal), count


def _needs_passage(rows: Sequence[Record], keys: list[str]) -> bool:
    return bool(first_of(keys, QUESTION) and not columns.is_worded(keys) and quizzes.passage_keys(rows, keys))


def _as_questions(rows: list[Record]) -> list[Record]:
    """Rows in the columns of facts are questions if they have no subject, or a passage that a template would lose."""
    keys = keys_of(rows)
    if not first_of(keys, QUESTION) or (column(keys, "subject") and not _needs_passage(rows, keys)):
        return rows
    names = {column(keys, "relation"): "relation"} if column(keys, "subject") else {}
    if not first_of(keys, quizzes.ANSWER) and ("object" in keys or not quizzes.is_open_header(keys)):
        names[column(keys, "object")] = "answer"
    return [Record({names.get(key, key): value for key, value in row.values.items()}, row.place) for row in rows]


def _facts(rows: Sequence[Record], keys: list[str], count: str | None, relation: str) -> Read:
    rows = answer_sets.with_lists(rows, column(keys, "answers"), column(keys, "object"))
    read = columns.facts_of(rows, relation, count)
    facts = answer_sets.shared_sets(read.facts)
    answer_sets.require_not_aliases(facts, keys)
    truth = answer_sets.truth_column(rows)
    return Read(answer_sets.without_false(facts, truth) if truth else facts, read.keys | {truth})

"""`load_facts`: a built-in name, a file, a folder, a frame or a list, as one kind of set."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from lumos_mi.core.errors import InputError, some, suggestion
from lumos_mi.core.files import PathLike, plain
from lumos_mi.core.names import UNKNOWN
from lumos_mi.facts import cities, published
from lumos_mi.facts.columns import EXPECTED, column, facts_of, is_fact_header
from lumos_mi.facts.counts import join_counts
from lumos_mi.facts.fact import ExposureSource, Fact
from lumos_mi.facts.factset import FactSet, checked
from lumos_mi.facts.records import SUFFIXES, Record, column_key, read_json, read_records, record_of
from lumos_mi.facts.strata import cut_strata
from lumos_mi.facts.templates import parse_template

FactSource: TypeAlias = PathLike | FactSet | pd.DataFrame | Iterable[Fact | Mapping[str, Any]]


def load_facts(
    source: FactSource = "cities",
    *,
    counts: PathLike | None = None,
    count_column: str | None = None,
    templates: str | Sequence[str] | None = None,
    strata_within: str | None = None,
) -> FactSet:
    """Read facts and cut them into exposure strata.

    Args:
        source: "cities"; a CSV, TSV, JSON or JSON Lines file; a folder of them; BEAR, LRE, LAMA, ParaRel,
            CounterFact, known_1000 or PopQA as published; a data frame; or a list of `Fact`s or dicts.
        counts: A table of exposure counts to join, in place of any that the facts carry.
        count_column: The column that holds the counts, in `counts` if given and else in `source`.
        templates: Wordings for every fact, in place of their own.
        strata_within: Cut strata within each "relation" (the default), within each "object" (the default
            for cities), or "global"ly, which confounds rarity with relation.
    """
    count = column_key(count_column) if count_column else None
    found = _read(source, None if counts else count)
    facts, origin = list(found.facts), found.source
    if templates:
        given = [templates] if isinstance(templates, str) else templates
        wordings = tuple(parse_template(template, "templates") for template in given)
        facts = [replace(fact, templates=wordings) for fact in facts]
    facts = checked(facts, found.name)
    if counts is not None:
        facts, unit = join_counts(facts, Path(counts).expanduser(), count)
        origin = ExposureSource(Path(counts).name, unit, "proxy")

    within = found.strata_within
    has_strata = any(fact.stratum != UNKNOWN for fact in facts)
    if has_strata and not counts and not strata_within:
        origin = origin if within else ExposureSource(found.name, "stratum column", "declared")
    elif any(fact.exposure is not None for fact in facts):
        within = strata_within or within or "relation"
        facts = cut_strata(facts, within)
    elif strata_within:
        raise InputError(f"{found.name} has no counts to cut strata by. Add a count column, or --counts.")
    else:
        origin = ExposureSource()
    return replace(found, facts=tuple(facts), source=origin, strata_within=within)


def as_facts(source: FactSource) -> FactSet:
    return source if isinstance(source, FactSet) else load_facts(source)


def _read(source: FactSource, count: str | None) -> FactSet:
    """The facts as found, not yet checked."""
    if isinstance(source, FactSet) or (isinstance(source, str) and source == "cities"):
        if count:
            raise InputError("count_column names a column of a file: give that file as counts.")
        if isinstance(source, FactSet):
            return source
        return FactSet(cities.cities(), "cities", cities.SOURCE, "object", cities.CREDIT)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name = path.resolve().name if path.is_dir() else path.stem
        parts = [_read_file(file, count) for file in _files(path)]
        facts, unit = [fact for part, _ in parts for fact in part], max(unit for _, unit in parts)
    else:
        name = "facts"
        items: list[Any] = plain(source) if isinstance(source, pd.DataFrame) else list(source)
        if all(isinstance(item, Fact) for item in items):
            facts, unit = items, "exposure"
        else:
            records = [record_of(item, f"row {number}") for number, item in enumerate(items)]
            facts, unit = _from_records(records, name, count)
    origin = ExposureSource("Wikipedia", "page views", "proxy") if unit == "s_pop" else None
    return FactSet(tuple(facts), name, origin or ExposureSource(name, unit, "proxy"))


def _files(path: Path) -> list[Path]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise InputError(
            f"There is no file or folder {path}, and the built-in set is 'cities'.{suggestion(path, ['cities'])}"
        )
    if not path.is_dir():
        return [path]
    folder = published.fact_folder(path)
    # LRE sorts its relations into one level of folders.
    for pattern in ("*", "*/*"):
        files = [
            file
            for file in sorted(folder.glob(pattern))
            if file.suffix.lower() in set(SUFFIXES) - {".txt"}
            and file.name not in (published.BEAR_METADATA, published.LAMA_RELATIONS)
            and not file.name.startswith(".")
        ]
        if files:
            return files
    raise InputError(f"{path} holds no CSV, TSV, JSON or JSON Lines files.")


def _read_file(path: Path, count: str | None) -> tuple[list[Fact], str]:
    if path.suffix.lower() == ".json" and len(found := read_json(path)) == 1 and published.is_lre(found[0][0]):
        return published.read_lre(found[0][0], path), "count"
    facts, unit = _from_records(read_records(path, is_fact_header, EXPECTED), path.stem, count)
    return (published.with_companions(facts, path) if path.suffix == ".jsonl" else facts), unit


def _from_records(records: Sequence[Record], relation: str, count: str | None) -> tuple[list[Fact], str]:
    rows = [published.flatten(record) for record in records]
    keys = list(dict.fromkeys(key for row in rows for key in row.values))
    if rows and count and count not in keys:
        raise InputError(f"{rows[0].place}: there is no column {count!r}. There are: {some(keys, 20)}.")
    return facts_of(rows, relation, count), count or column(keys, "count") or ""

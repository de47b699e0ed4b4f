"""`load_facts`: a built-in name, a file, a folder, a frame or a list, as one kind of set."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from lumos_mi.core.errors import InputError, some, suggestion, warn
from lumos_mi.core.files import PathLike, plain
from lumos_mi.core.names import SEEN, UNKNOWN, UNSEEN
from lumos_mi.facts import cities, open_questions, published, quizzes
from lumos_mi.facts.columns import EXPECTED, cell, cells, column, facts_of, is_fact_header
from lumos_mi.facts.counts import CountSource, join_counts
from lumos_mi.facts.declared import by_date, by_lists
from lumos_mi.facts.fact import ExposureSource, Fact
from lumos_mi.facts.factset import FactSet, checked
from lumos_mi.facts.records import SUFFIXES, Record, column_key, keys_of, read_json, read_records, record_of
from lumos_mi.facts.strata import Bins, cut_strata, parse_bins, scope_for
from lumos_mi.facts.templates import parse_template
from lumos_mi.facts.us_cities import us_cities

Wordings: TypeAlias = str | Sequence[str]
Templates: TypeAlias = Wordings | Mapping[str, Wordings]
FactSource: TypeAlias = PathLike | FactSet | pd.DataFrame | Iterable[Fact | Mapping[str, Any]]

BUILT_IN = {"cities": cities.cities, "us_cities": us_cities}


class _Part(NamedTuple):
    """What one file or list holds. `unit` names its count column."""

    facts: list[Fact]
    unit: str
    questions: bool = False


def load_facts(
    source: FactSource | None = None,
    *,
    counts: CountSource | None = None,
    count_column: str | None = None,
    templates: Templates | None = None,
    strata_within: str | None = None,
    bins: Bins | None = None,
    seen: FactSource | None = None,
    unseen: FactSource | None = None,
    cutoff: str | date | None = None,
    date_column: str | None = None,
) -> FactSet:
    """Read facts or questions, and cut them into exposure strata.

    Args:
        source: "cities" (the default) or "us_cities"; a CSV, TSV, xlsx, JSON or JSON Lines file; a folder of them;
            BEAR, LRE, LAMA, ParaRel, CounterFact, known_1000, PopQA, RealTimeQA or LUMOS's questions as published; a
            data frame; or a list of `Fact`s or dicts.
        counts: Exposure counts to join, in place of any that the facts carry: a table, a data frame, or the
            result or folder of `count_exposure`, `query_infinigram` or `plant`.
        count_column: The column that holds the counts, in `counts` if given and else in `source`.
        templates: Wordings in place of the facts' own: for every fact, or in a dict by relation.
        strata_within: Cut strata within each "relation" (the default), within each "object" (the default
            for the built-in sets), or "global"ly, which confounds rarity with relation.
        bins: "thirds" (the default); "mass", for a tail, torso and head that each hold a third of the total
            count; a number of quantiles; or a list of edges.
        seen, unseen: Sources whose facts you declare to be in the model's training data, or not. They join those of
            `source`, if one is given, and its others are of unknown exposure.
        cutoff: Declare facts dated after this unseen, and the others seen. "2023-12" is the end of that month.
        date_column: The column of dates, if it is not called date or question_date.
    """
    lists = {name: given for name, given in ((SEEN, seen), (UNSEEN, unseen)) if given is not None}
    by_counts = any(given is not None for given in (counts, count_column, strata_within, bins))
    if by_counts + bool(lists) + (cutoff is not None) > 1:
        raise InputError("Give exposure in one way: by counts and their bins, by seen and unseen, or by a cut-off.")
    if date_column and cutoff is None:
        raise InputError("A date column needs a cut-off to be set against.")
    source = "cities" if source is None and not lists else source
    if source is not None and not lists and cutoff is None:
        return _counted(source, counts, count_column, templates, strata_within, bins)

    def read(given: FactSource) -> FactSet:
        found = _read(given, None, unnamed="fact" if lists else "")
        return replace(found, facts=tuple(_reworded(found.facts, templates) if templates else found.facts))

    # They are checked last, so that answer sets span all the files, and a repeat with another date is caught.
    if source is not None and cutoff is not None:
        found = by_date(read(source), cutoff, date_column)
    else:
        found = by_lists(None if source is None else read(source), {name: read(given) for name, given in lists.items()})
    return replace(found, facts=tuple(checked(found.facts, found.name, questions=found.questions)))


def _counted(
    source: FactSource,
    counts: CountSource | None,
    count_column: str | None,
    templates: Templates | None,
    strata_within: str | None,
    bins: Bins | None,
) -> FactSet:
    count = column_key(count_column) if count_column else None
    cut = None if bins is None else parse_bins(bins)
    read = _read(source, count if counts is None else None)
    facts = _reworded(read.facts, templates) if templates else read.facts
    found = replace(read, facts=tuple(checked(facts, read.name, questions=read.questions)))
    if counts is not None:
        found = join_counts(found, counts, count)

    # A table read by another of its columns keeps only its unseen facts, and the rest are still to be cut.
    has_strata = any(fact.stratum != UNKNOWN and (fact.stratum != UNSEEN or counts is None) for fact in found)
    if has_strata and not strata_within and not cut:
        is_declared = counts is None and not found.bins
        return replace(found, source=ExposureSource(found.name, "stratum column", "declared")) if is_declared else found
    if any(fact.exposure is not None for fact in found):
        cut = cut or (found.bins if found.bins not in ("", "dose") else "thirds")
        within = scope_for(cut, strata_within, read)
        return replace(found, facts=tuple(cut_strata(found.facts, within, cut)), strata_within=within, bins=cut)
    if strata_within or cut:
        raise InputError(f"{found.name} has no counts to cut strata by. Add a count column, or --counts.")
    return replace(found, source=ExposureSource())


def as_facts(source: FactSource) -> FactSet:
    return source if isinstance(source, FactSet) else load_facts(source)


def read_templates(path: Path) -> dict[str, list[str]]:
    """Each relation's wordings, from a table with a relation and a template column."""

    def is_header(keys: Sequence[str]) -> bool:
        return column(keys, "relation") is not None and column(keys, "templates") is not None

    found: dict[str, list[str]] = {}
    for record in read_records(path, is_header, "a relation and a template column"):
        relation = cell(record, column(record.values, "relation"))
        given = cells(record, column(record.values, "templates"))
        if not relation or not given:
            raise InputError(f"{record.place}: a row needs both a relation and a template.")
        found.setdefault(relation, []).extend(parse_template(template, record.place) for template in given)
    if not found:
        raise InputError(f"{path} holds no templates.")
    return found


def _reworded(facts: Sequence[Fact], templates: Templates) -> list[Fact]:
    relations = dict.fromkeys(fact.relation for fact in facts)
    by_relation = templates if isinstance(templates, Mapping) else dict.fromkeys(relations, templates)
    if facts and not set(by_relation) & set(relations):
        raise InputError(f"The templates are for {some(by_relation)}, but the relations are {some(relations)}.")
    if stray := [repr(relation) for relation in by_relation if relation not in relations]:
        warn(f"No fact has the relation {some(stray, 3)}, so its templates are not used.")
    parsed = {
        relation: tuple(parse_template(text, "templates") for text in ([given] if isinstance(given, str) else given))
        for relation, given in by_relation.items()
    }
    return [replace(fact, templates=parsed.get(fact.relation, fact.templates)) for fact in facts]


def _read(source: FactSource, count: str | None, unnamed: str = "") -> FactSet:
    """The facts as found, not yet checked. `unnamed` is the relation of a lone table that names none."""
    if isinstance(source, FactSet) or (isinstance(source, str) and source in BUILT_IN):
        if count:
            raise InputError("count_column names a column of a file: give that file as counts.")
        if isinstance(source, FactSet):
            return source
        return FactSet(BUILT_IN[source](), source, cities.SOURCE, "object", cities.CREDIT, "thirds")
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name = path.resolve().name if path.is_dir() else path.stem
        files = _files(path)
        parts = [_read_file(file, count, unnamed if unnamed and file == path else file.stem) for file in files]
    else:
        name, files = "facts", []
        items: list[Any] = plain(source) if isinstance(source, pd.DataFrame) else list(source)
        if all(isinstance(item, Fact) for item in items):
            parts = [_Part(items, "exposure", all(item.templates == (quizzes.TEMPLATE,) for item in items))]
        else:
            records = [record_of(item, f"row {number}") for number, item in enumerate(items)]
            parts = [_from_records(records, unnamed or name, count)]
    if len(kinds := {part.questions for part in parts if part.facts}) > 1:
        raise InputError(f"{name} mixes files of facts with files of questions. Keep them apart.")
    facts, unit = tuple(fact for part in parts for fact in part.facts), max(part.unit for part in parts)
    origin = ExposureSource("Wikipedia", "page views", "proxy") if unit == "s_pop" else None
    origin = origin or ExposureSource(name, unit, "proxy")
    return FactSet(facts, name, origin, questions=any(kinds), files=tuple(file.absolute() for file in files))


def _files(path: Path) -> list[Path]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        raise InputError(
            f"There is no file or folder {path}, and the built-in sets are {' and '.join(BUILT_IN)}."
            f"{suggestion(path, BUILT_IN)}"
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
            and not file.name.startswith((".", "~$"))
        ]
        if files:
            return files
    raise InputError(f"{path} holds no CSV, TSV, xlsx, JSON or JSON Lines files.")


def _read_file(path: Path, count: str | None, relation: str) -> _Part:
    if path.suffix.lower() == ".json" and len(found := read_json(path)) == 1 and published.is_lre(found[0][0]):
        return _Part(published.read_lre(found[0][0], path), "count")
    headers = (is_fact_header, quizzes.is_question_header, open_questions.is_header)
    records = read_records(path, lambda keys: any(is_header(keys) for is_header in headers), EXPECTED)
    part = _from_records(records, relation, count)
    is_plain = path.suffix != ".jsonl" or part.questions
    return part if is_plain else part._replace(facts=published.with_companions(part.facts, path))


def _from_records(records: Sequence[Record], relation: str, count: str | None) -> _Part:
    rows = [published.flatten(record) for record in records]
    keys = keys_of(rows)
    if rows and count and count not in keys:
        raise InputError(f"{rows[0].place}: there is no column {count!r}. There are: {some(keys, 20)}.")
    questions = quizzes.holds_questions(rows, keys)
    if questions:
        facts = quizzes.questions_of(rows, count)
    elif questions := open_questions.holds_questions(rows, keys):
        facts = open_questions.questions_of(rows, count)
    else:
        facts = facts_of(rows, relation, count)
    return _Part(facts, count or column(keys, "count") or "", questions)

"""`load_facts`: a built-in name, a file, a folder, a frame or a list, as one kind of set."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from difflib import get_close_matches
from pathlib import Path
from typing import TypeAlias, get_args

import pandas as pd

from lumos_mi.core.calls import remembered
from lumos_mi.core.errors import InputError, counted, require_choice, require_texts, some, warn
from lumos_mi.core.names import SEEN, UNKNOWN, UNSEEN, DateOrder, Decimal
from lumos_mi.facts.checks import checked, in_one_spelling, look
from lumos_mi.facts.cities import BUILT_IN
from lumos_mi.facts.fact import ExposureSource, Fact, changed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.readers.columns import COLUMNS, column, template_cells
from lumos_mi.facts.readers.counts import CountSource, join_counts
from lumos_mi.facts.readers.declared import by_date, by_lists
from lumos_mi.facts.readers.grids import Header
from lumos_mi.facts.readers.records import collecting, column_key
from lumos_mi.facts.readers.roles import Columns, Roles
from lumos_mi.facts.readers.sources import FactSource, TableOptions, read_source
from lumos_mi.facts.readers.tables import read_records
from lumos_mi.facts.strata import Bins, cut_strata, parse_bins, scope_for
from lumos_mi.facts.templates import parse_template

Wordings: TypeAlias = str | Sequence[str]
Templates: TypeAlias = Wordings | Mapping[str, Wordings]


@remembered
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
    date_order: DateOrder | None = None,
    columns: Columns | None = None,
    decimal: Decimal | None = None,
    skip_bad: bool = False,
) -> FactSet:
    """Read facts or questions, and cut them into exposure strata.

    Args:
        source: "cities" (the default) or "us_cities"; a CSV, TSV, xlsx, JSON, JSON Lines, Parquet or Arrow file; a
            folder of them; a published set, such as BEAR or PopQA; a data frame or a Hugging Face Dataset; or a list
            of `Fact`s or dicts.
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
        date_order: "dmy", "mdy" or "ymd", where dates such as 04/05/2021 do not settle it.
        columns: The column for each role, such as {"subject": "name", "options": "question.choices.text"}.
        decimal: "point" or "comma": the mark before decimals in counts and answers, where a table leaves it open.
        skip_bad: Leave out rows that cannot be read, and list them in the result's `skipped`.
    """
    require_texts(count_column=count_column, date_column=date_column, strata_within=strata_within)
    if decimal is not None:
        require_choice("decimal mark", decimal, get_args(Decimal))
    lists = {name: given for name, given in ((SEEN, seen), (UNSEEN, unseen)) if given is not None}
    by_counts = any(given is not None for given in (counts, count_column, strata_within, bins))
    if by_counts + bool(lists) + (cutoff is not None) > 1:
        raise InputError("Give exposure in one way: by counts and their bins, by seen and unseen, or by a cut-off.")
    if (date_column or date_order) and cutoff is None:
        raise InputError(f"A date {'column' if date_column else 'order'} needs a cut-off to be set against.")
    source = "cities" if source is None and not lists else source
    if decimal and counts is None and not lists and isinstance(source, str) and source in BUILT_IN:
        raise InputError("A decimal mark says how to read a table, and the built-in sets need none.")
    how = TableOptions(Roles(columns), decimal)
    is_declared = bool(lists) or cutoff is not None
    is_reworded = bool(templates) and not isinstance(templates, Mapping)
    overruled = {
        "count": is_declared or counts is not None or count_column is not None,
        "stratum": is_declared or any(given is not None for given in (counts, strata_within, bins)),
        "date": date_column is not None,
        "templates": is_reworded,
        "prompt": is_reworded,
    }
    kept = [key for key in how.roles.keys if not overruled.get(key)]
    how.roles.require_served(kept, "another of your options takes its place. Give one of the two")

    def read(given: FactSource) -> FactSet:
        return read_source(given, how, unnamed="fact" if lists else "")

    with collecting(skip=skip_bad) as skipped:
        if source is not None and not is_declared:
            count = column_key(count_column) if count_column else None
            cut = None if bins is None else parse_bins(bins)
            before = read_source(source, how._replace(count_column=count, counts=True) if counts is None else how)
            found = _checked(before, templates)
            found = found if counts is None else join_counts(found, counts, count, how)
            found = _with_strata(found, before, cut, strata_within, counts is not None)
        else:
            if source is not None and cutoff is not None:
                found = by_date(read(source), cutoff, date_column, date_order)
            else:
                found = by_lists(None if source is None else read(source), {k: read(v) for k, v in lists.items()})
            # They are checked last, so that answer sets span all the files, and a repeat with another date is caught.
            found = _checked(found, templates)
    how.roles.require_served(how.roles.served, f"{found.name} is not read from a table")
    if listed := [f"{place} ({problem.rstrip('.')})" for place, problem in skipped.items()]:
        warn(f"Left out {counted(len(listed), 'row')} that could not be used: {some(listed, 3, '; ')}.")
    return replace(found, skipped=(*found.skipped, *skipped.items()), decimal=decimal or found.decimal)


def _checked(read: FactSet, templates: Templates | None) -> FactSet:
    facts = in_one_spelling(read.facts)
    facts = _reworded(facts, templates) if templates else facts
    return replace(read, facts=tuple(checked(facts, read.name, questions=read.questions)))


def _with_strata(found: FactSet, read: FactSet, cut: str | None, strata_within: str | None, is_joined: bool) -> FactSet:
    """The set's own strata, or new ones by its counts. `read` is the set before any table of counts `is_joined`."""
    # A table read by another of its columns keeps only its unseen facts, and the rest are still to be cut.
    has_strata = any(fact.stratum != UNKNOWN and (fact.stratum != UNSEEN or not is_joined) for fact in found)
    if has_strata and not strata_within and not cut:
        is_declared = not is_joined and not found.bins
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
    header = Header.naming(COLUMNS["relation"], COLUMNS["templates"], expected="a relation and a template column")
    found: dict[str, list[str]] = {}
    spelt: dict[str, str] = {}
    for record in read_records(path, header):
        relation = record.cell(column(record.values, "relation"))
        given = template_cells(record, column(record.values, "templates"))
        if not relation or not given:
            raise InputError(f"{record.place}: a row needs both a relation and a template.")
        relation = spelt.setdefault(look(relation), relation)
        found.setdefault(relation, []).extend(parse_template(template, record.place) for template in given)
    if not found:
        raise InputError(f"{path} holds no templates.")
    return found


def _reworded(facts: Sequence[Fact], templates: Templates) -> list[Fact]:
    relations = dict.fromkeys(fact.relation for fact in facts)
    by_relation = templates if isinstance(templates, Mapping) else dict.fromkeys(relations, templates)
    spelt = {look(str(relation)): relation for relation in relations}
    by_relation = {spelt.get(look(str(relation)), relation): given for relation, given in by_relation.items()}
    if facts and not set(by_relation) & set(relations):
        raise InputError(f"The templates are for {some(by_relation)}, but the relations are {some(relations)}.")
    stray = [relation for relation in by_relation if relation not in relations]
    unworded = {column_key(relation): relation for relation in relations if relation not in by_relation}
    for relation in stray:
        for close in get_close_matches(column_key(relation), unworded, cutoff=0.85):
            # P19 is no misspelling of P190.
            if re.findall(r"\d+", close) == re.findall(r"\d+", str(relation)):
                raise InputError(
                    f"The templates are for the relation {relation!r}, but the facts call it {unworded[close]!r}."
                )
    if stray:
        warn(f"No fact has the relation {some(list(map(repr, stray)), 3)}, so its templates are not used.")
    parsed = {
        relation: tuple(parse_template(text, "templates") for text in ([given] if isinstance(given, str) else given))
        for relation, given in by_relation.items()
    }
    return [changed(fact, templates=parsed.get(fact.relation, fact.templates)) for fact in facts]


def as_seen_by(facts: FactSet, step: int | None) -> FactSet:
    """Facts with a whole corpus's counts get those of a checkpoint, where their exposure table has its step."""
    table = next((file for file in facts.files if file.name == "exposure.csv" and file.is_file()), None)
    if step is None or table is None:
        return facts
    columns = pd.read_csv(table, nrows=1)
    # Another unit means that the user chose a column.
    if f"step{step}" not in columns or facts.source.unit not in set(columns.get("unit", ())):
        return facts
    cut = {"bins": facts.bins, "strata_within": facts.strata_within} if facts.bins not in ("", "dose") else {}
    return load_facts(facts, counts=table, count_column=f"step{step}", **cut)  # type: ignore[arg-type]

"""Subjects with their true lists, from LM-KBC or a user's table."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.text import comparable
from lumos_mi.experiments.lists.roster import COMMAS, SEMICOLONS, Member, pieces_between, unnumbered
from lumos_mi.experiments.lists.settings import ListsSettings
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.mentions import name_key
from lumos_mi.facts.readers.columns import COLUMNS
from lumos_mi.facts.readers.grids import Header
from lumos_mi.facts.readers.published import LM_KBC_QUESTIONS
from lumos_mi.facts.readers.records import Record, collecting, each, first_of, keys_of, reject, structure
from lumos_mi.facts.readers.roles import Roles
from lumos_mi.facts.readers.sources import fact_files
from lumos_mi.facts.readers.tables import read_records, records_in_memory
from lumos_mi.facts.subjects import subject_groups
from lumos_mi.facts.templates import SPACES

_SUBJECT = (*COLUMNS["subject"], "subjectentity", "subject_entity")
_MEMBERS = ("objects", "members", "member", "objectentities", "object_entities", "answers")
_OBJECTS = ("object", *_MEMBERS, *COLUMNS["object"])
_QUESTION = ("question", *COLUMNS["templates"], "prompttemplate", "prompt")
_HEADER = Header.naming(_SUBJECT, _OBJECTS, expected="a subject and an objects column (--column names others)")
_SLOT = re.compile(r"\{(?:[Ss]ubject|subject_entity|)\}|\[X\]")
_SEPARATORS = f"(?<!&amp)(?<!&nbsp)[|\uff5c\n{SEMICOLONS}]"
_MAY_PART = re.compile(rf"[{COMMAS}](?!\d{{3}}\b)| and | & | / ")
_NO_MEMBERS = ("none", "(none)", "-", "\u2013", "\u2014")


class TrueList(NamedTuple):
    subject: str
    relation: str
    question: str
    members: tuple[Member, ...]


_Rows = list[tuple[TrueList, Record]]


class ListSet(NamedTuple):
    """`skipped` has the place and the problem of each row that was left out. One subject's names share a group."""

    name: str
    lists: list[TrueList]
    files: list[Path]
    skipped: list[tuple[str, str]]
    groups: dict[str, int]


def read_lists(source: Any, settings: ListsSettings) -> ListSet:
    if settings.question is not None and not _SLOT.search(settings.question):
        raise InputError(f"The question {settings.question[:80]!r} needs {{subject}} where the subject goes.")
    roles = Roles(settings.columns)
    read = (*_SUBJECT, *_OBJECTS, "relation", "aliases", "subject_aliases", *(() if settings.question else _QUESTION))
    roles.require_served(read, "lists reads a subject, its objects, their aliases, a relation and one question")
    header = roles.header(_HEADER)
    rows: _Rows = []
    with collecting(skip=settings.skip_bad) as skipped:
        if isinstance(source, str | os.PathLike):
            if not (path := Path(source).expanduser()).exists():
                raise InputError(f"There is no file or folder {path}.")
            name, tables = path.resolve().stem, [file for file in fact_files(path) if file.name != LM_KBC_QUESTIONS]
            files = [*tables, *{own for file in tables if (own := file.with_name(LM_KBC_QUESTIONS)).exists()}]
            for file in tables:
                questions = _questions(file.with_name(LM_KBC_QUESTIONS))
                rows += _lists(roles.applied(read_records(file, header)), file.stem, questions, settings)
        else:
            name, files = "lists", []
            rows += _lists(roles.applied(records_in_memory(source, header)), name, {}, settings)
        found = [own for own, _ in rows]
        if settings.aliases is not None:
            files.append(Path(settings.aliases).expanduser())
            found = _with_aliases(found, files[-1])
    if not found:
        raise InputError(f"{name} holds no lists.")
    if not any(own.members for own in found):
        raise InputError(f"Every list in {name} is empty. Name the column of members with --column object=NAME.")
    wanted = [settings.relation] if isinstance(settings.relation, str) else settings.relation or ()
    for relation in wanted:
        require_choice("relation", relation, dict.fromkeys(own.relation for own in found))
    facts = FactSet(tuple(_as_fact(*row) for row in rows), name)
    groups = dict(zip((fact.subject for fact in facts), subject_groups(facts).tolist(), strict=True))
    kept = [own for own in found if not wanted or own.relation in wanted]
    return ListSet(name, kept, files, list(skipped.items()), groups)


def _as_fact(own: TrueList, record: Record) -> Fact:
    """With the subject's aliases and ids, which tell what other lists are about it."""
    aliases = record.cells(first_of(record.values, COLUMNS["subject_aliases"]))
    members = "|".join(sorted(member[0] for member in own.members))
    return Fact(own.subject, own.relation, members, subject_aliases=aliases, extra=record.other_cells(_OBJECTS))


def _questions(path: Path) -> dict[str, str]:
    header = Header.naming(COLUMNS["relation"], _QUESTION, expected="a relation and a question column")
    return {
        record.cell(first_of(record.values, COLUMNS["relation"])): record.cell(first_of(record.values, _QUESTION))
        for record in (read_records(path, header) if path.exists() else ())
    }


def _lists(records: list[Record], unnamed: str, questions: dict[str, str], settings: ListsSettings) -> _Rows:
    """Rows with one subject and relation make one list, unless LM-KBC's ids tell two subjects of one name apart."""
    keys = keys_of(records)
    subject, objects, relation, question, aliases = (
        first_of(keys, names) for names in (_SUBJECT, _OBJECTS, COLUMNS["relation"], _QUESTION, COLUMNS["aliases"])
    )
    if records and not (subject and objects):
        raise InputError(
            f"{records[0].place}: a list needs a subject and an objects column. Name them, as in "
            "--column subject=country --column object=neighbours."
        )
    if records and not (settings.question or question or questions):
        raise InputError(
            f"{records[0].place}: there is no question column. Add one, or give one question for all subjects, as in "
            '--question "Which countries border {subject}?".'
        )

    spellings: dict[str, str] = {}

    def read(record: Record) -> tuple[tuple[str, ...], TrueList, Record]:
        if not (name := _tidy(record.cell(subject))):
            raise InputError(f"{record.place}: the subject is empty.")
        if name.startswith("```"):
            raise InputError(f"{record.place}: {name[:20]} is Markdown's mark around a table. Delete that line.")
        if objects not in record.values:
            raise InputError(f"{record.place}: there is no {objects}. For a list with no members, give [].")
        kind = spellings.setdefault(comparable(typed := _tidy(record.cell(relation)) or unnamed), typed)
        members = _members(record, str(objects), settings.separator)
        if more := record.cells(aliases):
            if len(members) != 1:
                raise InputError(
                    f"{record.place}: the row has {len(members)} objects, so its aliases could be any one's. Give each "
                    "object a row of its own, or give the aliases in a table of their own (--aliases)."
                )
            members = [(*members[0], *more)]
        asked = _tidy(settings.question or record.cell(question) or questions.get(kind, ""))
        if stray := re.search(r"\{\w+\}", _SLOT.sub("", asked)):
            raise InputError(f"{record.place}: the question has {stray[0]}, and only {{subject}} is filled in.")
        own = TrueList(name, kind, _SLOT.sub(lambda _: name, asked), tuple(members))
        return (comparable(name).rstrip("."), kind, record.cell("subjectentityid")), own, record

    grouped = defaultdict(list)
    for key, own, record in each(read, records):
        grouped[key].append((own, record))
    if settings.separator is None:
        _require_parted(list(grouped.values()), str(objects))
    found = [(merged, rows[0][1]) for rows in grouped.values() if (merged := _merged(rows))]
    asked_of: dict[str, str] = {}
    for own, _ in found:
        if (other := asked_of.setdefault(own.question, own.subject)) != own.subject:
            raise InputError(
                f"{unnamed}: {other[:60]!r} and {own.subject[:60]!r} have the same question, {own.question[:80]!r}. "
                "Write {subject} where the subject goes."
            )
    return found


def _tidy(text: str) -> str:
    return re.sub(f"[{SPACES}]+", " ", text).strip()


def _members(record: Record, key: str, separator: str | None) -> list[Member]:
    if not isinstance(listed := structure(record.values[key]), list | tuple):
        listed = _parted(record.cell(key), separator)
    members = ([item] if not isinstance(item, list | tuple) else list(item) for item in listed)
    named = (Record({key: member}, record.place).cells(key) for member in members)
    return [tuple(map(_tidy, names)) for names in named if names]


def _parted(text: str, separator: str | None) -> list[str]:
    """A list that was typed into one cell, perhaps with bullets or numbers, or with "and" before its last member."""
    if comparable(text) in _NO_MEMBERS:
        return []
    marks = {None: _SEPARATORS, ",": f"[{COMMAS}\u3001]"}.get(separator) or re.escape(str(separator))
    spans = pieces_between(re.compile(f"(?:{marks})(?: and )?"), text)
    names = [name for start, end in spans if (name := text[start:end].strip())]
    bare = unnumbered(names)
    is_marked = len(names) > 1 and all(map(str.__ne__, bare, names))
    # "1. FC Köln|1. FC Nürnberg" counts nothing.
    return bare if is_marked and not names[1].startswith("1") else names


def _require_parted(lists: list[_Rows], key: str) -> None:
    """A cell that is "France and Spain" has two members, and one that is "Trinidad and Tobago" has one."""
    rows = [row for own in lists for row in own]
    beside_others = {member[0] for own, _ in rows if len(own.members) > 1 for member in own.members}
    if not beside_others and len(rows) > len(lists):
        return  # Each member has a row of its own.
    for own, record in rows:
        if len(own.members) != 1 or not isinstance(structure(record.values[key]), str):
            continue
        if (name := own.members[0][0]) not in beside_others and len(pieces_between(_MAY_PART, name)) > 1:
            raise InputError(
                f"{record.place}: {name[:60]!r} may be one object or several. If it is one name, give --separator "
                '"|". If not, part the objects with | or ;, or give --separator "," where commas part them all.'
            )


def _merged(rows: _Rows) -> TrueList | None:
    first, place = rows[0][0], rows[0][1].place
    asked = [own.question for own, _ in rows if own.question]
    if len({comparable(own).replace(".", "") for own in asked}) != 1:
        problem = "different questions. Give each question a relation of its own" if asked else "no question"
        reject({place: f"{place}: {first.subject[:60]!r} has {problem}."})
        return None
    names: dict[str, list[str]] = defaultdict(list)
    for member in (member for own, _ in rows for member in own.members):
        names[comparable(member[0])] += member
    return first._replace(question=asked[0], members=tuple(tuple(dict.fromkeys(own)) for own in names.values()))


def _with_aliases(lists: list[TrueList], path: Path) -> list[TrueList]:
    names = ("name", *COLUMNS["object"])
    header = Header.naming(names, COLUMNS["aliases"], expected="a name and an aliases column")
    known: dict[str, list[str]] = defaultdict(list)
    for record in read_records(path, header):
        name, aliases = (first_of(record.values, keys) for keys in (names, COLUMNS["aliases"]))
        if name is None or aliases is None:
            raise InputError(f"{record.place}: a row needs a name and its aliases.")
        known[name_key(record.cell(name))] += [alias for member in _members(record, aliases, None) for alias in member]
    return [
        own._replace(members=tuple((*member, *known[name_key(member[0])]) for member in own.members)) for own in lists
    ]


def chosen(read: ListSet, limit: int | None, shots: int, seed: int) -> tuple[list[TrueList], list[TrueList]]:
    """The lists to score, in their own order, and the worked examples that are set aside from each relation."""
    taken: Counter[str] = Counter()
    lists, turns, shown = read.lists, {}, set()
    for index in np.random.default_rng(seed).permutation(len(lists)).tolist():
        relation, group = lists[index].relation, read.groups[lists[index].subject]
        # An example would give away the list of its own subject under another name.
        if (relation, group) not in shown:
            turns[index] = taken[relation]
            taken[relation] += 1
            if turns[index] < shots:
                shown.add((relation, group))
    if small := [relation for relation, count in taken.items() if count <= shots]:
        raise InputError(f"The relation {small[0]} has too few lists to spare {shots} as worked examples.")
    scored = sorted((index for index in turns if turns[index] >= shots), key=turns.__getitem__)[:limit]
    return [lists[index] for index in sorted(scored)], [lists[index] for index in turns if turns[index] < shots]

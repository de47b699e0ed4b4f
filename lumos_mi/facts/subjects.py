"""Which facts are about one subject, whatever name, id or alias each knows it by."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache

import numpy as np
from jaxtyping import Int
from scipy.cluster.hierarchy import DisjointSet

from lumos_mi.core.folds import MOST_SPELLINGS, linked
from lumos_mi.core.text import comparable, name_identity
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet

# Matched against a column's letters alone, so that sub_id, subject.id and SubjectEntityID all fit.
_ID_COLUMN = re.compile(
    r"(s|subj?|subject|head|entity)(entity)?(wiki(data|pedia)?)?(q?id|mid|ur[il]|iri|wikidata|wiki(pedia)?title)"
    r"|wikidata(q?id|ur[il])?|qid"
)
_WIKIDATA_ITEM = re.compile(r"(?:^|[/:])(q\d+)/?$")
_PLACEHOLDERS = {
    "",
    "-",
    "--",
    "?",
    "-1",
    "n/a",
    "na",
    "nan",
    "<na>",
    "nil",
    "none",
    "null",
    "unknown",
    "missing",
    "tbd",
}
_SHARE_OF_NAMES = 0.01

Identity = Callable[[str], str]


def subject_groups(facts: FactSet) -> Int[np.ndarray, "fact"]:
    """Join facts that are about one subject, or that link the same pair of entities."""
    identity = cache(name_identity)
    names = [identity(_asked_about(fact, facts.questions)) for fact in facts]
    entities = _entities(facts.facts, names, identity)
    subjects = [entities.get(name, name) for name in names]
    objects = [entities.get(name, name) for name in (identity(fact.object) for fact in facts)]
    return linked(
        subjects, map(frozenset, zip(subjects, objects, strict=True)), [identity(fact.subject) for fact in facts]
    )


def _asked_about(fact: Fact, is_question: bool) -> str:
    """A question's subject is its whole text, and its first alias is the entity that it asks about."""
    if is_question and fact.subject_aliases and comparable(fact.subject_aliases[0]) not in _PLACEHOLDERS:
        return fact.subject_aliases[0]
    return fact.subject


def _entities(facts: Sequence[Fact], names: Sequence[str], identity: Identity) -> dict[str, str]:
    """For the names that an id or an alias joins, the one that stands for them all.

    One that hundreds of names share, such as the id "0" or the alias "the city", identifies nothing, and a chain of
    loose aliases could join the whole set. So a subject may gather only so many names, by the surest links first.
    """
    holders: dict[Hashable, list[int]] = defaultdict(list)
    for index, fact in enumerate(facts):
        aliases = (identity(alias) for alias in fact.subject_aliases if comparable(alias) not in _PLACEHOLDERS)
        keys: list[Hashable] = [names[index], *aliases, *_ids(fact)]
        for key in dict.fromkeys(keys):
            holders[key].append(index)
    links = []
    for key, indices in holders.items():
        if len(shared := list(dict.fromkeys(names[index] for index in indices))) > 1:
            links.append((not _agree([facts[index] for index in indices]), isinstance(key, str), len(shared), shared))

    entities, most = DisjointSet(), max(MOST_SPELLINGS, _SHARE_OF_NAMES * len(set(names)))
    for is_doubtful, _, count, shared in sorted(links):
        for name in shared:
            entities.add(name)
        size = sum(entities.subset_size(root) for root in {entities[name] for name in shared})
        if size <= most + (0 if is_doubtful else count):
            for name in shared:
                entities.merge(shared[0], name)
    return {name: entities[name] for name in entities}


def _agree(facts: Sequence[Fact]) -> bool:
    """Whether they repeat one another and never differ, as one subject's facts would under any number of names."""
    return len({(fact.relation, fact.object) for fact in facts}) == len({fact.relation for fact in facts}) < len(facts)


def _ids(fact: Fact) -> Iterator[tuple[str, str]]:
    """A Wikidata item is the same in any column, bare or as a URL. Other ids hold only within their own."""
    for column, value in fact.extra.items():
        if _holds_ids(column) and (text := str(value).strip().casefold()) not in _PLACEHOLDERS:
            item = _WIKIDATA_ITEM.search(text)
            yield ("wikidata", item[1]) if item else (column, text)


@cache
def _holds_ids(column: str) -> bool:
    return bool(_ID_COLUMN.fullmatch(re.sub("[^a-z]", "", str(column).lower())))

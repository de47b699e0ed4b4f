"""Which facts are about one subject, whatever name, id or alias each knows it by."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain

import numpy as np
from jaxtyping import Int
from scipy.cluster.hierarchy import DisjointSet

from lumos_mi.core.folds import MOST_SPELLINGS, linked
from lumos_mi.core.text import comparable, name_identity
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.templates import fill

# Matched against a column's letters alone, so that sub_id, subject.id and SubjectEntityID all fit.
_ID_COLUMN = re.compile(
    r"(s|subj?|subject|head|entity)(entity)?(wiki(data|pedia)?)?(q?id|mid|ur[il]|iri|wikidata|wiki(pedia)?title)"
    r"|wikidata(q?id|ur[il])?|qid"
)
_WIKIDATA_ITEM = re.compile(r"(?:^|[/:])(q\d+)/?$")
_PLACEHOLDERS = {"", "-", "--", "?", "-1"}
_PLACEHOLDERS |= {"n/a", "na", "nan", "<na>", "nil", "none", "null", "unknown", "missing", "tbd"}
_SHARE_OF_NAMES = 0.01

Identity = Callable[[str], str]


def subject_groups(facts: FactSet) -> Int[np.ndarray, "fact"]:
    """Join facts that are about one subject, that link the same pair of entities, or that share a prompt."""
    identity = cache(name_identity)
    names = [identity(_asked_about(fact, facts.questions)) for fact in facts]
    entities = _entities(facts.facts, names, identity)
    subjects = [entities.get(name, name) for name in names]
    objects = [entities.get(name, name) for name in (identity(fact.object) for fact in facts)]
    pairs = map(frozenset, zip(subjects, objects, strict=True))
    groups = linked(subjects, pairs, [identity(fact.subject) for fact in facts])
    # A fact may have no wording, so each also gets a key of its own.
    keys = [(index, *_prompts(fact)) for index, fact in enumerate(facts)]
    of_key = np.repeat(np.arange(len(keys)), list(map(len, keys)))
    return linked(groups[of_key], chain.from_iterable(keys))[np.unique(of_key, return_index=True)[1]]


def _prompts(fact: Fact) -> Iterator[str]:
    """Each wording's prompt, or its whole statement where the object comes first."""
    return (_shown(own).replace("\0", fact.subject).replace("\1", fact.object).casefold() for own in fact.templates)


@lru_cache(maxsize=4096)
def _shown(template: str) -> str:
    statement = fill(template, "\0", "\1")
    return statement.prompt or statement.text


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
        # "Voss, Ada" is "Ada Voss". A question keeps its entity as its first alias.
        turned = (name.split(",")[::-1] for name in (fact.subject, *fact.subject_aliases[:1]) if name.count(",") == 1)
        keys += [identity(" ".join(parts)) for parts in turned]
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
        # A column of whole numbers with a gap in it is saved as 7.0.
        if _holds_ids(column) and (text := str(value).strip().casefold().removesuffix(".0")) not in _PLACEHOLDERS:
            item = _WIKIDATA_ITEM.search(text)
            yield ("wikidata", item[1]) if item else (column, text)


@cache
def _holds_ids(column: str) -> bool:
    return bool(_ID_COLUMN.fullmatch(re.sub("[^a-z]", "", str(column).lower())))

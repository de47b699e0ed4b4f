"""A fact's co-occurrence count from infini-gram, and whether the engine may have subsampled it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lumos_mi.exposure.client import Client, Refused
from lumos_mi.exposure.names import SHARED, UNSPACED, doubts, names_of
from lumos_mi.facts.fact import Fact

# The largest `max_clause_freq` that the service takes, and its limit on terms in a clause.
CAP = 500_000
_TERMS = 4


class Term(NamedTuple):
    ids: list[int]
    by_shard: list[int]


class Answer(NamedTuple):
    """`joint_mentions` is None where the service cannot tell, and `note` then says why."""

    subject_mentions: int | None = None
    object_mentions: int | None = None
    joint_mentions: int | None = None
    approximate: bool = False
    note: str = ""
    failed: bool = False


def ask_fact(client: Client, fact: Fact, window: int) -> Answer:
    flags, uncountable = doubts(*names_of(fact))
    if uncountable and UNSPACED in flags:
        return Answer(note=f"{UNSPACED}: the engine finds a name only after a space")
    try:
        subjects, objects = (_clause(client, names) for names in names_of(fact))
        totals = [sum(sum(term.by_shard) for term in clause) for clause in (subjects, objects)]
        if not subjects or not objects:
            return Answer(totals[0], totals[1], 0)
        if any(_holds(a.ids, b.ids) or _holds(b.ids, a.ids) for a in subjects for b in objects):
            return Answer(totals[0], totals[1], note=f"{SHARED}: the engine would match one mention with itself")
        # Token ids, never a string, in which " AND " or " OR " would be read as an operator.
        query = [[term.ids for term in clause[:_TERMS]] for clause in (subjects, objects)]
        reply = client.ask("count", query_ids=query, max_clause_freq=CAP, max_diff_tokens=window)
    except Refused as error:
        return Answer(note=f"the service refused: {error}", failed=True)
    reasons = {
        "subsampled": reply["approx"] or _near_cap(subjects) or _near_cap(objects),
        f"only the {_TERMS} commonest names were asked": max(len(subjects), len(objects)) > _TERMS,
    }
    note = "; ".join(reason for reason, applies in reasons.items() if applies)
    if note and not reply["count"]:
        return Answer(totals[0], totals[1], None, True, f"a zero that may be false: {note}")
    return Answer(totals[0], totals[1], reply["count"], bool(note), note)


def _clause(client: Client, names: Sequence[str]) -> list[Term]:
    """The names that occur, commonest first, less those that hold another and would be counted twice."""
    terms: list[Term] = []
    for term in sorted((_term(client, name) for name in names), key=lambda term: len(term.ids)):
        if term.ids and sum(term.by_shard) and not any(_holds(term.ids, kept.ids) for kept in terms):
            terms.append(term)
    return sorted(terms, key=lambda term: -sum(term.by_shard))


def _term(client: Client, name: str) -> Term:
    """The service tokenises. Cut just before an operator, a name has the same tokens and holds no " AND "."""
    replies = [client.ask("find", query=piece) for piece in re.split(r" (?=(?:AND|OR) )", name) if piece.strip()]
    ids = [token for reply in replies for token in reply["token_ids"]]
    reply = replies[0] if len(replies) == 1 else client.ask("find", query_ids=ids)
    return Term(ids, [end - start for start, end in reply["segment_by_shard"]])


def _holds(outer: list[int], inner: list[int]) -> bool:
    return any(outer[start : start + len(inner)] == inner for start in range(len(outer) - len(inner) + 1))


def _near_cap(clause: list[Term]) -> bool:
    """The cap is divided among the shards, and a clause at up to twice its share is thinned without a flag."""
    by_shard = [sum(counts) for counts in zip(*(term.by_shard for term in clause[:_TERMS]), strict=True)]
    return 2 * sum(by_shard) >= CAP or max(by_shard) >= CAP // len(by_shard)

"""infini-gram: the index for a model, a cached client for its web API, and a fact's co-occurrence count."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple

import httpx

from lumos_mi.core.credentials import public, redact_logs, redacted, secrets_of, unsigned
from lumos_mi.core.errors import InputError, LumosError, StoreError, require_clear_url, require_local
from lumos_mi.core.files import PathLike, digest
from lumos_mi.core.progress import notify
from lumos_mi.exposure.names import SHARED, UNSPACED, doubts, names_of
from lumos_mi.facts.fact import Fact
from lumos_mi.models.loading.aliases import resolve_alias

_PILE, _OLMO_MIX = "v4_piletrain_llama", "v4_olmo-mix-1124_llama"
_EVERY_STAGE = {
    "allenai/OLMo-2-1124-13B-Instruct": "v4_olmo-2-1124-13b-instruct_llama",
    "allenai/OLMo-2-0325-32B-Instruct": "v4_olmo-2-0325-32b-instruct_llama",
}
WAITS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 60.0)
_LONGEST_WAIT = 300
_FAILURES_IN_A_ROW = 3
_FIELDS = {"find": {"cnt": int, "segment_by_shard": list, "token_ids": list}, "count": {"count": int, "approx": bool}}
# The largest `max_clause_freq` that the service takes, and its limit on terms in a clause.
CAP, _TERMS = 500_000, 4

redact_logs("httpx")


def index_for(model: str) -> tuple[str, str]:
    """The index, and why it is only the closest: "" if it is the model's own. Both are "" for an unknown model."""
    name = resolve_alias(model)
    if name in _EVERY_STAGE:
        return _EVERY_STAGE[name], ""
    if name.startswith("EleutherAI/pythia-"):
        return _PILE, "no index holds the deduplicated Pile" if "deduped" in name else ""
    if name.startswith("allenai/OLMo-2-"):
        return _OLMO_MIX, "it holds the first stage of OLMo 2's training data, and not the later ones"
    return "", ""


def choose_index(index: str, model: str | None) -> tuple[str, str]:
    """The index to ask, and why its counts are only a proxy for the model's exposure: "" if they are not."""
    fitting, shortfall = index_for(model) if model else ("", "")
    if index == "auto" and not fitting:
        known = f"No index is known to fit {model}" if model else "Choosing an index takes a model"
        raise InputError(f"{known}. Give a Pythia or OLMo 2 model, or name an index, such as {_PILE}.")
    if index in ("auto", fitting):
        return fitting, f"{fitting} is only the closest index to {model}: {shortfall}." if shortfall else ""
    if not model:
        return index, f"No model was named, so {index} is not taken for any model's training data."
    closest = f"; the closest is {fitting}" if fitting else ""
    return index, f"{index} is not known to be {model}'s training data{closest}."


class Refused(Exception):
    """The service gave no answer to this one query."""


@contextmanager
def connect(url: str, index: str, cache: PathLike | None) -> Iterator["Client"]:
    if not url.startswith(("http://", "https://")):
        raise InputError("The service's address must start with http:// or https://.")
    require_clear_url(url)
    require_local(cache=cache)
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lumos_mi", "infinigram.sqlite")
    path = Path(usual if cache is None else cache).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db, httpx.Client(timeout=120) as web:
            db.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
            yield Client(url, index, web, db)
    except httpx.InvalidURL as error:
        raise InputError(f"{public(url)} is not a valid address: {error}.") from error
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"Cannot use {path} as the cache of answers: {error}. Name another with --cache.") from error


class Client:
    def __init__(self, url: str, index: str, web: httpx.Client, cache: sqlite3.Connection) -> None:
        self._url, self._index, self._web, self._cache = url, index, web, cache
        self._failures = 0

    def ask(self, kind: str, **fields: Any) -> dict[str, Any]:
        """The reply to one query. Only answers are cached, so a refused query is tried again by the next run."""
        request = {"index": self._index, "query_type": kind, **fields}
        key = digest([unsigned(self._url).rstrip("/"), request])
        if row := self._cache.execute("SELECT reply FROM answers WHERE key = ?", (key,)).fetchone():
            return json.loads(row[0])
        reply = self._send(request)
        if "error" in reply:
            raise Refused(self._quoted(reply["error"]))
        if wrong := [name for name, kind in _FIELDS[kind].items() if type(reply.get(name)) is not kind]:
            raise LumosError(f"{public(self._url)} does not answer as infini-gram does: its reply has no {wrong[0]}.")
        kept = {name: reply[name] for name in _FIELDS[kind]}
        self._cache.execute("INSERT OR REPLACE INTO answers VALUES (?, ?)", (key, json.dumps(kept)))
        return kept

    def _quoted(self, said: object) -> str:
        return redacted(str(said), secrets_of(self._url))[:200]

    def _send(self, request: dict[str, Any]) -> dict[str, Any]:
        for wait in (*WAITS, None):
            status, asked = 0, 0.0
            try:
                response = self._web.post(self._url, json=request)
            except httpx.HTTPError as error:
                cause = self._quoted(error) or type(error).__name__
            else:
                status, reply = response.status_code, _json(response)
                if status == 200 and reply is not None:
                    self._failures = 0
                    return reply
                # A refusal may repeat any part of a key.
                said = (reply or {}).get("error", "the reply is no answer") if status != 401 else "not authorised"
                cause = f"HTTP {status}: {self._quoted(said)}"
                # The service answers 403, as well as 429, when it is asked too fast.
                if status not in (200, 403, 408, 429) and status < 500:
                    raise InputError(f"{public(self._url)} refused a query of the index {self._index} ({cause}).")
                after = response.headers.get("Retry-After", "")
                asked = min(float(after), _LONGEST_WAIT) if after.isdecimal() else 0
            if wait is not None:
                notify(f"infini-gram did not answer ({cause}). Trying again in {max(wait, asked):g} s.")
                sleep(max(wait, asked))
        # One heavy query can time out every time, and should not stop the rest.
        self._failures += 1
        if status in (500, 504) and self._failures < _FAILURES_IN_A_ROW:
            raise Refused(cause)
        raise LumosError(
            f"{public(self._url)} gave no answer in {len(WAITS) + 1} tries ({cause}). "
            "The answers so far are cached: run the same command again to go on."
        )


def _json(response: httpx.Response) -> dict[str, Any] | None:
    with suppress(ValueError):
        return reply if isinstance(reply := response.json(), dict) else None
    return None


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

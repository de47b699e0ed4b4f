"""infini-gram's web API: every answer cached on disk, and patience with a busy service."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from time import sleep
from typing import Any

import httpx

from lumos_mi.core.credentials import public, redact_logs, redacted, secrets_of, unsigned
from lumos_mi.core.errors import InputError, LumosError, StoreError, require_clear_url, require_local
from lumos_mi.core.files import PathLike, digest
from lumos_mi.core.progress import notify

WAITS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 60.0)
_LONGEST_WAIT = 300
_FAILURES_IN_A_ROW = 3
_FIELDS = {"find": {"cnt": int, "segment_by_shard": list, "token_ids": list}, "count": {"count": int, "approx": bool}}

redact_logs("httpx")


class Refused(Exception):
    """The service gave no answer to this one query."""


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lumos_mi" / "infinigram.sqlite"


@contextmanager
def connect(url: str, index: str, cache: PathLike | None) -> Iterator["Client"]:
    if not url.startswith(("http://", "https://")):
        raise InputError("The service's address must start with http:// or https://.")
    require_clear_url(url)
    require_local(cache=cache)
    path = default_cache() if cache is None else Path(cache).expanduser()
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
    try:
        reply = response.json()
    except ValueError:
        return None
    return reply if isinstance(reply, dict) else None

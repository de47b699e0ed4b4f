"""Records, which are rows that know their place; a file's text and JSON; and rows that cannot be read."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bs4 import UnicodeDammit

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.readers.numbers import Number

MOST_BYTES, MOST_CHARACTERS, MOST_DEPTH = 1 << 30, 100_000, 64
Result = TypeVar("Result")
# While facts are being loaded: whether to skip, and the problem of each row that has been skipped, by its place.
_loading: ContextVar[tuple[bool, dict[str, str]] | None] = ContextVar("loading", default=None)
_OFFER = "To leave such rows out, pass skip_bad=True (--skip-bad)."


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last of a key's values, and drop the others."""
    if len(found := dict(pairs)) < len(pairs) and (lost := [key for key, value in pairs if value != found[key]]):
        raise KeyError(lost[0])
    return found


# Numbers stay as typed: 1.50 may be an answer.
_JSON = json.JSONDecoder(
    object_pairs_hook=_json_object,
    parse_int=str,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else name,
)
_KEY_OR_BRACE = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]')


@dataclass(frozen=True)
class Record:
    """One row, under its column keys."""

    values: dict[str, Any]
    place: str


def column_key(name: object) -> str:
    """A header without case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as handle:
            # A pipe has no size to ask for.
            is_huge = path.stat().st_size > MOST_BYTES or len(data := handle.read(MOST_BYTES + 1)) > MOST_BYTES
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if is_huge:
        raise InputError(f"{path} is larger than {MOST_BYTES >> 20:,} MiB, the limit for a table. Give a part of it.")
    return data


def read_text(path: Path) -> str:
    decoded = UnicodeDammit(read_bytes(path), user_encodings=["utf-8", "windows-1252"])
    if (text := decoded.unicode_markup) is None or "\0" in text:
        raise InputError(
            f"{path} is not a text file. If it is compressed, unpack it. Otherwise save it as xlsx or Parquet, or as "
            "CSV, TSV, JSON or JSON Lines in UTF-8."
        )
    # Nothing in the bytes tells one 8-bit encoding from another, but a reader can.
    if not text.isascii() and not (encoding := str(decoded.original_encoding)).startswith("utf"):
        words = dict.fromkeys(repr(word[:40]) for word in re.findall(r'[^ \t\r\n,;|"]+', text) if not word.isascii())
        warn(f"{path} was read as {encoding}, which gives {some(words, 5)}. If that is wrong, save it as UTF-8.")
    return text


def read_json(path: Path) -> list[tuple[Any, int]]:
    """Each JSON value in the file, with the line it starts on: one for JSON, many for JSON Lines."""
    text = read_text(path)
    values, offset, line = [], 0, 1
    content = re.compile(r"\S")
    while found := content.search(text, offset):
        line += text.count("\n", offset, found.start())
        try:
            value, offset = _JSON.raw_decode(text, found.start())
        except (json.JSONDecodeError, KeyError) as error:
            if isinstance(error, KeyError):
                at = _second_use(error.args[0], text, found.start())
                problem = f"one object has the key {error.args[0][:80]!r} twice, with different values. Keep one."
            else:
                at, problem = error.pos, f"not valid JSON ({error.msg})."
            if path.suffix.lower() == ".json":
                line += text.count("\n", found.start(), at)
                raise InputError(f"{path}, line {line}: {problem}") from error
            # In JSON Lines, the next line is a row of its own.
            reject({f"{path}, line {line}": f"{path}, line {line}: {problem}"})
            offset = text.find("\n", found.start()) % (len(text) + 1)
            continue
        except RecursionError as error:
            raise InputError(f"{path}, line {line}: the JSON is nested more than {MOST_DEPTH} deep.") from error
        if text.count("[", found.start(), offset) + text.count("{", found.start(), offset) > MOST_DEPTH:
            require_shallow(value, f"{path}, line {line}")
        values.append((value, line))
        line += text.count("\n", found.start(), offset)
    return values


def _second_use(key: str, text: str, start: int) -> int:
    """Where an object repeats this key, which the decoder does not tell."""
    uses = [0]
    for token in _KEY_OR_BRACE.finditer(text, start):
        if not token[1]:
            uses = [*uses, 0] if token[0] == "{" else uses[:-1]
        elif token[2] and json.loads(token[1]) == key:
            uses[-1] += 1
            if uses[-1] > 1:
                return token.start()
    return start


def require_shallow(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise InputError(f"{place}: the JSON is nested more than {MOST_DEPTH} deep.")


def record_of(value: Any, place: str) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with named fields, found {str(value)[:40]!r}.")
    return Record({column_key(key): item for key, item in value.items()}, place)


def keys_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record.values))


def records_of(values: Iterable[tuple[Any, str]]) -> list[Record]:
    """Objects with their places, as records."""
    return each(lambda row: record_of(row.values, row.place), (Record(*placed) for placed in values))


def too_long(place: str, what: str, length: int | None = None) -> str:
    size = f"more than {MOST_CHARACTERS:,}" if length is None else f"{length:,}"
    return f"{place}: {what} has {size} characters, and the limit is {MOST_CHARACTERS:,}."


@contextmanager
def collecting(*, skip: bool) -> Iterator[dict[str, str]]:
    skipped: dict[str, str] = {}
    token = _loading.set((skip, skipped))
    try:
        yield skipped
    finally:
        _loading.reset(token)


def is_skipping() -> bool:
    return (_loading.get() or (False,))[0]


def reject(problems: Mapping[str, str], message: str = "") -> None:
    """Refuse the rows at these places, with `message` or the first one's problem. If it returns, leave them out."""
    if not problems:
        return
    if (loading := _loading.get()) is not None and loading[0]:
        loading[1].update({place: problem.removeprefix(f"{place}: ") for place, problem in problems.items()})
        return
    message = message or next(iter(problems.values()))
    raise InputError(message if loading is None else f"{message} {_OFFER}")


def each(read: Callable[[Any], Result], rows: Iterable[Any]) -> list[Result]:
    """What `read` makes of each row that it can read. A row is anything with a `place`."""
    found = []
    for row in rows:
        try:
            found.append(read(row))
        except InputError as error:
            problem = str(error)
        else:
            continue
        reject({row.place: problem})
    return found

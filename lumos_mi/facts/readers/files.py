"""A file's bytes, its text and its JSON, within the limits on size and depth."""

import json
import re
from pathlib import Path
from typing import Any

from bs4 import UnicodeDammit

from lumos_mi.core.errors import InputError, some, warn
from lumos_mi.facts.readers.numbers import Number
from lumos_mi.facts.readers.records import reject

MOST_BYTES, MOST_DEPTH = 1 << 30, 64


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


def require_small(path: Path, unpacked: int) -> None:
    if unpacked > MOST_BYTES:
        raise InputError(f"{path} unpacks to {unpacked >> 20:,} MiB, and the limit is {MOST_BYTES >> 20:,} MiB.")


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

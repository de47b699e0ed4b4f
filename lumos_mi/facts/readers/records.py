"""Records, which are rows that know their place: reading their cells, and refusing or skipping bad ones."""

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar
from warnings import catch_warnings

from lumos_mi.core.errors import InputError

MOST_CHARACTERS = 100_000
Result = TypeVar("Result")
# While facts are being loaded: whether to skip, and the problem of each row that has been skipped, by its place.
_loading: ContextVar[tuple[bool, dict[str, str]] | None] = ContextVar("loading", default=None)
_OFFER = "To leave such rows out, pass skip_bad=True (--skip-bad)."
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[ T]00:00:00(?:\.0+)?")
_PROSE_FIELDS = ("title", "text", "sentences", "contexts", "content", "paragraph_text", "passage_text")
_QUOTED = "|".join(rf"{mark}(?:[^{mark}\\]|\\.)*{mark}" for mark in "'\"")
_SPACED_LIST = re.compile(rf"\[(?:\s*(?:{_QUOTED}|-?\d+\b))+\s*\]")
# Numbers in round brackets are a point or a loss, as in (3, 4) or (1,000), and no list.
_STRUCTURE = re.compile(r"\[\s*(?:(?:['\"\[{]|-?\d).*)?\]|\(\s*(?:['\"{].*)?\)|\{\s*['\"].*\}", re.DOTALL)


@dataclass(frozen=True)
class Record:
    """One row, under its column keys. Where a table lacks a column, its key is None and its cells are empty."""

    values: dict[str, Any]
    place: str

    def having(self, values: dict[str, Any]) -> "Record":
        return Record(self.values | values, self.place)

    def cell(self, key: str | None) -> str:
        """One value as text, or "" where there is none."""
        return self._text(key, self.values.get(key) if key else None)

    def loose_cell(self, key: str | None) -> str:
        """`cell`, for telling what kind of table this is, which one bad row must not prevent."""
        with suppress(InputError):
            return self.cell(key)
        return ""

    def cells(self, key: str | None, *, keep_empty: bool = False) -> tuple[str, ...]:
        """A list of texts: a JSON or Python list, or texts separated by "|"."""
        value = structure(self.values.get(key)) if key else None
        items = value if isinstance(value, list | tuple) else self.cell(key).split("|")
        return tuple(text for item in items if (text := self._text(key, item)) or keep_empty)

    def other_cells(self, used: Collection[str | None]) -> dict[str, str]:
        """The single values that were not read as anything else."""
        single = (key for key, value in self.values.items() if not isinstance(value, list | dict))
        return {key: self.cell(key) for key in single if key not in used}

    def _text(self, key: str | None, value: object) -> str:
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if isinstance(value, list | dict):
            raise InputError(f"{self.place}: {key} must be one value, not {str(value)[:60]}.")
        if isinstance(value, bool):
            return json.dumps(value)
        if len(text := _stripped(value)) > MOST_CHARACTERS:
            raise InputError(too_long(self.place, str(key), len(text)))
        # pandas holds a date as its midnight.
        return date[1] if (date := _MIDNIGHT.fullmatch(text)) else text


def _stripped(value: object) -> str:
    """pandas holds a missing cell as NaN."""
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()


class _Arrays(ast.NodeTransformer):
    """Turns array([...], dtype=object) into its list."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def structure(value: Any) -> Any:
    """The list or object that a text spells out. Any other value stays as it is, and nothing is ever run."""
    if not isinstance(value, str) or not _STRUCTURE.fullmatch(text := value.strip()):
        return value
    if _SPACED_LIST.fullmatch(text):
        # NumPy prints a list without commas, and Python would join its texts into one.
        text = "[" + ",".join(re.findall(rf"{_QUOTED}|-?\d+", text)) + "]"
    # It prints a list of objects with a line break between them.
    text = text.replace("}\n {", "}, {")
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        return ast.literal_eval(_Arrays().visit(ast.parse(text, mode="eval")))
    return value


def prose(value: object) -> str:
    """All the text in a value, a line for each part: a passage may come as sentences, or as titled paragraphs."""
    value = structure(value)
    if isinstance(value, dict):
        parts = [item for key, item in value.items() if key in _PROSE_FIELDS] or list(value.values())
        if all(isinstance(part, list) for part in parts) and len({len(part) for part in parts}) == 1:
            # datasets keeps a list of objects as an object of lists.
            parts = list(zip(*parts, strict=True))
        value = parts
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(prose, value)))
    return _stripped(value)


def column_key(name: object) -> str:
    """A header without case, spacing or punctuation."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def record_of(value: Any, place: str) -> Record:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected an object with named fields, found {str(value)[:40]!r}.")
    return Record({column_key(key): item for key, item in value.items()}, place)


def keys_of(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(key for record in records for key in record.values))


def first_of(keys: Iterable[str], names: Sequence[str]) -> str | None:
    present = set(keys)
    return next((name for name in names if name in present), None)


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
    raise InputError(message if loading is None else f"{message} {_OFFER}") from None


def each(read: Callable[[Any], Result], rows: Iterable[Any]) -> list[Result]:
    """What `read` makes of each row that it can read. A row is anything with a `place`."""
    found = []
    for row in rows:
        try:
            found.append(read(row))
        except InputError as error:
            reject({row.place: str(error)})
    return found

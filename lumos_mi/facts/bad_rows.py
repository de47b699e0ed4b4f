"""A row that cannot be read refuses its file, unless the user has asked for such rows to be listed and left out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from lumos_mi.core.errors import InputError

Result = TypeVar("Result")
# While facts are being loaded: whether to skip, and the problem of each row that has been skipped, by its place.
_loading: ContextVar[tuple[bool, dict[str, str]] | None] = ContextVar("loading", default=None)
_OFFER = "To leave such rows out, pass skip_bad=True (--skip-bad)."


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

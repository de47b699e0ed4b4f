"""The command or the Python call that made something, as text that makes it again."""

import inspect
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from numbers import Number
from typing import Any, ParamSpec, TypeVar

from lumos_mi.core.credentials import redacted

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")
_MOST_ITEMS = 200
# The command line's arguments, while a command runs.
TYPED: ContextVar[Sequence[str]] = ContextVar("typed", default=())


def _spelled(value: Any) -> str | None:
    """Python for the value, or None if it exists only in the caller's memory."""
    if isinstance(value, str | os.PathLike):
        return repr(redacted(os.fspath(value)))
    if value is None or isinstance(value, Number | range):
        return str(value)
    if not isinstance(value, list | tuple | dict):
        # A model under edits is not the one that its call would load.
        return None if getattr(value, "alterations", tuple)() else getattr(value, "__dict__", {}).get("_made_by")
    if len(value) > _MOST_ITEMS:
        return None
    if isinstance(value, dict):
        pairs = [(_spelled(key), _spelled(own)) for key, own in value.items()]
        return None if any(None in pair for pair in pairs) else f"{{{', '.join(f'{k}: {v}' for k, v in pairs)}}}"
    items = list(map(_spelled, value))
    if None in items:
        return None
    listed = ", ".join(map(str, items))
    return f"[{listed}]" if isinstance(value, list) else f"({listed}{',' * (len(items) == 1)})"


def remembered(function: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Let the result of a public function or method remember its call, if all of that can be written down."""
    is_method = "self" in inspect.signature(function).parameters

    @wraps(function)
    def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Made:
        made = function(*arguments, **keywords)
        given, named = list(map(_spelled, arguments)), {name: _spelled(own) for name, own in keywords.items()}
        if None not in (*given, *named.values()) and not any(made is own for own in (*arguments, *keywords.values())):
            owner = given.pop(0) if is_method else "mi"
            listed = [*map(str, given), *(f"{name}={own}" for name, own in named.items())]
            vars(made)["_made_by"] = f"{owner}.{function.__name__}({', '.join(listed)})"
        return made

    return called


def call_of(function: str, arguments: Mapping[str, Any]) -> str:
    """What was typed on the command line; or else a script, in which a value that has no spelling is a variable."""
    if typed := TYPED.get():
        return shlex.join(["lumos-mi", *map(redacted, typed)])
    spelled = {name: _spelled(value) for name, value in arguments.items()}
    own = [f"# {name}: your own {type(arguments[name]).__name__}" for name, text in spelled.items() if text is None]
    listed = (f"    {name}={text or name}," for name, text in spelled.items())
    return "\n".join(["import lumos_mi as mi", "", *own, f"run = mi.{function}(", *listed, ")"])

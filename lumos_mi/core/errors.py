"""Errors whose message is meant for the user: what was wrong, where, and what to do."""

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any

from lumos_mi.core.credentials import addresses, is_url, public, redact_errors, redacted


class LumosError(Exception):
    """Base of every error that lumos_mi raises on purpose. No URL in it, or in its causes, keeps its credentials."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(given) if isinstance(given, str) else given for given in args))
        redact_errors(sys.exception())


class InputError(LumosError, ValueError):
    """A file, text or argument that cannot be used."""


class ModelError(LumosError, ValueError):
    """A model that cannot be loaded, or cannot do what was asked."""


class StoreError(LumosError, OSError):
    """An activation file or run folder that cannot be read or written."""


class LumosWarning(UserWarning):
    """Something that changes how a result should be read."""


def warn(message: str) -> None:
    warnings.warn(redacted(message), LumosWarning, stacklevel=3)


def some(items: Collection[object], most: int = 8, between: str = ", ") -> str:
    """The first few items, for a message."""
    shown = between.join(str(item) for item in islice(items, most))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def brief(value: object, most: int = 60) -> str:
    """The start of a value, for a message. A URL that was cut first could not be told from its credentials."""
    return redacted(str(value))[:most]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


# What a request knows only by a hash, which would tell a reader nothing.
_OPAQUE = {name: f"its {name} differ" for name in ("modules", "adapters", "module settings", "buffers")} | {
    "model fingerprint": "the model fingerprint shows other weights",
    "model block_fingerprints": "the model fingerprint shows other weights",
    "model edits": "the model has other edits",
    "facts fingerprint": "the facts fingerprint shows other facts, or another sample of them",
}


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """What a new request changes, for a message."""

    def walk(before: Any, after: Any, name: str) -> Iterator[str]:
        if isinstance(before, dict) and isinstance(after, dict):
            for key, value in after.items():
                yield from walk(before.get(key), value, f"{name} {key}")
        elif before != after and (words := _OPAQUE.get(name.strip().removeprefix("model wiring "))):
            yield words.replace("its", "the model's") if "wiring" in name else words
        elif before != after:
            yield f"{name.strip()} was {brief(before, 40)}, is now {brief(after, 40)}"

    return some(dict.fromkeys(walk(old, new, "")), 4)


def suggestion(value: object, choices: Iterable[object]) -> str:
    close = get_close_matches(str(value), [str(choice) for choice in choices], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"Unknown {what} {value!r}: choose from {some(choices, 16)}.{suggestion(value, choices)}")


def require_at_least(what: str, value: float, least: float) -> None:
    if not value >= least:
        raise InputError(f"{what} must be at least {least}, not {value}.")


def require_texts(**given: object) -> None:
    """Each argument is one text or path, or None."""
    for name, value in given.items():
        if not isinstance(value, str | os.PathLike | None):
            raise InputError(f"{name} must be one text, not {brief(value)}.")


def require_local(**given: object) -> None:
    """No argument is a URL. Taken for a path, one would leave its credentials in the name of a file."""
    for name, value in given.items():
        if isinstance(value, str | os.PathLike) and is_url(os.fspath(value)):
            shown = public(os.fspath(value))
            raise InputError(f"{shown} is a URL, and {name} must be a name or a path on this machine.")


def require_clear_url(url: str) -> None:
    """Libraries would send such a URL to the wrong host, or quote a piece of its password."""
    if any(link.has_bad_port or set(link.user) & set("/?#[] \t\r\n") for link in addresses(url)):
        raise InputError(
            f"The host of {public(url)} cannot be told from its user or password. In a password, write / as %2F, ? as "
            "%3F, # as %23, brackets as %5B and %5D, and a space as %20. In a path, write @ as %40."
        )

"""A sweep's TOML file, read into cells: one command's flags for each model, revision, seed and point of a grid."""

import os
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from lumos_mi.core.credentials import HIDDEN, public, redacted, unsigned
from lumos_mi.core.errors import InputError, brief, require_local, suggestion
from lumos_mi.core.files import digest, slug
from lumos_mi.facts.readers.files import read_text
from lumos_mi.runs import registry

# These take no model, and so have nothing to sweep over.
COMMANDS = [name for name in registry.COMMANDS if name not in ("compare", "exposure", "own", "probe")]
_MOST_CELLS = 10_000
_OWN_KEYS = {"model": "models", "revision": "revisions", "seed": "seeds", "out": "out"}
_TOP: dict[str, type] = {"command": str, "out": str, "models": list, "revisions": list, "seeds": list}
_TOP |= {"flags": dict, "grid": dict}
_MODEL: dict[str, type] = {"name": str, "revisions": list, "flags": dict}
_KINDS: dict[type, str] = {str: "text", list: "a list that is not empty", dict: "a table"}


@dataclass(frozen=True)
class SweepFile:
    """`cells` has each cell's flags, under the name of its folder in `out`."""

    command: str
    out: Path
    cells: dict[str, dict[str, Any]]


def _shown(key: str, value: object) -> str:
    # What names no variable may be the key itself.
    if key == "api-key-env" and str(value) not in os.environ:
        return HIDDEN
    text = public(str(value))
    # A URL may have lost its scheme. What has spaces is a prompt.
    return text if " " in text else redacted(text)


def shown(argument: str) -> str:
    """One of a cell's arguments, without credentials."""
    flag, sign, value = argument.partition("=")
    return flag + sign + _shown(flag.lstrip("-"), value)


def lasting(argument: str) -> str:
    """What stays of an argument when its credentials are renewed. Only its hash is saved."""
    flag, sign, value = argument.partition("=")
    return flag + sign + unsigned(value)


def _lasting(value: Any) -> Any:
    return (
        list(map(_lasting, value)) if isinstance(value, list) else unsigned(value) if isinstance(value, str) else value
    )


def _word(key: str, value: object) -> str:
    """A part of a folder's name."""
    if isinstance(value, list):
        return slug(str([_shown(key, own) if isinstance(own, str) else own for own in value]))
    return slug(_shown(key, value))


def _require_keys(table: dict[str, Any], kinds: dict[str, type], needed: str, place: str) -> None:
    for key, value in table.items():
        if key not in kinds:
            raise InputError(
                f"{place}: unknown key {key!r}. The keys are {', '.join(kinds)}, and a command's own flags go under "
                f"[flags].{suggestion(key, kinds)}"
            )
        if not isinstance(value, kinds[key]) or value in ([], ""):
            raise InputError(f"{place}: {key} must be {_KINDS[kinds[key]]}, not {brief(value)!r}.")
    if needed not in table:
        raise InputError(f"{place}: {needed} is missing.")


def _flags(table: dict[str, Any], place: str) -> dict[str, Any]:
    flags = {key.lstrip("-").replace("_", "-"): value for key, value in table.items()}
    for key, top_key in _OWN_KEYS.items():
        if key in flags or top_key in flags:
            raise InputError(f"{place}: give {top_key} at the top of the file, above any [table].")
    return flags


def _cells(plan: dict[str, Any], place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    shared, grid = (_flags(plan.get(key, {}), place) for key in ("flags", "grid"))
    _require_keys(plan | grid, _TOP | dict.fromkeys(grid, list), "models", place)
    for number, given in enumerate(plan["models"], 1):
        model = given if isinstance(given, dict) else {"name": given}
        _require_keys(model, _MODEL, "name", f"{place}, model {number}")
        revisions = model.get("revisions", plan.get("revisions", [None]))
        axes = {"revision": revisions, **grid, "seed": plan.get("seeds", [0])}
        if len(plan["models"]) * prod(map(len, axes.values())) > _MOST_CELLS:
            raise InputError(f"{place} makes more than {_MOST_CELLS:,} cells. Split it.")
        for values in product(*axes.values()):
            point = {key: value for key, value in zip(axes, values, strict=True) if value is not None}
            words = (("" if key == "revision" else key) + _word(key, value) for key, value in point.items())
            flags = shared | _flags(model.get("flags", {}), place) | {"model": model["name"]} | point
            yield "-".join([_word("model", model["name"]), *words])[:200], flags


def read_sweep(path: Path) -> SweepFile:
    try:
        plan = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    _require_keys(plan, _TOP, "models", str(path))
    if (command := plan.get("command", "study")) not in COMMANDS:
        raise InputError(f"{path}: a sweep runs {', '.join(COMMANDS)}, not {command!r}.{suggestion(command, COMMANDS)}")
    require_local(**{f"out in {path}": plan.get("out")})
    distinct = {str(sorted(flags.items())): (name, flags) for name, flags in _cells(plan, str(path))}
    # Two folders may both end in "model", and some file systems ignore case.
    uses, cells = Counter(name.lower() for name, _ in distinct.values()), {}
    for name, flags in distinct.values():
        if uses[name.lower()] > 1:
            name += "-" + digest(str(sorted((key, _lasting(value)) for key, value in flags.items())))[:6]
        if name in cells:
            raise InputError(f"{path}: two cells differ only in the credentials of a URL. Put them in two sweeps.")
        cells[name] = flags
    return SweepFile(command, Path(plan.get("out", f"runs/{slug(path.stem)}")).expanduser(), cells)

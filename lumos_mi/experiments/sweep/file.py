"""A sweep's TOML file, read into cells: one command's flags for each model, revision, seed and point of a grid."""

import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from lumos_mi.core.errors import InputError, suggestion
from lumos_mi.core.files import digest, slug
from lumos_mi.facts.records import read_text

COMMANDS = ("study", "explain", "patch", "plant", "reflect", "reason", "questions", "diary", "lists")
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


def _require_keys(table: dict[str, Any], kinds: dict[str, type], needed: str, place: str) -> None:
    for key, value in table.items():
        if key not in kinds:
            raise InputError(
                f"{place}: unknown key {key!r}. The keys are {', '.join(kinds)}, and a command's own flags go under "
                f"[flags].{suggestion(key, kinds)}"
            )
        if not isinstance(value, kinds[key]) or value in ([], ""):
            raise InputError(f"{place}: {key} must be {_KINDS[kinds[key]]}, not {str(value)[:60]!r}.")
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
            words = (slug(str(value)) if key == "revision" else key + slug(str(value)) for key, value in point.items())
            flags = shared | _flags(model.get("flags", {}), place) | {"model": model["name"]} | point
            yield "-".join([slug(model["name"]), *words])[:200], flags


def read_sweep(path: Path) -> SweepFile:
    try:
        plan = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    _require_keys(plan, _TOP, "models", str(path))
    if (command := plan.get("command", "study")) not in COMMANDS:
        raise InputError(f"{path}: a sweep runs {', '.join(COMMANDS)}, not {command!r}.{suggestion(command, COMMANDS)}")
    distinct = {digest(str(sorted(flags.items()))): (name, flags) for name, flags in _cells(plan, str(path))}
    # Two folders may both end in "model", and some file systems ignore case.
    uses = Counter(name.lower() for name, _ in distinct.values())
    cells = {
        (f"{name}-{key[:6]}" if uses[name.lower()] > 1 else name): flags for key, (name, flags) in distinct.items()
    }
    return SweepFile(command, Path(plan.get("out", f"runs/{slug(path.stem)}")).expanduser(), cells)

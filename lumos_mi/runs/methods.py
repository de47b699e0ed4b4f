"""A run's methods paragraph, from its saved settings."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import PureWindowsPath
from string import Formatter
from typing import Any

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.claims import FEWEST_SUBJECTS
from lumos_mi.core.errors import counted
from lumos_mi.core.files import plain
from lumos_mi.prompts.rows import Format
from lumos_mi.runs.registry import settings_of
from lumos_mi.runs.words import Tables, both

Steps = Mapping[str, str | Callable[[dict[str, Any]], str]]
_MAY_BE_PATHS = ("name", "model", "donor", "series", "corpus")
_CLAIMS = (
    f"Intervals are 95%, over subjects. A result is claimed only if it rests on at least {FEWEST_SUBJECTS} of those, "
    "and beats each of its controls by about three standard errors."
)


class _Words(Formatter):
    """Lists and large numbers as a sentence has them. "{rows:fact}" is a count with its noun."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, list):
            return both([str(own).replace("_", " ") for own in value])
        if format_spec[:2].isalpha() and len(format_spec) > 1:
            return counted(value, format_spec)
        return format(value, format_spec or ("," if type(value) is int else ""))


def model_of(request: Mapping[str, Any]) -> str:
    """The name of the run's model, or of what its training began from, with any revision; or nothing."""
    model = request.get("start") if request["command"] == "plant" else request.get("origin", request.get("model"))
    if not isinstance(model, Mapping):
        return ""
    return str(model["name"]) + (f" at {model['revision']}" if model.get("revision") else "")


def _model(request: Mapping[str, Any]) -> Iterator[str]:
    if not (model := request.get("model")):
        return
    name = "one that we trained" if "start" in request else model_of(request)
    if "layers" not in model:
        yield f"The model was {name}."
        return
    size = f"{model['parameters']:,} parameters, " if model.get("parameters") else ""
    about = f"{size}{model['layers']} layers, {model['dtype']}, fingerprint {model['fingerprint']}"
    yield f"The model was {name} ({about})."
    yield from alteration_notes(model)


def _facts(request: Mapping[str, Any]) -> Iterator[str]:
    if facts := request.get("facts"):
        noun = {True: "question", False: "fact"}.get(facts.get("questions"), "list")
        yield f"The input was {counted(facts['count'], noun)} from the set {facts['name']!r}."
        if "layers" in request.get("model", {}):
            yield f"They were given as {Format.recorded(dict(request))}."


def _unusual(request: Mapping[str, Any], steps: Steps) -> str:
    """The settings that are not at their defaults, where no sentence has them."""
    kind, given = settings_of(request["command"]), request.get("settings") or {}
    usual = plain(kind.saved_defaults()) if kind else {}
    told = " ".join(["{seed", *(own for own in steps.values() if isinstance(own, str))])
    changed = [name for name in usual if given.get(name) not in (None, usual[name]) and f"{{{name}" not in told]
    listed = both([f"{name}={given[name]!r}" for name in changed])
    return f"We also set {listed}." if changed else ""


def _paths(value: Any, key: str = "") -> Iterator[str]:
    """The absolute paths in a request. Windows' rules read those of either system."""
    if isinstance(value, Mapping):
        yield from (path for name, own in value.items() for path in _paths(own, name))
    elif isinstance(value, list):
        yield from (path for own in value for path in _paths(own, key))
    elif isinstance(value, str) and key in _MAY_BE_PATHS:
        # A corpus may be a URL, such as zip://*.jsonl::/data/part1.zip.
        local = value.rpartition("::")[2].removeprefix("file://")
        if (path := PureWindowsPath(local)).root and path.name:
            yield local


def paragraph(steps: Steps, tables: Tables, settings: Mapping[str, Any], key: str) -> str:
    """`steps` has a sentence for each table, which is said only if that has rows. `key` explains the strata."""
    request, versions = settings["request"], settings["versions"]
    sentences = [*_model(request), *_facts(request), key]
    for name, text in steps.items():
        if not len(tables.get(name, ())):
            continue
        given = request | (request.get("settings") or {}) | {"rows": len(tables[name])}
        try:
            sentences.append(text(given) if callable(text) else _Words().format(text, **given))
        except KeyError:
            # Only a run from before methods were written may lack a setting.
            if "call" in settings:
                raise
    sentences.append(_unusual(request, steps))
    seed = (request.get("settings") or request.get("design") or {}).get("seed")
    libraries = both([f"{name} {versions[name]}" for name in ("lumos_mi", "torch", "transformers") if name in versions])
    sentences += [_CLAIMS] * bool(len(tables.get("claims", ())))
    sentences.append(f"We used {libraries}{f', with seed {seed}' * (seed is not None)}.")
    text = " ".join(filter(None, [*sentences, request.get("facts", {}).get("credit")]))
    # It will be published, and folders often name their owner.
    for path in sorted(set(_paths(request)), key=len, reverse=True):
        text = text.replace(path, f".../{PureWindowsPath(path).name}")
    return text

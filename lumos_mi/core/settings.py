"""Settings: each option is declared once, and becomes a keyword, a flag, a sweep file's key and a saved value.

Settings modules import nothing heavy, since `lumos-mi --help` reads them all.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import wraps
from types import UnionType
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, Union, cast, get_args, get_origin

from lumos_mi.core.errors import InputError, brief, require_at_least, require_choice, suggestion

PathLike = str | os.PathLike[str]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Given = TypeVar("Given", bound="Settings")
# A function's docstring describes its other inputs, or these where they differ.
_INPUTS = {
    "model": "A model, or anything that `load_model` takes.",
    "facts": "Anything that `load_facts` takes.",
    "out": "The run folder, where the same call resumes. Without one, the results are only returned.",
}


class Option(NamedTuple):
    """What `option` takes, beside the default.

    Attributes:
        noun: What an error calls one of its choices, where the field's name will not do.
        least, most: The smallest and the largest number that is allowed.
        saved: False if the option changes no result, or if the saved request holds it in another form.
        flag: The flag, where it is not named after the field; or False if there is none.
        flag_type: What the flag takes, where that does not follow from the field's type.
        parse: From what the flag took to the field's value.
        panel: The heading that it stands under in --help.
    """

    help: str
    noun: str | None = None
    least: float | None = None
    most: float | None = None
    saved: bool = True
    flag: str | bool = True
    flag_type: Any = None
    parse: Callable[[Any], Any] | None = None
    panel: str | None = None


def option(default: Any, help: str, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, **more)})


def choices_of(kind: Any) -> Iterator[Any]:
    """The values of every `Literal` within a type."""
    for part in get_args(kind):
        yield from [part] if get_origin(kind) is Literal else choices_of(part)


def _takes_several(kind: Any) -> bool:
    return (
        kind is Any
        or get_origin(kind) in (Sequence, Iterable, Mapping)
        or (get_origin(kind) in (Union, UnionType) and any(map(_takes_several, get_args(kind))))
    )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of one call. Its options are the fields that `option` declares, and the rest are its inputs."""

    @classmethod
    def declared(cls) -> list[Field[Any]]:
        return [each for each in fields(cls) if "option" in each.metadata]

    def __post_init__(self) -> None:
        for declared in self.declared():
            value, about = getattr(self, declared.name), declared.metadata["option"]
            if isinstance(value, list | tuple | set | dict) and not _takes_several(declared.type):
                raise InputError(f"{declared.name} takes one value, not {brief(value)}.")
            if value is not None and about.least is not None:
                require_at_least(declared.name, value, about.least)
            if value is not None and about.most is not None and value > about.most:
                raise InputError(f"{declared.name} must be at most {about.most:,}, not {value:,}.")
            is_own = callable(value) or hasattr(value, "fit")
            if value is not None and not is_own and (choices := list(dict.fromkeys(choices_of(declared.type)))):
                is_several = hasattr(value, "__iter__") and not isinstance(value, str)
                for chosen in (own for own in (value if is_several else [value]) if not callable(own)):
                    require_choice(about.noun or declared.name.removesuffix("s"), chosen, choices)

    def chosen(self, among: type["Settings"] | None = None) -> dict[str, Any]:
        """The options' values: all of them, or those that another class has too."""
        return {each.name: getattr(self, each.name) for each in (among or self).declared() if hasattr(self, each.name)}

    def given(self) -> dict[str, Any]:
        """The inputs and options that are not at their defaults."""
        values = ((each.name, getattr(self, each.name), each.default) for each in fields(self))
        return {name: own for name, own, usual in values if not (type(own) is type(usual) and own == usual)}

    def saved(self) -> dict[str, Any]:
        """What a run's saved request holds under "settings"."""
        return {each.name: getattr(self, each.name) for each in self.declared() if each.metadata["option"].saved}

    @classmethod
    def saved_defaults(cls) -> dict[str, Any]:
        return {each.name: each.default for each in cls.declared() if each.metadata["option"].saved}


@dataclass(frozen=True)
class OnFacts(Settings):
    """The inputs of most experiments."""

    model: Any
    facts: Any = "cities"
    out: PathLike | None = None


@dataclass(frozen=True, kw_only=True)
class Seeded(Settings):
    seed: int = option(0, "Fixes samples, folds, options and resamples.", least=0)


@dataclass(frozen=True, kw_only=True)
class Overwriting(Settings):
    overwrite: bool = option(False, "Replace different results at the same path. Your own files stay.", saved=False)


def _columns(given: list[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for role, sign, name in (pair.partition("=") for pair in given):
        if not sign:
            raise InputError(f"--column takes ROLE=NAME, such as subject=name, not {role!r}.")
        columns.setdefault(role, []).append(name)
    return columns


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    columns: Any = option(
        None,
        "ROLE=NAME, such as subject=name or options=question.choices.text. In Python, a dict.",
        flag="--column",
        flag_type=list[str],
        parse=_columns,
        saved=False,
        panel="Facts",
    )
    skip_bad: bool = option(
        False, "Leave out rows that cannot be read, and list them in skipped.csv.", saved=False, panel="Facts"
    )


def takes(kind: Callable[Arguments, Given]) -> Callable[[Callable[[Given], Result]], Callable[Arguments, Result]]:
    """Call a function of one `Settings` with that class's own arguments, which editors and mypy then see."""

    def decorate(function: Callable[[Given], Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                unknown = next((name for name in keywords if name not in signature.parameters), "")
                raise TypeError(f"{function.__name__}() {error}.{suggestion(unknown, signature.parameters)}") from None
            return function(kind(*arguments, **keywords))

        signature = inspect.signature(kind).replace(return_annotation=inspect.signature(function).return_annotation)
        about, _, own = inspect.cleandoc(function.__doc__ or "").partition("\n\nArgs:")
        meanings = _INPUTS | {each.name: each.metadata["option"].help for each in cast(Settings, kind).declared()}
        names = (name for name in signature.parameters if name in meanings and f" {name}: " not in own)
        listed = (f"\n    {name}: {meanings[name]}" for name in names)
        called.__doc__ = f"{about}\n\nArgs:{own}{''.join(listed)}"
        # pdoc would document the wrapped function, which has none of the keywords.
        del called.__wrapped__
        vars(called).update(__signature__=signature, settings=kind)
        return called

    return decorate

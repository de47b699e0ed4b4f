"""Flags that several commands share, and the flags of a settings class. Nothing here imports torch before it must."""

import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from typer import Option

from lumos_mi.core.errors import InputError
from lumos_mi.core.names import DateOrder, Decimal
from lumos_mi.core.settings import Reading, Settings, choices_of, option

if TYPE_CHECKING:
    from lumos_mi.facts.factset import FactSet
    from lumos_mi.runs.run import Run

Model = Annotated[str, Option(help="An alias (pythia-160m, olmo2-7b), a hub id or a folder.", rich_help_panel="Model")]
Facts = Annotated[
    str | None,
    Option(help="cities (the default), us_cities, or a file or folder of facts or questions.", rich_help_panel="Facts"),
]
Out = Annotated[Path | None, Option(help="The run folder. By default, one in runs/.")]
_model, _facts = partial(option, None, panel="Model"), partial(option, None, panel="Facts")


def _template_arguments(given: list[str]) -> dict[str, Any]:
    """A value that reads as JSON, such as false or 3, is taken so. Any other is text."""
    arguments = {}
    for name, sign, value in (pair.partition("=") for pair in given):
        if not sign:
            raise InputError(f"--chat-template-kwarg takes NAME=VALUE, such as enable_thinking=true, not {name!r}.")
        arguments[name] = value
        with suppress(ValueError):
            arguments[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return arguments


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Settings):
    revision: str | None = _model("A hub branch or commit, such as step1000.")
    device: str | None = _model("cpu, cuda, cuda:1 or mps; or auto, for all GPUs. By default, the best one present.")
    dtype: str | None = _model("float32 (the default), bfloat16 or float16.")
    stream: bool | None = _model("Hold one block in memory at a time. By default, only if the weights would not fit.")
    backend: str | None = _model("native (the default), transformer_lens or nnsight.")
    bos: bool | None = _model("Start rows with a leading token. Facts do by default.")
    chat_template_kwargs: Any = _model(
        "NAME=VALUE for the chat template, such as enable_thinking=true.",
        flag="--chat-template-kwarg",
        flag_type=list[str],
        parse=_template_arguments,
    )

    def later(self, name: str) -> Any:
        """The model, to be loaded once everything else has been checked."""
        from lumos_mi.models.loading.load import load_model

        quiet_transformers()
        return partial(load_model, name, **vars(self))


@dataclass(frozen=True, kw_only=True)
class SubsetFlags(Reading):
    decimal: Decimal | None = _facts("The mark before decimals in counts and answers, if the file leaves it open.")
    relation: Sequence[str] | None = _facts("Keep only this relation.")
    limit: int | None = _facts("Use a seeded, balanced sample of this many facts.", least=1, most=10**7)


@dataclass(frozen=True, kw_only=True)
class FactFlags(SubsetFlags):
    counts: Path | None = _facts("A table of counts, or an exposure run's folder, to join.")
    count_column: str | None = _facts("The column that holds the counts.")
    template: Sequence[str] | None = _facts("A wording for all facts, with {subject} and {object}.")
    templates: Path | None = _facts("A table of wordings, with relation and template columns.")
    strata_within: str | None = _facts("Cut strata within each relation, each object, or global.")
    bins: str | None = _facts("thirds (the default), mass, a number of quantiles, or edges: 1,10,100.")
    seen: Path | None = _facts("Facts or questions that you declare to be in the training data.")
    unseen: Path | None = _facts("Those that you declare not to be.")
    cutoff: str | None = _facts("Declare what is dated later unseen, such as 2023-12.")
    date_column: str | None = _facts("The column to set against the cut-off.")
    date_order: DateOrder | None = _facts("The order of day, month and year, where the dates do not settle it.")
    as_questions: bool = option(False, "Turn the facts into four-option questions.", panel="Facts")

    def read(self, source: str | None, seed: int) -> "FactSet":
        from lumos_mi.facts.load import load_facts, read_templates
        from lumos_mi.facts.questions import make_questions

        if self.template and self.templates:
            raise InputError("Give --template for all facts, or --templates by relation, but not both.")
        own = ("relation", "limit", "template", "templates", "as_questions")
        templates = read_templates(self.templates) if self.templates else self.template
        facts = load_facts(source, templates=templates, **{k: v for k, v in vars(self).items() if k not in own})
        facts = facts.filter(relation=self.relation) if self.relation else facts
        if self.limit and self.counts:
            # Or a study would draw other facts than an exposure run with the same limit has counted.
            facts = facts.filter(lambda fact: fact.exposure is not None)
        facts = facts.sample(self.limit, seed=seed) if self.limit else facts
        return make_questions(facts, seed=seed) if self.as_questions else facts


def _flag_type(kind: Any) -> Any:
    """What typer should parse for a field of this type. One that takes several values is a flag that repeats."""
    if get_origin(kind) in (Sequence, Iterable):
        return list[_flag_type(get_args(kind)[0])]  # type: ignore[misc]
    if get_origin(kind) is Literal:
        return str
    several = [part for part in get_args(kind) if get_origin(part) in (Sequence, Iterable)]
    return _flag_type((*several, *get_args(kind))[0]) if get_args(kind) else kind


def _flag(declared: Field[Any], name: str) -> inspect.Parameter:
    about = declared.metadata["option"]
    kind, default = about.flag_type or _flag_type(declared.type), declared.default
    flag = about.flag if isinstance(about.flag, str) else f"--{declared.name.replace('_', '-')}"
    if kind is bool and default is None and about.flag is True:
        flag += f"/--no-{flag[2:]}"
    words = [about.help]
    if choices := dict.fromkeys(choices_of(declared.type)):
        words.append(f"One of {', '.join(choices)}.")
    if about.most is not None:
        words.append(f"At most {about.most:,}.")
    if get_origin(kind) is list:
        words.append(f"Repeatable; by default {default}." if default else "Repeatable.")
    shown = Option(flag, help=" ".join(words).replace("[", r"\["), min=about.least, rich_help_panel=about.panel)
    default = None if get_origin(kind) is list or about.parse else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, shown]
    )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it: each settings class among its parameters is spread into its flags.

    Where two of them have a field in common, they share its flag.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }
    flags = {name: each.replace(kind=each.KEYWORD_ONLY) for name, each in parameters.items() if name not in groups}
    members: dict[str, dict[str, Field[Any]]] = {group: {} for group in groups}
    for group, kind in groups.items():
        for declared in kind.declared():
            if flag := declared.metadata["option"].flag:
                name = declared.name if flag is True else flag[2:].replace("-", "_")
                members[group][name], flags[name] = declared, _flag(declared, name)

    def built(group: str, given: dict[str, Any]) -> Any:
        values = {declared: given[name] for name, declared in members[group].items() if given[name] not in (None, [])}
        # The command passes the inputs, such as the model, itself.
        inputs = [None for own in fields(groups[group]) if own.default is MISSING]
        return groups[group](
            *inputs, **{d.name: (d.metadata["option"].parse or (lambda v: v))(v) for d, v in values.items()}
        )

    def run(**given: Any) -> None:
        command(**{name: built(name, given) if name in groups else given[name] for name in parameters})

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {name: flag.annotation for name, flag in flags.items()}
    run.__signature__ = inspect.Signature(list(flags.values()))  # type: ignore[attr-defined]
    return run


def quiet_transformers() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def run_folder(out: Path | None, *names: str) -> Path:
    from lumos_mi.core.files import slug

    return out or Path("runs") / "-".join(map(slug, names))


def show(run: "Run") -> None:
    print(*run.findings, *(f"Note: {note}" for note in run.notes), sep="\n")
    print(f"\nReport: {run.path and run.path / 'report.html'}")

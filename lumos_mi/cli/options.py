"""Flags that several commands share, and what they turn into. Nothing here imports torch before it must."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from lumos_mi.core.errors import InputError

if TYPE_CHECKING:
    from lumos_mi.facts.factset import FactSet
    from lumos_mi.studies.run import Run

_model = partial(Option, rich_help_panel="Model")
_asking = partial(Option, rich_help_panel="Asking")
_facts = partial(Option, rich_help_panel="Facts")

Model = Annotated[str, _model(help="An alias (pythia-160m, olmo2-7b), a hub id or a folder.")]
Facts = Annotated[
    str | None, _facts(help="cities (the default), us_cities, or a file or folder of facts or questions.")
]
Relation = Annotated[list[str] | None, _facts(help="Keep only this relation. Repeatable.")]
StrataWithin = Annotated[str | None, _facts(help="Cut strata within each relation, each object, or global.")]
Bins = Annotated[str | None, _facts(help="thirds (the default), mass, a number of quantiles, or edges: 1,10,100.")]
Limit = Annotated[int | None, _facts(min=1, help="Use a seeded, balanced sample of this many facts.")]

Wordings = Annotated[int, Option(min=1, help="How many of each fact's templates to use.")]
Options = Annotated[int, Option(min=2, help="Options for each fact, the true one included.")]
MaxAnswers = Annotated[int, Option(min=0, help="The largest answer set that is scored whole.")]
WholeStatements = Annotated[bool, Option("--whole-statements", help="Score whole statements, not only answers.")]
Method = Annotated[str, Option(help="The probe: ridge, logistic, mean_difference or mlp.")]
Train = Annotated[str | None, Option(help="Train probes on this stratum alone, such as common.")]
Chat = Annotated[
    bool | None, _asking("--chat/--no-chat", help="Ask through the chat template. By default, if the model has one.")
]
MaxNewTokens = Annotated[int, _asking(min=1, help="The most tokens of a reply, in a chat or to a question.")]
Seed = Annotated[int, Option(min=0, help="Fixes samples, folds, options and resamples.")]
Out = Annotated[Path | None, Option(help="The run folder. By default, one in runs/.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace different results at the same path.")]


@dataclass(frozen=True)
class ModelFlags:
    revision: Annotated[str | None, _model(help="A hub branch or commit, such as step1000.")] = None
    device: Annotated[str | None, _model(help="cpu, cuda, mps or auto. By default, the best one present.")] = None
    dtype: Annotated[str | None, _model(help="float32 (the default), bfloat16 or float16.")] = None
    backend: Annotated[str | None, _model(help="native (the default), transformer_lens or nnsight.")] = None
    bos: Annotated[
        bool | None, _model("--bos/--no-bos", help="Start rows with a leading token. Facts do by default.")
    ] = None

    def later(self, name: str) -> Any:
        """The model, to be loaded once everything else has been checked."""
        from lumos_mi.models.loading import load_model

        quiet_transformers()
        return partial(load_model, name, **vars(self))


@dataclass(frozen=True)
class PromptFlags:
    chat: Chat = None
    shots: Annotated[int, _asking(min=0, help="Worked examples, set aside from the facts and never scored.")] = 0
    system: Annotated[str | None, _asking(help="Text before everything else: in a chat, the system message.")] = None


@dataclass(frozen=True)
class FactFlags:
    counts: Annotated[Path | None, _facts(help="A table of counts, or an exposure run's folder, to join.")] = None
    count_column: Annotated[str | None, _facts(help="The column that holds the counts.")] = None
    template: Annotated[
        list[str] | None, _facts(help="A wording for all facts, with {subject} and {object}. Repeatable.")
    ] = None
    templates: Annotated[Path | None, _facts(help="A table of wordings, with relation and template columns.")] = None
    relation: Relation = None
    strata_within: StrataWithin = None
    bins: Bins = None
    seen: Annotated[Path | None, _facts(help="Facts or questions that you declare to be in the training data.")] = None
    unseen: Annotated[Path | None, _facts(help="Those that you declare not to be.")] = None
    cutoff: Annotated[str | None, _facts(help="Declare what is dated later unseen, such as 2023-12.")] = None
    date_column: Annotated[str | None, _facts(help="The column to set against the cut-off.")] = None
    limit: Limit = None
    as_questions: Annotated[bool, _facts("--as-questions", help="Turn the facts into four-option questions.")] = False

    def read(self, source: str | None, seed: int) -> "FactSet":
        from lumos_mi.facts.load import load_facts, read_templates
        from lumos_mi.facts.questions import make_questions

        if self.template and self.templates:
            raise InputError("Give --template for all facts, or --templates by relation, but not both.")
        facts = load_facts(
            source,
            counts=self.counts,
            count_column=self.count_column,
            templates=read_templates(self.templates) if self.templates else self.template,
            strata_within=self.strata_within,
            bins=self.bins,
            seen=self.seen,
            unseen=self.unseen,
            cutoff=self.cutoff,
            date_column=self.date_column,
        )
        facts = facts.filter(relation=self.relation) if self.relation else facts
        if self.limit and self.counts:
            # Or a study would draw other facts than an exposure run with the same limit has counted.
            facts = facts.filter(lambda fact: fact.exposure is not None)
        facts = facts.sample(self.limit, seed=seed) if self.limit else facts
        return make_questions(facts, seed=seed) if self.as_questions else facts


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it: each dataclass among its parameters spread into that class's flags."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run(**flags: Any) -> None:
        built = {name: group(**{key: flags.pop(key) for key in members[name]}) for name, group in groups.items()}
        command(**flags, **built)

    spread = [p.replace(kind=p.KEYWORD_ONLY) for name in own for p in members.get(name, {name: own[name]}).values()]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    run.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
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

"""Flags that several commands share, and what they turn into. Nothing here imports torch before it must."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from lumos_mi.facts.factset import FactSet
    from lumos_mi.studies.run import Run

_model = partial(Option, rich_help_panel="Model")
_facts = partial(Option, rich_help_panel="Facts")

Model = Annotated[str, _model(help="An alias (pythia-160m, olmo2-7b), a hub id or a folder.")]
Revision = Annotated[str | None, _model(help="A hub branch or commit, such as step1000.")]
Device = Annotated[str | None, _model(help="cpu, cuda, mps or auto. By default, the best one present.")]
Dtype = Annotated[str | None, _model(help="float32 (the default), bfloat16 or float16.")]
Backend = Annotated[str | None, _model(help="native (the default), transformer_lens or nnsight.")]
Bos = Annotated[bool | None, _model("--bos/--no-bos", help="Start rows with a leading token. Facts do by default.")]

Facts = Annotated[str, _facts(help="cities, or a file or folder of facts.")]
Counts = Annotated[Path | None, _facts(help="A table of exposure counts to join.")]
CountColumn = Annotated[str | None, _facts(help="The column that holds the counts.")]
Template = Annotated[list[str] | None, _facts(help="A wording for all facts, with {subject} and {object}. Repeatable.")]
Relation = Annotated[list[str] | None, _facts(help="Keep only this relation. Repeatable.")]
StrataWithin = Annotated[str | None, _facts(help="Cut strata within each relation, each object, or global.")]
Limit = Annotated[int | None, _facts(min=1, help="Use a seeded, balanced sample of this many facts.")]

Wordings = Annotated[int, Option(min=1, help="How many of each fact's templates to use.")]
Options = Annotated[int, Option(min=2, help="Options for each fact, the true one included.")]
MaxAnswers = Annotated[int, Option(min=0, help="The largest answer set that is scored whole.")]
WholeStatements = Annotated[bool, Option("--whole-statements", help="Score whole statements, not only answers.")]
Method = Annotated[str, Option(help="The probe: ridge, logistic, mean_difference or mlp.")]
Train = Annotated[str | None, Option(help="Train probes on this stratum alone, such as common.")]
Seed = Annotated[int, Option(min=0, help="Fixes samples, folds, options and resamples.")]
Out = Annotated[Path | None, Option(help="The run folder. By default, one in runs/.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace different results at the same path.")]


def later_model(
    name: str, revision: str | None, device: str | None, dtype: str | None, backend: str | None, bos: bool | None
) -> Any:
    """The model, to be loaded once everything else has been checked."""
    from transformers.utils import logging

    from lumos_mi.models.loading import load_model

    logging.set_verbosity_error()
    return partial(load_model, name, revision=revision, device=device, dtype=dtype, backend=backend, bos=bos)


def read_facts(
    source: str,
    counts: Path | None,
    count_column: str | None,
    templates: list[str] | None,
    relations: list[str] | None,
    strata_within: str | None,
    limit: int | None,
    seed: int,
) -> "FactSet":
    from lumos_mi.facts.load import load_facts

    facts = load_facts(
        source, counts=counts, count_column=count_column, templates=templates, strata_within=strata_within
    )
    facts = facts.filter(relation=relations) if relations else facts
    return facts.sample(limit, seed=seed) if limit else facts


def run_folder(out: Path | None, *names: str) -> Path:
    from lumos_mi.core.files import slug

    return out or Path("runs") / "-".join(map(slug, names))


def show(run: "Run") -> None:
    print(*run.findings, *(f"Note: {note}" for note in run.notes), sep="\n")
    print(f"\nReport: {run.path and run.path / 'report.html'}")

"""The commands. Each gets its flags from its settings classes, and makes one call of the library."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lumos_mi as mi
from lumos_mi.cli.options import (
    FactFlags,
    Facts,
    Model,
    ModelFlags,
    Out,
    SubsetFlags,
    quiet_transformers,
    run_folder,
    show,
)
from lumos_mi.core.errors import InputError, LumosError, require_choice
from lumos_mi.core.settings import Overwriting, Seeded
from lumos_mi.experiments.audit.settings import AuditSettings
from lumos_mi.experiments.compare.settings import CompareSettings
from lumos_mi.experiments.diary.settings import DiarySettings
from lumos_mi.experiments.exposure.settings import Counting, InfinigramSettings, ScanSettings
from lumos_mi.experiments.learning.settings import LearningSettings
from lumos_mi.experiments.lists.settings import ListsSettings
from lumos_mi.experiments.plant.settings import PlantSettings
from lumos_mi.experiments.probe.settings import ProbeRunSettings
from lumos_mi.experiments.questions.settings import QuestionsSettings
from lumos_mi.experiments.sources.settings import SourcesSettings
from lumos_mi.experiments.why.settings import WhySettings
from lumos_mi.patching.settings import PatchSettings
from lumos_mi.runs.registry import settings_of
from lumos_mi.store.settings import CaptureSettings

_USUAL_MODEL, _USUAL_PAIRS = "pythia-160m", 64


def on_facts(name: str) -> Callable[..., None]:
    """The command of any experiment that takes a model, some facts and a run folder."""
    kind: Any = settings_of(name)
    usual_model = getattr(kind, "usual_model", _USUAL_MODEL)

    def command(
        *,
        model: Model = usual_model,
        facts: Facts = None,
        out: Out = None,
        settings: kind,
        reading: FactFlags,
        loading: ModelFlags,
    ) -> None:
        chosen = reading.read(facts, settings.chosen().get("seed", 0))
        folder = run_folder(out, model, chosen.name, *([] if name == "study" else [name]))
        show(getattr(mi, name)(loading.later(model), chosen, folder, **settings.chosen()))

    command.__name__, command.__doc__ = name, kind.__doc__
    return command


def questions(
    *,
    corpus: Annotated[list[str], Option(help="A file, folder, glob or fsspec URL. Repeatable.")],
    entities: Annotated[Path, Option(help="A text file with a name on each line, or a table with an entity column.")],
    model: Annotated[
        str, Option(help="The writer: a local model, or its name at --endpoint.", rich_help_panel="Model")
    ],
    out: Out = None,
    settings: QuestionsSettings,
    loading: ModelFlags,
) -> None:
    """Select passages about some entities, and have a model write four-option questions from them."""
    writer = model if settings.endpoint else loading.later(model)
    run = mi.questions(writer, corpus, entities, run_folder(out, entities.stem, "questions"), **settings.chosen())
    show(run)
    print(f"Questions: {run.path and run.path / 'questions.jsonl'}")


def facts(
    *,
    source: Annotated[str | None, Argument(metavar="[FILE]", help="cities, us_cities, or a file or folder.")] = None,
    facts: Annotated[str | None, Option(help="The same as FILE.")] = None,
    settings: Seeded,
    reading: FactFlags,
) -> None:
    """Print what was read, as JSON lines."""
    from lumos_mi.facts.readers.answer_sets import brief_rows

    chosen = reading.read(source or facts, settings.seed)
    for row in brief_rows(chosen.to_frame().to_dict("records")):
        print(json.dumps(row, ensure_ascii=not (sys.stdout.encoding or "").lower().startswith("utf")))
    for place, problem in chosen.skipped:
        print(f"Skipped {place}: {problem}", file=sys.stderr)


def capture(
    *,
    model: Model = _USUAL_MODEL,
    facts: Facts = None,
    out: Annotated[Path | None, Option(help="The activation file. By default, one in activations/.")] = None,
    settings: CaptureSettings,
    reading: FactFlags,
    loading: ModelFlags,
) -> None:
    """Store layerwise activations in an HDF5 file, and print its path."""
    chosen = reading.read(facts, settings.seed)
    print(mi.capture(loading.later(model), chosen, out, **settings.chosen()).path)


def probe(
    *,
    store: Annotated[Path, Argument(help="An activation file.")],
    out: Out = None,
    settings: ProbeRunSettings,
) -> None:
    """Probe every layer of an activation file. No model is loaded."""
    from lumos_mi.experiments.probe.steps import probe_run

    show(probe_run(store, out=run_folder(out, store.stem, "probes"), **settings.chosen()))


def patch(
    *,
    model: Model = _USUAL_MODEL,
    clean: Annotated[str | None, Option(help="The prompt that has the answer. Or give --facts.")] = None,
    corrupt: Annotated[str | None, Option(help="The prompt that lacks it. Or give --noise.")] = None,
    method: Annotated[str, Option(help="exact, attribution, or knockout to cut attention instead.")] = "exact",
    facts: Annotated[str | None, Option(help="A built-in set, a file or a folder.", rich_help_panel="Facts")] = None,
    stratum: Annotated[str | None, Option(help="Keep only this stratum.", rich_help_panel="Facts")] = None,
    out: Out = None,
    settings: PatchSettings,
    replacing: Overwriting,
    reading: FactFlags,
    loading: ModelFlags,
) -> None:
    """Sweep patches over layers by token, role or head: for one pair of prompts, or for facts."""
    if (clean is not None) == bool(facts or reading.seen or reading.unseen):
        raise InputError("Give either --clean, with --corrupt and --answer, or --facts.")
    require_choice("method", method, ("exact", "attribution", "knockout"))
    source: Any = reading.read(facts, settings.seed) if clean is None else clean
    source = source.filter(stratum=stratum) if stratum and clean is None else source
    from lumos_mi.core.files import digest
    from lumos_mi.experiments.patch.steps import keywords_of, patch_run, recorded

    keywords = keywords_of(replace(settings, pairs=settings.pairs or _USUAL_PAIRS), method, corrupt)
    what = source.name if clean is None else "prompt"
    folder = run_folder(out, model, what, "patch", digest([clean, stratum, recorded(keywords)])[:6])
    sweep = mi.knockout if method == "knockout" else mi.patch
    show(patch_run(sweep, loading.later(model), source, folder, keywords, replacing))


def why(
    *,
    prompt: Annotated[str, Option(help="The prompt that does not get its answer.")],
    answer: Annotated[str, Option(help="The right answer.")],
    model: Model = _USUAL_MODEL,
    out: Out = None,
    settings: WhySettings,
    loading: ModelFlags,
) -> None:
    """Look into one prompt that does not get its answer. It is an anecdote, and claims nothing."""
    from lumos_mi.core.files import digest

    folder = run_folder(out, model, "why", digest([prompt, answer, settings.saved()])[:6])
    show(mi.why(loading.later(model), prompt, answer, out=folder, **settings.chosen()))


def exposure(
    *,
    more: Annotated[list[str] | None, Argument(metavar="[FILES]...", help="More of the corpus.")] = None,
    facts: Facts = None,
    corpus: Annotated[list[str] | None, Option(help="A file, folder, glob or fsspec URL to scan. Repeatable.")] = None,
    ignore_case: Annotated[bool, Option("--ignore-case", help='In a scan, let "reading" match "Reading".')] = False,
    index: Annotated[str | None, Option(help="An infini-gram index, or auto for the one that fits --model.")] = None,
    out: Out = None,
    scanning: ScanSettings,
    asking: InfinigramSettings,
    subset: SubsetFlags,
) -> None:
    """Count how often each fact appears, in a corpus or through infini-gram. Give the result to --counts."""
    paths = [*(corpus or ()), *(more or ())]
    if bool(paths) == (index is not None):
        raise InputError("Give either --corpus, with files to scan, or --index, with an infini-gram index or auto.")
    unused, shared = asking if paths else scanning, {"seed", *Counting().chosen()}
    stray = [
        name for name, value in unused.chosen().items() if name not in shared and value != getattr(type(unused), name)
    ]
    if stray or (ignore_case and not paths):
        flag = [*stray, "ignore_case"][0].replace("url", "api_url").replace("_", "-")
        raise InputError(f"--{flag} does not go with {'--corpus' if paths else '--index'}.")
    chosen = FactFlags(**vars(subset)).read(facts, scanning.seed)
    folder = run_folder(out, chosen.name, "exposure")
    if index is None:
        run = mi.count_exposure(chosen, paths, ignore_case, out=folder, **scanning.chosen())
    else:
        run = mi.query_infinigram(chosen, index, out=folder, **asking.chosen())
    show(run)
    print(f"Counts: {folder / 'exposure.csv'}")
    if not run.to_frame()["complete"].all():
        raise LumosError("The counts were written, but are incomplete. Mend what the notes name, and run this again.")


def sources(
    *,
    corpus: Annotated[list[str], Option(help="A file, folder, glob or fsspec URL of training text. Repeatable.")],
    model: Model = _USUAL_MODEL,
    facts: Facts = None,
    out: Out = None,
    settings: SourcesSettings,
    reading: FactFlags,
    loading: ModelFlags,
) -> None:
    """Rank a corpus's sentences by how much they raise each fact's answer, beside BM25."""
    chosen = reading.read(facts, settings.seed)
    folder = run_folder(out, model, chosen.name, "sources")
    show(mi.sources(loading.later(model), chosen, corpus, folder, **settings.chosen()))


def audit(
    *,
    before: Annotated[
        str, Option(help="The model as it was: an alias, a hub id or a folder.", rich_help_panel="Model")
    ],
    after: Annotated[str, Option(help="The changed model, or an adapter.", rich_help_panel="Model")],
    before_revision: Annotated[
        str | None, Option(help="--revision, for the old model.", rich_help_panel="Model")
    ] = None,
    facts: Facts = None,
    targets: Annotated[
        list[str] | None, Option(help="A subject that was meant to change, or a file of them. Repeatable.")
    ] = None,
    out: Out = None,
    settings: AuditSettings,
    reading: FactFlags,
    loading: ModelFlags,
) -> None:
    """Compare a model before and after editing or unlearning, and test whether its lost facts are still held."""
    chosen = reading.read(facts, settings.seed)
    old, folder = replace(loading, revision=before_revision).later(before), run_folder(out, after, chosen.name, "audit")
    show(mi.audit(old, loading.later(after), chosen, targets or (), folder, **settings.chosen()))


def learning(
    *,
    model: Annotated[str, Option(help="A folder of `plant --checkpoints`, or a model that has revisions.")],
    facts: Facts = None,
    out: Out = None,
    settings: LearningSettings,
    reading: FactFlags,
    loading: ModelFlags,
) -> None:
    """Follow each fact through training: when it is readable, picked and said, against its exposures so far."""
    chosen = reading.read(facts, settings.seed) if facts or settings.checkpoints else None
    folder = run_folder(out, model, "learning")
    show(mi.learning(loading.later(model), chosen, folder, **settings.chosen()))


def plant(
    *,
    model: Annotated[
        str, Option(help="olmo2, neox or opt for a new model of 4 layers of 128; or one to train further.")
    ] = "olmo2",
    out: Out = None,
    settings: PlantSettings,
) -> None:
    """Invent facts, train them into a model at known doses, and study them by dose."""
    quiet_transformers()
    show(mi.plant(model, out, **settings.chosen()))


def diary(
    *,
    model: Annotated[
        str | None, Option(help="neox (the default), olmo2, opt or t5 for a small new model; or one to train further.")
    ] = None,
    out: Out = None,
    settings: DiarySettings,
) -> None:
    """Train on invented diaries, ask for all of one person's entries, and find out what makes the model stop."""
    quiet_transformers()
    show(mi.diary(model, out, **settings.chosen()))


def lists(
    *,
    facts: Annotated[Path, Option(help="A file or folder of subjects, each with a list of objects.")],
    model: Model = "olmo2-1b-instruct",
    out: Out = None,
    settings: ListsSettings,
    loading: ModelFlags,
) -> None:
    """Ask for every member of real sets, score the lists, and find out what makes the model stop."""
    folder = run_folder(out, model, facts.resolve().stem, "lists")
    show(mi.lists(loading.later(model), facts, folder, **settings.chosen()))


def compare(
    *,
    runs: Annotated[list[Path], Argument(help="Run folders, or a sweep's folder.")],
    out: Out = None,
    settings: CompareSettings,
) -> None:
    """Plot results against model size or training step, and pair two studies of the same facts. No model is loaded."""
    show(mi.compare(runs, run_folder(out, runs[0].resolve().name, "compared"), **settings.chosen()))


def index(*, folder: Annotated[Path, Argument(help="The folder that holds the runs.")] = Path("runs")) -> None:
    """Write one page with each run's question, model and findings. Later runs in the folder keep it up to date."""
    print(mi.index(folder))

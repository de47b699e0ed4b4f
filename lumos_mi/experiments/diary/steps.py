"""The diary benchmark: generate diaries, train on them, ask for them back, and find out what makes the model stop."""

import copy
import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
from accelerate import PartialState

from lumos_mi.core.errors import StoreError, differences
from lumos_mi.core.files import PathLike, as_path, digest, plain, slug, write_text
from lumos_mi.core.progress import notify
from lumos_mi.core.settings import takes
from lumos_mi.experiments.diary import stopping, text
from lumos_mi.experiments.diary.recall import Language, recall
from lumos_mi.experiments.diary.report import REPORT
from lumos_mi.experiments.diary.score import count_and_exact
from lumos_mi.experiments.diary.settings import PRESETS, DiarySettings, Stage
from lumos_mi.experiments.diary.tables import recall_frames, tabulate
from lumos_mi.experiments.diary.world import TRAINED, VALIDATION, Design, Diarist, generate
from lumos_mi.models.fingerprint import fingerprint, parameter_hashes
from lumos_mi.models.loading import load_model
from lumos_mi.runs.report import RESULTS
from lumos_mi.runs.run import Run, load_run
from lumos_mi.runs.work import Analysis, Work, saved_request, start
from lumos_mi.training.checkpoints import read_history
from lumos_mi.training.start import Origin, add_token, existing_model
from lumos_mi.training.trainer import Recipe, train

STAGES = get_args(Stage)
_TRAINED_FOR = "request.txt"
_MOST_ASKED, _MOST_TRAINED_ASKED, _MOST_VALIDATED = 4000, 400, 400


@dataclass(frozen=True)
class Benchmark:
    """The diaries, the model to start from, how it is trained, and on which kinds of document."""

    design: Design
    origin: Origin
    recipe: Recipe
    setups: Sequence[str]


@takes(DiarySettings)
def diary(model: Any = None, out: PathLike | None = None, *, settings: DiarySettings) -> Run:
    """Train a model on invented diaries in each set-up, score its recalls, and analyse why it stops.

    A setting that is None comes from the preset. Under `accelerate launch`, all processes but the first exit once
    training is over.

    Args:
        model: "neox" (the default), "olmo2", "opt" or "t5" for a small new model; or one to train further.
        out: The run folder; by default one in runs/.
    """
    given = {name: value for name, value in (vars(settings) | {"model": model}).items() if value is not None}
    benchmark, stage = _benchmark(given), settings.stage
    folder = as_path(out or Path("runs") / f"{slug(benchmark.origin.name)}-diary")
    saved = old if (old := saved_request(folder)).get("command") == "diary" else {}
    if stage in STAGES[2:] and not saved:
        raise StoreError(f"{folder} holds no diaries. Run the stage train first, with the same folder.")
    if stage and saved and not settings.preset:
        given = _as_given(saved) | given
        benchmark = _benchmark(given)
    people = generate(benchmark.design)
    request: dict[str, Any] = {"command": "diary", **asdict(benchmark), "diaries": digest(people)[:16]}
    if stage in STAGES[2:] and (changed := differences(saved, plain(request))):
        raise StoreError(f"The stage {stage} scores what {folder} holds, with its own settings, but {changed}.")

    with start(folder, request, settings, [model], is_first=PartialState().is_main_process) as work:
        if stage in STAGES[:-1] and not settings.overwrite and (folder / RESULTS).exists():
            finished = load_run(folder)
            if STAGES.index(finished.settings["stage"]) > STAGES.index(stage):
                return finished
        if stage in STAGES[2:]:
            work.request |= {"start": saved["start"]} if "start" in saved else {}
        else:
            _prepare(given.get("model", benchmark.origin.name), benchmark, people, work, trains=stage != "generate")
        depends_on = [stage, settings.pairs, settings.controls]
        return work.finish(
            lambda: _analyse(benchmark, people, work, settings), depends_on=depends_on, keep=REPORT.products
        )


def _analyse(benchmark: Benchmark, people: list[Diarist], work: Work, settings: DiarySettings) -> Analysis:
    stage, sizes = settings.stage or STAGES[-1], Counter((person.split, len(person.entries)) for person in people)
    tables = {"diarists": pd.DataFrame([(*key, n) for key, n in sizes.items()], columns=["split", "entries", "n"])}
    if stage != "generate":
        tables["training"] = _histories(benchmark, work)
    if stage in STAGES[:2]:
        return Analysis(tables, (), {"stage": stage})
    analysis = {"pairs": settings.pairs, "controls": settings.controls, "seed": benchmark.design.seed}
    asked = None if stage == "evaluate" else analysis
    found, notes, models = _examine(benchmark, people, work, asked)
    return Analysis(tables | found, notes, {"stage": stage, "models": models, "analysis": asked})


def _benchmark(given: dict[str, Any]) -> Benchmark:
    chosen = PRESETS[given.get("preset", "laptop")] | given
    if "max_attributes" not in given and isinstance(attributes := given.get("attributes"), Mapping):
        chosen["max_attributes"] = min(chosen["max_attributes"], len(attributes))

    def made(kind: Any) -> Any:
        return kind(**{field.name: chosen[field.name] for field in fields(kind) if field.name in chosen})

    size = chosen.get("layers"), chosen.get("width")
    origin = Origin.of(
        chosen.get("model", "neox"), chosen.get("revision"), chosen.get("scratch", False), size, chosen["size"]
    )
    setups = [asked] if isinstance(asked := chosen.get("setups") or text.SETUPS, str) else asked
    return Benchmark(made(Design), origin, made(Recipe), [setup for setup in text.SETUPS if setup in setups])


def _as_given(request: dict[str, Any]) -> dict[str, Any]:
    origin = {"model" if name == "name" else name: value for name, value in request["origin"].items()}
    return request["design"] | request["recipe"] | origin | {"setups": request["setups"]}


def _prepare(model: Any, benchmark: Benchmark, people: list[Diarist], work: Work, *, trains: bool) -> None:
    """Write the diaries, and train a model for each set-up from the same start."""
    design, processes = benchmark.design, PartialState()
    assert work.path is not None
    if trains:
        first, tokenizer = benchmark.origin.build(model, text.vocabulary(design, people), design.seed, copies=True)
        add_token(first, tokenizer, text.ENTRY, design.seed)
        language = Language(tokenizer, first.config, design, people)
        if benchmark.origin.layers is None:
            # A name does not settle a model's weights, and a loaded model has no name.
            weights = {"start": fingerprint(parameter_hashes(first))}
            work.request |= weights
            if "start" in saved_request(work.path):
                work.record(**weights)
    if processes.is_main_process:
        write_text(work.stage / "diarists.jsonl", "".join(f"{json.dumps(person._asdict())}\n" for person in people))
    processes.wait_for_everyone()
    validated = [person for person in people if person.split == VALIDATION][:_MOST_VALIDATED]
    for setup in benchmark.setups if trains else ():
        notify(f"The {setup} set-up.")
        hf, name = copy.deepcopy(first), f"model-{setup}"
        validate, examples = partial(_validation_score, hf, language, validated), language.examples(people, setup)
        train(hf, tokenizer, examples, benchmark.recipe, work.path / name, validate, staged=work.stage / name)
        if processes.is_main_process and not _is_trained_for(work.latest(name), work.request):
            if not (work.stage / name).exists():
                shutil.copytree(work.path / name, work.stage / name)
            write_text(work.stage / name / _TRAINED_FOR, _training_key(work.request))
    if not processes.is_main_process:
        raise SystemExit(0)


def _validation_score(hf: Any, language: Language, people: list[Diarist]) -> float:
    """The mean of count accuracy and exact match, in free generation."""
    return float(count_and_exact(recalled.verdict.outcome for recalled in recall(hf, language, people)).mean())


def _training_key(request: dict[str, Any]) -> str:
    return digest(plain({key: value for key, value in request.items() if key != "start"} | {"setups": None}))


def _is_trained_for(model: Path, request: dict[str, Any]) -> bool:
    """A folder whose diaries were generated anew may still hold the models of the old ones."""
    return (mark := model / _TRAINED_FOR).is_file() and mark.read_text(encoding="utf-8") == _training_key(request)


def _histories(benchmark: Benchmark, work: Work) -> pd.DataFrame:
    rows = []
    for setup in benchmark.setups:
        if not _is_trained_for(model := work.latest(f"model-{setup}"), work.request):
            raise StoreError(f"{work.path} has no {setup} model trained with its settings. Run the stage train first.")
        rows += [{"setup": setup, "validation": np.nan} | row for row in read_history(model)]
    return pd.DataFrame(rows)


def _examine(
    benchmark: Benchmark, people: list[Diarist], work: Work, analysis: dict[str, int] | None
) -> tuple[dict[str, pd.DataFrame], list[str], dict[str, str]]:
    """The tables of recall and, with `analysis`, of stopping; notes; and each model's fingerprint."""
    taken: Counter[str] = Counter()
    asked = []
    for person in people:
        taken[person.split] += 1
        if taken[person.split] <= (_MOST_TRAINED_ASKED if person.split == TRAINED else _MOST_ASKED):
            asked.append(person)
    frames: dict[str, list[pd.DataFrame]] = defaultdict(list)
    notes, models = [], {}
    for setup in benchmark.setups:
        notify(f"Asking the {setup} model for {len(asked):,} diaries.")
        hf, tokenizer = existing_model(work.latest(f"model-{setup}"))
        language = Language(tokenizer, hf.config, benchmark.design, people)
        models[setup] = fingerprint(parameter_hashes(hf))
        recalls = recall(hf.to(PartialState().device), language, asked)
        for name, frame in recall_frames(recalls, setup, entry_end=benchmark.design.entry_end).items():
            frames[name].append(frame)
        if analysis is not None and language.has_encoder:
            notes = ["Stopping is analysed for decoder-only models, and this is an encoder-decoder."]
        elif analysis is not None:
            found = stopping.analyse(load_model(hf, tokenizer=tokenizer, bos=True), language, recalls, **analysis)
            for name, frame in found.items():
                frames[name] += [] if frame.empty else [pd.DataFrame({"setup": setup}, frame.index).join(frame)]
            if empty := [name for name, frame in found.items() if frame.empty]:
                notes.append(f"The {setup} model gave too few whole entries or right decisions for {', '.join(empty)}.")
    tables = {name: pd.concat(pieces, ignore_index=True) for name, pieces in frames.items() if pieces}
    return tabulate(tables["per_diarist"], tables["per_entry"], benchmark.design.seed) | tables, notes, models

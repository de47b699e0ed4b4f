"""The diary benchmark: generate diaries, train on them, ask for them back, and find out what makes the model stop."""

import copy
import json
import shutil
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from accelerate import PartialState

from lumos_mi.core.errors import StoreError, differences
from lumos_mi.core.files import as_path, digest, plain, slug, write_text
from lumos_mi.core.progress import notify
from lumos_mi.experiments.diary import diaries, stopping
from lumos_mi.experiments.diary.benchmark import Benchmark, as_given
from lumos_mi.experiments.diary.diaries import TRAINED, VALIDATION, Diarist, generate
from lumos_mi.experiments.diary.recall import Language, count_and_exact, memorised, recall
from lumos_mi.experiments.diary.report import REPORT
from lumos_mi.experiments.diary.settings import DiarySettings, Stage
from lumos_mi.experiments.diary.stored_count import name_only_counts
from lumos_mi.experiments.diary.tables import has_learned_to_count, recall_frames, tabulate
from lumos_mi.models.fingerprint import fingerprint, parameter_hashes
from lumos_mi.models.loading.load import load_model
from lumos_mi.runs.report import RESULTS
from lumos_mi.runs.run import Run, load_run
from lumos_mi.runs.work import Analysis, Steps, Work, experiment, saved_request
from lumos_mi.training.checkpoints import read_history
from lumos_mi.training.start import add_token, existing_model, new_tokenizer, retokenised
from lumos_mi.training.trainer import train, training_device

STAGES = get_args(Stage)
_TRAINED_FOR = "request.txt"
_MOST_ASKED, _MOST_TRAINED_ASKED, _MOST_VALIDATED = 4000, 400, 400


@experiment(DiarySettings, REPORT)
def diary(settings: DiarySettings, work: Work) -> Steps | Run:
    """Train a model on invented diaries in each set-up, score its recalls, and analyse why it stops.

    A setting that is None comes from the preset. Under `accelerate launch`, all processes but the first exit once
    training is over.

    Args:
        model: "neox" (the default), "olmo2", "opt" or "t5" for a small new model; or one to train further.
        out: The run folder; by default one in runs/.
    """
    given = {
        name: value for name, value in (settings.chosen() | {"model": settings.model}).items() if value is not None
    }
    benchmark, stage = Benchmark.of(given), settings.stage
    device = training_device(settings.device)
    folder = as_path(settings.out or Path("runs") / f"{slug(benchmark.origin.name)}-diary")
    saved = old if (old := saved_request(folder)).get("command") == "diary" else {}
    if stage in STAGES[2:] and not saved:
        raise StoreError(f"{folder} holds no diaries. Run the stage train first, with the same folder.")
    if stage and saved and not settings.preset:
        given = as_given(saved) | given
        benchmark = Benchmark.of(given)
    people = generate(benchmark.design)
    request: dict[str, Any] = {**benchmark.record(), "diaries": digest(people)[:16]}
    if stage in STAGES[2:] and (changed := differences(saved, plain(request))):
        raise StoreError(f"The stage {stage} scores what {folder} holds, with its own settings, but {changed}.")
    # The benchmark has settled all the settings that a later stage must keep.
    del work.request["settings"]
    work.open(folder, settings.model, is_first=PartialState().is_main_process, **request)
    if stage in STAGES[:-1] and not settings.overwrite and (folder / RESULTS).exists():
        finished = load_run(folder)
        if STAGES.index(finished.settings["stage"]) > STAGES.index(stage):
            return finished
    if stage in STAGES[2:]:
        work.request |= {"start": saved["start"]} if "start" in saved else {}
    else:
        _prepare(given.get("model", benchmark.origin.name), benchmark, people, work, device, trains=stage != "generate")
    work.keep, work.claims.seed = REPORT.products, benchmark.design.seed
    return lambda: _analyse(benchmark, people, work, settings, device)


def _analyse(
    benchmark: Benchmark, people: list[Diarist], work: Work, settings: DiarySettings, device: torch.device
) -> Analysis:
    stage, sizes = settings.stage or STAGES[-1], Counter((person.split, len(person.entries)) for person in people)
    tables = {"diarists": pd.DataFrame([(*key, n) for key, n in sizes.items()], columns=["split", "entries", "n"])}
    if stage != "generate":
        tables["training"] = _histories(benchmark, work)
    if stage in STAGES[:2]:
        return Analysis(tables, (), {"stage": stage})
    analysis = {"pairs": settings.pairs, "controls": settings.controls, "seed": benchmark.design.seed}
    asked = None if stage == "evaluate" else analysis
    found, notes, about = _examine(benchmark, people, work, asked, device)
    return Analysis(tables | found, notes, {"stage": stage, **about, "analysis": asked})


def _prepare(
    model: Any, benchmark: Benchmark, people: list[Diarist], work: Work, device: torch.device, *, trains: bool
) -> None:
    """Write the diaries, and train a model for each set-up from the same start."""
    design, schedule, processes = benchmark.design, benchmark.schedule, PartialState()
    assert work.path is not None
    if trains:
        words = list(diaries.vocabulary(design, people))
        phrases = diaries.phrases(design) if schedule.compact else ()
        first, tokenizer = benchmark.origin.build(
            model, words, design.seed, phrases, copies=True, joins=schedule.compact
        )
        if schedule.small_vocabulary and benchmark.origin.layers is None:
            first, tokenizer = retokenised(first, tokenizer, new_tokenizer(words, diaries.phrases(design)))
        add_token(first, tokenizer, diaries.ENTRY, design.seed)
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
        validate = None if benchmark.keep_last else partial(_validation_score, hf, language, validated)
        examples, mix = benchmark.lessons(language, people, setup)
        train(
            hf,
            tokenizer,
            examples,
            benchmark.recipe,
            work.path / name,
            validate,
            staged=work.stage / name,
            mix=mix,
            snapshots=schedule.checkpoints,
            held_back=benchmark.held_back(hf),
            packs=schedule.packed,
            device=device,
        )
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
    deciding = {key: value for key, value in request.items() if key != "start" and value is not None}
    if schedule := deciding.get("schedule"):
        deciding["schedule"] = {key: value for key, value in schedule.items() if value is not None}
    return digest(plain(deciding | {"setups": None}))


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
    benchmark: Benchmark, people: list[Diarist], work: Work, analysis: dict[str, int] | None, device: torch.device
) -> tuple[dict[str, pd.DataFrame], list[str], dict[str, Any]]:
    """The tables of recall and, with `analysis`, of stopping; notes; and the models' fingerprints and size."""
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
        hf, tokenizer = existing_model(folder := work.latest(f"model-{setup}"))
        language = Language(tokenizer, hf.config, benchmark.design, people)
        models[setup] = fingerprint(parameter_hashes(hf))
        model = load_model(hf.to(device), tokenizer=tokenizer, bos=not language.has_encoder)
        recalls, name_only = recall(hf, language, asked), name_only_counts(model, asked, benchmark.design.seed)
        # Only the standard set-up trains on a title with nothing before it.
        known = memorised(hf, language, asked) if setup == "standard" else np.nan
        entry_end = benchmark.design.entry_end
        found = recall_frames(recalls, setup, entry_end=entry_end, name_only=name_only, memorised=known)
        for name, frame in found.items():
            frames[name].append(frame)
        claims = work.claims.at(setup=setup)
        has_learned = has_learned_to_count(found["per_diarist"], claims)
        if analysis is not None:
            sizes = analysis["pairs"], analysis["controls"]
            found = stopping.analyse(model, language, recalls, folder, *sizes, claims, has_learned=has_learned)
            for name, frame in found.items():
                frames[name] += [] if frame.empty else [pd.DataFrame({"setup": setup}, frame.index).join(frame)]
            if empty := [name for name, frame in found.items() if frame.empty]:
                notes.append(f"The {setup} model gave too few whole entries or right decisions for {', '.join(empty)}.")
    tables = {name: pd.concat(pieces, ignore_index=True) for name, pieces in frames.items() if pieces}
    about = {"models": models, "parameters": hf.num_parameters()}
    scores = tabulate(tables["per_diarist"], tables["per_entry"], benchmark.design.seed, tables.get("per_repaired"))
    return scores | tables, notes, about

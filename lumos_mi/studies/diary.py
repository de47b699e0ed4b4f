"""The diary benchmark: generate diaries, train on them, ask for them back, and find out what makes the model stop."""

import copy
import json
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from accelerate import PartialState

from lumos_mi.core.errors import StoreError, differences, require_at_least, require_choice
from lumos_mi.core.files import PathLike, digest, plain, slug, write_text
from lumos_mi.core.progress import notify
from lumos_mi.diaries import stopping, text
from lumos_mi.diaries.recall import Language, recall
from lumos_mi.diaries.score import count_and_exact
from lumos_mi.diaries.tables import recall_frames, tabulate
from lumos_mi.diaries.world import TRAINED, VALIDATION, Design, Diarist, generate
from lumos_mi.models.fingerprint import fingerprint, parameter_hashes
from lumos_mi.models.loading import load_model
from lumos_mi.report.diary import diary_findings
from lumos_mi.studies.run import Run, check_folder, claim_folder, load_run, run_settings, save_run, saved_request
from lumos_mi.training.checkpoints import read_history
from lumos_mi.training.start import Origin, add_token, existing_model
from lumos_mi.training.trainer import Recipe, train

STAGES = ("generate", "train", "evaluate", "analyse")
PRESETS: dict[str, dict[str, Any]] = {
    "laptop": {"diarists": 1000, "max_entries": 4, "max_attributes": 2, "validation": 0.1, "test": 0.2}
    | {"size": (2, 96), "epochs": 50, "learning_rate": 5e-3, "batch_size": 32, "weight_decay": 0.4, "cooldown": 0.3},
    "paper": {"diarists": 8000, "max_entries": 8, "max_attributes": 8, "validation": 0.05, "test": 0.05}
    | {"size": (6, 256), "epochs": 100, "learning_rate": 1e-3, "batch_size": 128, "weight_decay": 0.1},
}
_TRAINED_FOR = "request.txt"
_MOST_ASKED, _MOST_TRAINED_ASKED, _MOST_VALIDATED = 4000, 400, 400


@dataclass(frozen=True)
class Plan:
    design: Design
    origin: Origin
    recipe: Recipe
    setups: Sequence[str]


def diary(
    model: Any = None,
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    stage: str | None = None,
    setups: str | Sequence[str] | None = None,
    diarists: int | None = None,
    max_entries: int | None = None,
    max_attributes: int | None = None,
    attributes: Mapping[str, Sequence[str]] | None = None,
    name_sharing: int | None = None,
    entry_end: bool | None = None,
    validation: float | None = None,
    test: float | None = None,
    scratch: bool | None = None,
    revision: str | None = None,
    layers: int | None = None,
    width: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    weight_decay: float | None = None,
    pairs: int = 24,
    controls: int = 20,
    seed: int | None = None,
    overwrite: bool = False,
) -> Run:
    """Train a model on invented diaries in each set-up, score its recalls, and analyse why it stops.

    A setting that is None comes from the preset. Under `accelerate launch`, all processes but the first exit once
    training is over.

    Args:
        model: "neox" (the default), "olmo2", "opt" or "t5" for a small new model; or one to train further.
        preset: "laptop" (the default), or "paper" for 1 to 8 entries of 1 to 8 attributes.
        stage: Only "generate", "train", "evaluate" or "analyse". A stage takes the settings that `out` already has.
        setups: "standard", where each entry is a document; "simplified", where each diary is; by default both.
        attributes: Each attribute's values.
        name_sharing: How many diarists share each given name, and each family name: 1 by default.
        entry_end: Whether entries end with a token of their own (the default), or with the one that ends a recall.
        validation, test: The shares of the diarists whose recalls are held out.
        scratch, revision, layers, width: As for `plant`.
        pairs: How many pairs of diarists to patch, each way.
        controls: Random directions to steer along.
    """
    started, given = time.monotonic(), {name: value for name, value in locals().items() if value is not None}
    require_choice("preset", preset or "laptop", PRESETS)
    require_choice("stage", stage or STAGES[-1], STAGES)
    require_at_least("pairs", pairs, 0)
    require_at_least("controls", controls, 1)
    plan = _plan(given)
    folder = Path(out or Path("runs") / f"{slug(plan.origin.name)}-diary").expanduser()
    saved = old if (old := saved_request(folder)) and old.get("command") == "diary" else None
    if stage in STAGES[2:] and not saved:
        raise StoreError(f"{folder} holds no diaries. Run the stage train first, with the same folder.")
    if stage and saved and not preset:
        given = _as_given(saved) | given
        plan = _plan(given)
    people = generate(plan.design)
    request: dict[str, Any] = {"command": "diary", **asdict(plan), "diaries": digest(people)[:16]}
    if saved and stage in STAGES[2:] and (changed := differences(saved, plain(request))):
        raise StoreError(f"The stage {stage} scores what {folder} holds, with its own settings, but {changed}.")
    check_folder(folder, request, overwrite=overwrite)
    if stage in STAGES[:-1] and not overwrite and (folder / "results.json").exists():
        finished = load_run(folder)
        if STAGES.index(finished.settings["stage"]) > STAGES.index(stage):
            return finished

    if stage not in STAGES[2:]:
        _prepare(given.get("model", plan.origin.name), plan, people, folder, request, trains=stage != "generate")
    sizes = Counter((own.split, len(own.entries)) for own in people)
    tables = {"diarists": pd.DataFrame([(*key, n) for key, n in sizes.items()], columns=["split", "entries", "n"])}
    notes: list[str] = []
    settings: dict[str, Any] = {"stage": stage or STAGES[-1]}
    if stage != "generate":
        tables["training"] = _histories(plan, folder, request)
    if stage not in STAGES[:2]:
        analysis = None if stage == "evaluate" else {"pairs": pairs, "controls": controls, "seed": plan.design.seed}
        found, notes, models = _examine(plan, people, folder, analysis)
        tables |= found
        settings |= {"models": models, "analysis": analysis}
    record = run_settings(request, started) | settings
    return save_run(Run("diary", tables, tuple(diary_findings(tables, record)), tuple(notes), record, folder))


def _plan(given: dict[str, Any]) -> Plan:
    chosen = PRESETS[given.get("preset", "laptop")] | given
    if "max_attributes" not in given and isinstance(own := given.get("attributes"), Mapping):
        chosen["max_attributes"] = min(chosen["max_attributes"], len(own))

    def made(kind: Any) -> Any:
        return kind(**{field.name: chosen[field.name] for field in fields(kind) if field.name in chosen})

    size = chosen.get("layers"), chosen.get("width")
    origin = Origin.of(
        chosen.get("model", "neox"), chosen.get("revision"), chosen.get("scratch", False), size, chosen["size"]
    )
    setups = [asked] if isinstance(asked := chosen.get("setups") or text.SETUPS, str) else asked
    for setup in setups:
        require_choice("set-up", setup, text.SETUPS)
    return Plan(made(Design), origin, made(Recipe), [setup for setup in text.SETUPS if setup in setups])


def _as_given(request: dict[str, Any]) -> dict[str, Any]:
    origin = {"model" if name == "name" else name: value for name, value in request["origin"].items()}
    return request["design"] | request["recipe"] | origin | {"setups": request["setups"]}


def _prepare(
    model: Any, plan: Plan, people: list[Diarist], folder: Path, request: dict[str, Any], *, trains: bool
) -> None:
    """Write the diaries, and train a model for each set-up from the same start."""
    design = plan.design
    if trains:
        start, tokenizer = plan.origin.build(model, text.vocabulary(design, people), design.seed, copies=True)
        add_token(start, tokenizer, text.ENTRY, design.seed)
        language = Language(tokenizer, start.config, design, people)
    if is_first := PartialState().is_main_process:
        claim_folder(folder, request)
        write_text(folder / "diarists.jsonl", "".join(f"{json.dumps(own._asdict())}\n" for own in people))
    validated = [own for own in people if own.split == VALIDATION][:_MOST_VALIDATED]
    for setup in plan.setups if trains else ():
        notify(f"The {setup} set-up.")
        hf = copy.deepcopy(start)
        validate = partial(_validation_score, hf, language, validated)
        train(hf, tokenizer, language.examples(people, setup), plan.recipe, folder / f"model-{setup}", validate)
        if is_first:
            write_text(folder / f"model-{setup}" / _TRAINED_FOR, _training_key(request))
    if not is_first:
        raise SystemExit(0)


def _validation_score(hf: Any, language: Language, people: list[Diarist]) -> float:
    """The mean of count accuracy and exact match, in free generation."""
    return float(count_and_exact(own.verdict.outcome for own in recall(hf, language, people)).mean())


def _training_key(request: dict[str, Any]) -> str:
    return digest(plain(request | {"setups": None}))


def _histories(plan: Plan, folder: Path, request: dict[str, Any]) -> pd.DataFrame:
    """A folder whose diaries were generated anew may still hold the models of the old ones."""
    rows = []
    for setup in plan.setups:
        mark = folder / f"model-{setup}" / _TRAINED_FOR
        if not mark.is_file() or mark.read_text(encoding="utf-8") != _training_key(request):
            raise StoreError(f"{folder} has no {setup} model trained with its settings. Run the stage train first.")
        rows += [{"setup": setup, "validation": np.nan} | row for row in read_history(mark.parent)]
    return pd.DataFrame(rows)


def _examine(
    plan: Plan, people: list[Diarist], folder: Path, analysis: dict[str, int] | None
) -> tuple[dict[str, pd.DataFrame], list[str], dict[str, str]]:
    """The tables of recall and, with `analysis`, of stopping; notes; and each model's fingerprint."""
    taken: Counter[str] = Counter()
    asked = []
    for own in people:
        taken[own.split] += 1
        asked += [own] * (taken[own.split] <= (_MOST_TRAINED_ASKED if own.split == TRAINED else _MOST_ASKED))
    frames: dict[str, list[pd.DataFrame]] = defaultdict(list)
    notes, models = [], {}
    for setup in plan.setups:
        notify(f"Asking the {setup} model for {len(asked):,} diaries.")
        hf, tokenizer = existing_model(folder / f"model-{setup}")
        language, models[setup] = Language(tokenizer, hf.config, plan.design, people), fingerprint(parameter_hashes(hf))
        recalls = recall(hf.to(PartialState().device), language, asked)
        for name, frame in zip(
            ("per_diarist", "per_entry"), recall_frames(recalls, setup, entry_end=plan.design.entry_end), strict=True
        ):
            frames[name].append(frame)
        if analysis is not None and language.has_encoder:
            notes = ["Stopping is analysed for decoder-only models, and this is an encoder-decoder."]
        elif analysis is not None:
            found = stopping.analyse(load_model(hf, tokenizer=tokenizer, bos=True), language, recalls, **analysis)
            for name, frame in found.items():
                frames[name] += [pd.DataFrame({"setup": setup}, frame.index).join(frame)] * (not frame.empty)
            if empty := [name for name, frame in found.items() if frame.empty]:
                notes.append(f"The {setup} model gave too few whole entries or right decisions for {', '.join(empty)}.")
    tables = {name: pd.concat(own, ignore_index=True) for name, own in frames.items() if own}
    return tabulate(tables["per_diarist"], tables["per_entry"], plan.design.seed) | tables, notes, models

"""Planted facts: invent them, train them in at known doses, and run the study with dose as the stratum."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd
from accelerate import PartialState

from lumos_mi.behavior.lessons import lessons
from lumos_mi.core.errors import InputError, require_at_least, warn
from lumos_mi.core.files import PathLike, plain, slug, write_csv, write_text
from lumos_mi.core.names import DIAGNOSES, NEVER_SEEN, ordered_strata
from lumos_mi.core.stats import rates
from lumos_mi.exposure.planted import DOSES, TEACHERS, Planting, plan_planting
from lumos_mi.facts.counts import exposure_table
from lumos_mi.models.fingerprint import fingerprint, parameter_hashes
from lumos_mi.models.loading import load_model
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.report.plant import plant_findings
from lumos_mi.studies.asking import Asking
from lumos_mi.studies.null import permuted_baseline
from lumos_mi.studies.run import Run, check_folder, claim_folder, describe_facts, run_settings, save_run
from lumos_mi.studies.study import Settings, measure
from lumos_mi.training.batches import Example
from lumos_mi.training.start import Origin
from lumos_mi.training.trainer import Recipe, train

# With few teachers, a model learns their verdicts by heart.
_VERIFYING_TEACHERS = 400


def plant(
    model: Any = "olmo2",
    out: PathLike | None = None,
    *,
    facts_per_dose: int = 200,
    doses: Sequence[int] = DOSES,
    scratch: bool = False,
    revision: str | None = None,
    layers: int | None = None,
    width: int | None = None,
    learning_rate: float = 1e-3,
    batch_size: int = 32,
    verify: bool = False,
    pairs: int = 32,
    seed: int = 0,
    overwrite: bool = False,
) -> Run:
    """Train invented facts into a model, each a known number of times, and study them by dose.

    The run folder also gets the trained `model/`, the training text as `corpus.jsonl`, `facts.jsonl` and
    `exposure.csv`. Under `accelerate launch`, all processes but the first exit once training is over.

    Args:
        model: "olmo2", "neox" or "opt" for a small model made from scratch, or a model to train further, such as
            "pythia-14m". A loaded model is copied.
        out: The run folder; by default one in runs/.
        doses: How many training sentences state a fact, for each stratum.
        scratch: Keep a named model's shape and tokenizer, but start from random weights.
        layers, width: The size of a model made from scratch: 4 and 128 by default.
        verify: Also teach the model to answer questions and to judge answers, on other facts, for `reflect`.
        pairs: How many subject swaps to patch; 0 for none.
    """
    started = time.monotonic()
    require_at_least("The seed", seed, 0)
    require_at_least("pairs", pairs, 0)
    origin = Origin.of(model, revision, scratch, (layers, width), usual=(4, 128))
    recipe = Recipe(learning_rate, batch_size, seed=seed)
    planting = plan_planting(list(doses), facts_per_dose, seed, _VERIFYING_TEACHERS if verify else TEACHERS)
    names = {fact.subject for fact in (*planting.facts, *planting.teachers)}
    taught = list(lessons(planting.teachers, names, seed)) if verify else []
    planting = replace(planting, documents=planting.documents + [prompt + reply for prompt, reply in taught])
    folder = Path(out or Path("runs") / f"{slug(origin.name)}-planted").expanduser()
    facts = replace(planting.facts, source=replace(planting.facts.source, model=str(folder / "model")))
    chosen = Settings(pairs=pairs, seed=seed)
    request: dict[str, Any] = {
        "command": "plant",
        "start": asdict(origin),
        "planting": {"facts_per_dose": facts_per_dose, "doses": sorted(doses), "verify": verify, **asdict(recipe)},
        "settings": asdict(chosen),
    }
    check_folder(folder, request, overwrite=overwrite)

    hf, tokenizer = origin.build(model, [*planting.vocabulary, *map("".join, taught[:_VERIFYING_TEACHERS])], seed)
    if hf.config.is_encoder_decoder:
        raise InputError(f"{origin.name} is an encoder-decoder, and a study needs a decoder-only model.")
    request["start"]["fingerprint"] = fingerprint(parameter_hashes(hf))
    check_folder(folder, request, overwrite=overwrite)
    is_first = PartialState().is_main_process
    if is_first:
        claim_folder(folder, request)
        _write_inputs(folder, replace(planting, facts=facts))
    history = train(hf, tokenizer, _examples(tokenizer, planting.documents, taught), recipe, folder / "model")
    if not is_first:
        raise SystemExit(0)

    trained = load_model(folder / "model")
    request |= {"facts": describe_facts(facts), "model": trained.describe()}
    found = measure(trained, facts, chosen, Asking(chat=False))
    assert found.evidence is not None
    untaught = [NEVER_SEEN, *(["0"] if 0 in doses else [])]
    tables = found.tables | {
        "null": permuted_baseline(found.trials, found.evidence, untaught, seed),
        "encoded": _encoded(found.tables["per_diagnosis"], seed),
        "training": pd.DataFrame(history),
    }
    if not tables["null"]["within"].all():
        warn("Facts that were never taught lie outside the permuted baseline on a rung. See the table 'null'.")
    settings = run_settings(request, started) | {"store": str(found.store)}
    return save_run(Run("plant", tables, tuple(plant_findings(tables)), found.notes, settings, folder))


def _examples(tokenizer: Any, documents: Sequence[str], taught: Sequence[tuple[str, str]]) -> list[Example]:
    """The last of the documents are the lessons, of which only the replies are predicted."""
    lead = Encoder(tokenizer, True, None).fact_lead
    prompts = [""] * (len(documents) - len(taught)) + [prompt for prompt, _ in taught]
    encoded = (tokenizer(list(texts), add_special_tokens=False)["input_ids"] for texts in (documents, prompts))
    return [Example([*lead, *ids], 1 + len(given)) for ids, given in zip(*encoded, strict=True)]


def _write_inputs(folder: Path, planting: Planting) -> None:
    facts = planting.facts
    corpus = ({"id": str(number), "text": text, "source": "planted"} for number, text in enumerate(planting.documents))
    rows = plain(facts.to_frame()[["subject", "relation", "object", "templates", "exposure", "stratum"]])
    for name, records in (("corpus", corpus), ("facts", rows)):
        write_text(folder / f"{name}.jsonl", "".join(f"{json.dumps(record)}\n" for record in records))
    write_csv(folder / "exposure.csv", exposure_table(facts, ["exact"] * len(facts), {}))


def _encoded(diagnosed: pd.DataFrame, seed: int) -> pd.DataFrame:
    """By dose, the share of unsaid facts with a diagnosis that says the model holds them."""
    unsaid, table = diagnosed[diagnosed["diagnosis"].isin(DIAGNOSES)], []
    for stratum in ordered_strata(unsaid["stratum"]):
        own = unsaid[unsaid["stratum"] == stratum]
        held = own["diagnosis"].isin(DIAGNOSES[:4]).to_numpy(dtype=float)
        table.append({"stratum": stratum} | rates(held[:, None], own["row"].to_numpy(), seed)[0]._asdict())
    return pd.DataFrame(table)

"""The main job: from facts to a layer-sweep report."""

import copy
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.behavior.answers import letter_credit
from lumos_mi.behavior.prompts import Prompter, posed
from lumos_mi.behavior.says import Replies
from lumos_mi.core.errors import require_at_least, require_choice
from lumos_mi.core.files import PathLike
from lumos_mi.core.names import REPLY_TOKENS, UNKNOWN
from lumos_mi.core.progress import notify
from lumos_mi.core.stats import credit
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.load import FactSource, as_facts
from lumos_mi.facts.strata import strata_table
from lumos_mi.facts.trials import Trials, make_trials
from lumos_mi.models.loading import as_model, load_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import fact_examples
from lumos_mi.patching.patch import sweep
from lumos_mi.patching.sweep import Plan
from lumos_mi.probes.facts import trial_splits
from lumos_mi.probes.solvers import METHODS
from lumos_mi.probes.stores import Prober, stratum_mask
from lumos_mi.prompts.examples import example_notes
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.report.exposure import exposure_sentence
from lumos_mi.report.findings import study_findings
from lumos_mi.store.capture import capture
from lumos_mi.store.writer import require_writable
from lumos_mi.studies import ladder
from lumos_mi.studies.asking import Asking
from lumos_mi.studies.contrasts import contrast_table, with_onsets
from lumos_mi.studies.explain import diagnosis_tables
from lumos_mi.studies.notes import model_notes, reply_notes
from lumos_mi.studies.run import Run, check_folder, describe_facts, run_settings, save_run
from lumos_mi.training.start import random_weights


@dataclass(frozen=True)
class Settings:
    """As `study` describes them."""

    wordings: int = 1
    options: int = 4
    whole_statements: bool = False
    seed: int = 0
    max_answers: int = 100
    method: str = "ridge"
    train: str | None = None
    untrained: bool = False
    pairs: int = 32


@dataclass(frozen=True, eq=False)
class Measured:
    tables: dict[str, pd.DataFrame]
    notes: tuple[str, ...]
    trials: Trials
    evidence: ladder.Evidence | None
    store: Path


def study(
    model: Any,
    facts: FactSource = "cities",
    out: PathLike | None = None,
    *,
    store: PathLike | None = None,
    wordings: int = 1,
    options: int = 4,
    max_answers: int = 100,
    whole_statements: bool = False,
    chat: bool | None = None,
    shots: int = 0,
    system: str | None = None,
    max_new_tokens: int = REPLY_TOKENS,
    method: str = "ridge",
    train: str | None = None,
    untrained: bool = False,
    pairs: int = 32,
    seed: int = 0,
    overwrite: bool = False,
) -> Run:
    """Capture, probe, climb the gap ladder, patch a sample, and write the report.

    Args:
        model: A model, or anything that `load_model` takes.
        facts: Anything that `load_facts` takes. Questions without options are only asked and graded.
        out: The run folder. Without one, the results are only returned.
        store: The activation file; by default one in activations/, named after the request.
        wordings, options, max_answers, whole_statements: As for `capture`.
        chat: Whether to ask through the tokenizer's chat template. By default, if it has one.
        shots: Worked examples before each fact. They are set aside from its relation, and never scored.
        system: Text that goes before everything else; in a chat, the system message.
        max_new_tokens: The most tokens of a reply. One that reaches it before any answer is counted as cut off.
        method: The probe, as for `probe`.
        train: Train the probes on this stratum alone, such as "common", and score all.
        untrained: Add a control with random weights. It doubles the capture and the probing.
        pairs: How many subject swaps to patch; 0 for none.
        overwrite: Replace a different run in `out`, or a different capture at `store`.
    """
    started = time.monotonic()
    facts = as_facts(facts)
    require_choice("method", method, METHODS)
    require_at_least("pairs", pairs, 0)
    asking = Asking(chat, shots, system, max_new_tokens)
    scored, examples = asking.set_aside(facts, seed)
    planned = make_trials(scored, wordings=wordings, options=options, seed=seed)
    if not facts.is_open:
        trial_splits(planned, stratum_mask(planned.frame, train, "train"))
    chosen = Settings(wordings, options, whole_statements, seed, max_answers, method, train, untrained, pairs)
    request: dict[str, Any] = {"command": "study", "facts": describe_facts(facts), "settings": asdict(chosen)}
    check_folder(out, request, overwrite=overwrite)
    if store is not None:
        require_writable(Path(store).expanduser())
    model = as_model(model)
    model.engine.require_texts(None)
    request |= {"model": model.describe()} | asking.request(model, examples)
    check_folder(out, request, overwrite=overwrite)

    found = measure(model, facts, chosen, asking, store, overwrite=overwrite)
    settings = run_settings(request, started) | {"store": str(found.store)}
    findings, folder = tuple(study_findings(found.tables)), None if out is None else Path(out).expanduser()
    return save_run(Run("study", found.tables, findings, found.notes, settings, folder))


def measure(
    model: Model,
    facts: FactSet,
    chosen: Settings,
    asking: Asking,
    store: PathLike | None = None,
    *,
    overwrite: bool = False,
) -> Measured:
    seed, method, max_answers = chosen.seed, chosen.method, chosen.max_answers
    scored, examples = asking.set_aside(facts, seed)
    prompt = asking.prompt(model, examples)
    asked = {name: getattr(chosen, name) for name in ("wordings", "options", "whole_statements", "seed")}
    asked |= asdict(asking) | ({"positions": "prompt_last"} if facts.is_open else {})
    with capture(model, facts, store, behavior=True, max_answers=max_answers, overwrite=overwrite, **asked) as states:
        trials, replies = states.trials, Replies.of(states)
        said = ladder.said_table(trials, replies, prompt.model_inputs(trials, range(len(trials.rows))))
        tables = {"replies": ladder.reply_table(trials, replies, seed), "strata": strata_table(scored)}
        notes = [exposure_sentence(describe_facts(facts), tables["strata"]), *example_notes(facts, scored)]
        notes += [*reply_notes(replies, asking.max_new_tokens), *model_notes(facts, states.meta["model"])]
        if facts.is_open:
            notes.append("These questions have no options, so there are no picks, probes, gaps, diagnoses or patches.")
            return Measured(_open_tables(trials, replies, said, seed) | tables, (*notes,), trials, None, states.path)
        trainable = stratum_mask(trials.frame, chosen.train, "train")
        control = capture(_untrained_twin(model, seed), facts, **asked) if chosen.untrained else None
        probes = Prober(states, "resid_post", states.positions, method, seed, control).facts(trainable)
        notify("Diagnosing, and climbing the ladder.")
        diagnosed, limits = diagnosis_tables(model, states, replies, probes, seed)
        evidence = ladder.gather(states, replies, probes, method, seed, trainable)
    if facts.questions:
        lettered = letter_credit(model, Prompter(prompt), posed(scored, seed))
        evidence = replace(evidence, letter=lettered[trials.rows["fact"]])
    ladders, sweep = list(ladder.ladders(trials, evidence, seed)), probes.sweep
    tables = ladder.tabulate(trials, ladders, seed) | diagnosed | tables
    tables |= {"probes": sweep.summary, "curves": sweep.to_frame(), "onsets": sweep.onsets}
    tables["contrasts"] = with_onsets(contrast_table(trials, ladders[0].credits, tables["ladder"], seed), sweep)
    tables["patching"], tables["pairs"] = _patch_sample(model, prompt, scored, chosen.pairs, seed)
    tables["per_fact"] = ladder.fact_table(trials, said, evidence, ladders)
    notes += [*sweep.notes, *_notes(trials, evidence, max_answers), *limits]
    return Measured(tables, (*notes,), trials, evidence, states.path)


def _open_tables(trials: Trials, replies: Replies, said: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    rung = ladder.open_ladder(replies)
    tables = ladder.tabulate(trials, [rung], seed)
    return tables | {"contrasts": contrast_table(trials, rung.credits, tables["ladder"], seed), "per_fact": said}


def _patch_sample(
    model: Model, prompt: Prompt, facts: FactSet, count: int, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    examples = fact_examples(model, prompt, facts, count, seed, swap=True, answered=False) if count else []
    if not examples:
        return pd.DataFrame(), pd.DataFrame()
    result = sweep(model, examples, Plan("resid_post", range(model.n_layers)), seed, by_role=True)
    return result.to_frame(), result.pairs


def _untrained_twin(model: Model, seed: int) -> Model:
    backend = model.engine.backend
    hf = random_weights(copy.deepcopy(model.hf.config), seed, backend.dtype)
    bos = bool(model.encoder.fact_lead)
    twin = load_model(hf.to(backend.device), tokenizer=model.tokenizer, backend=backend.name, bos=bos)
    twin.name = f"{model.name}-untrained"
    return twin


def _notes(trials: Trials, evidence: ladder.Evidence, max_answers: int) -> Iterator[str]:
    rows, testable = trials.rows, trials.testable
    total, strata = len(rows), trials.frame["stratum"]
    if count := int((rows["prompt"] == "").sum()):
        yield f"{count} of {total} rows put the object before the subject. They have no prompt, so no 'says' rung."
    if count := int((~rows["full_set"]).sum()):
        yield (
            f"{count} of {total} rows have more than {max_answers} possible answers, so they are left out of the "
            "full-set ladder and the surfacing gap. A larger --max-answers takes them in."
        )
    if count := int((testable & ~evidence.has_prior).sum()):
        yield f"{count} of {total} rows have an option that no training fold scored, so their picks stay uncorrected."
    if 0 < (count := int((strata == UNKNOWN).sum())) < total:
        yield f"{count} of {total} rows have no stratum: they have no count, or the same as all their peers."
    guess = credit(np.where(trials.is_option, evidence.scores["commonest"], np.nan))[testable].mean()
    if guess > (1 / rows["options"][testable]).mean() + 0.05:
        yield (
            f"Some objects are too common for the options to be balanced: always picking the commonest gets "
            f"{guess:.0%}. Compare rungs with spelling, which knows that too, rather than with chance."
        )

"""Why doesn't the model say what it knows? A diagnosis for each failed fact, tested by intervention."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.behavior.says import Replies
from lumos_mi.core.claims import beats
from lumos_mi.core.errors import InputError, require_at_least
from lumos_mi.core.files import PathLike
from lumos_mi.core.names import ALL, REPLY_TOKENS
from lumos_mi.core.stats import credit
from lumos_mi.diagnosis.classify import diagnose
from lumos_mi.diagnosis.evidence import gather_leads
from lumos_mi.facts.guessing import guesses
from lumos_mi.facts.load import FactSource, as_facts
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.probes.facts import answer_parts, trial_splits
from lumos_mi.probes.stores import FactProbes, Prober
from lumos_mi.prompts.examples import example_notes
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.report.explain import explain_findings
from lumos_mi.store.capture import capture
from lumos_mi.store.reader import Store
from lumos_mi.studies.asking import Asking
from lumos_mi.studies.notes import reply_notes
from lumos_mi.studies.run import Run, check_folder, describe_facts, run_settings, save_run
from lumos_mi.studies.trial import Split, in_test_wording, put_to_test


def explain(
    model: Any,
    facts: FactSource = "cities",
    out: PathLike | None = None,
    *,
    stratum: str | None = None,
    max_facts: int = 400,
    controls: int = 20,
    max_answers: int = 100,
    chat: bool | None = None,
    shots: int = 0,
    system: str | None = None,
    max_new_tokens: int = REPLY_TOKENS,
    seed: int = 0,
    overwrite: bool = False,
) -> Run:
    """Diagnose every fact that the model does not say, test the diagnoses, and offer a repair.

    Facts are diagnosed in their first wording and intervened on in their second. Both are captured to
    activations/, where a study's capture of the first is reused.

    Args:
        stratum: Whose diagnoses to test; by default the least exposed. "all" takes every stratum.
        max_facts: The most held-out facts of each stratum to intervene on.
        controls: Random controls for each intervention. Each gets the same search, so they take most of the time.
        max_answers: The largest answer set that is scored whole.
        chat, shots, system, max_new_tokens: How the model is asked, as for `study`. The repair is for that format.
    """
    started = time.monotonic()
    facts = as_facts(facts)
    require_at_least("controls", controls, 1)
    if facts.is_open:
        raise InputError(f"The questions in {facts.name} have no options, and a diagnosis needs wrong answers to test.")
    asking = Asking(chat, shots, system, max_new_tokens)
    scored, examples = asking.set_aside(facts, seed)
    planned = make_trials(scored, seed=seed)
    trial_splits(planned)
    split = Split.of(planned, stratum, max_facts, seed)
    chosen = {
        "stratum": split.stratum,
        "max_facts": max_facts,
        "controls": controls,
        "max_answers": max_answers,
        "seed": seed,
    }
    request: dict[str, Any] = {"command": "explain", "facts": describe_facts(facts), "settings": chosen}
    check_folder(out, request, overwrite=overwrite)
    model = as_model(model)
    model.engine.require_texts(None)
    request |= {"model": model.describe()} | asking.request(model, examples)
    check_folder(out, request, overwrite=overwrite)

    asked: dict[str, Any] = {"behavior": True, "max_answers": max_answers, "seed": seed} | asdict(asking)
    with capture(model, facts, **asked) as first:
        # The truth probe is needed only where no answer probe can stand at the last token.
        positions = first.positions if _needs_truth_probe(first) else ["subject_last", "prompt_last"]
        probes, replies = Prober(first, "resid_post", positions, seed=seed).facts(), Replies.of(first)
        tables, notes = diagnosis_tables(model, first, replies, probes, seed)
        notes += [*example_notes(facts, scored), *reply_notes(replies, max_new_tokens)]
        knowing = knowing_strata(first, probes, seed)
    with capture(model, in_test_wording(facts), positions="prompt_last", **asked) as second:
        tested, more = put_to_test(model, second, tables["per_diagnosis"], split, controls, seed, knowing)
    tables |= tested
    settings = run_settings(request, started) | {"stores": [str(first.path), str(second.path)]}
    findings = tuple(explain_findings(tables, split.stratum))
    return save_run(
        Run("explain", tables, findings, (*notes, *more), settings, None if out is None else Path(out).expanduser())
    )


def _needs_truth_probe(store: Store) -> bool:
    trials = store.trials
    return sum(len(part.rows) for part in answer_parts(trials, trial_splits(trials), None)) < trials.testable.sum()


def knowing_strata(store: Store, probes: FactProbes, seed: int) -> set[str]:
    """The strata in which the model's picks, or a probe, reliably beat chance, the commonest answer and spelling."""
    trials, summary = store.trials, probes.sweep.summary
    picks = np.where(
        trials.testable, credit(np.where(trials.is_option, store.array("outputs/logprobs"), np.nan)), np.nan
    )
    floors, strata = guesses(trials, trials.is_option, probes.spelling), trials.frame["stratum"].to_numpy()
    found = set(summary["stratum"][summary["beats_controls"] & (summary["relation"] == ALL)])
    for name in {ALL, *strata} - found:
        own = (strata == name) | (name == ALL)
        if beats(picks[own], floors[own], trials.rows["group"].to_numpy()[own], seed):
            found.add(name)
    return found


def diagnosis_tables(
    model: Model, store: Store, replies: Replies, probes: FactProbes, seed: int
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The diagnoses of a capture with behaviour, and notes on their limits."""
    trials, leads = store.trials, gather_leads(model, store, probes, replies.own_answer.tolist())
    tables = diagnose(trials, leads, replies, knowing_strata(store, probes, seed), seed)
    facts, notes = tables["per_diagnosis"], []
    facts["options"] = [trials.listed_options(row) for row in facts["row"]]
    facts["model_input"] = Prompt.recorded(model, store.meta).model_inputs(trials, facts["row"].tolist())
    if count := int(facts["subject_probe_lead"].isna().sum()):
        notes.append(
            f"{count} of {len(facts)} rows have no probe at the subject, so they cannot be diagnosed as not moved."
        )
    if count := int((~trials.rows["full_set"][facts["row"]]).sum()):
        notes.append(f"{count} of {len(facts)} rows are diagnosed against a sample of their answer set, not all of it.")
    return tables, notes

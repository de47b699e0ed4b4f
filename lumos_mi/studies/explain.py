"""Why doesn't the model say what it knows? A diagnosis for each failed fact, tested by intervention."""

import time
from pathlib import Path
from typing import Any

import pandas as pd

from lumos_mi.behavior.says import says
from lumos_mi.core.errors import require_at_least
from lumos_mi.core.files import PathLike
from lumos_mi.diagnosis.classify import diagnose
from lumos_mi.diagnosis.evidence import gather_leads
from lumos_mi.facts.load import FactSource, as_facts
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.probes.facts import answer_parts, trial_splits
from lumos_mi.probes.stores import FactProbes, Prober
from lumos_mi.report.explain import explain_findings
from lumos_mi.store.capture import capture
from lumos_mi.store.reader import Store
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
    """
    started = time.monotonic()
    facts = as_facts(facts)
    require_at_least("controls", controls, 1)
    planned = make_trials(facts, seed=seed)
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
    request["model"] = model.describe()
    check_folder(out, request, overwrite=overwrite)

    asked: dict[str, Any] = {"behavior": True, "max_answers": max_answers, "seed": seed}
    with capture(model, facts, **asked) as first:
        # The truth probe is needed only where no answer probe can stand at the last token.
        positions = first.positions if _needs_truth_probe(first) else ["subject_last", "prompt_last"]
        tables, notes = diagnosis_tables(model, first, Prober(first, "resid_post", positions, seed=seed).facts(), seed)
    with capture(model, in_test_wording(facts), positions="prompt_last", **asked) as second:
        tested, more = put_to_test(model, second, tables["per_diagnosis"], split, controls, seed)
    tables |= tested
    settings = run_settings(request, started) | {"stores": [str(first.path), str(second.path)]}
    findings = tuple(explain_findings(tables, split.stratum))
    return save_run(
        Run("explain", tables, findings, (*notes, *more), settings, None if out is None else Path(out).expanduser())
    )


def _needs_truth_probe(store: Store) -> bool:
    trials = store.trials
    return sum(len(part.rows) for part in answer_parts(trials, trial_splits(trials), None)) < trials.testable.sum()


def diagnosis_tables(
    model: Model, store: Store, probes: FactProbes, seed: int
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The diagnoses of a capture with behaviour, and notes on their limits."""
    trials, said = store.trials, store.array("outputs/said").tolist()
    leads = gather_leads(model, trials, store.array("outputs/logprobs"), probes)
    tables = diagnose(trials, leads, says(trials, said), said, seed)
    facts, notes = tables["per_diagnosis"], []
    if count := int(facts["subject_probe_lead"].isna().sum()):
        notes.append(
            f"{count} of {len(facts)} rows have no probe at the subject, so they cannot be diagnosed as not moved."
        )
    if count := int((~trials.rows["full_set"][facts["row"]]).sum()):
        notes.append(f"{count} of {len(facts)} rows are diagnosed against a sample of their answer set, not all of it.")
    return tables, notes

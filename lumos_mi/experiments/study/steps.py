"""The main job: from facts to a layer-sweep report."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.behavior.answers import letter_hits
from lumos_mi.behavior.prompts import Prompter, favourite_place_hits, posed
from lumos_mi.behavior.replies import Replies
from lumos_mi.core.errors import InputError
from lumos_mi.core.files import PathLike
from lumos_mi.core.names import UNKNOWN
from lumos_mi.core.progress import notify
from lumos_mi.core.settings import takes
from lumos_mi.core.stats import top_hits
from lumos_mi.experiments.explain.diagnosing import diagnosis_tables
from lumos_mi.experiments.study import ladder
from lumos_mi.experiments.study.contrasts import contrast_table, with_onsets
from lumos_mi.experiments.study.errors import error_tables
from lumos_mi.experiments.study.settings import StudySettings
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.readers.sources import FactSource
from lumos_mi.facts.strata import strata_table
from lumos_mi.facts.trials import Trials
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.loading.untrained import untrained_twin
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import fact_examples
from lumos_mi.patching.pair_run import PatchGrid
from lumos_mi.patching.patch import patch_examples
from lumos_mi.probes.fact_tasks import trial_splits
from lumos_mi.probes.stores import Prober, stratum_mask
from lumos_mi.prompts.prompt import Prompt, example_notes
from lumos_mi.runs.notes import model_notes, reply_notes
from lumos_mi.runs.run import Run, describe_facts
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.work import Analysis, start
from lumos_mi.store.capture import Planned, capture, capture_trials
from lumos_mi.store.reader import Store
from lumos_mi.store.settings import CaptureSettings, Scoring
from lumos_mi.store.writer import require_writable

_MOST_SAMPLED = 5_000_000


class Measured(NamedTuple):
    analysis: Analysis
    evidence: ladder.Evidence | None


@takes(StudySettings)
def study(model: Any, facts: FactSource = "cities", out: PathLike | None = None, *, settings: StudySettings) -> Run:
    """Capture, probe, climb the gap ladder, patch a sample, and write the report.

    Args:
        model: A model, or anything that `load_model` takes.
        facts: Anything that `load_facts` takes. Questions without options are only asked and graded.
        out: The run folder. Without one, the results are only returned.
    """
    facts = as_facts(facts)
    planned = plan(facts, settings)
    request = {"command": "study", "facts": describe_facts(facts), "settings": settings.saved()}
    with start(out, request, settings, [facts, settings.store]) as work:
        if settings.store is not None:
            require_writable(Path(settings.store).expanduser())
        model = as_model(model)
        model.require_shared_edits()
        work.use(model, format=planned.prompt(model, settings).record())
        return work.finish(lambda: measure(model, facts, planned, settings).analysis)


def _capturing(facts: FactSet, settings: StudySettings) -> CaptureSettings:
    positions: Any = "prompt_last" if facts.is_open else None
    return CaptureSettings(**settings.shared_with(Scoring), behavior=True, positions=positions)


def plan(facts: FactSet, settings: StudySettings) -> Planned:
    """The trials, checked so that a set that cannot be probed is refused before a model loads."""
    planned = Planned.of(facts, _capturing(facts, settings))
    if (replies := settings.samples * len(planned.trials.rows)) > _MOST_SAMPLED:
        raise InputError(
            f"A study may sample {_MOST_SAMPLED:,} replies, and this would sample {replies:,}. Give fewer samples or "
            "fewer facts."
        )
    if not facts.is_open:
        trial_splits(planned.trials, stratum_mask(planned.trials.frame, settings.train, "train"))
    return planned


def measure(model: Model, facts: FactSet, planned: Planned, settings: StudySettings) -> Measured:
    """Ask and grade; probe every layer; diagnose what is not said; climb the ladder; and patch."""
    trials, seed, method, capturing = planned.trials, settings.seed, settings.method, _capturing(facts, settings)
    prompt, scored = planned.prompt(model, settings), trials.facts
    # This comes first, since there may be no room for it.
    control = _untrained_states(model, facts, settings) if settings.untrained and not facts.is_open else None
    with capture_trials(model, planned, settings.store, capturing) as states:
        replies, more = Replies.of(states), {"store": str(states.path)}
        said = ladder.said_table(trials, replies, prompt.model_inputs(trials, range(len(trials.rows))))
        tables = {"replies": ladder.reply_table(trials, replies, seed), "strata": strata_table(scored)}
        tables |= error_tables(model, prompt, states, replies, settings)
        notes = [exposure_sentence(describe_facts(facts), tables["strata"]), *example_notes(facts, scored)]
        notes += [*reply_notes(replies, settings.max_new_tokens), *model_notes(facts, states.meta["model"])]
        if facts.is_open:
            notes.append("These questions have no options, so there are no picks, probes, gaps, diagnoses or patches.")
            return Measured(Analysis(_open_tables(trials, replies, said, seed) | tables, notes, more), None)

        trainable = stratum_mask(trials.frame, settings.train, "train")
        probes = Prober(states, "resid_post", states.positions, method, seed, control).facts(trainable)

        notify("Diagnosing, and climbing the ladder.")
        diagnosed, limits = diagnosis_tables(model, states, replies, probes, seed)
        evidence = ladder.gather(states, replies, probes, method, seed, trainable)
    if facts.questions:
        questions, asked = posed(scored, seed), trials.rows["fact"]
        lettered = letter_hits(model, Prompter(prompt), questions)
        favourite = favourite_place_hits(questions, trials.rows.groupby("fact")["fold"].first().to_numpy())
        evidence = replace(evidence, letter=lettered[asked], favourite_letter=favourite[asked])
    ladders, sweep = list(ladder.ladders(trials, evidence, seed)), probes.sweep
    tables = ladder.tabulate(trials, ladders, seed) | diagnosed | tables
    tables |= {"probes": sweep.summary, "curves": sweep.to_frame(), "onsets": sweep.onsets}
    tables["contrasts"] = with_onsets(contrast_table(trials, ladders[0].hits, tables["ladder"], seed), sweep)

    tables |= _patch_sample(model, prompt, scored, settings.pairs, seed)
    tables["per_fact"] = ladder.fact_table(trials, said, evidence, ladders)
    notes += [*sweep.notes, *_notes(trials, evidence, settings.max_answers), *limits]
    return Measured(Analysis(tables, notes, more), evidence)


def _untrained_states(model: Model, facts: FactSet, settings: StudySettings) -> Store:
    """The control needs only the options' states, and no replies."""
    return capture(untrained_twin(model, settings.seed), facts, **settings.shared_with(Scoring))


def _open_tables(trials: Trials, replies: Replies, said: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    rung = ladder.open_ladder(replies)
    tables = ladder.tabulate(trials, [rung], seed)
    return tables | {"contrasts": contrast_table(trials, rung.hits, tables["ladder"], seed), "per_fact": said}


def _patch_sample(model: Model, prompt: Prompt, facts: FactSet, count: int, seed: int) -> dict[str, pd.DataFrame]:
    examples = fact_examples(model, prompt, facts, count, seed, swap=True, answered=False) if count else []
    if not examples:
        return {"patching": pd.DataFrame(), "pairs": pd.DataFrame()}
    result = patch_examples(model, examples, PatchGrid("resid_post", range(model.n_layers)), seed, by_role=True)
    return {"patching": result.to_frame(), "pairs": result.pairs, "per_pair": result.to_frame(per_example=True)}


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
    guess = top_hits(np.where(trials.is_option, evidence.scores["commonest"], np.nan))[testable].mean()
    if guess > (1 / rows["options"][testable]).mean() + 0.05:
        yield (
            f"Some objects are too common for the options to be balanced: always picking the commonest gets "
            f"{guess:.0%}. Compare rungs with spelling, which knows that too, rather than with chance."
        )

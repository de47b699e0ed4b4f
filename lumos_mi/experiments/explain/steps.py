"""Why doesn't the model say what it knows? A diagnosis for each failed fact, tested by intervention."""

from typing import Any

from lumos_mi.behavior.replies import Replies
from lumos_mi.core.errors import InputError
from lumos_mi.core.files import PathLike
from lumos_mi.core.settings import takes
from lumos_mi.experiments.explain.diagnosing import diagnosis_tables, knowing_strata
from lumos_mi.experiments.explain.route.steps import follow_route
from lumos_mi.experiments.explain.settings import ExplainSettings
from lumos_mi.experiments.explain.testing import Split, in_test_wording, put_to_test
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.readers.sources import FactSource
from lumos_mi.models.loading.load import as_model
from lumos_mi.probes.fact_tasks import answer_parts, trial_splits
from lumos_mi.probes.stores import Prober
from lumos_mi.prompts.prompt import example_notes
from lumos_mi.runs.notes import reply_notes
from lumos_mi.runs.run import Run, describe_facts
from lumos_mi.runs.work import Analysis, start
from lumos_mi.store.capture import Planned, capture, capture_trials
from lumos_mi.store.reader import Store
from lumos_mi.store.settings import Answering, CaptureSettings


@takes(ExplainSettings)
def explain(model: Any, facts: FactSource = "cities", out: PathLike | None = None, *, settings: ExplainSettings) -> Run:
    """Diagnose every fact that the model does not say, follow the answer's route, test the diagnoses, and repair.

    Facts are diagnosed in their first wording and intervened on in their second. Both are captured to
    activations/, where a study's capture of the first is reused. The repair is for the prompt format that was used.

    Args:
        model: A model, or anything that `load_model` takes.
        facts: Anything that `load_facts` takes, but for questions without options.
        out: The run folder. Without one, the results are only returned.
    """
    if (facts := as_facts(facts)).is_open:
        raise InputError(f"The questions in {facts.name} have no options, and a diagnosis needs wrong answers to test.")
    capturing, seed = CaptureSettings(**settings.shared_with(Answering), behavior=True), settings.seed
    planned = Planned.of(facts, capturing)
    trial_splits(planned.trials)
    split = Split.of(planned.trials, settings.stratum, max(settings.max_facts, 1), seed)

    def analyse() -> Analysis:
        with capture_trials(model, planned, None, capturing) as first:
            # The truth probe is needed only where no answer probe can stand at the last token.
            positions = first.positions if _needs_truth_probe(first) else ["subject_last", "prompt_last"]
            probes, replies = Prober(first, "resid_post", positions, seed=seed).facts(), Replies.of(first)
            tables, notes = diagnosis_tables(model, first, replies, probes, seed)
            notes += [*example_notes(facts, planned.trials.facts), *reply_notes(replies, settings.max_new_tokens)]
            knowing, stores = knowing_strata(first, probes, seed), [str(first.path)]
            if settings.route_facts:
                followed, more = follow_route(model, first, replies, probes, settings)
                tables, notes = tables | followed, [*notes, *more]
        if not settings.max_facts:
            return Analysis(tables, notes, {"stores": stores})
        with capture(model, in_test_wording(facts), **vars(capturing) | {"positions": "prompt_last"}) as second:
            tested, more = put_to_test(model, second, tables["per_diagnosis"], split, settings.controls, seed, knowing)
        return Analysis(tables | tested, [*notes, *more], {"stores": [*stores, str(second.path)]})

    saved = settings.saved() | {"stratum": split.stratum}
    request = {"command": "explain", "facts": describe_facts(facts), "settings": saved}
    with start(out, request, settings, [facts]) as work:
        model = as_model(model)
        if model.encoder_layers:
            raise InputError(f"{model.name} is an encoder-decoder, and the diagnoses need a decoder-only model.")
        model.require_shared_edits()
        work.use(model, format=planned.prompt(model, settings).record())
        return work.finish(analyse)


def _needs_truth_probe(store: Store) -> bool:
    trials = store.trials
    return sum(len(part.rows) for part in answer_parts(trials, trial_splits(trials), None)) < trials.testable.sum()

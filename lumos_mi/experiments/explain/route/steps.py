"""Follow the route: find the heads, find the step that fails, and erase."""

from itertools import islice

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.behavior.replies import Replies
from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.names import ALL
from lumos_mi.experiments.explain.asked import FactRunner, Items
from lumos_mi.experiments.explain.route.erasing import best_read_layer, erasure_table
from lumos_mi.experiments.explain.route.failures import step_tables, transplants
from lumos_mi.experiments.explain.route.heads import find_carriers
from lumos_mi.experiments.explain.settings import ExplainSettings
from lumos_mi.facts.trials import Trials
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import fact_pairs
from lumos_mi.patching.pairs import Pair
from lumos_mi.probes.fact_tasks import answer_parts, trial_splits
from lumos_mi.probes.stores import FactProbes
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.runs.tables import end_strata
from lumos_mi.store.reader import Store

# Of the five folds, these choose the heads. The others test them.
_FITTING_FOLDS = (0, 1)


def follow_route(
    model: Model, store: Store, replies: Replies, probes: FactProbes, settings: ExplainSettings
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Tables and notes, for the facts in their first wording."""
    trials, says, seed, most = store.trials, replies.says, settings.seed, settings.route_facts
    runner = FactRunner(model, Prompt.recorded(model, store.meta), trials, limit=settings.max_new_tokens)
    strata, is_fitting = (
        end_strata(trials.frame["stratum"].tolist()),
        trials.rows["fold"].isin(_FITTING_FOLDS).to_numpy(),
    )
    members = {name: (trials.frame["stratum"].to_numpy() == name) | (name == ALL) for name in strata}
    tables, notes = step_tables(trials, probes, says, seed), []
    places: list[tuple[str, int]] = []
    try:
        fitting, held_out = (
            {name: _pairs(runner, side, rows, (most + 1) // 2, seed) for name, rows in members.items()}
            for side in (is_fitting, ~is_fitting)
        )
        carriers = find_carriers(model, fitting, held_out, settings.controls, seed)
        tables |= carriers.tables
        failed, donors = _with_donors(trials, members[strata[0]] & ~is_fitting, members[strata[-1]], says, most, seed)
        if len(failed):
            tables["transplants"] = transplants(runner, carriers.heads, failed, donors, seed).assign(stratum=strata[0])
        # The probe's own layer may come after the heads have read the subject.
        first = int(carriers.heads.any(1).argmax())
        places += [("subject_last", first - 1)] if first else []
    except (ModelError, InputError) as error:
        notes.append(f"The heads that carry the answer were not looked for. {error}")
    try:
        if not (parts := answer_parts(trials, trial_splits(trials), None)):
            raise InputError("No relation has an answer probe.")
        largest, sizes = max(parts, key=lambda part: len(part.rows)), (most, settings.controls)
        places += [(place, best_read_layer(store, largest, place)) for place in ("subject_last", "prompt_last")]
        tables["erasure"] = erasure_table(runner, store, largest, sorted(set(places), key=_order), says, sizes, seed)
    except InputError as error:
        notes.append(f"Nothing was erased. {error}")
    return tables, notes


def _order(place: tuple[str, int]) -> tuple[bool, int]:
    return place[0] != "subject_last", place[1]


def _pairs(runner: FactRunner, side: np.ndarray, stratum: np.ndarray, count: int, seed: int) -> list[Pair]:
    """Facts of one stratum, each with a partner from that stratum and from the same side of the split."""
    facts = runner.trials.facts
    chosen = {id(facts[index]) for index in runner.trials.rows["fact"][side & stratum]}
    found = fact_pairs(runner.model, runner.prompt, facts.filter(lambda f: id(f) in chosen), seed) if chosen else ()
    if not (pairs := [own.pair for own in islice(found, count)]):
        raise InputError("A stratum has too few facts to pair.")
    return pairs


def _with_donors(
    trials: Trials, wanted: np.ndarray, giving: np.ndarray, says: Float[np.ndarray, "row"], most: int, seed: int
) -> tuple[Items, Items]:
    """Facts that are not said, and for each a fact that is, with the same relation, answer and wording."""
    frame, keys = trials.frame.rename_axis("row").reset_index(), ["relation", "object", "template"]
    both = frame[wanted & (says == 0)].merge(frame[giving & (says == 1)], on=keys)
    both = both.sample(frac=1, random_state=seed).drop_duplicates("row_x")[:most]
    return both["row_x"].to_numpy(), both["row_y"].to_numpy()

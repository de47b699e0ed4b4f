"""The answer's route: the heads that carry it, the step at which it fails, and what erasing it does."""

from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.behavior.replies import Replies
from lumos_mi.causal.runner import FactRunner, Items
from lumos_mi.core.claims import Claims
from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.folds import split_subjects
from lumos_mi.core.names import ALL, by_stratum
from lumos_mi.core.stats import rate_columns, share_table
from lumos_mi.experiments.explain.erasure import best_read_layer, erasure_table
from lumos_mi.experiments.explain.heads import Heads, SubjectTerms, find_carriers, setting
from lumos_mi.experiments.explain.settings import ExplainSettings
from lumos_mi.facts.trials import Trials
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import fact_pairs
from lumos_mi.patching.pairs import Pair
from lumos_mi.probes.fact_tasks import answer_parts, trial_splits
from lumos_mi.probes.stores import FactProbes
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.runs.words import end_strata
from lumos_mi.store.reader import Store

STEPS = ("subject_state", "transport", "read_out")
# Of the five folds, these choose the heads. The others test them.
_FITTING_FOLDS = 2


def step_tables(
    trials: Trials, probes: FactProbes, says: Float[np.ndarray, "row"], seed: int
) -> dict[str, pd.DataFrame]:
    """`steps`, with the share of facts that pass each step; and `failed_steps`, with where the unsaid ones stop.

    Both go by the held-out answer probes, which choose among all of a relation's answers.
    """
    if not {"subject_last", "prompt_last"} <= probes.trajectories.keys():
        return {}
    subject, last = (probes.trajectories[place].nested[:, 0] for place in ("subject_last", "prompt_last"))
    usable = ~np.isnan(subject + last + says)
    frame, groups = trials.frame[usable], trials.rows["group"].to_numpy()[usable]
    at_subject, at_last, said = subject[usable] > 0, last[usable] > 0, says[usable] > 0
    passed = {"at_subject": at_subject, "at_last": at_last, "said": said}
    passed |= {"moved": np.where(at_subject, at_last, np.nan), "read_out": np.where(at_last, said, np.nan)}
    table = [
        {"stratum": name, "n": chosen.sum()}
        | rate_columns({k: v[chosen] for k, v in passed.items()}, groups[chosen], seed)
        for name, chosen in by_stratum(frame["stratum"].to_numpy()).items()
    ]
    failed = frame.assign(step=np.select([at_last, at_subject], STEPS[:0:-1], STEPS[0]))[~said]
    return {"steps": pd.DataFrame(table), "failed_steps": share_table(failed, "step", STEPS, groups[~said], seed)}


def transplants(runner: FactRunner, heads: Heads, failed: Items, donors: Items, claims: Claims) -> pd.DataFrame:
    """Give the carrying heads of unsaid facts one thing at a time from a said fact with the same answer.

    The donor's values stand for a better state at the subject, and hold the answer. Its attention stands for better
    transport of the fact's own state.
    """
    model, count = runner.model, len(failed)
    prompts = [runner.row(item).prompt for item in (*failed, *donors)]
    reads = SubjectTerms.reads(dict(enumerate(prompts)), model.n_layers)
    terms = SubjectTerms.of(prompts, model.baseline(prompts, reads).states, model.n_heads)
    own, donor, which = terms[:count], terms[count:], np.full(len(runner.trials.rows), -1)
    which[failed] = np.arange(count)
    given = {"values": own.taking(own, donor), "attention": own.taking(donor, own), "both": own.taking(donor, donor)}
    said = runner.says(failed, [setting(heads, outputs, which) for outputs in given.values()])
    groups, table = runner.trials.rows["group"].to_numpy()[failed], []
    attention = {name: float(some.attention[:, heads].mean()) for name, some in (("own", own), ("donor", donor))}
    for name, hits in zip(given, said, strict=True):
        row: dict[str, Any] = {"given": name, "n": count} | rate_columns({"said": hits}, groups, claims.seed)
        claims.at(given=name).beats("transplant_helps", hits, {"no edit": 0}, groups)
        table.append(row | {f"{whose}_attention": share for whose, share in attention.items()})
    return pd.DataFrame(table)


def follow_route(
    model: Model, store: Store, replies: Replies, probes: FactProbes, settings: ExplainSettings, claims: Claims
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Tables and notes, for the facts in their first wording."""
    trials, says, seed, most = store.trials, replies.says, settings.seed, settings.route_facts
    runner = FactRunner(model, Prompt.recorded(model, store.meta), trials, limit=settings.max_new_tokens)
    strata = end_strata(trials.frame["stratum"])
    is_fitting = split_subjects(trials.rows["group"].to_numpy(), trials.rows["fold"].to_numpy(), _FITTING_FOLDS)
    members = {name: (trials.frame["stratum"].to_numpy() == name) | (name == ALL) for name in strata}
    tables, notes = step_tables(trials, probes, says, seed), []
    places: list[tuple[str, int]] = []
    try:
        fitting, held_out = (
            {name: _pairs(runner, side, rows, (most + 1) // 2, seed) for name, rows in members.items()}
            for side in (is_fitting, ~is_fitting)
        )
        carriers = find_carriers(model, fitting, held_out, settings.controls, claims)
        tables |= carriers.tables
        failed, donors = _with_donors(trials, members[strata[0]] & ~is_fitting, members[strata[-1]], says, most, seed)
        if len(failed):
            given = transplants(runner, carriers.heads, failed, donors, claims.at(stratum=strata[0]))
            tables["transplants"] = given.assign(stratum=strata[0])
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
        tables["erasure"] = erasure_table(runner, store, largest, sorted(set(places), key=_order), says, sizes, claims)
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

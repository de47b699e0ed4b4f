"""From a capture and its probes to a diagnosis of each fact that is not said."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from lumos_mi.behavior.replies import Replies
from lumos_mi.core.claims import Claims, subjects_in
from lumos_mi.core.names import ALL, CUT_OFF, DIAGNOSES, EXPRESSED, by_stratum, ordered_strata
from lumos_mi.core.stats import means, rates, share_table, top_hits
from lumos_mi.diagnosis.evidence import Margins, beyond_other_subjects, gather_margins, joint_thresholds
from lumos_mi.facts.mentions import name_key
from lumos_mi.facts.trials import Trials, guesses
from lumos_mi.models.model import Model
from lumos_mi.probes.stores import FactProbes
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.store.reader import Store

Evidence = dict[str, Float[np.ndarray, "row option"]]


def middle_layers(count: int) -> slice:
    """The lens is unreadable in the first quarter, and the last layer is the output itself."""
    return slice(count // 4, max(count - 1, count // 4 + 1))


def _evidence(trials: Trials, margins: Margins, own_answers: np.ndarray) -> Evidence:
    """Each option's margin on each test, where the model's own wrong answer is a rival.

    That answer is then no longer an option. The true answer of an unsaid fact is never the one that was said, so the
    wrong options that stand in for it must not be either.
    """
    count, named = trials.n_options, (own_answers != "")[:, None]
    keys = np.array([*map(name_key, trials.names), None], dtype=object)[trials.candidates]
    was_said = keys == np.array([name_key(answer) for answer in own_answers], dtype=object)[:, None]
    was_said[:, 0] = False
    lens = beyond_other_subjects(trials, margins.lens[:, middle_layers(margins.lens.shape[1])])
    evidence = {
        "output": np.where(named, np.fmin(np.minimum(margins.output, 0), margins.lens[:, -1, :count]), margins.output),
        # An answer from outside the set has no prior, so nothing can be shown to lead it once priors are removed.
        "corrected": np.where(
            named & ~was_said.any(1, keepdims=True), np.minimum(margins.corrected, 0), margins.corrected
        ),
        "lens": np.fmax.reduce(lens, axis=1),
        "subject_probe": margins.subject.nested,
        "last_probe": margins.last.nested,
    }
    offered = (trials.is_option & ~was_said)[:, :count]
    return {name: np.where(offered, margin, np.nan) for name, margin in evidence.items()}


def diagnose(trials: Trials, margins: Margins, replies: Replies, claims: Claims) -> dict[str, pd.DataFrame]:
    """The tables `per_diagnosis` (a row for each fact that has a prompt), `trajectories`, `diagnoses`, `evidence` and
    `detected`.
    """
    layers, evidence = margins.lens.shape[1], _evidence(trials, margins, replies.own_answer)
    rows, failed = np.flatnonzero((replies.outcome != "") & trials.testable), (replies.says == 0) & trials.testable
    # A probe that does no better than spelling shows nothing about the model.
    is_sound = {"subject_probe": margins.subject.is_sound, "last_probe": margins.last.is_sound}
    used = {name: margin for name, margin in evidence.items() if is_sound.get(name, True)}
    bars = joint_thresholds(used, trials.rows["fold"].to_numpy(), failed)
    bars = {name: bars.get(name, np.full(len(failed), np.nan)) for name in evidence}
    passes = {name: margin > bars[name][:, None] for name, margin in evidence.items()}
    found = {name: passed[:, 0] for name, passed in passes.items()}
    is_behind = margins.output[:, 0] <= 0
    # A model may reach a wrong answer by way of other words, while the right one still leads it at the output.
    is_behind_own = (replies.own_answer != "") & (margins.lens[:, -1, 0] <= 0)
    is_overtaken = found["lens"] & (is_behind | is_behind_own)
    fits = [
        found["output"],
        found["corrected"] & is_behind,
        is_overtaken,
        found["subject_probe"] & ~found["last_probe"] & ~(margins.last.nested[:, 0] > 0),
        ~np.any(list(found.values()), axis=0) & is_behind,
    ]
    diagnosis = np.select(
        [replies.says == 1, replies.outcome == CUT_OFF, *fits], [EXPRESSED, CUT_OFF, *DIAGNOSES[:-1]], DIAGNOSES[-1]
    )

    # Where the lens has the answer ahead, it is lost after the last layer that still does.
    last_ahead = np.where(margins.lens[:, :, 0] > 0, np.arange(layers), -1).max(1)
    lost = np.where(failed & is_overtaken, np.minimum(last_ahead + 1, layers - 1), np.nan)
    table = trials.frame[["subject", "relation", "object", "stratum", "fold", "template", "prompt"]].assign(
        said=replies.said,
        outcome=replies.outcome,
        own_answer=replies.own_answer,
        diagnosis=diagnosis,
        lost_at=np.select(
            [diagnosis == "crowded_out", ~np.isnan(lost), diagnosis == "not_moved", diagnosis == "outvoted"],
            ["the output", [f"layer {layer:.0f}" for layer in lost], "the move from the subject", "the prior"],
            "",
        ),
        lost_layer=lost,
        **{f"{name}_lead": margin[:, 0] for name, margin in evidence.items()},
        **{f"{name}_threshold": bar for name, bar in bars.items()},
        subject_probe_reads="" if margins.subject.reading is None else margins.subject.reading,
        last_probe_reads="" if margins.last.reading is None else margins.last.reading,
    )
    paths = {"lens": margins.lens, "subject_probe": margins.subject.by_layer, "last_probe": margins.last.by_layer}
    trajectories = pd.DataFrame(
        {"row": rows.repeat(layers), "layer": np.tile(np.arange(layers), len(rows))}
        | {name: path[rows, :, 0].ravel().astype(float).round(5) for name, path in paths.items()}
        | {"lens_rank": 1 + (margins.lens[rows] > margins.lens[rows, :, :1]).sum(2).ravel()}
    )
    groups, seed = trials.rows["group"].to_numpy(), claims.seed
    results = {name: np.where(np.isnan(evidence[name]), np.nan, passed) for name, passed in passes.items()}
    results["any"] = np.fmax.reduce(list(results.values()), axis=0)
    return {
        "per_diagnosis": table.iloc[rows].rename_axis("row").reset_index(),
        "trajectories": trajectories,
        "diagnoses": share_table(table[failed], "diagnosis", DIAGNOSES, groups[failed], seed),
        "evidence": _pass_rates(results, failed, groups, seed),
        "detected": _detected(table[failed], results["any"], groups, claims),
    }


def _true_and_wrong(passed: Float[np.ndarray, "row option"]) -> Float[np.ndarray, "row 2"]:
    return np.c_[passed[:, 0], pd.DataFrame(passed[:, 1:]).mean(axis=1)]


def _pass_rates(
    results: Evidence, failed: Bool[np.ndarray, "row"], groups: Int[np.ndarray, "row"], seed: int
) -> pd.DataFrame:
    """How often the true answer, and a wrong option, pass each test on unexpressed facts that it was not set on."""
    table = []
    for name, passed in results.items() if failed.any() else ():
        true, false = rates(_true_and_wrong(passed[failed]), groups[failed], seed)
        table.append({"evidence": name, "n": true.n} | true.columns("true") | false.columns("wrong"))
    return pd.DataFrame(table)


def _detected(
    failed: pd.DataFrame, passed: Float[np.ndarray, "row option"], groups: Int[np.ndarray, "row"], claims: Claims
) -> pd.DataFrame:
    """By stratum: what the model wrote instead, and how often the tests pass the true answer and a wrong option.

    No excess is claimed. An unsaid answer is often the output's runner-up, and so passes any noisy test more often than
    a random wrong option does, even in a model that holds nothing beyond its output.
    """
    table = []
    for stratum, chosen in by_stratum(failed["stratum"]).items():
        rows = failed[chosen]
        both, clusters = _true_and_wrong(passed[rows.index]), groups[rows.index]
        true, wrong = rates(both, clusters, claims.seed)
        (excess,) = means(both[:, :1] - both[:, 1:], clusters, claims.seed, bounds=(-1, 1))
        named, declined = (rows["own_answer"] != "").sum(), (rows["outcome"] == "abstained").sum()
        counts = {"wrong_answer": named, "abstained": declined, "no_answer": len(rows) - named - declined}
        found = true.columns("true") | wrong.columns("wrong") | excess.columns("excess")
        needs, count = {"a wrong option that is matched on its rank": False}, subjects_in(both[:, 0], clusters)
        claimed = claims.at(stratum=stratum).test("found_inside", excess, n=count, needs=needs)
        table.append({"stratum": stratum, "n": len(rows)} | counts | found | {"claimed": claimed})
    return pd.DataFrame(table)


def knowing_strata(store: Store, probes: FactProbes, claims: Claims) -> set[str]:
    """The strata in which the model's picks, or a probe, reliably beat chance, the commonest answer and spelling."""
    trials, summary = store.trials, probes.sweep.summary
    offered = trials.is_option & trials.testable[:, None]
    picks = top_hits(np.where(offered, store.array("outputs/logprobs"), np.nan))
    floors, strata = guesses(trials, trials.is_option, probes.spelling), trials.frame["stratum"].to_numpy()
    found = set(summary["stratum"][summary["beats_controls"] & (summary["relation"] == ALL)])
    groups = trials.rows["group"].to_numpy()
    for name in ordered_strata([*strata, ALL]):
        own = (strata == name) | (name == ALL)
        if claims.at(stratum=name).beats("picks_beats_guessing", picks[own], floors[own], groups[own]):
            found.add(name)
    return found


def diagnosis_tables(
    model: Model, store: Store, replies: Replies, probes: FactProbes, claims: Claims
) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """The diagnoses of a capture with behaviour, and notes on their limits."""
    trials, margins = store.trials, gather_margins(model, store, probes, replies.own_answer.tolist())
    tables = diagnose(trials, margins, replies, claims)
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

"""The gap ladder: every way of getting the answer out, on the same facts and options."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from lumos_mi.behavior.priors import corrected
from lumos_mi.behavior.replies import Replies
from lumos_mi.core.claims import beats, has_enough, is_above
from lumos_mi.core.names import ALL, OUTCOMES, by_stratum
from lumos_mi.core.stats import Estimate, exact, means, rates, share_table, top_hits
from lumos_mi.experiments.study.matched import matched_options
from lumos_mi.facts.trials import Trials, commonest_said, commonest_scores
from lumos_mi.probes.controls import answer_from_outputs, truth_from_outputs
from lumos_mi.probes.fact_tasks import relation_rows, trial_splits
from lumos_mi.probes.stores import FactProbes
from lumos_mi.store.reader import Store

RUNGS = ("chance", "spelling", "says", "picks", "picks_corrected", "probe")
# Only questions have this rung, and they have only their own options.
LETTER = "letter"
READOUTS = ("answer_probe", "truth_probe", "answer_probe_on_outputs", "truth_probe_on_outputs")
_FROM_OUTPUTS = ["picks", "picks_corrected", "spelling", "answer_probe_on_outputs", "truth_probe_on_outputs"]

Scores = Float[np.ndarray, "row candidate"]


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each method's held-out score for each candidate, and what the model said.

    `letter` is a question's hit when it is answered by letter.
    """

    scores: dict[str, Scores]
    replies: Replies
    by_answer_probe: Bool[np.ndarray, "row"]
    has_prior: Bool[np.ndarray, "row"]
    letter: Float[np.ndarray, "row"] | None = None
    favourite_letter: Float[np.ndarray, "row"] | None = None

    def among(self, offered: Bool[np.ndarray, "row candidate"]) -> pd.DataFrame:
        """Each row's hit on every rung, given these options. NaN where a method cannot score them all."""
        count = offered.sum(1)
        columns = {"chance": 1 / np.maximum(count, 1), "says": self.replies.says, LETTER: np.full(len(count), np.nan)}
        columns["answered_otherwise"] = self.replies.own_answer != ""
        if self.letter is not None:
            columns |= {LETTER: self.letter, "favourite_letter": self.favourite_letter}
        for name, scores in self.scores.items():
            complete = ~(np.isnan(scores) & offered).any(1)
            columns[name] = np.where(complete, top_hits(np.where(offered, scores, np.nan)), np.nan)
        return pd.DataFrame(columns)[count > 1]


def gather(
    store: Store, replies: Replies, probes: FactProbes, method: str, seed: int, train: Bool[np.ndarray, "row"] | None
) -> Evidence:
    trials, logprobs = store.trials, store.array("outputs/logprobs")
    splits = trial_splits(trials, train)
    adjusted, has_prior = corrected(trials, logprobs)
    by_answer = np.zeros(len(logprobs), dtype=bool)
    for rows in relation_rows(trials).values():
        # By relation: a choice made row by row would depend on the row's own answer.
        by_answer[rows] = not (np.isnan(probes.answer[rows]) & trials.is_option[rows]).any()
    scores = {
        "commonest": commonest_scores(trials),
        "spelling": probes.spelling,
        "picks": logprobs,
        "picks_corrected": adjusted,
        "probe": np.where(by_answer[:, None], probes.answer, probes.truth),
        "answer_probe": np.where(by_answer[:, None], probes.answer, np.nan),
        "truth_probe": probes.truth,
        "answer_probe_on_outputs": np.where(
            by_answer[:, None], answer_from_outputs(trials, splits, logprobs, method, seed), np.nan
        ),
        "truth_probe_on_outputs": truth_from_outputs(
            trials, splits, [logprobs, adjusted, probes.spelling], method, seed
        ),
    }
    return Evidence(scores, replies, by_answer, has_prior)


@dataclass(frozen=True, eq=False)
class Ladder:
    """The hits of some rows under one set of options."""

    option_set: str
    options: int
    subset: str
    hits: pd.DataFrame


def open_ladder(replies: Replies) -> Ladder:
    """Questions without options have one rung."""
    return Ladder("sampled", 0, ALL, pd.DataFrame({"says": replies.says}))


def ladders(trials: Trials, evidence: Evidence, seed: int) -> Iterator[Ladder]:
    """The main ladder first; then the full answer set, and the two that take spelling away."""
    count, full_rows = trials.n_options, trials.rows["full_set"].to_numpy()
    main = evidence.among(trials.is_option)
    yield from _with_complete(Ladder("sampled", count, ALL, main))
    whole = (trials.candidates >= 0) & full_rows[:, None]
    if (largest := int(whole.sum(1).max())) > count:
        yield from _with_complete(Ladder("full", largest, ALL, evidence.among(whole)))
    yield Ladder("sampled", count, "spelling_wrong", main[main["spelling"] < 1])
    if trials.facts.questions:
        return
    matched, strata = np.zeros_like(whole), trials.frame["stratum"].to_numpy()
    for stratum in set(strata):
        eligible = full_rows & evidence.by_answer_probe & (strata == stratum)
        matched |= matched_options(evidence.scores["spelling"], eligible, count, seed)
    yield Ladder("matched", count, "spelling_matched", evidence.among(matched))


def _with_complete(ladder: Ladder) -> Iterator[Ladder]:
    """Where some rows lack a rung, add the rows that have them all, so that the rungs can be compared."""
    yield ladder
    complete = ladder.hits.dropna(subset=list(RUNGS))
    if 0 < len(complete) < len(ladder.hits):
        yield Ladder(ladder.option_set, ladder.options, "every_rung", complete)


def _estimates(hits: pd.DataFrame, names: tuple[str, ...], groups: np.ndarray, seed: int) -> dict[str, Estimate]:
    names = tuple(name for name in names if name in hits)
    found = dict(zip(names, rates(hits[list(names)].to_numpy(), groups, seed), strict=True))
    if "chance" in found:
        found["chance"] = exact(hits["chance"].to_numpy())
    return {name: estimate for name, estimate in found.items() if estimate.n}


def tabulate(trials: Trials, found: list[Ladder], seed: int) -> dict[str, pd.DataFrame]:
    """The tables `ladder`, `readouts`, `gaps` and `relations`."""
    groups, guessed = trials.rows["group"].to_numpy(), commonest_said(trials)
    options_are_all = trials.rows["full_set"].to_numpy() & ((trials.candidates >= 0) == trials.is_option).all(1)
    tables: dict[str, list[dict[str, Any]]] = {"ladder": [], "readouts": [], "gaps": [], "relations": []}
    for ladder in found:
        about = {"options": ladder.options, "option_set": ladder.option_set, "subset": ladder.subset}
        for stratum, chosen in by_stratum(trials.frame["stratum"]).items():
            hits, key = ladder.hits[chosen[ladder.hits.index]], {"stratum": stratum}
            if not len(rows := hits.index.to_numpy()):
                continue
            above = _above_guessing(hits, guessed[rows], groups[rows], seed)
            for name, estimate in _estimates(hits, (*RUNGS, LETTER, *READOUTS), groups[rows], seed).items():
                if name in READOUTS:
                    tables["readouts"].append(key | {"readout": name} | about | estimate._asdict())
                else:
                    found_here = estimate._asdict() | {"beats_guessing": name in above}
                    tables["ladder"].append(key | {"rung": name} | about | found_here)
            if "probe" not in hits:
                continue
            is_full = ladder.option_set == "full" or bool(options_are_all[rows].all())
            # Among a question's few options, a guess alone would open a surfacing gap.
            gaps = _gaps(hits, groups[rows], seed, is_full=is_full and not trials.facts.questions)
            probed = hits["probe"].notna().to_numpy()
            # Its rivals use spelling, so on facts or options chosen against spelling it would be inflated.
            if probed.any() and not ladder.subset.startswith("spelling"):
                gaps["hidden_knowledge"] = hidden_knowledge(hits[probed], groups[rows][probed], seed)
            for name, (estimate, against) in gaps.items():
                upper = "picks" if name == "surfacing" else "probe"
                paired = (hits[upper] - hits[against]).to_numpy()
                claimed = is_above(estimate) and upper in above and has_enough(paired, groups[rows])
                verdict = {"against": against, "claimed": claimed and not ladder.subset.startswith("spelling")}
                if name == "surfacing":
                    verdict |= _surfacing_verdict(hits, groups[rows], seed, is_reliable=bool(verdict["claimed"]))
                tables["gaps"].append(key | {"gap": name} | about | estimate._asdict() | verdict)
    for relation, rows in relation_rows(trials).items():
        hits = found[0].hits.loc[rows]
        kind = "truth" if hits["answer_probe"].isna().any() else "answer"
        for name, estimate in _estimates(hits, (*RUNGS, LETTER), groups[rows], seed).items():
            tables["relations"].append({"relation": relation, "rung": name, "probe": kind} | estimate._asdict())
    return {name: pd.DataFrame(rows) for name, rows in tables.items()}


def _surfacing_verdict(hits: pd.DataFrame, groups: np.ndarray, seed: int, *, is_reliable: bool) -> dict[str, Any]:
    """A model that writes "Kansas" prefers it to "Ohio", even if Ohio is first in an answer set that lacks Kansas.

    `other_answers` is the part of the gap that comes of that, and the gap is claimed only if the rest is reliable.
    """
    gap = (hits["picks"] - hits["says"]).to_numpy()
    other = np.where(np.isnan(gap), np.nan, hits["picks"] * hits["answered_otherwise"])
    part, rest = means(np.c_[other, gap - other], groups, seed, bounds=(-1, 1))
    claimed = is_reliable and is_above(rest)
    return {"other_answers": part.value, "claimed": claimed, "is_other_answers": is_reliable and not claimed}


def _above_guessing(hits: pd.DataFrame, guessed: Float[np.ndarray, "row"], groups: np.ndarray, seed: int) -> set[str]:
    """The rungs that reliably beat chance, the commonest answer and spelling. Saying need only beat the second."""
    above = {"says"} if beats(hits["says"].to_numpy(), guessed[:, None], groups, seed) else set()
    for name in hits.filter(["picks", "picks_corrected", "probe", LETTER]):
        # Where "none of the above" keeps its place and is never right, any other letter beats chance.
        guesses = hits.filter(["chance", "commonest", "spelling", *["favourite_letter"] * (name == LETTER)])
        above |= {name} if beats(hits[name].to_numpy(), guesses.to_numpy(), groups, seed) else set()
    return above


def reply_table(trials: Trials, replies: Replies, seed: int) -> pd.DataFrame:
    """How many replies were right, wrong, abstained and cut off. Unlike `says`, each share is of all replies."""
    asked = trials.frame.assign(outcome=replies.outcome)[replies.outcome != ""]
    return share_table(asked, "outcome", OUTCOMES, asked["group"].to_numpy(), seed)


def _gaps(hits: pd.DataFrame, groups: np.ndarray, seed: int, *, is_full: bool) -> dict[str, tuple[Estimate, str]]:
    """Paired differences, each with what was subtracted. Saying has no options, so it pairs with the full set."""
    pairs = {"retrieval": ("probe", "picks"), "expression": ("probe", LETTER)}
    pairs |= {"surfacing": ("picks", "says")} if is_full else {}
    differences = np.stack([hits[a] - hits[b] for a, b in pairs.values()], axis=1)
    estimates = means(differences, groups, seed, bounds=(-1, 1))
    return {name: (e, pair[1]) for (name, pair), e in zip(pairs.items(), estimates, strict=True) if e.n}


def hidden_knowledge(hits: pd.DataFrame, groups: np.ndarray, seed: int) -> tuple[Estimate, str]:
    """The probe less the best that outputs allow. Its lower bound is above zero only if it beats every rival."""
    rivals = hits[[*_FROM_OUTPUTS, LETTER] if hits[LETTER].notna().any() else _FROM_OUTPUTS].copy()
    # Where the truth probe stands in for the answer probe, so does its twin on the outputs.
    rivals["answer_probe_on_outputs"] = rivals["answer_probe_on_outputs"].fillna(rivals["truth_probe_on_outputs"])
    rivals = rivals.drop(columns="answer_probe_on_outputs" if hits["answer_probe_on_outputs"].isna().all() else [])
    gains = hits["probe"].to_numpy()[:, None] - rivals.to_numpy()
    each = means(gains, groups, seed, bounds=(-1, 1))
    best = int(np.argmin([estimate.value for estimate in each]))
    return each[best]._replace(low=min(estimate.low for estimate in each)), rivals.columns[best]


def said_table(trials: Trials, replies: Replies, inputs: list[str]) -> pd.DataFrame:
    """One row per fact and wording: what was asked, and what was said."""
    table = trials.frame[["fact", "wording", "subject", "relation", "object", "stratum", "exposure", "fold", "prompt"]]
    table = table.assign(said=replies.said, outcome=replies.outcome, says=replies.says, model_input=inputs)
    return table.assign(group=trials.rows["group"])


def fact_table(trials: Trials, said: pd.DataFrame, evidence: Evidence, found: list[Ladder]) -> pd.DataFrame:
    """`said_table`, with each row's options and its result on each rung."""
    logprobs = np.where(trials.is_option, evidence.scores["picks"], -np.inf)
    added = ["outcome", "model_input", "group"]
    table = (
        said.drop(columns=["says", *added])
        .assign(
            options=[trials.listed_options(row) for row in range(len(said))],
            picked=[trials.names[trials.candidates[row, best]] for row, best in enumerate(logprobs.argmax(1))],
            logprob=logprobs[:, 0],
            probe_kind=np.where(evidence.by_answer_probe, "answer", np.where(trials.testable, "truth", "")),
        )
        .join(found[0].hits[[*RUNGS[1:], *([LETTER] if trials.facts.questions else [])]])
    )
    full = next((ladder for ladder in found if ladder.option_set == "full"), None)
    picks = np.nan if full is None else full.hits["picks"]
    return table.assign(says=said["says"], picks_full=picks).join(said[added])

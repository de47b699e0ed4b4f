"""The evidence on each fact: how far each option leads the rest of the answer set, by every read-out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from lumos_mi.behavior.priors import corrected
from lumos_mi.core.progress import track
from lumos_mi.core.stats import margins
from lumos_mi.facts.templates import Statement, fill
from lumos_mi.facts.trials import Trials
from lumos_mi.models.model import Model
from lumos_mi.models.passes import Read, points
from lumos_mi.models.tokens import Row
from lumos_mi.probes.stores import FactProbes, Trajectory

_ROWS_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class Leads:
    """Option 0 is the true answer. The wrong options show how often each kind of evidence turns up by luck.

    Attributes:
        last: The answer probe at prompt_last, or the truth probe where there is none.
    """

    output: Float[np.ndarray, "row option"]
    corrected: Float[np.ndarray, "row option"]
    lens: Float[np.ndarray, "row layer option"]
    subject: Trajectory
    last: Trajectory


def gather_leads(
    model: Model, trials: Trials, logprobs: Float[np.ndarray, "row candidate"], probes: FactProbes
) -> Leads:
    count, lens = trials.n_options, lens_leads(model, trials)
    nothing = Trajectory(np.full(lens.shape, np.nan), np.full(lens[:, 0].shape, np.nan))
    subject, last, truth = (
        probes.trajectories.get(key, nothing) for key in ("subject_last", "prompt_last", "answer_last")
    )
    lacking = np.isnan(last.nested[:, :1])
    last = Trajectory(
        np.where(lacking[..., None], truth.by_layer, last.by_layer), np.where(lacking, truth.nested, last.nested)
    )
    return Leads(margins(logprobs)[:, :count], margins(corrected(trials, logprobs)[0])[:, :count], lens, subject, last)


def statements_of(trials: Trials, row: int) -> list[Statement]:
    """The row's statement with each candidate."""
    subject, template = trials.facts[trials.rows["fact"].iloc[row]].subject, trials.rows["template"].iloc[row]
    return [fill(template, subject, answer) for answer in trials.answers(row)]


def lens_leads(model: Model, trials: Trials) -> Float[np.ndarray, "row layer option"]:
    """Each option's lead in logits under the lens, where decoding may only spell an answer in the set.

    Answers may share their first tokens, so an option's lead is its narrowest at any fork on its way.
    """
    leads = np.full((len(trials.rows), model.n_layers, trials.n_options), np.nan)
    asked = np.flatnonzero((trials.rows["prompt"] != "") & trials.testable)
    engine, layers = model.engine, range(model.n_layers)
    for chunk in track(np.array_split(asked, len(asked) // _ROWS_AT_ONCE + 1), "Lens", unit="batch"):
        rows: list[Row] = []
        forks = []
        for row in chunk:
            candidates = model.encoder.completions(statements_of(trials, row), whole=True)
            for option, own in enumerate(_forks(candidates, trials.rows["options"].iloc[row])):
                forks += [(row, option, len(rows), *fork) for fork in own]
                rows.append(candidates[option])
        if not forks:
            continue
        at = points((index, position - 1) for _, _, index, position, _ in forks)
        (states,) = engine.run(rows, [Read("resid_post", layers, at)]).states
        tokens = sorted({token for *_, onward in forks for token in onward})
        with engine.backend.running():
            logits = engine.backend.some_logits(states.flatten(0, 1), tokens).unflatten(0, states.shape[:2])
        for (row, option, index, position, onward), own in zip(forks, logits.float().cpu().numpy(), strict=True):
            lead = margins(own[:, np.searchsorted(tokens, onward)])[:, onward.index(rows[index].ids[position])]
            leads[row, :, option] = np.fmin(leads[row, :, option], lead)
    return leads


def _forks(candidates: Sequence[Row], options: int) -> list[list[tuple[int, list[int]]]]:
    """For each option, the positions at which answers that have matched it so far part, and their tokens there."""
    start = min(row.prompt_length for row in candidates)
    onward: dict[tuple[int, ...], set[int]] = defaultdict(set)
    for row in candidates:
        for position in range(start, len(row.ids)):
            onward[row.ids[:position]].add(row.ids[position])
    return [
        [(p, sorted(onward[row.ids[:p]])) for p in range(start, len(row.ids)) if len(onward[row.ids[:p]]) > 1]
        for row in candidates[:options]
    ]

"""The evidence on each fact: how far each option leads the rest of the answer set, by every read-out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    lens: Float[np.ndarray, "row layer candidate"]
    subject: Trajectory
    last: Trajectory


def gather_leads(
    model: Model, trials: Trials, logprobs: Float[np.ndarray, "row candidate"], probes: FactProbes
) -> Leads:
    count, lens = trials.n_options, lens_leads(model, trials)
    nothing = Trajectory(np.full((*lens.shape[:2], count), np.nan), np.full((len(lens), count), np.nan))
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


def lens_leads(model: Model, trials: Trials) -> Float[np.ndarray, "row layer candidate"]:
    """Each candidate's lead in logits under the lens, where decoding may only spell an answer in the set.

    Answers may share their first tokens, so a candidate's lead is its narrowest at any fork on its way.
    """
    leads = np.full((len(trials.rows), model.n_layers, trials.candidates.shape[1]), np.nan, dtype=np.float32)
    asked = np.flatnonzero((trials.rows["prompt"] != "") & trials.testable)
    engine, layers = model.engine, range(model.n_layers)
    for chunk in track(np.array_split(asked, len(asked) // _ROWS_AT_ONCE + 1), "Lens", unit="batch"):
        forks = [
            (row, fork)
            for row in chunk
            for fork in _forks(model.encoder.completions(statements_of(trials, row), whole=True))
        ]
        if not forks:
            continue
        at = points((index, len(fork.context.ids) - 1) for index, (_, fork) in enumerate(forks))
        (states,) = engine.run([fork.context for _, fork in forks], [Read("resid_post", layers, at)]).states
        tokens = np.unique([token for _, fork in forks for token in fork.tokens])
        with engine.backend.running():
            logits = engine.backend.some_logits(states.flatten(0, 1), tokens.tolist()).unflatten(0, states.shape[:2])
        for (row, fork), own in zip(forks, logits.float().cpu().numpy(), strict=True):
            onward, taken = np.unique(fork.tokens, return_inverse=True)
            lead = margins(own[:, np.searchsorted(tokens, onward)])[:, taken]
            leads[row][:, fork.candidates] = np.fmin(leads[row][:, fork.candidates], lead)
    return leads


@dataclass(frozen=True)
class _Fork:
    """Tokens that some candidates share, and the token with which each of them goes on."""

    context: Row
    candidates: list[int]
    tokens: list[int]


def _forks(candidates: Sequence[Row]) -> list[_Fork]:
    start = min(row.prompt_length for row in candidates)
    found: dict[tuple[int, ...], _Fork] = {}
    for index, row in enumerate(candidates):
        for position in range(start, len(row.ids)):
            if (shared := row.ids[:position]) not in found:
                found[shared] = _Fork(replace(row, ids=shared, prompt_length=start), [], [])
            found[shared].candidates.append(index)
            found[shared].tokens.append(row.ids[position])
    return [fork for fork in found.values() if len(set(fork.tokens)) > 1]

"""The evidence on each fact: each option's margin over the rest of the answer set, by every read-out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float

from lumos_mi.behavior.priors import corrected
from lumos_mi.core.errors import InputError
from lumos_mi.core.progress import track
from lumos_mi.core.stats import margins
from lumos_mi.models.interventions import Read, points
from lumos_mi.models.model import Model
from lumos_mi.probes.stores import FactProbes, Trajectory
from lumos_mi.prompts.prompt import Prompt, asked_in
from lumos_mi.prompts.rows import Row
from lumos_mi.store.reader import Store

_ROWS_AT_ONCE = 128


@dataclass(frozen=True, eq=False)
class Margins:
    """Option 0 is the true answer. The wrong options show how often each kind of evidence turns up by luck.

    Attributes:
        last: The answer probe at prompt_last, or the truth probe where there is none.
    """

    output: Float[np.ndarray, "row option"]
    corrected: Float[np.ndarray, "row option"]
    lens: Float[np.ndarray, "row layer candidate"]
    subject: Trajectory
    last: Trajectory


def gather_margins(model: Model, store: Store, probes: FactProbes, own_answers: Sequence[str]) -> Margins:
    trials, logprobs = store.trials, store.array("outputs/logprobs")
    count, lens = trials.n_options, lens_margins(model, store, own_answers)
    nothing = Trajectory(np.full((*lens.shape[:2], count), np.nan), np.full((len(lens), count), np.nan))
    subject, last, truth = (
        probes.trajectories.get(key, nothing) for key in ("subject_last", "prompt_last", "answer_last")
    )
    lacking = np.isnan(last.nested[:, :1])
    last = Trajectory(
        np.where(lacking[..., None], truth.by_layer, last.by_layer),
        np.where(lacking, truth.nested, last.nested),
        (truth if lacking.mean() > 0.5 else last).is_sound,
        last.reading,
    )
    return Margins(
        margins(logprobs)[:, :count], margins(corrected(trials, logprobs)[0])[:, :count], lens, subject, last
    )


def lens_margins(model: Model, store: Store, own_answers: Sequence[str]) -> Float[np.ndarray, "row layer candidate"]:
    """Each candidate's margin in logits under the lens, over the other candidates and the model's own wrong answer.

    Answers may share their first tokens, so a candidate's margin is its narrowest at any fork on its way. The first
    fork is at the prompt's last token, whose states the store holds. Only later ones need the model to run.
    """
    trials, prompt = store.trials, Prompt.recorded(model, store.meta)
    width = trials.candidates.shape[1]
    least_margins = np.full((len(trials.rows), model.n_layers, width + 1), np.nan, dtype=np.float32)
    asked = np.flatnonzero((trials.rows["prompt"] != "") & trials.testable)
    for chunk in track(np.array_split(asked, len(asked) // _ROWS_AT_ONCE + 1), "Lens", unit="batch"):
        forks, wordings = [], asked_in(trials, chunk)
        for row, wording, opening in zip(chunk, wordings, prompt.prompts(wordings), strict=True):
            answers, own_answer = trials.answers(row), own_answers[row]
            rivals = prompt.answers(wording, answers, whole=True)
            if own_answer and own_answer not in answers:
                # An answer that does not fit the context, or that the tokenizer cannot spell, is left out.
                with suppress(InputError):
                    rivals += prompt.answers(wording, [own_answer])
            forks += [(row, fork, fork.context.ids == opening.ids, len(answers)) for fork in _forks(rivals)]
        if not forks:
            continue
        states = torch.from_numpy(store.read_rows("resid_post", "prompt_last", [row for row, *_ in forks]))
        if later := [index for index, (_, _, is_stored, _) in enumerate(forks) if not is_stored]:
            contexts = [forks[index][1].context for index in later]
            at = points((index, len(context.ids) - 1) for index, context in enumerate(contexts))
            states[later] = model.read(contexts, Read("resid_post", range(model.n_layers), at)).float()
        tokens = np.unique([token for _, fork, *_ in forks for token in fork.tokens])
        logits = model.logits(states, tokens.tolist()).float().numpy()
        for (row, fork, _, count), scores in zip(forks, logits, strict=True):
            onward, taken = np.unique(fork.tokens, return_inverse=True)
            margin = margins(scores[:, np.searchsorted(tokens, onward)])[:, taken]
            columns = [index if index < count else width for index in fork.candidates]
            least_margins[row][:, columns] = np.fmin(least_margins[row][:, columns], margin)
    return least_margins[..., :width]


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

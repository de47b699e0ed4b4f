"""Which heads carry the answer from the subject to the last token, and are they the same for rare and common facts?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.folds import codes
from lumos_mi.core.names import ALL
from lumos_mi.core.progress import track
from lumos_mi.core.sites import HEADS
from lumos_mi.core.stats import means, ratio
from lumos_mi.experiments.explain.asked import Setting, Step, writes_of
from lumos_mi.experiments.explain.route.subject_terms import Heads, SubjectTerms, setting
from lumos_mi.models.engine.baseline import MOST_REPLAYED
from lumos_mi.models.interventions import Intervention
from lumos_mi.models.metrics import AnswerScores
from lumos_mi.models.model import Model
from lumos_mi.patching.pairs import Pair

# The share of a model's heads that make up a set.
_CHOSEN = 0.03
_PAIRS_AT_ONCE = MOST_REPLAYED // 4


class _Swaps:
    """Some pairs, each of whose heads can be given the subject's terms from the partner's run."""

    def __init__(self, model: Model, pairs: Sequence[Pair], *, gradients: bool = False) -> None:
        count, self._model = 2 * len(pairs), model
        self._rows = [row for pair in pairs for row in pair.clean.rows]
        rows = [*self._rows, *(row for pair in pairs for row in pair.corrupt.rows)]
        prompts = dict(list(enumerate(rows))[::2])
        self._run = model.baseline(rows, SubjectTerms.reads(prompts, model.n_layers), gradients=gradients)
        terms = SubjectTerms.of(list(prompts.values()), self._run.states, model.n_heads)
        self.own, partners = terms[: len(pairs)], terms[len(pairs) :]
        self.swapped, self._owners = self.own.taking(partners, partners), np.arange(count) // 2
        self._clean, self._corrupt = (AnswerScores(rows[i : i + count], i, self._owners.tolist()) for i in (0, count))

    def _margins(self, settings: Sequence[Setting], metric: AnswerScores) -> Float[torch.Tensor, "setting pair"]:
        cells = [Intervention(writes_of(self._rows, self._owners, own)) for own in settings]
        return -self._run.measure(cells, metric).unflatten(1, (-1, 2)).diff(dim=2)[..., 0]

    def estimated(self) -> Float[np.ndarray, "pair layer head"]:
        """The margin that each head's swap takes away, to first order."""
        with torch.enable_grad():
            nudge, which = torch.zeros_like(self.swapped, requires_grad=True), np.arange(len(self.swapped))
            steps = [Step(HEADS, layer, 1.0, own.flatten(1), which) for layer, own in enumerate(nudge.unbind(1))]
            (gradient,) = torch.autograd.grad(self._margins([steps], self._clean).sum(), nudge)
        return ((self.own.z - self.swapped) * gradient).sum(3).double().numpy()

    def lost(self, sets: Sequence[Heads]) -> Float[np.ndarray, "pair 1+set"]:
        """The margin that is lost to the partner's whole prompt, and then to a real swap in each set of heads."""
        settings = [setting(heads, self.swapped, np.arange(len(self.swapped))) for heads in sets]
        clean, *swapped = self._margins([[], *settings], self._clean)
        return (clean - torch.stack([self._margins([[]], self._corrupt)[0], *swapped])).T.numpy()


@dataclass(frozen=True, eq=False)
class Carriers:
    """The heads that were chosen on all strata together, and the tables `heads` and `head_sets`."""

    heads: Heads
    tables: dict[str, pd.DataFrame]


def _batches(pairs: Sequence[Pair], label: str) -> Iterator[Sequence[Pair]]:
    starts = track(range(0, len(pairs), _PAIRS_AT_ONCE), label, unit="batch")
    return (pairs[start : start + _PAIRS_AT_ONCE] for start in starts)


def _groups(pairs: Sequence[Pair]) -> np.ndarray:
    return codes([pair.clean.prompt.ids[slice(*pair.clean.marks[-1])] for pair in pairs])


def find_carriers(
    model: Model, fitting: dict[str, list[Pair]], held_out: dict[str, list[Pair]], controls: int, seed: int
) -> Carriers:
    """Heads are ranked by attribution on each stratum's fitting pairs, and really swapped on its held-out ones."""
    estimates, attention = {}, {}
    for name, pairs in fitting.items():
        runs = (_Swaps(model, batch, gradients=True) for batch in _batches(pairs, "Ranking heads"))
        found = [(run.estimated(), run.own.attention[..., 0].double().numpy()) for run in runs]
        estimates[name], attention[name] = (np.concatenate(own) for own in zip(*found, strict=True))
    groups = {name: _groups(pairs) for name, pairs in fitting.items()}
    if ALL not in fitting:
        groups[ALL] = _groups([pair for pairs in fitting.values() for pair in pairs])
        estimates[ALL], attention[ALL] = (np.concatenate(list(own.values())) for own in (estimates, attention))

    shape, table = (model.n_layers, model.n_heads), []
    count, sets = max(2, round(_CHOSEN * model.n_layers * model.n_heads)), {}
    for name, values in estimates.items():
        sets[name] = ((-values.mean(0)).argsort(None).argsort() < count).reshape(shape)
        effects = means(values.reshape(len(values), -1), groups[name], seed)
        for (layer, head), effect in zip(np.ndindex(shape), effects, strict=True):
            about = {"stratum": name, "layer": layer, "head": head, "chosen": sets[name][layer, head], "n": effect.n}
            table.append(about | effect.columns("effect") | {"attention": attention[name][:, layer, head].mean()})

    rng = np.random.default_rng(seed)
    # Other heads of the same layers, since late heads matter more whatever they do.
    rivals = [_others(sets[ALL], rng) for _ in range(controls)]
    tried = [*sets.values(), np.ones(shape, dtype=bool), *rivals]
    rows: list[dict[str, Any]] = []
    for name, pairs in held_out.items():
        lost = np.concatenate([_Swaps(model, batch).lost(tried) for batch in _batches(pairs, "Swapping heads")])
        rows += _shares(name, list(sets), lost, _groups(pairs), seed)
    return Carriers(sets[ALL], {"heads": pd.DataFrame(table), "head_sets": pd.DataFrame(rows)})


def _others(heads: Heads, rng: np.random.Generator) -> Heads:
    return (rng.random(heads.shape) + heads).argsort(1).argsort(1) < heads.sum(1, keepdims=True)


def _shares(
    stratum: str, names: list[str], lost: Float[np.ndarray, "pair column"], groups: np.ndarray, seed: int
) -> Iterator[dict[str, Any]]:
    """Each set's share of the margin between the two prompts, and how far it falls short of the stratum's own set."""
    whole, own = lost[:, 0], lost[:, 1 + names.index(stratum)]
    random = lost[:, len(names) + 2 :]
    best = random[:, random.mean(0).argmax()]
    is_known = len(set(groups)) >= FEWEST_SUBJECTS and is_above(means(whole[:, None], groups, seed)[0])
    for name, column in zip([*names, "every head", "best random"], [*lost.T[1 : len(names) + 2], best], strict=True):
        share, (lead,) = ratio(column, whole, groups, seed), means((column - best)[:, None], groups, seed)
        row = {"stratum": stratum, "heads": name, "margin": whole.mean()} | share._asdict()
        row |= ratio(own - column, whole, groups, seed).columns("short_of_own")
        yield row | {"claimed": is_known and is_above(share) and is_above(lead)}

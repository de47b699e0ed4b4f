"""The decision to end a list: its margin at each boundary, and which signals tell that the list is whole.

A boundary is the token after which a model either ends its list or begins another item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from lumos_mi.core import metrics
from lumos_mi.core.claims import Claims
from lumos_mi.core.folds import assign_folds, codes
from lumos_mi.core.names import PROBED_LAYERS, spread_layers
from lumos_mi.core.stats import Weights, bootstrap
from lumos_mi.facts.trials import FOLDS
from lumos_mi.models.interventions import Read
from lumos_mi.models.model import Model
from lumos_mi.probes.correctness import probe_correctness
from lumos_mi.prompts.rows import Row

States = Float[np.ndarray, "boundary layer d_model"]


class Decision(NamedTuple):
    """The tokens that end the list, and those that go on with it."""

    stop: Sequence[int]
    go_on: Sequence[int]

    def margins(self, model: Model, states: Any) -> Float[np.ndarray, "*batch"]:
        """The stop margin, which is the log-odds of stopping against going on, from states [..., d_model]."""
        logits = model.logits(torch.as_tensor(states), [*self.stop, *self.go_on]).double()
        stop, go_on = logits.split([len(self.stop), len(self.go_on)], -1)
        return (stop.logsumexp(-1) - go_on.logsumexp(-1)).numpy()


@dataclass(frozen=True, eq=False)
class Boundaries:
    """The boundaries of some lists, and the residual stream there.

    Attributes:
        rows: One for each boundary. It is token `position` of `texts[text]`, which is about `subject`. `is_last` says
            whether the list should end there, and `margin` is the stop margin. Boundaries of one `kind`, such as those
            after a second item, are compared with each other, since the kind alone predicts much.
    """

    model: Model
    decision: Decision
    texts: Sequence[Row]
    rows: pd.DataFrame
    states: States

    @classmethod
    def read(cls, model: Model, decision: Decision, texts: Sequence[Row], rows: pd.DataFrame) -> "Boundaries":
        """`rows` lacks only `margin`."""
        at = rows[["text", "position"]].to_numpy()
        states = model.read(texts, Read("resid_post", range(model.n_layers), at)).float().numpy()
        return cls(model, decision, texts, rows.assign(margin=decision.margins(model, states[:, -1])), states)


def _usual_share(rows: pd.DataFrame, seed: int) -> Float[np.ndarray, "boundary"]:
    """The share of last boundaries among those of the same kind, in the other folds."""
    kinds, is_last = codes(rows["kind"].tolist()), rows["is_last"].to_numpy()
    folds, found = assign_folds(rows["subject"].to_numpy(), [kinds], FOLDS, seed), np.zeros(len(rows))
    for fold in np.unique(folds):
        others = folds != fold
        lasts, counts = (np.bincount(kinds, weights=own * 1.0) for own in (others & is_last, others))
        # One imagined boundary at the overall share stands in for a kind that the other folds lack.
        found[~others] = ((lasts + lasts.sum() / max(counts.sum(), 1)) / (counts + 1))[kinds[~others]]
    return found


def signal_rows(rows: pd.DataFrame, states: States, claims: Claims) -> list[dict[str, Any]]:
    """Each signal's AUROC for `is_last`, over all boundaries and within kinds, and what the probe gains over it.

    No subject is scored by a probe or a baseline that was fitted on it. With too few subjects, it is empty.
    """
    seed = claims.seed
    is_last, subjects = rows["is_last"].to_numpy(), codes(rows["subject"].tolist())
    layers = spread_layers(states.shape[1], PROBED_LAYERS)
    if (probe := probe_correctness(lambda layer: states[:, layer], layers, is_last, subjects, seed)) is None:
        return []
    signals = {"position": _usual_share(rows, seed), "decision": rows["margin"].to_numpy(), "probe": probe.scores}
    table = []
    for among, within in (("all", None), ("same_position", codes(rows["kind"].tolist()))):
        named = {name: own for name, own in signals.items() if within is None or name != "position"}

        def gains(weights: Weights, within: Any = within, named: Any = named) -> dict[str, metrics.Scores]:
            found = {name: metrics.auroc(weights, is_last, own, within) for name, own in named.items()}
            return {name: found["probe"] - value for name, value in found.items() if name != "probe"}

        gained = bootstrap(gains, subjects, seed, bounds=(-1, 1))
        for name, auroc in metrics.aurocs(is_last, named, subjects, seed, within).items():
            row = {"among": among, "signal": name, "n": auroc.n, "boundaries": len(rows)} | auroc.columns("auroc")
            table.append(row | (gained[name].columns("probe_gain") if name in gained else {}))
            claims.at(among=among, signal=name).test("tells_the_end", auroc, {"chance": 0.5})
        reads = claims.tested[-1].claimed
        claims.at(among=among).test("probe_beats_decision", gained["decision"], needs={"a probe above chance": reads})
    return table

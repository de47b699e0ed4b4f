"""A boundary is the token after which a model either ends its list or begins another item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from lumos_mi.models.interventions import Read
from lumos_mi.models.model import Model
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

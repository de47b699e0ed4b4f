"""What the model says, graded: right, wrong, abstained or cut off."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from lumos_mi.core.names import CUT_OFF
from lumos_mi.facts.replies import trial_graders
from lumos_mi.facts.trials import Trials
from lumos_mi.store.reader import Store


@dataclass(frozen=True, eq=False)
class Replies:
    """One entry for each row of the trials. A wording that has no prompt to continue has "" in each.

    Attributes:
        own_answer: The answer that a wrong reply gives instead, if it gives one.
    """

    said: np.ndarray
    outcome: np.ndarray
    own_answer: np.ndarray

    @classmethod
    def graded(
        cls, trials: Trials, said: Sequence[str], hit_limit: Bool[np.ndarray, "row"], *, chat: bool
    ) -> "Replies":
        rows = zip(trial_graders(trials, chat), said, hit_limit, trials.rows["prompt"], strict=True)
        found = []
        for grader, text, is_cut, prompt in rows:
            outcome = grader.outcome(text, hit_limit=is_cut) if prompt else ""
            found.append((text, outcome, grader.own_answer(text) if outcome == "wrong" else ""))
        return cls(*np.array(found, dtype=object).T)

    @classmethod
    def of(cls, store: Store) -> "Replies":
        """The replies of a capture with behaviour."""
        hit_limit = store.array("outputs/hit_limit") == 1
        return cls.graded(store.trials, store.array("outputs/said").tolist(), hit_limit, chat=store.format.chat)

    @property
    def says(self) -> Float[np.ndarray, "row"]:
        """1 or 0; and NaN where there is no prompt or the reply was cut off, so that neither feeds a gap."""
        return np.where(np.isin(self.outcome, ["", CUT_OFF]), np.nan, (self.outcome == "right").astype(float))

"""What the model says: does its greedy continuation begin with the answer?"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from lumos_mi.facts.matching import AnswerMatcher
from lumos_mi.facts.trials import Trials


def says(trials: Trials, continuations: Sequence[str]) -> Float[np.ndarray, "row"]:
    """1 or 0, and NaN for a wording that has no prompt to continue."""
    rows = zip(trials.rows["fact"], trials.rows["prompt"], continuations, strict=True)
    return np.array(
        [AnswerMatcher(trials.facts[fact]).says(said) if prompt else np.nan for fact, prompt, said in rows], dtype=float
    )

"""The score of one run: by default log P(answer) - log P(foil), over whole answers."""

from collections.abc import Sequence

from lumos_mi.models.metrics import AnswerMargin, Metric, OfLogits
from lumos_mi.models.passes import points
from lumos_mi.patching.settings import Score
from lumos_mi.prompts.rows import Row

# Below these differences between the clean and corrupt scores, dividing would blow noise up into an effect.
SMALLEST_GAPS = {"logprob": 1.0, "probability": 0.01}


def as_metric(score: Score, rows: Sequence[Row], first: int = 0) -> Metric:
    """For an answer's row and perhaps a foil's, which start at number `first` in the run."""
    if callable(score):
        return OfLogits(points([(first, rows[0].prompt_length - 1)]), score)
    return AnswerMargin(rows, first, in_logs=score == "logprob")

"""The score of one run: by default log P(answer) - log P(foil), over whole answers; or the user's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.names import resolve_layers
from lumos_mi.core.sites import SITES
from lumos_mi.models.interventions import Read, points
from lumos_mi.models.metrics import AnswerMargin, AnswerScores, Applied, Metric, OfLogits, States
from lumos_mi.models.model import Model
from lumos_mi.patching.pairs import Side
from lumos_mi.patching.settings import Score

# Below these differences between the clean and corrupt scores, dividing would blow noise up into an effect.
SMALLEST_GAPS = {"logprob": 1.0, "probability": 0.01, "kl": 0.01}


@dataclass(frozen=True)
class OwnMetric:
    """What `metric` returns."""

    function: Callable[[Any], Any]
    reads: str
    layer: int | None
    position: int | str

    def __call__(self, values: Any) -> Any:
        return self.function(values)


def metric(
    function: Callable[[Any], Any], reads: str = "logits", *, layer: int | None = None, position: int | str = -1
) -> OwnMetric:
    """A score of your own, for `metric=`. The function is given many runs at once, and returns a number for each.

    Args:
        reads: What the function is given. "logits" is [run, vocab]. "scores" is [run, 2], the log-probabilities of the
            whole answer and the whole foil, or [run, 1] without a foil. A site gives [run, width], or
            [run, head, size] where it has heads.
        layer: The site's layer.
        position: Where logits or a site are read: an index into the prompt, a token role, or the name of a span,
            which is read at its last token.
    """
    require_choice("input for a metric", reads, ("logits", "scores", *SITES))
    if not callable(function):
        raise InputError(f"A metric is made from a function, not from {function!r}.")
    if (reads in SITES) == (layer is None):
        raise InputError(f"A metric that reads {reads} {'needs' if layer is None else 'takes no'} layer=.")
    return OwnMetric(function, reads, layer, position)


def needs_answer(score: Score) -> bool:
    return score in ("logprob", "probability") or getattr(score, "reads", None) == "scores"


def is_flagged(score: Score, clean: float, corrupt: float, min_gap: float | None) -> bool:
    relative = max(0.01 * max(abs(clean), abs(corrupt)), 1e-6)
    return abs(clean - corrupt) < (SMALLEST_GAPS.get(str(score), relative) if min_gap is None else max(min_gap, 1e-12))


def _divergence(wanted: Float[Tensor, "1 vocab"], logits: Float[Tensor, "run vocab"]) -> Float[Tensor, "run"]:
    wanted = wanted.to(logits)
    return (wanted.exp() * (wanted - logits.log_softmax(-1))).sum(-1)


def for_pair(model: Model, score: Score, clean: Side) -> Score:
    """The score as it applies to one pair. The KL divergence is measured from that pair's clean run."""
    if score != "kl":
        return score
    final = Read("resid_post", [model.n_layers - 1], points([(0, clean.prompt.prompt_length - 1)]))
    return partial(_divergence, model.logits(model.read([clean.prompt], final)[:, 0]).log_softmax(-1))


def as_metric(model: Model, score: Score, side: Side, first: int = 0) -> Metric:
    """For a side whose rows start at number `first` in the run. `score` has been through `for_pair`."""
    rows = side.rows
    if not callable(score):
        return AnswerMargin(rows, first, in_logs=score == "logprob")
    own = score if isinstance(score, OwnMetric) else metric(score)
    if own.reads == "scores":
        return Applied(AnswerScores(rows, first), own)
    at = points([(first, side.last_of(own.position))])
    if own.reads == "logits":
        return OfLogits(at, own)
    (layer,), parts = resolve_layers(own.layer, model.n_layers), model.parts(own.reads)
    shape = (parts, -1) if SITES[own.reads].parts == "head" else (-1,)
    shaped = replace(own, function=lambda states: own(states[:, 0].unflatten(1, shape)))
    return Applied(States(at, (layer, own.reads)), shaped)

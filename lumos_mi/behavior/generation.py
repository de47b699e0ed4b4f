"""Having a model write, greedily or by seeded samples, and keeping each token's probability."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lumos_mi.facts.templates import Span
from lumos_mi.models.model import Model
from lumos_mi.models.sampling import Sampler
from lumos_mi.prompts.rows import Text


class Written(NamedTuple):
    """`ends` is the length of the text after each token, and `is_cut` whether the token limit ended it."""

    text: str
    ends: Callable[[], list[float]]
    logprobs: list[float]
    is_cut: bool

    def confidence(self, span: Span) -> float:
        """The length-normalised probability of the tokens that wrote these characters."""
        tokens = zip(self.logprobs, pairwise(self.ends()), strict=True)
        return float(np.exp(np.mean([value for value, (a, b) in tokens if a < span[1] and b > span[0]])))


def write(
    model: Model, prompts: Sequence[Text], limits: Sequence[int], stop: re.Pattern[str], sampler: Sampler
) -> list[Written]:
    """Each prompt's reply, after any thought: until the model ends its turn, it matches `stop`, or the limit comes."""
    rows = model.encode(prompts)
    outputs = model.outputs(rows, also_ending=model.control_tokens)
    for row, limit in zip(rows, limits, strict=True):
        model.room(row, limit)

    def ended(row: int, tokens: Sequence[int]) -> bool:
        return outputs.has_ended(row, tokens) or stop.search(outputs.reply(row, tokens).reply) is not None

    def written(row: int, tokens: list[int]) -> Written:
        reply = outputs.reply(row, tokens).reply

        def ends() -> list[float]:
            thought = len(outputs.text(row, tokens)) - len(reply)
            # A character of several tokens decodes as U+FFFD, and counts as a half until it is whole.
            texts = (outputs.text(row, tokens[:count]) for count in range(len(tokens) + 1))
            return [len(prefix.rstrip("\ufffd")) + prefix.endswith("\ufffd") / 2 - thought for prefix in texts]

        return Written(reply, ends, sampler.logprobs[row], not ended(row, tokens))

    def finished(row: int, tokens: Sequence[int]) -> bool:
        return len(tokens) >= limits[row] or ended(row, tokens)

    made = model.continue_rows(rows, max(limits), finished, choose=sampler, expected=min(limits) * 2 // 3)
    return [written(row, tokens) for row, tokens in enumerate(made)]

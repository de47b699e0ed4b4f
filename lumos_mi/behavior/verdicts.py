"""The model's verdicts on answers. Each is asked for twice, with the two verdict words in either order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from lumos_mi.core.errors import ModelError
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Text
from lumos_mi.store.capture import capture
from lumos_mi.store.reader import Store

_ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Verdicts:
    """Answers that read alike are judged once.

    Attributes:
        scores: A row for each answer. `yes` and `no` are the shares of its two prompts whose likeliest next token is
            that verdict, and `p_correct` is the mean probability of Yes, among the two verdicts.
        which: The number of each answer among the distinct ones.
    """

    scores: pd.DataFrame
    which: Int[np.ndarray, "answer"]
    store: Store

    @property
    def firsts(self) -> Int[np.ndarray, "distinct"]:
        """Where each distinct answer first stands."""
        return np.unique(self.which, return_index=True)[1]

    def states(self, layer: int) -> Float[np.ndarray, "distinct d_model"]:
        """The state that speaks the verdict, averaged over the two prompts."""
        states = self.store.read("resid_post", layer)
        return states.reshape(-1, 2, states.shape[-1]).mean(1)


def deciding_tokens(model: Model, prompt: Text, words: Sequence[str]) -> tuple[str, list[int]]:
    """What must follow a prompt so that one token tells some words apart, and each word's token."""
    for gap in ("", " "):
        bare, *worded = (row.ids for row in model.encode([prompt.then(gap), *(prompt.then(f" {w}") for w in words)]))
        tokens = [ids[len(bare)] for ids in worded if len(ids) > len(bare) and ids[: len(bare)] == bare]
        if len(set(tokens)) == len(words):
            return gap, tokens
    raise ModelError(f"{model.name} has no first token that tells {' and '.join(words)} apart. Choose other words.")


@contextmanager
def judge(model: Model, prompts: Sequence[tuple[Text, Text]], words: Sequence[str]) -> Iterator[Verdicts]:
    """`words` are those for a right answer and for a wrong one. The states can be read inside the block."""
    which, distinct = pd.factorize(pd.Series(list(prompts)))
    gap, tokens = deciding_tokens(model, prompts[0][0], words)
    with capture(model, [prompt.then(gap) for pair in distinct for prompt in pair]) as store:
        tops, margins = [], []
        for part in torch.from_numpy(store.read("resid_post", model.n_layers - 1)).split(_ROWS_AT_ONCE):
            logits = model.logits(part).float()
            tops.append(logits.argmax(-1))
            margins.append(logits[:, tokens[0]] - logits[:, tokens[1]])
        spoken, chances = torch.cat(tops).numpy(), torch.cat(margins).double().sigmoid().numpy()
        scores = np.c_[spoken == tokens[0], spoken == tokens[1], chances].reshape(-1, 2, 3).mean(1)
        yield Verdicts(pd.DataFrame(scores[which], columns=["yes", "no", "p_correct"]), which, store)

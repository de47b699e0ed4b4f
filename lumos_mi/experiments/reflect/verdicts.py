"""The model's verdict on an answer, asked with "Yes" under each of the two letters in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float

from lumos_mi.core.errors import ModelError
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Text
from lumos_mi.store.capture import capture
from lumos_mi.store.reader import Store

_ROWS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Verdicts:
    """For each answer, over its two prompts.

    Attributes:
        yes, no: The share of the prompts whose likeliest next token is that verdict's letter. The rest is unparsed.
        p_correct: The mean probability of "Yes", among the two letters.
    """

    yes: Float[np.ndarray, "answer"]
    no: Float[np.ndarray, "answer"]
    p_correct: Float[np.ndarray, "answer"]
    store: Store

    def states(self, layer: int) -> Float[np.ndarray, "answer d_model"]:
        """The state that speaks the verdict, averaged over the two prompts."""
        return self.store.read("resid_post", layer).reshape(len(self.yes), 2, -1).mean(1)


def _letter_tokens(model: Model, prompt: Text) -> tuple[str, list[int]]:
    """What must follow a prompt so that one token tells A from B, and those two tokens."""
    for gap in ("", " "):
        bare, *lettered = (row.ids for row in model.encode([prompt.then(end) for end in (gap, " A", " B")]))
        if all(ids[:-1] == bare for ids in lettered) and lettered[0] != lettered[1]:
            return gap, [ids[-1] for ids in lettered]
    raise ModelError(f"{model.name} has no tokens of their own for the letters A and B, so it cannot give a verdict.")


def judge(model: Model, prompts: Sequence[tuple[Text, Text]]) -> Verdicts:
    """Each pair of prompts has "Yes" as A, and then as B. The caller closes the store."""
    gap, letters = _letter_tokens(model, prompts[0][0])
    store = capture(model, [prompt.then(gap) for pair in prompts for prompt in pair])
    tops, margins = [], []
    for part in torch.from_numpy(store.read("resid_post", model.n_layers - 1)).split(_ROWS_AT_ONCE):
        logits = model.logits(part).float()
        tops.append(logits.argmax(-1))
        margins.append(logits[:, letters[0]] - logits[:, letters[1]])
    spoken = torch.cat(tops).reshape(-1, 2).numpy()
    chances = (torch.cat(margins).reshape(-1, 2).double() * torch.tensor([1, -1])).sigmoid().numpy()
    return Verdicts((spoken == letters).mean(1), (spoken == letters[::-1]).mean(1), chances.mean(1), store)

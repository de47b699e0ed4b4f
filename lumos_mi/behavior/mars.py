"""MARS (Bakman et al.): an answer's log-probability, with more weight on the phrases that carry its meaning."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers as tf
from jaxtyping import Float
from scipy.special import softmax

from lumos_mi.core.errors import ModelError
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Text

_TEMPERATURE, _LONGEST = 0.1, 512


class Importance:
    """A token classifier with three outputs: a phrase begins here, it goes on, and how much it matters."""

    def __init__(self, name: str) -> None:
        try:
            self._model: Any = tf.AutoModelForTokenClassification.from_pretrained(name).eval()
            self._tokenizer: Any = tf.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot load {name} as MARS's importance model: {str(error)[:200]}") from error
        if self._model.config.num_labels != 3:
            raise ModelError(f"{name} has {self._model.config.num_labels} outputs, and MARS's importance model has 3.")

    @torch.no_grad()
    def phrases(self, question: str, answer: str) -> list[tuple[int, float]]:
        """The character at which each phrase of the answer begins, and its importance from 0 to 1."""
        words = list(re.finditer(r"\w+|[^\w\s]", answer))
        split = [word[0] for word in words]
        pair = self._tokenizer([question], split, is_split_into_words=True, truncation=True, max_length=_LONGEST)
        logits = self._model(**{name: torch.tensor([ids]) for name, ids in pair.items()}).logits[0]
        found: list[tuple[int, float]] = []
        for number, word in enumerate(words):
            if tokens := pair.word_to_tokens(number, sequence_index=1):
                begins, goes_on, matters = logits[tokens.start]
                if not found or begins >= goes_on:
                    found.append((word.start(), float(matters.sigmoid())))
        return found


def mars_score(logprobs: Float[np.ndarray, "token"], begins: Sequence[int], phrases: list[tuple[int, float]]) -> float:
    """Half the mean log-probability, and half a mean over phrases by their importance.

    `begins` has each token's first character that is not a space. Phrases that share a token count as one.
    """
    if not phrases:
        return float(logprobs.mean())
    starts, importance = np.array(phrases).T
    breaks = [start for start in starts[1:] if start in begins]
    of_phrase, of_token = (np.searchsorted(breaks, places, side="right") for places in (starts, begins))
    weights = softmax(np.bincount(of_phrase, importance) / np.bincount(of_phrase) / _TEMPERATURE)
    return float((logprobs.mean() + weights @ (np.bincount(of_token, logprobs) / np.bincount(of_token))) / 2)


def mars_scores(
    model: Model, importance: Importance, prompts: Sequence[Text], questions: Sequence[str], answers: Sequence[str]
) -> list[float]:
    rows, found = model.encode(prompts, answers), []
    for row, logprobs, question, answer in zip(rows, model.token_scores(rows), questions, answers, strict=True):
        spans, before = (row.offsets[token] for token in row.scored), len(row.text) - len(answer)
        begins = [end - len(row.text[start:end].lstrip()) - before for start, end in spans]
        found.append(mars_score(logprobs.numpy(), begins, importance.phrases(question, answer)))
    return found

"""The prompt that gives the letter, and the states that it holds at the end of each option and at its own end."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float, Int

from lumos_mi.behavior.prompts import Prompter, Question, lettered
from lumos_mi.behavior.verdicts import deciding_tokens
from lumos_mi.facts.readers.quizzes import LETTERS
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Row, Text


@dataclass(frozen=True, eq=False)
class Lettered:
    """Questions that have equally many options, asked zero-shot. `tokens` are those of their letters."""

    model: Model
    prompter: Prompter
    questions: Sequence[Question]
    gap: str
    tokens: list[int]

    @classmethod
    def of(cls, model: Model, prompter: Prompter, questions: Sequence[Question]) -> "Lettered":
        letters = list(LETTERS[: len(questions[0].options)])
        return cls(
            model, prompter, questions, *deciding_tokens(model, prompter.ask(questions[0], 0, "zero_shot"), letters)
        )

    @property
    def right(self) -> Int[np.ndarray, "question"]:
        """The place of each right option."""
        return np.array([question.first_place for question in self.questions])

    def text(self, question: Question, draw: int = 0) -> Text:
        """Its next token is the letter."""
        return self.prompter.ask(question, draw, "zero_shot").then(self.gap)

    def row(self, question: Question, draw: int = 0) -> tuple[Row, list[int]]:
        """The prompt's tokens, and the position of the line break that closes each option."""
        (row,), shown = self.model.encode([self.text(question, draw)]), question.shown(draw)
        start = row.text.rindex(lettered(shown))
        breaks = (start + len(lettered(shown[: place + 1])) for place in range(len(shown)))
        return row, [row.tokens_in((at, at + 1))[0] for at in breaks]

    def to_each_option(self, question: Question) -> list[Text]:
        """The prompt as far as each line break. A causal model has the same states there as in the whole prompt."""
        (row, breaks), whole = self.row(question), self.text(question)
        return [replace(whole, text=whole.text[: row.offsets[at][1]], opens_reply=False) for at in breaks]

    def letter_logits(
        self, states: Float[np.ndarray | torch.Tensor, "*batch d_model"]
    ) -> Float[np.ndarray, "*batch letter"]:
        return centred(self.model.logits(torch.as_tensor(states), self.tokens).double().numpy())


def centred(scores: Float[np.ndarray, "*batch place"]) -> Float[np.ndarray, "*batch place"]:
    return scores - scores.mean(-1, keepdims=True)

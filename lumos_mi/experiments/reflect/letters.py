"""Where the right option is lost on its way to the letter.

Moving every option on by one letter changes which letter is right, and nothing else. States of that prompt are patched
into the first, and the shift toward the new letter shows which states carry what the letter has of the right option.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from lumos_mi.behavior.prompts import Prompter, Question, lettered
from lumos_mi.behavior.verdicts import deciding_tokens
from lumos_mi.core.stats import means, rates
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.facts.readers.quizzes import LETTERS
from lumos_mi.models.model import Model
from lumos_mi.patching.donor import Cell, donated, final_states
from lumos_mi.prompts.rows import Row, Text
from lumos_mi.runs.work import Work

ROLES = ("option_ends", "after_options", "last_token")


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


def _shifts(asked: Lettered, question: Question, layers: list[int]) -> list[float]:
    model, ((row, ends), (moved, moved_ends)) = asked.model, (asked.row(question, draw) for draw in (0, 1))
    # An option's end is its last token and its line break. What follows the options is the same in both prompts.
    after = min(len(row.ids) - ends[-1], len(moved.ids) - moved_ends[-1])
    own, theirs = (
        [[at - back for at in breaks for back in (1, 0)], [*range(len(ids) - after + 1, len(ids) - 1)], [len(ids) - 1]]
        for breaks, ids in ((ends, row.ids), (moved_ends, moved.ids))
    )
    aligned = [dict(zip(*role, strict=True)) for role in zip(own, theirs, strict=True)]
    writes = donated(model, moved, [Cell("resid_post", layer, role) for role in aligned for layer in layers])
    logits = asked.letter_logits(final_states(model, row, writes))
    margins = logits[:, (question.first_place + 1) % len(asked.tokens)] - logits[:, question.first_place]
    # The last token's state at the last layer is all that the letter depends on, so it gives the whole shift.
    return [float(shift) for shift in np.r_[margins[-1], margins[1:]] - margins[0]]


def path_table(
    asked: Lettered,
    readable: dict[str, Float[np.ndarray, "question layer"]],
    layers: list[int],
    groups: Int[np.ndarray, "question"],
    settings: ReflectSettings,
    work: Work,
) -> pd.DataFrame:
    """By layer: the accuracy of each probe, and the shift in logits that patching each role gives."""
    found = {name: rates(hits, groups, settings.seed) for name, hits in readable.items()}
    if len(chosen := np.random.default_rng(settings.seed).permutation(len(asked.questions))[: settings.pairs]):
        questions = [asked.questions[index] for index in chosen]
        shifts = work.in_parts("Patching", questions, 4, lambda some: [_shifts(asked, own, layers) for own in some])
        whole, *cells = means(np.array(shifts), groups[chosen], settings.seed)
        work.claims.test("letter_follows_option", whole, n=len(set(groups[chosen])))
        found |= {role: cells[n * len(layers) :][: len(layers)] for n, role in enumerate(ROLES)}
        found["whole_prompt"] = [whole] * len(layers)
    return pd.DataFrame(
        {"measure": name, "layer": layer} | estimate._asdict()
        for name, estimates in found.items()
        for layer, estimate in zip(layers, estimates, strict=True)
    )

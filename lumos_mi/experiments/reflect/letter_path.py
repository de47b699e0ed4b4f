"""Where the right option is lost on its way to the letter.

Moving every option on by one letter changes which letter is right, and nothing else. States of that prompt are patched
into the first, and the shift toward the new letter shows which states carry what the letter has of the right option.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lumos_mi.behavior.prompts import Question
from lumos_mi.core.stats import means, rates
from lumos_mi.experiments.reflect.lettered import Lettered
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.models.interventions import Intervention, Read, Write, points
from lumos_mi.models.metrics import States
from lumos_mi.runs.parts import in_parts
from lumos_mi.runs.work import Work

ROLES = ("option_ends", "after_options", "last_token")


class Patched(NamedTuple):
    """Shifts in logits. For each of the `chosen` questions: the whole shift, and then each role's at each layer."""

    chosen: Int[np.ndarray, "pair"]
    shifts: Float[np.ndarray, "pair cell"]


def patched_shifts(asked: Lettered, layers: list[int], settings: ReflectSettings, work: Work) -> Patched:
    chosen = np.random.default_rng(settings.seed).permutation(len(asked.questions))[: settings.pairs]

    def compute(some: Sequence[Question]) -> list[list[float]]:
        return [_shifts(asked, question, layers) for question in some]

    questions = [asked.questions[index] for index in chosen]
    return Patched(
        chosen, np.array(in_parts(work, asked.model, "Patching", questions, 4, compute, asked.prompter.record()))
    )


def _shifts(asked: Lettered, question: Question, layers: list[int]) -> list[float]:
    model, ((row, ends), (moved, moved_ends)) = asked.model, (asked.row(question, draw) for draw in (0, 1))
    # An option's end is its last token and its line break. What follows the options is the same in both prompts.
    after = min(len(row.ids) - ends[-1], len(moved.ids) - moved_ends[-1])
    own, theirs = (
        [[at - back for at in breaks for back in (1, 0)], [*range(len(ids) - after + 1, len(ids) - 1)], [len(ids) - 1]]
        for breaks, ids in ((ends, row.ids), (moved_ends, moved.ids))
    )
    donor = model.read([moved], Read("resid_post", layers, points((0, at) for role in theirs for at in role)))
    cells = [
        Intervention(
            [Write("resid_post", layer, points((0, at) for at in role), 0.0, states[:, index], np.arange(len(role)))]
            if role
            else []
        )
        for role, states in zip(own, donor.split([len(role) for role in own]), strict=True)
        for index, layer in enumerate(layers)
    ]
    logits = asked.letter_logits(
        model.intervene([row], [Intervention(), *cells], States(points([(0, own[-1][0])])))[:, 0]
    )
    margins = logits[:, (question.first_place + 1) % len(asked.tokens)] - logits[:, question.first_place]
    # The last token's state at the last layer is all that the letter depends on, so it gives the whole shift.
    return [float(shift) for shift in np.r_[margins[-1], margins[1:]] - margins[0]]


def path_table(
    readable: dict[str, Float[np.ndarray, "question layer"]],
    patched: Patched,
    layers: list[int],
    groups: Int[np.ndarray, "question"],
    seed: int,
) -> pd.DataFrame:
    """By layer: the accuracy of each probe, and the shift in logits that patching each role gives."""
    found = {name: rates(hits, groups, seed) for name, hits in readable.items()}
    if len(patched.chosen):
        whole, *cells = means(patched.shifts, groups[patched.chosen], seed)
        found |= {role: cells[n * len(layers) :][: len(layers)] for n, role in enumerate(ROLES)}
        found["whole_prompt"] = [whole] * len(layers)
    return pd.DataFrame(
        {"measure": name, "layer": layer} | estimate._asdict()
        for name, estimates in found.items()
        for layer, estimate in zip(layers, estimates, strict=True)
    )

"""A repair without the right answer: an edit moves the state that speaks the letter toward what the probe reads.

Everything is fitted on the first fold, from the model's own letters and the probe's readings. The other folds score it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from lumos_mi.causal.controls import numbered, random_like
from lumos_mi.causal.trial import Trial, run_trial
from lumos_mi.core.claims import Claims
from lumos_mi.core.folds import split_subjects
from lumos_mi.core.names import by_stratum
from lumos_mi.core.stats import means, rates, ratio, top_hits, wide
from lumos_mi.experiments.reflect.letters import Lettered
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.models.interventions import Write, points
from lumos_mi.patching.donor import final_states
from lumos_mi.runs.work import Work

_STRENGTHS = (1.0, 2.0, 4.0)
_SEARCHED, _SCORED = 32, 400
# The earliest layer is taken whose letters follow the probe nearly as often as the best layer's.
_NEARLY = 0.05
_RIVALS = ["letter", "letter_corrected", "picks", "probe"]
# Which edit it is, its layer and its strength. Edit 0 is the repair, 1 follows another question's probe, and the rest
# are random directions of the repair's norm.
Setting = tuple[int, int, float]


@dataclass(frozen=True, eq=False)
class _Editor:
    """`directions` has, for each edit and layer, how the last state moves with each letter's logit."""

    asked: Lettered
    letters: Float[np.ndarray, "question place"]
    readings: Float[np.ndarray, "question place"]
    donors: np.ndarray
    directions: dict[int, Float[np.ndarray, "edit place d_model"]]

    def vector(self, index: int, setting: Setting) -> Float[np.ndarray, "d_model"]:
        edit, layer, strength = setting
        own, used = (
            strength * self.readings[n] - self.letters[index]
            for n in (index, self.donors[index] if edit == 1 else index)
        )
        size, moved = np.linalg.norm(own @ self.directions[layer][0]), used @ self.directions[layer][edit]
        return moved * size / (np.linalg.norm(moved) + 1e-12)

    def run(self, index: int, settings: Sequence[Setting]) -> list[list[float]]:
        """The letters' logits under each edit; and, last, whether the first leaves a letter the likeliest token."""
        model = self.asked.model
        (row,) = model.encode([self.asked.text(self.asked.questions[index])])
        at = points([(0, len(row.ids) - 1)])
        vectors = (torch.from_numpy(self.vector(index, setting))[None].float() for setting in settings)
        writes = [Write("resid_post", own[1], at, 1.0, vector) for own, vector in zip(settings, vectors, strict=True)]
        states = final_states(model, row, writes)[1:]
        is_letter = int(model.logits(states[0]).argmax()) in self.asked.tokens
        return [*self.asked.letter_logits(states).tolist(), [float(is_letter)] * len(self.asked.tokens)]


def repair_tables(
    asked: Lettered,
    hits: pd.DataFrame,
    letters: Float[np.ndarray, "question place"],
    readings: Float[np.ndarray, "question place"],
    states: dict[int, Float[np.ndarray, "question d_model"]],
    settings: ReflectSettings,
    work: Work,
) -> dict[str, pd.DataFrame]:
    """`readings` are the probe's held-out scores, and `states` those of the last token, from the probe's layer on."""
    rng, is_fitting = (
        np.random.default_rng([settings.seed, 1]),
        split_subjects(hits["group"].to_numpy(), hits["fold"].to_numpy()),
    )
    fitting, held = (rng.permutation(np.flatnonzero(mask)) for mask in (is_fitting, ~is_fitting))
    directions = {}
    for layer, x in states.items():
        fitted = np.linalg.lstsq(
            letters[fitting] - letters[fitting].mean(0), x[fitting] - x[fitting].mean(0), rcond=1e-4
        )[0]
        directions[layer] = np.stack(
            [fitted, fitted, *(random_like(fitted, rng, None) for _ in range(settings.controls))]
        )
    editor = _Editor(asked, letters, readings * letters[fitting].std(), rng.permutation(len(hits)), directions)

    def edited(label: str, indices: np.ndarray, tried: list[Setting]) -> Float[np.ndarray, "question setting place"]:
        return np.array(work.in_parts(label, indices.tolist(), 16, lambda some: [editor.run(n, tried) for n in some]))

    def follows(tried: list[Setting]) -> Float[np.ndarray, "setting"]:
        logits = edited("Searching for a repair", fitting[:_SEARCHED], tried)[:, :-1]
        return (logits.argmax(-1) == readings[fitting[:_SEARCHED]].argmax(-1)[:, None]).mean(0)

    def earliest(shares: Float[np.ndarray, "point"], _: int) -> int:
        by_layer = shares.reshape(len(states), -1)
        index = np.argmax(by_layer.max(1) >= shares.max() - _NEARLY)
        return int(index * len(_STRENGTHS) + by_layer[index].argmax())

    grid, scored = list(product(states, _STRENGTHS)), np.sort(held[:_SCORED])
    score = partial(edited, "Scoring the repair", scored)
    trial: Trial[Any, Any] = run_trial(
        lambda point, edit: (edit, *point), grid, 1 + settings.controls, follows, score, earliest
    )
    earned = top_hits(trial.results[:, :-1].swapaxes(0, 1), asked.right[scored]).T
    search = pd.DataFrame(grid, columns=["layer", "strength"]).assign(follows_probe=trial.searched)
    return {
        "letter_repair": _scored(hits.iloc[scored], earned, trial.results[:, -1, 0], work.claims),
        "letter_search": search.assign(chosen=[point == trial.point for point in grid]),
    }


def _scored(
    hits: pd.DataFrame, earned: Float[np.ndarray, "question edit"], is_letter: np.ndarray, claims: Claims
) -> pd.DataFrame:
    table, seed = [], claims.seed
    for stratum, chosen in by_stratum(hits["stratum"].to_numpy()).items():
        # A repair after which the model would write something else than a letter has not given the right one.
        own = hits[chosen].assign(repair=earned[chosen, 0] * is_letter[chosen], wrong_donor=earned[chosen, 1])
        own["best_random"] = earned[chosen, 2 + earned[chosen, 2:].mean(0).argmax()]
        groups, names = own["group"].to_numpy(), [*_RIVALS, "repair", "wrong_donor", "best_random"]
        gains = {f"over_{name}": own["repair"] - own[name] for name in names if name not in ("probe", "repair")}
        found = dict(zip(names, rates(own[names].to_numpy(), groups, seed), strict=True))
        found |= dict(zip(gains, means(np.stack(list(gains.values()), 1), groups, seed, bounds=(-1, 1)), strict=True))
        found["gap_closed"] = ratio(
            gains["over_letter"].to_numpy(), (own["probe"] - own["letter"]).to_numpy(), groups, seed
        )
        guesses, here = dict(own[["chance", "commonest_answer", "options_alone"]].items()), claims.at(stratum=stratum)
        rivals = guesses | dict(own[["letter", "wrong_donor"]].items()) | numbered(earned[chosen, 2:].T)
        claimed = here.beats("letter_repair", own["repair"], rivals, groups)
        corrected = guesses | {"letter_corrected": own["letter_corrected"]}
        is_ahead = here.beats("repair_beats_letter_corrected", own["repair"], corrected, groups)
        verdicts = {"claimed": claimed, "beats_letter_corrected": is_ahead}
        table.append(
            {"stratum": stratum, "n": len(own), "is_letter": is_letter[chosen].mean()} | wide(found) | verdicts
        )
    return pd.DataFrame(table)

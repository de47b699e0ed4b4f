"""A repair without the right answer: an edit moves the state that speaks the letter toward what the probe reads.

Everything is fitted on the first fold, from the model's own letters and the probe's readings. The other folds score it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from lumos_mi.core.claims import beats
from lumos_mi.core.names import by_stratum
from lumos_mi.core.stats import means, rates, ratio, top_hits, wide
from lumos_mi.experiments.reflect.lettered import Lettered
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.models.interventions import Intervention, Write, points
from lumos_mi.models.metrics import States
from lumos_mi.runs.parts import in_parts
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
        edits = [
            Intervention(
                [Write("resid_post", setting[1], at, 1.0, torch.from_numpy(self.vector(index, setting))[None].float())]
            )
            for setting in settings
        ]
        states = model.intervene([row], edits, States(at))[:, 0]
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
    rng, is_fitting = np.random.default_rng([settings.seed, 1]), hits["fold"].to_numpy() == 0
    fitting, held = (rng.permutation(np.flatnonzero(mask)) for mask in (is_fitting, ~is_fitting))
    directions = {}
    for layer, x in states.items():
        fitted = np.linalg.lstsq(
            letters[fitting] - letters[fitting].mean(0), x[fitting] - x[fitting].mean(0), rcond=1e-4
        )[0]
        directions[layer] = np.stack([fitted, fitted, *rng.normal(size=(settings.controls, *fitted.shape))])
    editor = _Editor(asked, letters, readings * letters[fitting].std(), rng.permutation(len(hits)), directions)

    def edited(label: str, indices: np.ndarray, tried: list[Setting]) -> Float[np.ndarray, "question setting place"]:
        made_of = [asked.prompter.record(), asked.questions, tried, settings.seed, readings.argmax(1)]
        return np.array(
            in_parts(
                work,
                asked.model,
                label,
                indices.tolist(),
                16,
                lambda some: [editor.run(n, tried) for n in some],
                made_of,
            )
        )

    edits, layers, searched = range(2 + settings.controls), list(states), fitting[:_SEARCHED]
    logits = edited("Searching for a repair", searched, list(product(edits, layers, _STRENGTHS)))[:, :-1]
    follows = (logits.argmax(-1) == readings[searched].argmax(-1)[:, None]).mean(0).reshape(len(edits), len(layers), -1)
    chosen = []
    for edit, shares in enumerate(follows):
        index = int(np.argmax(shares.max(1) >= shares.max() - _NEARLY))
        chosen.append((edit, layers[index], _STRENGTHS[shares[index].argmax()]))
    scored = np.sort(held[:_SCORED])
    logits = edited("Scoring the repair", scored, chosen)
    earned = top_hits(logits[:, :-1].swapaxes(0, 1), asked.right[scored]).T
    search = pd.DataFrame(product(layers, _STRENGTHS), columns=["layer", "strength"]).assign(
        follows_probe=follows[0].ravel()
    )
    search["chosen"] = (search["layer"] == chosen[0][1]) & (search["strength"] == chosen[0][2])
    return {
        "letter_repair": _scored(hits.iloc[scored], earned, logits[:, -1, 0], settings.seed),
        "letter_search": search,
    }


def _scored(
    hits: pd.DataFrame, earned: Float[np.ndarray, "question edit"], is_letter: np.ndarray, seed: int
) -> pd.DataFrame:
    table: list[dict[str, Any]] = []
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
        rivals = own[["chance", "commonest_answer", "options_alone", "letter", "wrong_donor", "best_random"]].to_numpy()
        claimed = beats(own["repair"].to_numpy(), rivals, groups, seed)
        is_ahead = beats(own["repair"].to_numpy(), np.c_[rivals[:, :3], own["letter_corrected"]], groups, seed)
        verdicts = {"claimed": claimed, "beats_letter_corrected": is_ahead}
        table.append(
            {"stratum": stratum, "n": len(own), "is_letter": is_letter[chosen].mean()} | wide(found) | verdicts
        )
    return pd.DataFrame(table)

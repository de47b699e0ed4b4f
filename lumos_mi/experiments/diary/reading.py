"""Reading the number of entries from a diarist's states, with probes that are fitted on trained diarists."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from lumos_mi.experiments.diary.contexts import Context
from lumos_mi.experiments.diary.world import TRAINED, Diarist
from lumos_mi.facts.trials import FOLDS
from lumos_mi.models.interventions import Read, points
from lumos_mi.models.model import Model
from lumos_mi.probes.arrays import label_task
from lumos_mi.probes.tasks import FEWEST_PER_CLASS


def can_read(diarists: Sequence[Diarist]) -> bool:
    """Whether enough of them are trained diarists, with each number of entries."""
    highest = max(len(own.entries) for own in diarists)
    sizes = np.bincount([len(own.entries) for own in diarists if own.split == TRAINED], minlength=highest + 1)[1:]
    return bool(sizes.sum() >= 2 * FOLDS and sizes.min() >= FEWEST_PER_CLASS)


def count_scores(
    diarists: Sequence[Diarist], states: Float[np.ndarray, "diarist width"], seed: int, method: str = "logistic"
) -> Float[np.ndarray, "diarist count"]:
    """Column 0 is the score of one entry. A trained diarist is scored by a probe that was fitted on the others.

    Ridge is quicker. But where the counts lie along one line, it all but never names the middle ones.
    """
    counts, is_trained = np.array([(len(own.entries), own.split == TRAINED) for own in diarists]).T
    task = label_task(counts, np.arange(len(counts)), is_trained > 0, None, seed=seed)
    task.right = task.right[:1]
    return task.held_out(states, method, seed=seed).scores[0]


def first_entry_states(
    model: Model, contexts: Sequence[Context], place: str, site: str = "resid_post"
) -> Float[np.ndarray, "diarist layer width"]:
    """Every diarist has a first entry, so the position of this one tells nothing of the count."""
    at = points((index, context.position(place, 1)) for index, context in enumerate(contexts))
    return model.read([context.row for context in contexts], Read(site, range(model.n_layers), at)).numpy()


def name_only_counts(model: Model, diarists: Sequence[Diarist], seed: int) -> Float[np.ndarray, "diarist"]:
    """The count that a probe reads from the name's mean input embedding, before any layer has run; or NaN."""
    if not can_read(diarists):
        return np.full(len(diarists), np.nan)
    rows = model.encode([f" {own.name}" for own in diarists])
    embedded = model.embed(
        [row.ids[slice(*row.tokens_in((1, 1 + len(own.name))))] for row, own in zip(rows, diarists, strict=True)]
    )
    return count_scores(diarists, embedded.numpy(), seed).argmax(1) + 1.0

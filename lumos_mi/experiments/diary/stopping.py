"""Why a model stops recalling: margins, probes, patches, steering and a repair, for one trained model."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import is_above
from lumos_mi.core.names import NEVER_SEEN
from lumos_mi.core.progress import track
from lumos_mi.core.stats import rates
from lumos_mi.experiments.diary import boundaries, contexts
from lumos_mi.experiments.diary.components import component_rows
from lumos_mi.experiments.diary.failures import failure_row
from lumos_mi.experiments.diary.patching import patch_rows
from lumos_mi.experiments.diary.reading import can_read
from lumos_mi.experiments.diary.recall import Language, Recall
from lumos_mi.experiments.diary.repair import repair_rows
from lumos_mi.experiments.diary.score import count_and_exact
from lumos_mi.experiments.diary.set_count import set_count_rows
from lumos_mi.experiments.diary.steering import steering_rows
from lumos_mi.experiments.diary.world import TEST, TRAINED
from lumos_mi.models.model import Model
from lumos_mi.stopping.signals import signal_rows
from lumos_mi.training.checkpoints import through_snapshots

TABLES = (
    "boundaries",
    "margins",
    "stop_curves",
    "stop_probes",
    "stop_gaps",
    "stop_signals",
    "stop_patching",
    "steering",
    "repairs",
)
_MOST_OF_A_SPLIT = 400


def analyse(
    model: Model, language: Language, recalls: Sequence[Recall], folder: Path, *, pairs: int, controls: int, seed: int
) -> dict[str, pd.DataFrame]:
    """The tables in TABLES, and those of the mechanism. One that too few diarists or entries cannot fill is empty.

    `folder` is the model's. If it has snapshots, the model is left with the last one's weights.
    """
    by_split = defaultdict(list)
    for recall in recalls:
        by_split[recall.diarist.split].append(recall)
    recalls = [recall for split, some in by_split.items() if split != NEVER_SEEN for recall in some[:_MOST_OF_A_SPLIT]]
    tables: dict[str, list[dict[str, Any]]] = {name: [] for name in TABLES}
    for context, texts in (
        (contexts.FORCED, contexts.forced(model, language, [recall.diarist for recall in recalls])),
        (contexts.GENERATED, contexts.generated(model, language, recalls)),
    ):
        if (found := boundaries.gather(model, language, texts)) is None:
            continue
        new = boundaries.probe_tables(found, language.design.max_entries, seed)
        new["margins"] = list(boundaries.margin_rows(found, seed))
        new["boundaries"] = found.rows.drop(columns=["text", "position", "subject", "kind"]).to_dict("records")
        highest = language.design.max_entries
        held_out = found.rows[(found.rows["split"] != TRAINED) & (found.rows["entry"] < highest)]
        if len(held_out):
            new["stop_signals"] = signal_rows(held_out, found.states["boundary"][held_out.index], seed)
        if context == contexts.GENERATED:
            # A recall that stops early has no later boundaries, at which the probe might have gone wrong.
            new["stop_gaps"] = [row for row in new["stop_gaps"] if row["unit"] == "boundary"]
            new["stop_patching"] = patch_rows(model, language, found, pairs, seed)
            new["steering"] = steering_rows(found.shared(model, language), highest, controls, seed)
        for name, rows in new.items():
            tables[name] += [{"context": context} | row for row in rows]
    tables["repairs"] = repair_rows(model, language, recalls, seed)
    tables |= _mechanism(model, language, recalls, folder, pairs, controls, seed)
    return {name: pd.DataFrame(rows) for name, rows in tables.items()}


def _mechanism(
    model: Model, language: Language, recalls: Sequence[Recall], folder: Path, pairs: int, controls: int, seed: int
) -> dict[str, list[dict[str, Any]]]:
    """A model that has not learned the count has no mechanism to trace, so it gets none of these tables."""
    people = [recall.diarist for recall in recalls]
    tested = count_and_exact(recall.verdict.outcome for recall in recalls if recall.diarist.split == TEST)
    (accuracy, _), chance = rates(tested, np.arange(len(tested)), seed), 1 / language.design.max_entries
    if not can_read(people) or not is_above(accuracy, chance):
        return {}
    texts = contexts.forced(model, language, people)
    tables = {"components": component_rows(model, language, texts, pairs, seed)}
    plan, tables["set_count"] = set_count_rows(model, language, texts, controls, seed)
    tables["failures"] = [failure_row(model, language, texts, recalls, plan, seed)]
    steps = track(through_snapshots(folder, model.hf), "Checkpoints", unit="checkpoint")
    if followed := [{"step": step} | failure_row(model, language, texts, None, plan, seed) for step in steps]:
        tables["over_training"] = followed
    return tables

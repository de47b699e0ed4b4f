"""Why a decoder stops recalling: margins, probes, patches, steering and a repair, for one trained model."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import NEVER_SEEN
from lumos_mi.experiments.diary import boundaries, contexts
from lumos_mi.experiments.diary.patching import patch_rows
from lumos_mi.experiments.diary.recall import Language, Recall
from lumos_mi.experiments.diary.repair import repair_rows
from lumos_mi.experiments.diary.steering import steering_rows
from lumos_mi.models.model import Model

TABLES = ("boundaries", "margins", "stop_curves", "stop_probes", "stop_gaps", "stop_patching", "steering", "repairs")
_MOST_OF_A_SPLIT = 400


def analyse(
    model: Model, language: Language, recalls: Sequence[Recall], *, pairs: int, controls: int, seed: int
) -> dict[str, pd.DataFrame]:
    """The tables in TABLES. One that too few diarists or whole entries cannot fill is empty."""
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
        new["boundaries"] = found.rows.drop(columns="diarist").to_dict("records")
        if context == contexts.GENERATED:
            # A recall that stops early has no later boundaries, at which the probe might have gone wrong.
            new["stop_gaps"] = [row for row in new["stop_gaps"] if row["unit"] == "boundary"]
            new["stop_patching"] = patch_rows(model, language, found, pairs, seed)
            new["steering"] = steering_rows(model, language, found, controls, seed)
        for name, rows in new.items():
            tables[name] += [{"context": context} | row for row in rows]
    tables["repairs"] = repair_rows(model, language, recalls, seed)
    return {name: pd.DataFrame(rows) for name, rows in tables.items()}

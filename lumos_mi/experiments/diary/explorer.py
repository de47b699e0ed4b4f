"""Each recall as an interactive view, with the stop margin after each entry."""

from typing import Any

import pandas as pd

from lumos_mi.core.errors import InputError
from lumos_mi.experiments.diary.score import pieces_of
from lumos_mi.runs.tables import Tables, where
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer


def recalls_view(tables: Tables, settings: dict[str, Any]) -> Explorer:
    if "per_diarist" not in tables:
        raise InputError("This run has no recalls yet. Run its stage evaluate.")
    diarists, boundaries = tables["per_diarist"], {}
    own = where(tables.get("boundaries", pd.DataFrame()), context="self_generated")
    margins = {(row.setup, row.name, row.entry): row.margin for row in own.itertuples()}
    for row in diarists.itertuples():
        boundaries[row.Index] = [
            {"text": text, "margin": margins.get((row.setup, row.name, number))}
            | {"remark": "it should stop here" if number == row.entries else ""}
            for number, text in enumerate(filter(None, pieces_of(row.recalled)), 1)
        ]
    return rows_view(
        "Recalled diaries",
        "diarist",
        diarists,
        listed=["name", "setup", "split", "entries", "recalled_entries", "outcome"],
        filters=["setup", "split", "outcome", "entries"],
        verbatim={"recalled": "The recall", "truth": "The diary"},
        boundaries=boundaries,
    )

"""The view of a patching sweep: its cells, and the pairs behind each."""

import numpy as np
import pandas as pd

from lumos_mi.core.files import plain
from lumos_mi.views.explorer.view import Data, Explorer, rounded
from lumos_mi.views.heatmap import patching_title
from lumos_mi.views.latex import rules

MOST_COLUMNS, MOST_VALUES = 128, 500_000
_AXES = ("span", "sender", "role", "position", "head", "neuron")


def patching_view(cells: pd.DataFrame, per_pair: pd.DataFrame, pairs: pd.DataFrame) -> Explorer:
    """From `to_frame()`, `to_frame(per_example=True)` and the table of pairs."""
    axis, notes = next(name for name in _AXES if name in cells), []
    sizes = cells["effect"].abs().groupby(cells[axis], sort=False).max()
    if len(sizes) > MOST_COLUMNS:
        notes.append(f"Only the {MOST_COLUMNS} {axis}s with the largest effects are shown, of {len(sizes):,}.")
        cells = cells[cells[axis].isin(sizes.nlargest(MOST_COLUMNS).index)]
    if len(pairs) > (most := MOST_VALUES // len(cells)):
        notes.append(f"A cell lists a random {most:,} of the {len(pairs):,} pairs. Its own value is of all.")
        pairs = pairs.sample(most, random_state=0).sort_index()
    layers, keys = cells["layer"].unique().tolist(), pd.MultiIndex.from_frame(cells[["layer", axis]])
    first = cells[cells["layer"] == layers[0]]
    names = first.get("token", first[axis].map(lambda n: n if isinstance(n, str) else f"{axis} {n}"))
    scores = per_pair.pivot(index=["layer", axis], columns="pair", values="score").reindex(keys, columns=pairs.index)
    measures = cells.filter(regex="^(n|(score|effect|normalized)(_low|_high|_n)?)$")
    data: Data = {
        "kind": "patching",
        "notes": notes,
        "title": patching_title(cells),
        "restoring": bool(cells["direction"].iloc[0] == "restore"),
        "layers": layers,
        "names": names.tolist(),
        "areTokens": "token" in first,
        "cells": {name: rounded(values, 4) for name, values in measures.items()},
        "pairs": plain(pairs.replace({np.nan: None})),
        "scores": rounded(scores, 5),
        "latex": rules(pairs.astype(str).fillna("").to_numpy().ravel()),
    }
    return Explorer(data["title"], data)

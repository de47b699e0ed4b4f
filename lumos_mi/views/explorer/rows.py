"""The view of rows, such as facts: filters, a list, and each one's story; reached from curves and a ladder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.core.files import plain
from lumos_mi.core.names import ALL, ordered_strata
from lumos_mi.views.curves import measure_of
from lumos_mi.views.explorer.view import Data, Explorer, rounded

MOST_ROWS = 20_000
_MOST_CHOICES = 100


class Path(NamedTuple):
    """One number for each row and layer. `kind` is "rank", or "margin" where above zero is right, or "value"."""

    title: str
    kind: str
    values: pd.DataFrame


def by_layer(table: pd.DataFrame, column: str, row: str = "row") -> pd.DataFrame:
    return table.pivot(index=row, columns="layer", values=column)


def as_verdicts(hits: pd.Series) -> pd.Series:
    return hits.map(lambda hit: "" if pd.isna(hit) else {1: "right", 0: "wrong"}.get(hit, "partly"))


def curve_data(curves: pd.DataFrame, title: str, path: str) -> Data:
    """One probe's accuracy by stratum and layer. `path` names the rows' own margins behind it."""
    curves = curves[curves["relation"] == ALL].rename(columns={measure_of(curves): "value"})
    strata = [name for name in ordered_strata(curves["stratum"]) if name != ALL] or [ALL]
    points = curves[curves["stratum"].isin(strata)][["stratum", "layer", "value", "low", "high"]]
    return {"title": title, "path": path, "points": plain(points)}


def rows_view(
    title: str,
    noun: str,
    rows: pd.DataFrame,
    *,
    listed: Sequence[str] = (),
    filters: Sequence[str] = (),
    verbatim: Mapping[str, str] | None = None,
    paths: Mapping[str, Path] | None = None,
    boundaries: Mapping[Any, list[Data]] | None = None,
    **more: Any,
) -> Explorer:
    """Names that are no columns of `rows` are passed over. `paths` and `boundaries` go by its index.

    Args:
        listed: The columns of the list. The others are in a row's story.
        verbatim: Columns to show character for character, with their headings.
        more: `curves`, `ladder`, and `meanings`, which explains the values of some columns.
    """
    notes = []
    if len(rows) > MOST_ROWS:
        notes.append(
            f"The list is a random sample of {MOST_ROWS:,} of the {len(rows):,} {noun}s. The charts are of all."
        )
        rows = rows.sample(MOST_ROWS, random_state=0).sort_index()
    columns = {
        str(name): plain(rounded(own, 4) if own.dtype.kind == "f" else own.tolist()) for name, own in rows.items()
    }
    data: Data = {"kind": "rows", "noun": noun, "notes": notes, "columns": columns}
    data["listed"] = [name for name in listed if name in rows] or list(columns)[:6]
    data["filters"] = [name for name in filters if name in rows and 1 < rows[name].nunique() <= _MOST_CHOICES]
    data["verbatim"] = {name: heading for name, heading in (verbatim or {}).items() if name in rows}
    data["paths"] = {
        name: {"title": own.title, "kind": own.kind, "layers": own.values.columns.tolist()}
        | {"values": rounded(own.values.reindex(rows.index))}
        for name, own in (paths or {}).items()
        if np.isfinite(own.values.to_numpy(dtype=float)).any()
    }
    data["boundaries"] = boundaries and [plain(boundaries.get(row, [])) for row in rows.index]
    return Explorer(title, data | more)


def probed_view(curves: pd.DataFrame, nested: pd.DataFrame, every_layer: pd.DataFrame | None = None) -> Explorer:
    """One probe's held-out rows: at the layer that was chosen without each, and at every layer where that is known."""
    known = "subject text object label predicted correct margin layer stratum relation prompt exposure"
    rows = nested.set_index("row", drop=False).filter(known.split() if "subject" in nested else ["row", *known.split()])
    rows = rows.assign(correct=as_verdicts(rows["correct"])) if "correct" in rows else rows
    paths = {}
    if every_layer is not None:
        name = "margin" if "margin" in every_layer else "predicted"
        title, kind = ("the probe", "margin") if name == "margin" else ("The probe's estimate", "value")
        paths[name] = Path(title, kind, by_layer(every_layer, name))
    more: Data = {"curves": curve_data(curves, f"The probe's held-out {measure_of(curves)}", "margin")}
    return rows_view(
        "A probe, row by row", "row", rows, filters=["stratum", "relation", "correct"], paths=paths, **more
    )

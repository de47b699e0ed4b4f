"""The view of rows, such as facts: filters, a list, and each one's story; reached from curves and a ladder."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.core.files import plain
from lumos_mi.core.names import ALL
from lumos_mi.views.curves import measure_of
from lumos_mi.views.explorer.view import Data, Explorer, rounded
from lumos_mi.views.latex import rules
from lumos_mi.views.marks import each_stratum

MOST_ROWS = 20_000
_MOST_CHOICES, _FEW_CHOICES, _MOST_FILTERS, _MOST_LISTED = 100, 12, 6, 7
_VERBATIM = {"model_input": "The model's input", "said": "Its reply"}


class Path(NamedTuple):
    """One number for each row and layer. `kind` is "rank", or "margin" where above zero is right, or "value"."""

    title: str
    kind: str
    values: pd.DataFrame


def by_layer(table: pd.DataFrame, column: str, row: str = "row") -> pd.DataFrame:
    return table.pivot(index=row, columns="layer", values=column)


def as_verdicts(hits: pd.Series) -> pd.Series:
    return hits.map(lambda hit: "" if pd.isna(hit) else {1: "right", 0: "wrong"}.get(hit, "partly"))


def _borne_out(points: pd.DataFrame, by: str, scores: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The points that are the mean of their rows' scores. A view shows no number that its list cannot give."""
    strata = rows["stratum"] if "stratum" in rows else pd.Series(ALL, rows.index)
    means = pd.concat([scores.groupby(strata).mean().drop(index=ALL, errors="ignore"), scores.mean().to_frame(ALL).T])
    found = means.stack().reindex(pd.MultiIndex.from_frame(points[["stratum", by]])).to_numpy(dtype=float)
    return points[np.isclose(points["value"], found)][["stratum", by, "value", "low", "high"]]


class Curves(NamedTuple):
    """One probe's curves, and each row's result at each layer: right or not, or for a quantity its estimate."""

    title: str
    table: pd.DataFrame
    scores: pd.DataFrame


def _charts(rows: pd.DataFrame, curves: Curves | None, ladder: pd.DataFrame | None, scores: pd.DataFrame) -> Data:
    data: Data = {}
    if curves is not None:
        points = curves.table[
            (curves.table["relation"] == ALL) & curves.table["stratum"].isin(each_stratum(curves.table["stratum"]))
        ]
        points = points.rename(columns={measure_of(points): "value"})[["stratum", "layer", "value", "low", "high"]]
        if measure_of(curves.table) != "r2":
            points = _borne_out(points, "layer", curves.scores.reindex(rows.index), rows)
        data["curves"] = {"title": curves.title, "points": plain(points)} if len(points) else None
    if ladder is not None and len(ladder):
        data["ladder"] = (
            plain(_borne_out(ladder[ladder["stratum"].isin(each_stratum(ladder["stratum"]))], "rung", scores, rows))
            or None
        )
    return data


def rows_view(
    title: str,
    noun: str,
    rows: pd.DataFrame,
    *,
    name: str = "rows",
    listed: Sequence[str] = (),
    filters: Sequence[str] = (),
    verbatim: Mapping[str, str] | None = None,
    paths: Mapping[str, Path] | None = None,
    boundaries: Mapping[Any, list[Data]] | None = None,
    scores: pd.DataFrame | None = None,
    curves: Curves | None = None,
    ladder: pd.DataFrame | None = None,
    meanings: Mapping[str, Mapping[str, str]] | None = None,
) -> Explorer:
    """Names that are no columns of `rows` are passed over. All that is given for each row goes by its index.

    Args:
        name: That of the run's table which has these rows, under the same index.
        listed: The columns of the list. The others are in a row's story.
        verbatim: Columns to show character for character, with their headings.
        scores: Each row's score from 0 to 1, in a column for each of the ladder's rungs.
        meanings: What the values of some columns mean.
    """
    scores = pd.DataFrame(index=rows.index) if scores is None else scores.astype(float)
    data: Data = {"kind": "rows", "name": name, "noun": noun, "notes": [], "groups": {}, "meanings": meanings}
    data |= _charts(rows, curves, ladder, scores)
    if len(rows) > MOST_ROWS:
        data["notes"].append(
            f"The list is a random sample of {MOST_ROWS:,} of the {len(rows):,} {noun}s. The charts are of all."
        )
        rows = rows.sample(MOST_ROWS, random_state=0).sort_index()
    rows = rows.rename(columns=str)
    data["index"], data["columns"] = plain(rows.index.tolist()), {key: _values(own) for key, own in rows.items()}
    data["latex"] = rules(map(str, chain(rows, *(data["columns"][key] for key in rows if rows[key].dtype.kind == "O"))))
    data["listed"] = [key for key in listed if key in rows] or list(rows)[:6]
    data["filters"] = [key for key in filters if key in rows and 1 < rows[key].nunique() <= _MOST_CHOICES]
    data["verbatim"] = {key: heading for key, heading in (verbatim or {}).items() if key in rows}
    data["scores"] = {key: {"values": _values(own.reindex(rows.index))} for key, own in scores.items()}
    if curves is not None:
        is_estimate = measure_of(curves.table) == "r2"
        for layer, own in curves.scores.reindex(rows.index).items():
            data["scores"][f"probe at layer {layer}"] = {"values": _values(own), "isEstimate": is_estimate}
    data["paths"] = {
        key: {"title": own.title, "kind": own.kind, "layers": own.values.columns.tolist()}
        | {"values": rounded(own.values.reindex(rows.index))}
        for key, own in (paths or {}).items()
        if np.isfinite(own.values.to_numpy(dtype=float)).any()
    }
    data["boundaries"] = boundaries and [plain(boundaries.get(row, [])) for row in rows.index]
    return Explorer(title, data)


def _values(column: pd.Series) -> list[Any]:
    return list(plain(rounded(column, 5) if column.dtype.kind == "f" else column.tolist()))


def table_view(name: str, rows: pd.DataFrame, listed: Sequence[str] = (), noun: str = "row") -> Explorer:
    """Any table, with a filter for each column that has few values."""
    rows = rows.dropna(axis="columns", how="all") if len(rows) else rows
    few = [key for key, own in rows.items() if own.dtype.kind != "f" and 1 < own.astype(str).nunique() <= _FEW_CHOICES]
    filters = sorted(map(str, few), key=lambda key: key not in ("stratum", *listed))[:_MOST_FILTERS]
    listed = listed or [key for key in rows if key != "model_input"][:_MOST_LISTED]
    return rows_view(f"The table {name}", noun, rows, name=name, listed=listed, filters=filters, verbatim=_VERBATIM)


def with_group(view: Explorer, label: str, index: pd.Index) -> None:
    """Offer some of a view's rows under one name, such as "finding 2"."""
    view.data["groups"][label] = np.flatnonzero(pd.Index(view.data["index"]).isin(index)).tolist()


def probed_view(nested: pd.DataFrame, curves: pd.DataFrame | None = None, every_layer: Any = None) -> Explorer:
    """One probe's held-out rows: at the layer that was chosen without each, and at every layer where that is known."""
    known = "subject text object label predicted correct margin layer stratum relation prompt exposure"
    rows = nested.filter(known.split() if "subject" in nested else ["row", *known.split()])
    more: Data = {"scores": rows.filter(["correct"]), "filters": ["stratum", "relation", "correct"], "name": "held_out"}
    rows = rows.assign(correct=as_verdicts(rows["correct"])) if "correct" in rows else rows
    if curves is not None:
        rows, more["scores"] = (own.set_index(nested["row"].to_numpy()) for own in (rows, more["scores"]))
        name = "margin" if "margin" in every_layer else "predicted"
        title, kind = ("the probe", "margin") if name == "margin" else ("The probe's estimate", "value")
        more["paths"] = {name: Path(title, kind, by_layer(every_layer, name))}
        scores = by_layer(every_layer, "correct" if name == "margin" else name)
        more["curves"] = Curves(
            f"The probe's held-out {measure_of(curves)}. Click a point for its rows.", curves, scores
        )
    return rows_view("A probe, row by row", "row", rows, **more)

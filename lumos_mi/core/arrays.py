"""Tidy tables as labelled arrays."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError, require_choice, some
from lumos_mi.core.files import text_columns

if TYPE_CHECKING:
    import xarray as xr

_MOST_CELLS = 50_000_000
_NUMBERED = (
    "layer",
    "head",
    "neuron",
    "position",
    "step",
    "seed",
    "row",
    "pair",
    "k",
    "entry",
    "entries",
    "strength",
    "wanted",
)


def places_of(table: pd.DataFrame) -> list[str]:
    """Few columns that tell all rows apart, of its texts and of numbers such as the layer. Earlier ones are kept."""
    placing = {*_NUMBERED, *text_columns(table)}
    dims = [name for name in table if name in placing]
    for name in reversed(dims):
        if (others := [own for own in dims if own != name]) and not table.duplicated(others).any():
            dims = others
    return dims


def labelled(table: pd.DataFrame, dims: Sequence[str]) -> "xr.Dataset":
    """An array for each other column, with labels in the table's own order. A cell without a row is NaN.

    Text that is the same in all rows becomes an attribute, and text that follows one dimension a coordinate.
    """
    dims = list(dims)
    for name in dims:
        require_choice("column", name, table.columns)
    if not dims or table.duplicated(dims).any():
        raise InputError(f"Several rows share a place in {dims}. Give dims=, from {some(table.columns, 20)}.")
    table = table.assign(**{name: table[name].astype(object).fillna("") for name in dims if table[name].hasnans})
    labels = {name: pd.Index(table[name].unique().tolist()) for name in dims}
    if math.prod(map(len, labels.values())) > _MOST_CELLS:
        raise InputError(f"Arrays by {dims} would have over {_MOST_CELLS:,} cells. Use to_frame instead.")
    texts = [name for name in table if name not in dims and table[name].dtype.kind == "O"]
    alike = {name: table[name].iloc[0] for name in texts if table[name].astype(str).nunique(dropna=False) == 1}
    along = {
        name: (dim, table.drop_duplicates(dim)[name].to_numpy(dtype=object))
        for dim in dims
        for name in texts
        if name not in alike and (table[name].astype(str).groupby(table[dim]).nunique(dropna=False) == 1).all()
    }
    shape = [len(own) for own in labels.values()]
    places = np.ravel_multi_index([own.get_indexer(table[name]) for name, own in labels.items()], shape)
    cells = table.drop(columns=[*dims, *alike, *along]).set_index(places).reindex(range(math.prod(shape)))
    arrays = {name: (dims, own.to_numpy().reshape(shape)) for name, own in cells.items()}

    import xarray as xr

    coordinates = {name: own.to_numpy() for name, own in labels.items()} | along
    return xr.Dataset(arrays, coordinates, {name: value for name, value in alike.items() if isinstance(value, str)})

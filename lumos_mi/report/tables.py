"""Picking rows out of tidy tables, and writing their numbers."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from lumos_mi.core.names import NEVER_SEEN, STRATA

Tables = dict[str, pd.DataFrame]


def where(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    for column, value in values.items():
        table = table[table[column] == value] if len(table) else table
    return table


def one(table: pd.DataFrame, **values: object) -> Any:
    """The first matching row, or None."""
    found = where(table, **values)
    return found.iloc[0] if len(found) else None


def share(row: Any, column: str = "value") -> str:
    return f"{row[column]:.0%} ({row['low']:.0%} to {row['high']:.0%})"


def difference(row: Any) -> str:
    value, low, high = (f"{100 * row[name]:+.1f}" for name in ("value", "low", "high"))
    return f"{value} points ({low} to {high})"


def interval(row: Any, column: str = "value", *, signed: bool = False) -> str:
    """A table's cell."""
    if row is None or pd.isna(row[column]):
        return ""
    digits = 5 if 0 < max(abs(row[column]), abs(row["high"])) < 0.01 else 3
    value, low, high = (format(row[name], f"{'+' * signed}.{digits}f") for name in (column, "low", "high"))
    return value if low == high or pd.isna(row["low"]) else f"{value} [{low}, {high}]"


def grid(
    rows: pd.DataFrame, down: str, across: str, *, signed: bool = False, cell: Callable[[Any], str] | None = None
) -> pd.DataFrame:
    """Estimates as text. A cell gives its n where that differs from its row's."""
    table = []
    for name, own in rows.groupby(down, sort=False):
        line = {down: name, "n": own["n"].max()}
        for column in rows[across].unique():
            row = one(own, **{across: column})
            count = f" n={row['n']}" if row is not None and row["n"] != line["n"] else ""
            line[column.replace("_", " ")] = (
                cell(row) if cell and row is not None else interval(row, signed=signed)
            ) + count
        table.append(line)
    return pd.DataFrame(table)


def estimate(row: Any, name: str) -> dict[str, Any]:
    """One of a wide row's estimates, as `value`, `low` and `high`."""
    return {"value": row[name], "low": row[f"{name}_low"], "high": row[f"{name}_high"]}


def layer(value: Any) -> str:
    return "never" if pd.isna(value) else str(int(value))


def facts_in(stratum: str) -> str:
    known = {
        "all": "all facts",
        "mid": "middling facts",
        "unknown": "facts of unknown exposure",
        "zero": "facts with a count of zero",
        NEVER_SEEN: "facts about never-seen names",
    }
    return known.get(stratum, f"{stratum} facts" if stratum in STRATA else f"facts of stratum {stratum}")

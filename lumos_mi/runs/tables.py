"""Picking rows out of tidy tables, and writing their numbers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL, NEVER_SEEN, STRATA, compared_strata

Tables = dict[str, pd.DataFrame]


def where(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    for column, value in values.items():
        table = table[table[column] == value] if len(table) else table
    return table


def one(table: pd.DataFrame, **values: object) -> Any:
    """The first matching row, or None."""
    found = where(table, **values)
    return found.iloc[0] if len(found) else None


def grouped(table: pd.DataFrame, by: str | list[str]) -> Iterable[tuple[Any, pd.DataFrame]]:
    """The groups in their own order. An empty table, which may have no columns, has none."""
    return table.groupby(by, sort=False) if len(table) else ()


def claimed(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that may be stated as findings."""
    return where(table, claimed=True)


def main_position(onsets: pd.DataFrame) -> str:
    """The position whose probe a report leads with."""
    return "prompt_last" if "prompt_last" in set(onsets["position"]) else str(onsets["position"].iloc[0])


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def both(items: Sequence[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)


def points(row: Any, *, unsigned: bool = False, bare: bool = False) -> str:
    """A difference of two shares, for a sentence. `bare` leaves the brackets out, for use inside brackets."""
    sign = -1 if unsigned and row["value"] < 0 else 1
    value, *ends = (round(100 * sign * row[name]) for name in ("value", "low", "high"))
    between = f"95% interval {min(ends)} to {max(ends)}"
    return f"{counted(value, 'point')}, {between}" if bare else f"{counted(value, 'point')} ({between})"


def share(row: Any, column: str = "value") -> str:
    if pd.isna(row["low"]):
        return "an unknown share" if pd.isna(row[column]) else f"{row[column]:.0%}"
    return f"{row[column]:.0%} ({row['low']:.0%} to {row['high']:.0%})"


def difference(row: Any) -> str:
    if pd.isna(row["value"]):
        return "unknown"
    value, low, high = (f"{100 * row[name]:+.1f}" for name in ("value", "low", "high"))
    return f"{value} points ({low} to {high})"


def interval(row: Any, column: str = "value", *, signed: bool = False) -> str:
    """A table's cell."""
    if row is None or pd.isna(row[column]):
        return ""
    numbers = [row[column] if pd.isna(row[name]) else row[name] for name in (column, "low", "high")]
    digits = 5 if 0 < max(abs(numbers[0]), abs(numbers[2])) < 0.01 else 3
    value, low, high = (format(number, f"{'+' if signed else ''}.{digits}f") for number in numbers)
    return value if low == high else f"{value} [{low}, {high}]"


def grid(
    rows: pd.DataFrame, down: str, across: str, *, signed: bool = False, cell: Callable[[Any], str] | None = None
) -> pd.DataFrame:
    """Estimates as text. A cell gives its n where that differs from its row's."""
    table = []
    for name, group in grouped(rows, down):
        line = {down: name, "n": group["n"].max()}
        for column in rows[across].unique():
            row = one(group, **{across: column})
            count = f" n={row['n']}" if row is not None and row["n"] != line["n"] else ""
            text = cell(row) if cell and row is not None else interval(row, signed=signed)
            line[column.replace("_", " ")] = text + count
        table.append(line)
    return pd.DataFrame(table)


def with_intervals(table: pd.DataFrame, keep: str, names: str) -> pd.DataFrame:
    """The columns in `keep`, and then each estimate in `names` with its interval. Both are parted by spaces."""
    cells = {n: [interval(estimate(row, n)) for _, row in table.iterrows()] for n in names.split() if n in table}
    return table.filter(keep.split()).assign(**cells).rename(columns=lambda name: name.replace("_", " "))


def estimate(row: Any, name: str) -> dict[str, Any]:
    """One of a wide row's estimates, as `value`, `low` and `high`."""
    return {"value": row[name], "low": row[f"{name}_low"], "high": row[f"{name}_high"]}


def layer(value: Any) -> str:
    return "never" if pd.isna(value) else str(int(value))


def facts_in(stratum: str, count: int | None = None) -> str:
    """A stratum's facts in words: "rare facts" or, with a count, "240 rare facts"."""
    known = {
        ALL: "all facts" if count is None else "facts",
        "mid": "middling facts",
        "unknown": "facts of unknown exposure",
        "zero": "facts with a count of zero",
        NEVER_SEEN: "facts about never-seen names",
    }
    words = known.get(stratum, f"{stratum} facts" if stratum in STRATA else f"facts of stratum {stratum}")
    return words if count is None else f"{count:,} {words.replace('facts', 'fact', 1) if count == 1 else words}"


def end_strata(names: Sequence[str]) -> list[str]:
    """The least and the most exposed stratum, which are the two that findings speak of."""
    named = compared_strata(names)
    return list(dict.fromkeys([named[0], named[-1]])) if named else [ALL]


def stratum_rows(table: pd.DataFrame, strata: Sequence[str]) -> dict[str, Any]:
    """The strata's rows, the most exposed first; or the pooled row, where they have none."""
    rows = {name: row for name in reversed(strata) if (row := one(table, stratum=name)) is not None}
    return rows or ({} if list(strata) == [ALL] else stratum_rows(table, [ALL]))

"""Picking rows out of tidy tables, and putting them into words."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL, NEVER_SEEN, STRATA, compared_strata
from lumos_mi.core.stats import estimate

Tables = dict[str, pd.DataFrame]

_MOST_NAMED = 3


def where(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    for column, value in values.items():
        table = table[table[column] == value] if len(table) else table
    return table


def one(table: pd.DataFrame, **values: object) -> Any:
    """The first matching row, or None."""
    found = where(table, **values)
    return found.iloc[0] if len(found) else None


def each(table: pd.DataFrame, **values: object) -> list[Any]:
    """The matching rows."""
    return [row for _, row in where(table, **values).iterrows()]


def grouped(table: pd.DataFrame, by: str | list[str]) -> Iterable[tuple[Any, pd.DataFrame]]:
    """The groups in their own order. An empty table, which may have no columns, has none."""
    return table.groupby(by, sort=False) if len(table) else ()


def main_position(onsets: pd.DataFrame) -> str:
    """The position whose probe a report leads with."""
    return "prompt_last" if "prompt_last" in set(onsets["position"]) else str(onsets["position"].iloc[0])


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def both(items: Sequence[str]) -> str:
    return " and ".join([", ".join(items[:-1]), items[-1]]) if len(items) > 1 else "".join(items)


def in_points(row: Any, name: str = "value") -> str:
    """A difference of two shares, with its interval."""
    return format(estimate(row, name), "points")


def at_most(bound: float) -> str:
    """An upper bound on a difference of two shares, rounded up."""
    return counted(max(math.ceil(round(100 * bound, 6)), 0), "point")


def share(row: Any, name: str = "value") -> str:
    return format(estimate(row, name), "share")


def shown_to(is_claimed: bool, verb: str) -> str:
    """ "beats", or else "is not shown to beat"."""
    first, space, rest = verb.partition(" ")
    return f"{first}s{space}{rest}" if is_claimed else f"is not shown to {verb}"


def to_settle(claim: Any) -> str:
    """A further sentence for a row of `claims` that only lacks power, if ten times the subjects would give it that."""
    if claim is None or not claim.get("n_needed", math.nan) <= 10 * claim["n"]:
        return ""
    rounded = round(claim["n_needed"], 1 - int(math.log10(claim["n_needed"])))
    return f" If its lead is real, about {rounded:,.0f} subjects would settle it, and this test had {claim['n']:,}."


def grid(rows: pd.DataFrame, down: str, across: str, cell: str | Callable[[Any], str] = "cell") -> pd.DataFrame:
    """Estimates as text, in one of their formats or by a function. A cell gives its n where its row's differs."""
    table = []
    for name, group in grouped(rows, down):
        line = {down: name, "n": group["n"].max()} | dict.fromkeys(rows[across].unique(), "")
        for row in each(group.drop_duplicates(across)):
            text = format(estimate(row), cell) if isinstance(cell, str) else cell(row)
            line[row[across]] = text + (f" n={row['n']}" if row["n"] != line["n"] else "")
        table.append(line)
    return in_words(pd.DataFrame(table))


def counts(row: Any) -> str:
    return f"{row['count']} ({row['value']:.0%})"


def compact(table: pd.DataFrame) -> pd.DataFrame:
    """The table with each estimate and its interval in one cell, as "value [low, high]"."""
    named = [name for name in table if f"{name}_low" in table and f"{name}_high" in table]
    ends = [f"{name}_{end}" for name in named for end in ("low", "high")]
    if {"low", "high"} <= set(table.columns):
        named.append("value" if "value" in table else table.columns[table.columns.get_loc("low") - 1])
        ends += ["low", "high"]
    rows = table.to_dict("records")
    cells = {name: [format(estimate(row, name), "cell") for row in rows] for name in named}
    return table.drop(columns=ends).assign(**cells)


def in_words(table: pd.DataFrame) -> pd.DataFrame:
    """The table with spaces in its headings."""
    return table.rename(columns=lambda name: str(name).replace("_", " "))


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


def leading(rows: Sequence[Any]) -> list[Any]:
    """Of claims in several strata, those to speak of: the pooled one only if it is alone, and at most the two ends."""
    named = [row for row in rows if row["stratum"] != ALL] or list(rows)
    return named if len(named) <= _MOST_NAMED else [named[0], named[-1]]


def against_controls(rows: Sequence[Any]) -> str:
    """Claims about a share in each stratum, such as "36% of 101 rare facts, against 9%"."""
    named = leading(rows)
    text = "; ".join(f"{r['value']:.0%} of {facts_in(r['stratum'], r['n'])}, against {r['control']:.0%}" for r in named)
    return text + ("; and so in strata between" if len(named) < sum(row["stratum"] != ALL for row in rows) else "")


def end_strata(names: Iterable[str]) -> list[str]:
    """The least and the most exposed stratum, which are the two that findings speak of."""
    named = compared_strata(names)
    return list(dict.fromkeys([named[0], named[-1]])) if named else [ALL]


def stratum_rows(table: pd.DataFrame, strata: Sequence[str]) -> dict[str, Any]:
    """The strata's rows, the most exposed first; or the pooled row, where they have none."""
    rows = {name: row for name in reversed(strata) if (row := one(table, stratum=name)) is not None}
    return rows or ({} if list(strata) == [ALL] else stratum_rows(table, [ALL]))

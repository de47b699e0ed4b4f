"""Findings that know what stands behind them, so that a page can link to it."""

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL


class Finding(str):
    """A result in sentences. A plain text is a finding that rests on no claim, and on all of the run's main rows.

    Attributes:
        claims: A pattern for the names of its claims.
        rows: The table of the facts behind it, if not the run's main one.
        query: Which rows of that.
        score: The score that the view of those rows opens with, such as a rung.
        place: Columns that its claims and its rows must match, where they have a value. A list gives several values.
    """

    claims = rows = query = score = ""
    place: Mapping[str, Any] = MappingProxyType({})

    def claims_in(self, table: pd.DataFrame) -> pd.DataFrame:
        return _at(table[table["name"].str.fullmatch(self.claims)], self.place) if len(table) else table

    def rows_in(self, table: pd.DataFrame) -> pd.DataFrame:
        place = {column: wanted for column, wanted in self.place.items() if set(_listed(wanted)) != {ALL}}
        return _at(table.query(self.query) if self.query else table, place)


def _listed(wanted: Any) -> list[Any]:
    return wanted if isinstance(wanted, list) else [wanted]


def _at(table: pd.DataFrame, place: Mapping[str, Any]) -> pd.DataFrame:
    for column in place.keys() & set(table):
        table = table[table[column].isna() | table[column].isin([*_listed(place[column]), ""])]
    return table


def backed(
    texts: str | Iterable[str], claims: str = "", rows: str = "", query: str = "", score: str = "", **place: Any
) -> Iterator[Finding]:
    for text in [texts] if isinstance(texts, str) else texts:
        finding = Finding(text)
        finding.claims, finding.rows, finding.query, finding.place = claims, rows, query, place
        finding.score = score
        yield finding

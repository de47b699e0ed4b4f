"""What exposure counts count and how far they hold, in words; and the page of an exposure run."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted, some
from lumos_mi.core.names import UNKNOWN, ordered_strata
from lumos_mi.experiments.exposure.figures import plot_counts
from lumos_mi.exposure.names import SHARED, SHORT, UNSPACED
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.tables import Tables
from lumos_mi.views.figure import Figure

_FLAGS = {
    SHORT: "a name of under four characters, which may be another word and raise their counts",
    SHARED: "one name for both subject and object",
    UNSPACED: "a name in a script without spaces, which is missed inside a sentence",
}
_ABOUT = ["aliases", "corpus", "unit", "model", "caveat", "bins", "strata_within"]
_MOST_PASSAGES = 5000


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    table = tables["exposure"]
    counts = table["count"].dropna()
    if "shards" in tables:
        shards = tables["shards"]
        yield (
            f"The scan read {counted(shards['documents'].sum(), 'document')} "
            f"({shards['characters'].sum():,} characters) in {counted(len(shards), 'file')}."
        )
    found = counts[counts > 0]
    spread = f" (median {found.median():,.0f}, at most {found.max():,.0f})" if len(found) else ""
    sizes = table["stratum"].value_counts()
    tied = ", where unknown means no count, or the same count as all its peers" if UNKNOWN in sizes else ""
    listed = some([f"{sizes[name]:,} {name}" for name in ordered_strata(sizes.index)], 12)
    yield (
        f"Of {counted(len(table), 'fact')}, {len(found):,} have a count above zero{spread}, "
        f"{len(counts) - len(found):,} have zero, and {len(table) - len(counts):,} could not be counted; by their "
        f"counts they are {listed}{tied}."
    )
    yield exposure_sentence(settings["counted"], tables["strata"])


def flag_notes(table: pd.DataFrame) -> Iterator[str]:
    for flag, meaning in _FLAGS.items():
        if len(flagged := table[table["flags"].str.contains(flag, regex=False)]):
            pairs = (flagged["subject"] + " and " + flagged["object"]).tolist()
            yield f"{counted(len(flagged), 'fact')} with {meaning}: {some(pairs, 3)}."


def figures(tables: Tables) -> dict[str, Figure]:
    return {"counts": plot_counts(tables["exposure"])} if tables["exposure"]["count"].notna().any() else {}


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    sections = [
        Section(
            "The counts",
            [f"Give this folder to a study as --counts. {settings['request']['facts']['credit']}"],
            list(drawn.values()),
            [Table("What each stratum is made of", tables["strata"])],
            tables["exposure"].drop(columns=_ABOUT),
        )
    ]
    if "passages" in tables:
        passages = tables["passages"]
        text = "Two names in one document need not state the fact. Read a few passages before you trust a count."
        text += f" These are the first {_MOST_PASSAGES:,} of passages.csv." if len(passages) > _MOST_PASSAGES else ""
        sections.append(Section("Passages", [text], searchable=passages.head(_MOST_PASSAGES)))
        sections.append(Section("Shards", searchable=tables["shards"].sort_values("problem", ascending=False)))
    return Page(f"Exposure of {settings['request']['facts']['name']}", sections)


REPORT = Report("exposure", ("exposure", "passages", "shards"), ("counts",), findings, figures, page, ("exposure.csv",))

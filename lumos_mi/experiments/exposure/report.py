"""What exposure counts count and how far they hold, in words; and the page of an exposure run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lumos_mi.core.errors import counted, some
from lumos_mi.core.names import UNKNOWN, ordered_strata
from lumos_mi.exposure.names import SHARED, SHORT, UNSPACED
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import exposure_sentence
from lumos_mi.runs.page import Section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import colour, literal, tidy
from lumos_mi.views.panels import chosen, new_figure

_FLAGS = {
    SHORT: "a name of under four characters, which may be another word and raise their counts",
    SHARED: "one name for both subject and object",
    UNSPACED: "a name in a script without spaces, which is missed inside a sentence",
}
_ABOUT = ["aliases", "corpus", "unit", "model", "caveat", "bins", "strata_within"]
_MOST_PASSAGES = 5000


def _plot_counts(table: pd.DataFrame) -> Figure | None:
    """Facts by count in bins that double, with zero in a bin of its own, stacked by stratum."""
    if (known := table.dropna(subset="count")).empty:
        return None
    figure, axes = new_figure(6.0, 3.0)
    counts = known["count"].to_numpy(dtype=float)
    bins = np.where(counts > 0, np.floor(np.log2(np.maximum(counts, 1))) + 1, 0).astype(int)
    size = max(bins.max(initial=0) + 1, 4)
    strata, below = chosen("strata", ordered_strata(known["stratum"])), np.zeros(size)
    figure.data = {"facts": pd.DataFrame({"at_least": [0, *(2**power for power in range(size - 1))]})}
    for index, stratum in enumerate(strata):
        heights = np.bincount(bins[known["stratum"] == stratum], minlength=size)
        figure.data["facts"][stratum] = heights
        label = "no stratum" if stratum == UNKNOWN else literal(stratum)
        axes.bar(range(size), heights, bottom=below, color=colour(stratum, index, len(strata)), label=label)
        below += heights
    ticks = range(0, size, -(-size // 9))
    axes.set_xticks(ticks, [f"{2 ** (tick - 1):,}" if tick else "0" for tick in ticks])
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes, across=f"{literal(table['unit'].iloc[0])}, at least", up="facts", legend=True)
    return figure


def findings(results: Results) -> Iterator[str]:
    table = results["exposure"]
    counts = table["count"].dropna()
    found = counts[counts > 0]
    spread = f" (median {found.median():,.0f}, at most {found.max():,.0f})" if len(found) else ""
    sizes = table["stratum"].value_counts()
    tied = ", where unknown means no count, or the same count as all its peers" if UNKNOWN in sizes else ""
    listed = some([f"{sizes[name]:,} {name}" for name in ordered_strata(sizes.index)], 12)
    yield (
        f"Of {counted(len(table), 'fact')}, {len(found):,} have a count above zero{spread}, "
        f"{len(counts) - len(found):,} have zero, and {len(table) - len(counts):,} could not be counted. By their "
        f"counts they are {listed}{tied}."
    )
    if len(results["shards"]):
        shards = results["shards"]
        text = (
            f"The scan read {counted(shards['documents'].sum(), 'document')} "
            f"({shards['characters'].sum():,} characters) in {counted(len(shards), 'file')}."
        )
        yield from backed(text, rows="shards")
    if steps := table.filter(regex=r"^step\d+$").columns.tolist():
        yield (
            f"Its columns {steps[0]} to {steps[-1]} count what those checkpoints had seen. To study one, give its "
            "column as --count-column."
        )
    yield exposure_sentence(results.settings["counted"], results["strata"])


def flag_notes(table: pd.DataFrame) -> Iterator[str]:
    for flag, meaning in _FLAGS.items():
        if len(flagged := table[table["flags"].str.contains(flag, regex=False)]):
            pairs = (flagged["subject"] + " and " + flagged["object"]).tolist()
            yield f"{counted(len(flagged), 'fact')} with {meaning}: {some(pairs, 3)}."


def _counting(settings: dict[str, Any]) -> str:
    if "index" in settings:
        place, unit = f"infini-gram's index {settings['index']}", "tokens"
    else:
        place, unit = both(settings["corpus"]), "characters"
    sample = f" A random {settings['sample']:.0%} of the documents was read." if settings.get("sample", 1) < 1 else ""
    return (
        f"In {place}, we counted where a fact's subject and object occur within {settings['window']:,} {unit}.{sample}"
    )


def sections(results: Results) -> Iterator[Section]:
    text, passages = (
        f"Give this folder to a study as --counts. {results.request['facts']['credit']}",
        results["passages"],
    )
    yield Section(
        "The counts",
        [text],
        ["counts"],
        ["strata"],
        view=table_view(
            "exposure", results["exposure"].drop(columns=_ABOUT).filter(regex=r"^(?!step\d+$)"), noun="fact"
        ),
    )
    text = "Two names in one document need not state the fact. Read a few passages before you trust a count."
    text += f" These are the first {_MOST_PASSAGES:,} of passages.csv." if len(passages) > _MOST_PASSAGES else ""
    if len(passages):
        yield Section("Passages", [text], view=table_view("passages", passages.head(_MOST_PASSAGES), noun="passage"))
    if len(results["shards"]):
        yield Section(
            "Shards", view=table_view("shards", results["shards"].sort_values("problem", ascending=False), noun="file")
        )


REPORT = Report(
    result=Run,
    title="Exposure of {facts[name]}",
    question="How often does each fact occur in the corpus?",
    method={"exposure": _counting},
    lead={
        "counts": "How many facts have each count.",
    },
    main="exposure",
    tables={"strata": "What each stratum is made of"},
    rows={
        "exposure": "Each fact's counts and stratum",
        "passages": "Passages that name a fact's subject and object",
        "shards": "Each file that was scanned, and any problem with it",
    },
    findings=findings,
    figures={"counts": (_plot_counts, "exposure")},
    sections=sections,
    products=["exposure.csv"],
)

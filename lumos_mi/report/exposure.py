"""What exposure counts count and how far they hold, in words; and the page of an exposure run."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.errors import counted, some
from lumos_mi.core.names import UNKNOWN, UNSEEN, ordered_strata
from lumos_mi.exposure.names import SHARED, SHORT, UNSPACED
from lumos_mi.plots.exposure import plot_counts
from lumos_mi.plots.figure import Figure
from lumos_mi.report.page import Section, Table, render
from lumos_mi.report.tables import Tables

_STANDINGS = {
    "proxy": "That is a proxy: it orders facts, and does not say how often the model saw them.",
    "estimated": "These counts are estimated.",
    "exact": "These counts are exact.",
    "declared": "These counts are declared, not measured.",
}
_FLAGS = {
    SHORT: "a name of under four characters, which may be another word and raise their counts",
    SHARED: "one name for both subject and object",
    UNSPACED: "a name in a script without spaces, which is missed inside a sentence",
}
_ABOUT = ["aliases", "corpus", "unit", "model", "caveat", "bins", "strata_within"]
_MOST_PASSAGES = 5000


def exposure_sentence(facts: dict[str, Any], strata: pd.DataFrame) -> str:
    """The source of a set's strata, and its standing. `facts` is as `describe_facts` gives."""
    source, within, bins = facts["exposure"], facts["strata_within"], facts["bins"]
    if source["standing"] == "unknown":
        return "These facts carry no exposure counts, so nothing here tells rare facts from common ones."
    counts = f"{source['unit']} ({source['corpus']})"
    owner = f" That is for {source['model']}, and for no other model." * bool(
        source["model"] and source["standing"] != "proxy"
    )
    standing = f"{_STANDINGS[source['standing']]}{owner} {source['caveat']}".strip()
    if set(strata["stratum"]) == {UNKNOWN}:
        return f"The counts of {counts} are all tied or missing, so nothing here tells rare facts from common ones."
    if not bins:
        declared = f"The strata are those that {source['corpus']} declares."
        return (
            f"{declared} {source['caveat']}".strip()
            if source["standing"] == "declared"
            else f"{declared} It counts {source['unit']}. {standing}"
        )
    if bins == "dose":
        return f"Strata are planted doses: {counts}. {standing}"
    kinds = {"thirds": "thirds", "mass": "a tail, torso and head that each hold a third of the total"}
    kind = kinds.get(bins, "fixed bins" if "," in bins else f"{bins} quantiles")
    scope = (
        "over all facts together, which confounds rarity with relation"
        if within == "global"
        else f"within each {within}"
    )
    unseen = " Facts with a count of zero are called unseen." * (UNSEEN in set(strata["stratum"]))
    return f"Strata are {kind} of {counts}, cut {scope}. {standing}{unseen}"


def exposure_findings(tables: Tables, facts: dict[str, Any]) -> Iterator[str]:
    table = tables["exposure"]
    counts = table["count"].dropna()
    if "shards" in tables:
        shards = tables["shards"]
        yield (
            f"The scan read {shards['documents'].sum():,} documents ({shards['characters'].sum():,} characters) in "
            f"{counted(len(shards), 'file')}."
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
    yield exposure_sentence(facts, tables["strata"])


def flag_notes(table: pd.DataFrame) -> Iterator[str]:
    for flag, meaning in _FLAGS.items():
        if len(own := table[table["flags"].str.contains(flag, regex=False)]):
            pairs = (own["subject"] + " and " + own["object"]).tolist()
            yield f"{counted(len(own), 'fact')} with {meaning}: {some(pairs, 3)}."


def figures(tables: Tables) -> dict[str, Figure]:
    return {"counts": plot_counts(tables["exposure"])}


def page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    sections = [
        Section(
            "The counts",
            [f"Give this folder to a study as --counts. {settings['request']['facts']['credit']}"],
            [drawn["counts"]],
            [Table("What each stratum is made of", tables["strata"], folded=True)],
            tables["exposure"].drop(columns=_ABOUT),
        )
    ]
    if "passages" in tables:
        passages = tables["passages"]
        text = "Two names in one document need not state the fact. Read a few passages before you trust a count."
        text += f" These are the first {_MOST_PASSAGES:,} of passages.csv." * (len(passages) > _MOST_PASSAGES)
        sections.append(Section("Passages", [text], searchable=passages.head(_MOST_PASSAGES)))
        sections.append(Section("Shards", searchable=tables["shards"].sort_values("problem", ascending=False)))
    return render(f"Exposure of {settings['request']['facts']['name']}", findings, notes, sections, settings)

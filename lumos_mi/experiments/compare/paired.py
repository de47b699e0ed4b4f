"""Two runs on the same facts: their paired differences, and the facts that changed."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.claims import Claims, subjects_in
from lumos_mi.core.folds import linked, text_groups
from lumos_mi.core.names import ALL, by_stratum
from lumos_mi.core.stats import means
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import Tables, end_strata, facts_in, grid, in_points, one, where
from lumos_mi.views.explorer.rows import as_verdicts, rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import colour, error_bars, few_strata, literal, tidy
from lumos_mi.views.panels import new_figure

_KEYS = ["subject", "relation", "object", "wording"]
_MEASURES = {
    "says": "the model says",
    "letter": "it gives the right letter for",
    "picks": "it picks",
    "picks_corrected": "it picks, once priors are removed,",
    "picks_full": "it picks from all answers",
    "probe": "the probe reads",
}
_NEED_OPTIONS = ("letter", "picks", "picks_corrected", "probe")


def can_pair(runs: dict[str, Run]) -> bool:
    """Planted facts name their own model's folder, so they are known by how they were made."""
    requests = [run.settings["request"] for run in runs.values()]
    samples = {str(request.get("planting") or request.get("facts", {}).get("fingerprint")) for request in requests}
    return len(runs) == 2 and len(samples) == 1 and all("per_fact" in run.tables for run in runs.values())


def paired_tables(runs: dict[str, Run], claims: Claims) -> tuple[Tables, list[str]]:
    """`paired`, with the second run less the first; `changed`; and notes."""
    first, second = (run.tables["per_fact"].drop_duplicates(_KEYS).set_index(_KEYS) for run in runs.values())
    shared, notes = first.index.intersection(second.index, sort=False), []
    if left := len(first.index.union(second.index)) - len(shared):
        notes.append(
            f"{left} facts are in only one of the runs, as worked examples are, and are left out of the pairs."
        )
    first, second = first.loc[shared].reset_index(), second.loc[shared].reset_index()
    measures = [name for name in _MEASURES if name in first and name in second]
    gaps = second[measures] - first[measures]
    if "options" in first and (differ := first["options"] != second["options"]).any():
        gaps.loc[differ, gaps.filter(_NEED_OPTIONS).columns] = float("nan")
        notes.append(f"{differ.sum()} facts had other options in the two runs, so rungs with options leave them out.")
    groups = linked(
        text_groups(first["subject"].tolist()), *(own["group"] for own in (first, second) if "group" in own)
    )
    table = []
    for stratum, chosen in by_stratum(first["stratum"].to_numpy()).items():
        for name, gap in zip(
            measures, means(gaps[chosen].to_numpy(float), groups[chosen], 0, bounds=(-1, 1)), strict=True
        ):
            if gap.n:
                rows = chosen & gaps[name].notna()
                row = {
                    "stratum": stratum,
                    "measure": name,
                    "first": first[name][rows].mean(),
                    "second": second[name][rows].mean(),
                }
                row |= gap._asdict() | {"gained": (gaps[name][rows] > 0).sum(), "lost": (gaps[name][rows] < 0).sum()}
                here, count = claims.at(stratum=stratum), subjects_in(gaps[name][chosen], groups[chosen])
                table.append(row | {"claimed": here.test(f"{name}_changes", gap, side="either", n=count)})
    changed = first[[*_KEYS, "stratum"]].assign(said_first=first["said"], said_second=second["said"])
    for name in measures:
        changed[name] = gaps[name].map(lambda gap: "gained" if gap > 0 else "lost" if gap < 0 else "")
    changed = changed.assign(says_first=as_verdicts(first["says"]), says_second=as_verdicts(second["says"]))
    return {
        "paired": pd.DataFrame(table),
        "changed": changed[(gaps.abs() > 0).any(axis=1)].reset_index(drop=True),
    }, notes


def findings(tables: Tables) -> Iterator[str]:
    (first, second), paired = tables["runs"]["run"], tables["paired"]
    wanted = [(ALL, name) for name in ("says", "letter", "picks", "probe")]
    wanted[1:1] = [(stratum, "says") for stratum in end_strata(paired["stratum"].tolist()) if stratum != ALL]
    for stratum, measure in wanted:
        if (row := one(paired, stratum=stratum, measure=measure)) is not None:
            verdict = "a change of" if row["claimed"] else "not shown to be a change:"
            text = (
                f"Of the same {facts_in(stratum, row['n'])}, {_MEASURES[measure]} {row['first']:.0%} in {first} and "
                f"{row['second']:.0%} in {second}. That is {verdict} "
                f"{in_points(row)}, with {row['gained']} gained and {row['lost']} lost."
            )
            yield from backed(
                text, f"{measure}_changes", "changed", f"{measure} in ('gained', 'lost')", stratum=stratum
            )


def plot_paired(paired: pd.DataFrame) -> Figure:
    measures, strata = paired["measure"].unique(), few_strata(paired["stratum"])
    figure, axes = new_figure(5.6, 1.2 + 0.45 * len(measures))
    for index, stratum in enumerate(strata):
        rows = where(paired, stratum=stratum).set_index("measure").reindex(measures)
        places = [place + 0.6 * ((index + 0.5) / len(strata) - 0.5) for place in range(len(measures))]
        style = {"color": colour(stratum, index, len(strata)), "label": literal(stratum)}
        axes.errorbar(rows["value"], places, xerr=error_bars(rows), fmt="o", markersize=4, **style)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.set_yticks(range(len(measures)), [name.replace("_", " ") for name in measures])
    axes.invert_yaxis()
    tidy(axes, across="share right in the second run, less that in the first", legend=True)
    return figure


def changed_view(tables: Tables) -> Explorer:
    (first, second), rows = tables["runs"]["run"], tables["changed"]
    changes = [
        ", ".join(f"{name.replace('_', ' ')} {how}" for name, how in fact.items() if how in ("gained", "lost"))
        for fact in rows.filter(_MEASURES).to_dict("records")
    ]
    return rows_view(
        f"Facts that changed from {first} to {second}",
        "changed fact",
        rows.assign(changes=changes),
        name="changed",
        listed=["subject", "object", "changes", "said_first", "said_second"],
        filters=["stratum", "relation", *_MEASURES],
        verbatim={"said_first": f"The first reply ({first})", "said_second": f"The second reply ({second})"},
    )


def section(tables: Tables) -> Section:
    first, second = tables["runs"]["run"]
    text = (
        f"Each difference is {second} less {first}, fact by fact, with a 95% interval that resamples subjects. A fact "
        "that either run could not score, such as one whose reply was cut off, is left out of that rung."
    )
    differences = Table("Paired differences", grid(tables["paired"], "stratum", "measure", "signed"), folded=False)
    view = changed_view(tables) if len(tables["changed"]) else None
    return Section("What changed on the same facts?", [text], ["paired"], [differences], view=view)

"""The findings, figure and page of planted facts: a study, with what each dose buys in front."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL, CAUSES, compared_strata
from lumos_mi.experiments.explain.diagnoses_report import unsaid_finding
from lumos_mi.experiments.study import report as study
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import both, one, where
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, each_stratum, error_bars, tidy
from lumos_mi.views.panels import chosen, new_panels

_RUNGS = {"spelling": "#CC79A7", "says": "#E69F00", "picks": "#0072B2", "probe": "#009E73"}


def _plot_doses(ladder: pd.DataFrame, onsets: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    """Each rung by dose, and the onset layer by dose at each position."""
    ladder, onsets = study.main_rows(ladder), where(onsets, relation=ALL, against="chance")
    layers = curves["layer"].max() + 1
    doses = each_stratum(ladder["stratum"])
    figure, panels = new_panels(("rungs", "onsets"), (4, 3), 2)
    (left, right), places = panels.values(), np.arange(len(doses))
    for rung in chosen("rungs", _RUNGS):
        band(left, places, where(ladder, rung=rung).set_index("stratum").reindex(doses), color=_RUNGS[rung], label=rung)
    left.axhline(one(ladder, rung="chance")["value"], color="0.1", linestyle=":", label="chance, 4 options")
    left.set_ylim(0, 1.02)
    for shift, (position, rows) in enumerate(onsets.groupby("position", sort=False)):
        by_dose = rows.set_index("stratum").reindex(doses)[["onset", "low", "high"]].astype(float).fillna(layers)
        reach = error_bars(by_dose, "onset")
        right.errorbar(places + 0.15 * (shift - 1), by_dose["onset"], reach, fmt="o", markersize=3, label=position)
    ticks = range(0, layers, -(-layers // 8))
    right.set_yticks([*ticks, layers], [*map(str, ticks), "never"])
    for axes, up in ((left, "share right"), (right, "onset layer, against chance")):
        axes.set_xticks(places, [name.replace("_", "\n") for name in doses])
        axes.legend(fontsize=8, frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
        tidy(axes, across="dose", up=up)
    return figure


def findings(results: Results) -> Iterator[str]:
    main = study.main_rows(results["ladder"])
    doses = compared_strata(main["stratum"])
    for rung, does in (
        ("says", "The model says the right answer"),
        ("picks", "It picks the right one of four options"),
        ("probe", "A probe (a classifier on its hidden states) reads the right option"),
    ):
        rows = [one(main, stratum=dose, rung=rung) for dose in doses]
        if any(row is None for row in rows):
            yield "What the model says was not measured, since at some dose every reply was cut off before an answer."
            continue
        first = next((index for index in range(len(rows)) if all(row["beats_guessing"] for row in rows[index:])), None)
        top = f"{rows[-1]['value']:.0%} at dose {doses[-1]}"
        if first is None:
            text = f"{does} for {top}, which is not shown to be better than guessing."
        else:
            times = counted(int(doses[first]), "training sentence")
            text = f"{does} more often than guessing would once a fact is in {times}, and reaches {top}."
        yield from backed(text, f"{rung}_beats_guessing", option_set="sampled", subset=ALL)
    is_explained = any(results.holds(name) for name in ("found_inside", *CAUSES))
    text = " ".join([study.hidden_finding(results), *(unsaid_finding(results) if is_explained else ())])
    yield from backed(text, "|".join(["hidden_knowledge", "probe_beats_guessing", "found_inside", *CAUSES]))
    if results["null"].empty:
        return
    if (outside := results["null"][~results["null"]["within"].astype(bool)]).empty:
        yield "As a check on the method, facts that were never taught score as they do with shuffled answers."
    else:
        places = both([f"{r.rung} in stratum {r.stratum} ({r.value:.0%})" for r in outside.itertuples()])
        yield (
            f"Facts that were never taught score outside the 99% range for shuffled answers on {places}. Luck "
            "does that in up to one run in twenty. If other seeds do too, it knew them, or something leaks."
        )


def sections(results: Results) -> Iterator[Section]:
    example, *studied = study.sections(results)
    text = (
        "Unless a note says otherwise, no training sentence states a fact in the wording that it is asked in. Invented "
        "subjects of dose 0 appear only in sentences that state nothing of them, and never-seen names not at all."
    )
    shown = [Table(REPORT.tables["null"], results["null"]), "encoded"]
    yield from (example, Section("What each dose buys", [text], ["doses"], shown), *studied)


REPORT = replace(
    study.REPORT,
    title="Facts planted in {start[name]}",
    question="How often must a model meet a fact before it holds it, and says it?",
    method={
        "training": (
            "Facts were planted in {start[name]} by training on sentences that state them, at doses of "
            "{planting[doses]}."
        ),
        "curves": (
            "Greedy replies were graded by rules. A probe was trained on each layer's residual stream, and scored on "
            "held-out subjects against chance, spelling and the subject's embedding."
        ),
        **{name: study.REPORT.method[name] for name in ("diagnoses", "pairs")},
    },
    lead={
        "doses": (
            "The share of facts that each way of asking gets right, by how many training sentences state a fact."
        ),
    },
    tables={
        **study.REPORT.tables,
        "null": "Untaught facts, and the 99% interval with permuted labels",
        "encoded": "Unsaid facts that pass a diagnosis's test; at dose 0 all do so by luck",
        "training": "Training loss, in nats a token",
    },
    findings=findings,
    figures={"doses": (_plot_doses, "ladder", "onsets", "curves"), **study.REPORT.figures},
    sections=sections,
    key=lambda results: f"A fact's dose is the number of training sentences that state it. {strata_key(results)}",
    products=("corpus.jsonl", "facts.jsonl", "exposure.csv", "model"),
)

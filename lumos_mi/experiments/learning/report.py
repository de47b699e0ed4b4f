"""The findings and figures of `learning`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.names import ALL, EARLY, REPEATED
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, each, in_points, one, share, to_settle, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, colour, literal, tidy
from lumos_mi.views.panels import chosen, legend_below, new_figure, new_panels

_SHADES = {"readable": "#009E73", "picked": "#0072B2", "said": "#E69F00"}
_LEADS = {
    "read_before_said": ("readable", "said"),
    "picked_before_said": ("picked", "said"),
    "read_before_picked": ("readable", "picked, once each answer's prior is taken off"),
}


def _amount(row: Any, digits: int = 0) -> str:
    return f"{row['value']:,.{digits}f} ({row['low']:,.{digits}f} to {row['high']:,.{digits}f})"


def findings(results: Results) -> Iterator[str]:
    curves = where(results["curves"], stratum=ALL)
    first, last = curves["step"].min(), curves["step"].max()
    ends = [
        both([f"{one(curves, step=step, measure=name)['value']:.0%} {name}" for name in _SHADES])
        for step in (first, last)
    ]
    yield f"Of {curves['n'].max():,} facts, step {first:,} has {ends[0]}. Step {last:,} has {ends[1]}."
    if not results.holds("says_beats_guessing"):
        text = "Its last replies are not shown to beat guessing, so nothing is claimed of their course."
        yield from backed(text, "says_beats_guessing")
        return
    if text := " ".join(_leads(results)):
        yield from backed(text, ".*_before_.*")
    if rows := [row for row in each(results["needed"]) if not np.isnan(row["value"])]:
        needed = both([f"{row['measure']} after {_amount(row, 1)}" for row in rows])
        yield f"By the end, half of the facts are {needed} exposures."
    if (claim := results.claim("forgets")) is not None:
        yield from backed(" ".join(_forgetting(results["forgetting"], claim)), "forgets")
    if (row := one(results["variety"], measure="said")) is not None:
        verdict = "Varied wordings are not shown to teach better than repeats."
        if row["claimed"]:
            verdict = f"Varied wordings teach {'better' if row['value'] > 0 else 'worse'} than repeats."
        text = (
            f"{verdict} At dose {row['dose']:.0f}, it says {row['varied']:.0%} against {row['repeated']:.0%}, a gap of "
            f"{in_points(row)}."
        )
        yield from backed(text, "variety_matters")


def _leads(results: Results) -> Iterator[str]:
    if results["curves"]["step"].nunique() < 4:
        yield "Which comes first takes four or more checkpoints to tell."
        return
    for name, (first, second) in _LEADS.items():
        if (claim := results.claim(name)) is not None:
            verb, lead = "are" if claim["claimed"] else "are not shown to be", f"the lead is {_amount(claim)} steps"
            yield f"Facts {verb} {first} before they are {second}: {lead}.{to_settle(claim)}"


def _forgetting(table: pd.DataFrame, claim: Any) -> Iterator[str]:
    start, end = table.iloc[0], table.iloc[-1]
    yield f"Facts that are no longer met are {'' if claim['claimed'] else 'not shown to be '}forgotten."
    later = f"{end['steps_since']:,.0f} steps later"
    yield f"It says {share(start)} of {start['n']:.0f} at mid-training, and {share(end)} {later}."
    if claim["claimed"] and len(halved := table[table["value"] <= start["value"] / 2]):
        yield f"Half are lost within {halved['steps_since'].iloc[0]:,} steps."


def _plot_curves(curves: pd.DataFrame) -> Figure:
    figure, panels = new_panels(("measures", "strata"), (3.5, 2.8), 2, sharey=True)
    left, right = panels.values()
    for measure, shade in _SHADES.items():
        own = where(curves, stratum=ALL, measure=measure)
        band(left, own["step"], own, color=shade, label=measure)
    strata = chosen("strata", offered := curves["stratum"].unique(), [own for own in offered if own != ALL] or [ALL])
    for index, stratum in enumerate(strata):
        own, style = where(curves, stratum=stratum, measure="said"), {REPEATED: "--", EARLY: ":"}.get(stratum, "-")
        shade = colour(stratum, index, len(strata)) if style == "-" else "#D55E00"
        right.plot(own["step"], own["value"], style, color=shade, label=f" {literal(stratum)}")
    for axes in (left, right):
        axes.set_ylim(0, 1.02)
    tidy(left, "All facts", "step", "share of facts", legend=True)
    tidy(right, "Said, by stratum", "step", "share of facts")
    return legend_below(figure, 6)


def _plot_exposures(rows: pd.DataFrame, facts: pd.DataFrame) -> Figure | None:
    """Over all checkpoints together, in bins that double."""
    if not len(rows := rows[np.resize(facts["schedule"] == "", len(rows))].dropna(subset="exposures")):
        return None
    bins = np.floor(np.log2(rows["exposures"].clip(lower=0.5)))
    shares, (figure, axes) = rows.groupby(bins)[["exposures", *_SHADES]].mean(), new_figure(5.2, 3.1)
    figure.data = {"shares": shares.reset_index(drop=True)}
    for measure, shade in _SHADES.items():
        axes.plot(shares["exposures"], shares[measure], "o-", markersize=3, color=shade, label=measure)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_ylim(0, 1.02)
    tidy(axes, across="exposures so far, at any checkpoint", up="share of facts", legend=True)
    return figure


def _sections(results: Results) -> Iterator[Section]:
    yield Section(
        "Through training", figures=["curves", "exposures"], tables=["leads", "needed", "forgetting", "variety"]
    )
    yield Section(
        "Each fact",
        view=table_view("per_fact", results["per_fact"].drop(columns=["group", "chance", "spelled"]), noun="fact"),
    )


REPORT = Report(
    result=Run,
    title="When does {series} learn its facts?",
    question="When in training does a fact become readable, and when is it said?",
    method={
        "curves": (
            "Each checkpoint of {series} was asked for every fact, and probed on held-out subjects. Greedy "
            "replies of at most {max_new_tokens:token} were graded by rules."
        ),
    },
    lead={
        "curves": "The share of facts that are readable, picked and said, by training step.",
    },
    tables={
        "curves": "The share of facts that are readable, picked and said at each checkpoint",
        "leads": "By how many steps one measure comes before another",
        "needed": "The exposures after which half of the facts end with each measure",
        "forgetting": "The share that is said, of facts whose exposures ended by the middle of training",
        "variety": "Facts in varied wordings, less those in one wording",
    },
    rows={
        "per_fact": "The step from which each fact is readable, picked and said, and its exposures by then",
        "per_checkpoint": "Each fact at each checkpoint",
    },
    findings=findings,
    figures={"curves": (_plot_curves, "curves"), "exposures": (_plot_exposures, "per_checkpoint", "per_fact")},
    sections=_sections,
    key=lambda _: (
        "A fact is readable if a probe of the hidden states finds its answer, picked if that is the likeliest of the "
        "same answers, and said if the greedy reply gives it."
    ),
)

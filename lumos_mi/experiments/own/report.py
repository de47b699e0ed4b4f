"""The default page alone: each claim in a sentence and a figure, and the user's tables."""

import re
from collections.abc import Iterator

import pandas as pd

from lumos_mi.runs.findings import backed
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import error_bars, literal, tidy
from lumos_mi.views.panels import legend_below, new_figure


def _plot_claims(claims: pd.DataFrame) -> Figure:
    (figure, axes), places = new_figure(6, 1.4 + 0.3 * len(claims)), range(len(claims))
    axes.errorbar(claims["value"], places, xerr=error_bars(claims), fmt="o", color="#D55E00", label="estimate")
    axes.plot(claims["control"], places, "|", color="black", markersize=12, label="strongest control")
    axes.set_yticks(places, map(literal, claims["name"]))
    axes.invert_yaxis()
    tidy(axes)
    return legend_below(figure, 2)


def _findings(results: Results) -> Iterator[str]:
    for text, name in zip(results.request["findings"], results["claims"]["name"], strict=True):
        yield from backed(text, re.escape(name))


REPORT = Report(
    result=Run,
    title="{title}",
    tables={},
    lead={"claims": "Each estimate, with its 95% interval and its strongest control."},
    findings=_findings,
    figures={"claims": (_plot_claims, "claims")},
)

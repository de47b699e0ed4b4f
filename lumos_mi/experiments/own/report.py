"""The default page alone: each claim in a sentence and a figure, and the user's tables."""

import pandas as pd

from lumos_mi.runs.report import Report
from lumos_mi.runs.run import Run
from lumos_mi.views.figure import Figure, error_bars, legend_below, literal, new_figure, tidy


def _plot_claims(claims: pd.DataFrame) -> Figure:
    axes, places = (figure := new_figure(6, 1.4 + 0.3 * len(claims))).subplots(), range(len(claims))
    axes.errorbar(claims["value"], places, xerr=error_bars(claims), fmt="o", color="#D55E00", label="estimate")
    axes.plot(claims["control"], places, "|", color="black", markersize=12, label="strongest control")
    axes.set_yticks(places, map(literal, claims["name"]))
    axes.invert_yaxis()
    tidy(axes)
    return legend_below(figure, 2, axes)


REPORT = Report(
    result=Run,
    title="{title}",
    tables={},
    findings=lambda results: results.request["findings"],
    figures={"claims": (_plot_claims, "claims")},
)

"""One fact's evidence, panel by panel."""

import textwrap
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lumos_mi.views.figure import Figure, literal, new_figure, tidy
from lumos_mi.views.heatmap import draw_heatmap, patching_grid


def plot_story(
    fact: Any,
    trajectory: pd.DataFrame,
    outcomes: pd.DataFrame,
    lens: pd.DataFrame | None = None,
    tracing: pd.DataFrame | None = None,
    knockout: pd.DataFrame | None = None,
) -> Figure:
    """The probes and the lens from a saved run; the other panels where a model has supplied them."""
    mosaic = (
        [["probes", "lead"]] if lens is None else [["probes", "lead"], ["tracing", "rank"], ["tracing", "knockout"]]
    )
    figure = new_figure(9.5, 1.2 + 2.3 * len(mosaic))
    panels = figure.subplot_mosaic(mosaic)  # type: ignore[arg-type]
    figure.suptitle("\n".join(map(literal, _headline(fact, outcomes))), fontsize=10, x=0.01, ha="left")

    for name, label in (("subject_probe", "at the subject's last token"), ("last_probe", "at the last token")):
        panels["probes"].plot(trajectory["layer"], trajectory[name], "o-", markersize=3, label=label)
    panels["probes"].legend(fontsize=8, frameon=False)
    _finish(panels["probes"], "Held-out probes", "the answer's margin")
    panels["lead"].plot(trajectory["layer"], trajectory["lens"], "o-", markersize=3, color="#009E73")
    if pd.notna(fact["lost_layer"]):
        panels["lead"].axvline(fact["lost_layer"], color="#D55E00", linestyle="--")
    _finish(panels["lead"], "The lens, among the answers", "the answer's margin (logits)")
    for name in ("probes", "lead"):
        panels[name].axhline(0, color="0.3", linewidth=0.8)

    if lens is not None and tracing is not None:
        panels["rank"].semilogy(lens["layer"], lens["rank"], "o-", markersize=3, color="#009E73")
        panels["rank"].set_ylim(max(10, 1.5 * lens["rank"].max()), 0.8)
        panels["rank"].yaxis.set_major_formatter("{x:,.0f}")
        _finish(
            panels["rank"],
            f"The lens, among all tokens (it ends on {lens['top_token'].iloc[-1]!r})",
            "the answer's rank",
        )
        draw_heatmap(panels["tracing"], *patching_grid(tracing, "effect"), "log-probability restored")
        panels["tracing"].set_title("Restoring resid_post after noise on the subject", fontsize=9)
        if knockout is None:
            panels["knockout"].remove()
        else:
            values, layers, _ = patching_grid(knockout, "effect")
            roles = [role.replace("_", " ") for role in knockout["role"].unique()]
            draw_heatmap(panels["knockout"], values, layers, roles, "log-probability lost")
            panels["knockout"].set_title("Cutting the last token's attention to", fontsize=9)
    return figure


def _headline(fact: Any, outcomes: pd.DataFrame) -> list[str]:
    lost = f", lost at {fact['lost_at']}" if fact["lost_at"] else ""
    lines = [
        f"{fact['prompt']} [{fact['object']}]",
        f"The model says {fact['said']!r}. Diagnosis: {fact['diagnosis'].replace('_', ' ')}{lost}.",
    ]
    for _, row in outcomes.iterrows():
        worked = [name.replace("_", " ") for name in row.index[3:] if row[name] == 1]
        after = f"It says it under: {', '.join(worked)}." if worked else "It says it under no intervention."
        before = "says" if row["before"] == 1 else "does not say"
        lines.append(f"In the test wording it {before} the answer. {after}")
    return [part for line in lines for part in textwrap.wrap(line, 120)]


def _finish(axes: Axes, title: str, label: str) -> None:
    axes.set_title(literal(title), fontsize=9)
    axes.set_xlabel("layer", fontsize=9)
    axes.set_ylabel(label, fontsize=9)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    tidy(axes)

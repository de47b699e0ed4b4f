"""Patching: its findings, its heat map and its section, alone or in a study."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.plots.figure import Figure
from lumos_mi.plots.heatmap import plot_patching
from lumos_mi.report.page import Section, Table, render
from lumos_mi.report.tables import Tables, estimate, interval, one, where


def swap_findings(cells: pd.DataFrame, pairs: pd.DataFrame) -> Iterator[str]:
    """For a study's sweep, which restores resid_post by role."""
    if pairs.empty:
        return
    used = int((~pairs["flagged"]).sum())
    if used < 2:
        yield f"Patching has too little to average: the subject swap mattered in {used} of {len(pairs)} pairs."
        return
    claims, backwards = [], int((~pairs["flagged"] & (pairs["clean"] < pairs["corrupt"])).sum())
    for role, words in (("subject_last", "the subject's last token"), ("prompt_last", "the prompt's last token")):
        own = where(cells, role=role)
        if strong := own[(own["normalized"] >= 0.5) & (own["normalized_low"] > 0)]["layer"].tolist():
            claims.append(f"at {words} in {_layers(strong)}")
    places = " and ".join(claims) or "at neither the subject's last token nor the prompt's"
    yield (
        f"After a subject swap, restoring one residual state undoes at least half of its effect "
        f"{places} (mean of the {used} pairs out of {len(pairs)} in which the swap mattered)."
        + f" In {backwards} of those the swap helped the answer, so they trace no recall of it."
        * bool(backwards)
    )


def _layers(layers: list[int]) -> str:
    if len(layers) > 2 and layers == list(range(layers[0], layers[-1] + 1)):
        return f"layers {layers[0]} to {layers[-1]}"
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"


def sweep_findings(tables: Tables) -> Iterator[str]:
    """For any sweep: the two scores, and the largest effects."""
    cells, pairs = tables["patching"].dropna(subset="effect"), tables["pairs"]
    scores = [f"{name} {pairs[name].mean():.3g}" for name in ("clean", "corrupt") if pairs[name].notna().any()]
    yield f"The unpatched scores{f', over {len(pairs)} examples,' * (len(pairs) > 1)} are: {', '.join(scores)}."
    if flagged := pairs["flagged"].sum():
        yield f"In {flagged} of {len(pairs)}, the two barely differ, so no effect there is normalised."
    axis = next(name for name in ("role", "position", "head") if name in cells)
    peaks = cells.loc[cells["effect"].abs().groupby(cells[axis], sort=False).idxmax()].query("effect != 0")
    for _, row in peaks.sort_values("effect", key=abs, ascending=False)[:3].iterrows():
        place = row[axis] if axis == "role" else f"{axis} {row[axis]}"
        place += f" ({row['token']!r})" if "token" in row else ""
        text = f"At {place}, the largest effect is in layer {row['layer']}: {interval(estimate(row, 'effect'))}."
        if row["normalized_n"]:
            over = f", averaged over the {row['normalized_n']} not flagged" * (len(pairs) > 1)
            text += f" As a share of clean less corrupt{over}, it is {interval(estimate(row, 'normalized'))}."
        yield text
    if (row := one(tables["agreement"], cells="all")) is not None:
        yield (
            f"These are first-order estimates. On {row['n']} cells also patched for real, Pearson's r is "
            f"{row['pearson']:.2f} and the sign agrees in {row['same_sign']:.0%}."
        )


def figures(tables: Tables) -> dict[str, Figure]:
    return {"patching": plot_patching(tables["patching"])} if len(tables["patching"]) else {}


def section(tables: Tables, figure: Figure, title: str, text: str) -> Section:
    cells = tables["patching"]
    shown = cells.filter(["layer", "role", "position", "token", "head", "n"]).assign(
        **{name: [interval(estimate(row, name)) for _, row in cells.iterrows()] for name in ("effect", "normalized")}
    )
    return Section(
        title,
        [f"{text} A late patch at the last token merely copies the answer, so look for the earliest that works."],
        [figure],
        [
            Table("Agreement with real patches", tables.get("agreement", pd.DataFrame())),
            Table("Values", shown, folded=True),
            Table("Pairs", tables["pairs"], folded=True),
        ],
    )


def page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    text = (
        "The effect is the score that a restoring patch gains, or that a corrupting patch or a knockout loses. "
        "Normalised, it is a share of the clean score less the corrupt one; flagged pairs are left out of that."
    )
    sections = [section(tables, drawn["patching"], "The sweep", text)]
    return render(f"Patching {settings['request']['model']['name']}", findings, notes, sections, settings)

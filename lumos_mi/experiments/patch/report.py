"""Patching: its findings, its heat map and its section, alone or in a study."""

from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS, is_above
from lumos_mi.core.errors import counted
from lumos_mi.core.stats import Estimate, means
from lumos_mi.patching.pairs import pair_groups
from lumos_mi.runs.example import example_section
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import Tables, one, where, with_intervals
from lumos_mi.views.explorer.patching import patching_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import plot_patching

_MOST_NEURONS = 200
_ROLES = {
    "before_subject": "the tokens before the subject",
    "subject": "the subject",
    "subject_first": "the subject's first token",
    "subject_middle": "the subject's middle tokens",
    "subject_last": "the subject's last token",
    "after_subject": "the tokens after the subject",
    "prompt_last": "the prompt's last token",
}


def _separation(pairs: pd.DataFrame) -> Estimate:
    """How far the clean prompts score above the corrupt ones."""
    return means((pairs["clean"] - pairs["corrupt"]).to_numpy()[:, None], pair_groups(pairs), 0)[0]


def _are_enough(pairs: pd.DataFrame) -> bool:
    return len(pairs) >= FEWEST_SUBJECTS and len(np.unique(pair_groups(pairs))) >= FEWEST_SUBJECTS


def _tells_apart(pairs: pd.DataFrame) -> bool:
    """A model that knows nothing favours the corrupt prompt as often as the clean one."""
    return _are_enough(pairs) and is_above(_separation(pairs))


def swap_findings(cells: pd.DataFrame, pairs: pd.DataFrame) -> Iterator[str]:
    """For a study's sweep, which restores resid_post by role."""
    used = int((~pairs["flagged"]).sum())
    sketch = f"this figure of {used} is only a sketch"
    if not _are_enough(pairs):
        yield f"A finding needs at least {FEWEST_SUBJECTS} pairs, each about another subject, so {sketch}."
    elif not _tells_apart(pairs):
        yield (
            f"Over {counted(len(pairs), 'pair')}, swapping the subject is not shown to lower the right answer, so the "
            "figure shows where the subject matters, and not where a fact is recalled."
        )
    elif not _are_enough(pairs[~pairs["flagged"]]):
        yield f"A finding needs at least {FEWEST_SUBJECTS} pairs whose two scores differ, so {sketch}."
    else:
        claims = []
        for role in ("subject_last", "prompt_last"):
            at_role = where(cells, role=role)
            if strong := at_role[(at_role["normalized"] >= 0.5) & (at_role["normalized_low"] > 0)]["layer"].tolist():
                claims.append(f"at {_ROLES[role]} in {_layers(strong)}")
        places = " and ".join(claims) or "at neither the subject's last token nor the prompt's"
        yield f"One state restores at least half of the margin {places}."
    yield f"The means are over the {used} of {counted(len(pairs), 'pair')} whose scores differ by a nat or more."
    if backwards := int((~pairs["flagged"] & (pairs["clean"] < pairs["corrupt"])).sum()):
        yield f"In {backwards} of those the swap helped the answer, so they trace no recall of it."


def _layers(layers: list[int]) -> str:
    if len(layers) > 2 and layers == list(range(layers[0], layers[-1] + 1)):
        return f"layers {layers[0]} to {layers[-1]}"
    return f"{'layers' if len(layers) > 1 else 'layer'} {', '.join(map(str, layers))}"


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    """For any sweep: the two scores, and the largest effects, if there is anything for them to be effects on."""
    cells, pairs = tables["patching"].dropna(subset="effect"), tables["pairs"]
    is_knockout, is_single = pairs["corrupt"].isna().all(), len(pairs) == 1
    text = f"Unpatched, the answer scores {pairs['clean'].mean():.3g}"
    if not is_knockout:
        text += f" after the clean prompt and {pairs['corrupt'].mean():.3g} after the corrupt one"
    yield text + ("." if is_single else f", on average over {len(pairs)} facts.")
    if not is_knockout and (pairs["flagged"].all() or not (is_single or _tells_apart(pairs))):
        yield "The two scores are not shown to differ, so the patches locate nothing that the model knows."
        return
    if not is_single and not _are_enough(pairs):
        yield f"A finding needs prompts about at least {FEWEST_SUBJECTS} subjects, so the figure is only a sketch."
        return
    axis = next(name for name in ("role", "position", "head", "neuron") if name in cells)
    cells = cells[cells["effect"] != 0]
    if not is_single:
        cells = cells[[_stands_out(row, len(cells)) for _, row in cells.iterrows()]] if len(cells) else cells
    if cells.empty:
        yield "No single patch has an effect that stands out."
        return
    peaks = cells.loc[cells["effect"].abs().groupby(cells[axis], sort=False).idxmax()]
    for _, row in peaks.sort_values("effect", key=abs, ascending=False)[:3].iterrows():
        place = _ROLES.get(row[axis], row[axis]) if axis == "role" else f"{axis} {row[axis]}"
        place += f" ({row['token']!r})" if "token" in row else ""
        does = "cutting attention lowers" if is_knockout else "a patch moves"
        text = f"At {place}, {does} the score most in layer {row['layer']}, by {row['effect']:.3g}"
        text += "" if is_single else f" (95% interval {row['effect_low']:.3g} to {row['effect_high']:.3g})"
        if row["normalized_n"]:
            text += f", which is {row['normalized']:.0%} of the way between the two prompts"
        yield text + (", for this one prompt." if is_single else ".")
    if (row := one(tables["agreement"], cells="all")) is not None:
        yield (
            f"These are first-order estimates, whose sign agrees with a real patch in {row['same_sign']:.0%} of "
            f"{counted(row['n'], 'cell')}"
            + ("." if pd.isna(row["pearson"]) else f" (Pearson's r: {row['pearson']:.2f}).")
        )


def _stands_out(cell: Any, count: int) -> bool:
    """Whether an effect's interval excludes zero, once it is widened for the number of cells that were looked at."""
    widening = NormalDist().inv_cdf(0.005 / count) / NormalDist().inv_cdf(0.025)
    reach = widening * (cell["effect_high"] - cell["effect_low"]) / 2
    return bool(cell["n"] >= FEWEST_SUBJECTS and abs(cell["effect"]) > reach)


def figures(tables: Tables) -> dict[str, Figure]:
    return {"patching": plot_patching(tables["patching"])} if len(tables.get("patching", ())) else {}


def view(tables: Tables, settings: dict[str, Any]) -> Explorer:
    return patching_view(tables["patching"], tables["per_pair"], tables["pairs"])


def section(tables: Tables, figure: Figure, title: str, text: Sequence[str]) -> Section:
    cells = tables["patching"]
    cells = cells.sort_values("effect", key=abs, ascending=False)[:_MOST_NEURONS] if "neuron" in cells else cells
    shown = with_intervals(cells, "layer role position token head neuron n", "effect normalized")
    return Section(
        title,
        [*text, "A late patch at the last token merely copies the answer, so look for the earliest that works."],
        [figure],
        [
            Table("Agreement with real patches", tables.get("agreement", pd.DataFrame())),
            Table("Values", shown),
            Table("Pairs", tables["pairs"]),
        ],
        view=view(tables, {}) if "per_pair" in tables else None,
    )


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    text = [
        "A patch copies one hidden state from one prompt's run into the other's. The score is the answer's "
        "log-probability, less the foil's if there is one, unless the settings name another metric.",
        "The effect is the score that a restoring patch gains, or that a corrupting patch or a cut in attention loses. "
        "Normalised, it is a share of the difference between the two prompts. Pairs whose two scores barely differ "
        f"are flagged, and left out of that: {tables['pairs']['flagged'].sum()} of {len(tables['pairs'])} here.",
    ]
    sections = [
        example_section(tables["example"].iloc[0], settings["request"]),
        section(tables, drawn["patching"], "Which states matter?", text),
    ]
    return Page(f"Patching {settings['request']['model']['name']}", sections)


REPORT = Report("patching", ("pairs", "per_pair", "confirmed"), ("patching",), findings, figures, page, view=view)

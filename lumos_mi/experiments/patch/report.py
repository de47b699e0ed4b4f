"""Patching: its findings, its heat map and its section, alone or in a study."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS
from lumos_mi.core.errors import counted
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table, example_section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, each, one, where
from lumos_mi.views.explorer.patching import patching_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.heatmap import plot_patching

_MOST_NEURONS = 200
_TOLD = ("site", "direction", "metric", "window", "noise", "answer", "foil")
_ROLES = {
    "before_subject": "the tokens before the subject",
    "subject": "the subject",
    "subject_first": "the subject's first token",
    "subject_middle": "the subject's middle tokens",
    "subject_last": "the subject's last token",
    "after_subject": "the tokens after the subject",
    "prompt_last": "the prompt's last token",
}
_SKETCH = f"A finding needs at least {FEWEST_SUBJECTS} subjects whose scores differ, so the figure is only a sketch."


def swap_findings(results: Results) -> Iterator[str]:
    """For a study's sweep, which restores resid_post by role."""
    pairs, tested = results["pairs"], where(results["claims"], name="restores_half")
    if results.claim("prompts_differ")["verdict"].startswith("not shown"):
        yield (
            f"Over {counted(len(pairs), 'pair')}, swapping the subject is not shown to lower the right answer. So the "
            "figure shows where the subject matters, and not where a fact is recalled."
        )
    elif (tested["verdict"] == "too few subjects").all():
        yield _SKETCH
    else:
        layers = {role: where(tested, role=role, claimed=True)["layer"] for role in ("subject_last", "prompt_last")}
        places = [
            f"at {_ROLES[role]} in {_layers(own.astype(int).tolist())}" for role, own in layers.items() if len(own)
        ]
        nowhere = "at neither the subject's last token nor the prompt's"
        yield f"One state restores at least half of the margin {' and '.join(places) or nowhere}."
    used = where(pairs, flagged=False)
    yield f"The means are over the {len(used)} of {counted(len(pairs), 'pair')} whose scores differ by a nat or more."
    if backwards := int((used["clean"] < used["corrupt"]).sum()):
        yield f"In {backwards} of those the swap helped the answer, so they trace no recall of it."


def _layers(layers: list[int]) -> str:
    if len(layers) > 2 and layers == list(range(layers[0], layers[-1] + 1)):
        return f"layers {layers[0]} to {layers[-1]}"
    return f"{'layers' if len(layers) > 1 else 'layer'} {', '.join(map(str, layers))}"


def axis_of(cells: pd.DataFrame) -> str:
    return next(name for name in ("role", "span", "position", "head", "neuron") if name in cells)


def findings(results: Results) -> Iterator[str]:
    return backed(_findings(results), "prompts_differ|patch_effect")


def _findings(results: Results) -> Iterator[str]:
    """The two scores and the largest effects. One prompt's effects are measured exactly, and claim nothing."""
    cells, pairs, axis = results["patching"].dropna(subset="effect"), results["pairs"], axis_of(results["patching"])
    is_knockout, is_single = pairs["corrupt"].isna().all(), len(pairs) == 1
    text = f"Unpatched, the answer scores {pairs['clean'].mean():.3g}"
    if donor := results.request.get("donor"):
        text += f" in {donor['name']} and {pairs['corrupt'].mean():.3g} in {results.request['model']['name']}"
    elif not is_knockout:
        text += f" after the clean prompt and {pairs['corrupt'].mean():.3g} after the corrupt one"
    yield text + ("." if is_single else f", on average over {len(pairs)} facts.")
    if not is_knockout and (pairs["flagged"].all() or not (is_single or results.holds("prompts_differ"))):
        yield "The two scores are not shown to differ, so the patches locate nothing that the model knows."
        return
    if not is_single:
        tested = where(results["claims"], name="patch_effect")
        if len(tested) and (tested["verdict"] == "too few subjects").all():
            yield _SKETCH
            return
        cells = cells.merge(
            where(tested, claimed=True).reindex(columns=["layer", axis]).astype(cells.dtypes[["layer", axis]])
        )
    if (cells := cells[cells["effect"] != 0]).empty:
        yield "No single patch has an effect that stands out."
        return
    peaks = cells.loc[cells["effect"].abs().groupby(cells[axis], sort=False).idxmax()]
    for row in each(peaks.sort_values("effect", key=abs, ascending=False)[:3]):
        place = _ROLES.get(row[axis], row[axis]) if axis == "role" else f"{axis} {row[axis]}"
        place += f" ({row['token']!r})" if "token" in row else ""
        does = "cutting attention lowers" if is_knockout else "a patch moves"
        text = f"At {place}, {does} the score most in layer {row['layer']}, by {row['effect']:.3g}"
        interval = f" (95% interval {row['effect_low']:.3g} to {row['effect_high']:.3g})."
        text += ", for this one prompt." if is_single else interval
        yield text + (
            f" That is {row['normalized']:.0%} of the way between the two prompts." * bool(row["normalized_n"])
        )
    if (row := one(results["agreement"], cells="all")) is not None:
        yield (
            f"These are first-order estimates, whose sign agrees with a real patch in {row['same_sign']:.0%} of "
            f"{counted(row['n'], 'cell')}"
            + ("." if pd.isna(row["pearson"]) else f" (Pearson's r: {row['pearson']:.2f}).")
        )


def _sweep(settings: dict[str, Any]) -> str:
    given = {name: own for name, own in settings["settings"].items() if name in _TOLD and own is not None}
    options = both([f"{name} {own}" for name, own in given.items()])
    does = "Attention was knocked out" if settings["sweep"] == "knockout" else "Activations were patched"
    text = f"{does} in {counted(settings['rows'], 'prompt')}, with {options}."
    if donor := settings["settings"].get("donor"):
        text += f" The clean run was that of a second model, {donor}."
    return text


def view(results: Results) -> Explorer:
    return patching_view(results["patching"], results["per_pair"], results["pairs"])


def section(results: Results, title: str, text: Sequence[str]) -> Section:
    cells = results["patching"]
    cells = cells.sort_values("effect", key=abs, ascending=False)[:_MOST_NEURONS] if "neuron" in cells else cells
    text = [*text, "A late patch at the last token merely copies the answer, so look for the earliest that works."]
    return Section(title, text, ["patching"], [Table("Values", cells, name="patching"), "pairs"], view=view(results))


def sections(results: Results) -> Iterator[Section]:
    text = [
        "A patch copies one hidden state from one prompt's run into the other's. The score is the answer's "
        "log-probability, less the foil's if there is one, unless the settings name another metric.",
        "The effect is the score that a restoring patch gains, or that a corrupting patch or a cut in attention loses. "
        "Normalised, it is a share of the difference between the two prompts. Pairs whose two scores barely differ "
        f"are flagged, and left out of that: {results['pairs']['flagged'].sum()} of {len(results['pairs'])} here.",
    ]
    yield example_section(results["example"].iloc[0], results.request)
    yield section(results, "Which states matter?", text)


TABLES = {"patching": "Each patch's mean effect"}
ROWS = {"pairs": "Each pair of prompts, with its two scores", "per_pair": "Each patch's effect on each pair"}
FIGURES = {"patching": (plot_patching, "patching")}
REPORT = Report(
    result=Run,
    title="Patching {model[name]}",
    question="Which hidden states decide the answer?",
    method={
        "pairs": _sweep,
        "confirmed": ("Effects were estimated from gradients, and {rows:patch estimate} were checked by real patches."),
    },
    lead={
        "patching": "How much each patch moves the answer's score, by layer. White is no effect.",
    },
    tables=TABLES | {"agreement": "How attribution agrees with real patches", "example": "The first prompt"},
    rows=ROWS | {"confirmed": "The real patches that checked attribution"},
    findings=findings,
    figures=FIGURES,
    sections=sections,
    view=view,
)

"""Probes: their findings, figures and section, alone or in a study."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import estimate
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table, example_section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import (
    both,
    each,
    end_strata,
    facts_in,
    main_position,
    one,
    sentence,
    share,
    shown_to,
    to_settle,
    where,
)
from lumos_mi.views.curves import measure_of, plot_curves, plot_separability
from lumos_mi.views.explorer.rows import probed_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure

_PLACES = {
    "prompt_last": " at the prompt's last token",
    "subject_last": " at the subject's last token",
    "answer_last": " at the end of a completed statement",
}
_CONTROLS = {
    "chance": "guessing",
    "shuffled": "shuffled labels",
    "spelling": "the name's spelling alone",
    "embedding": "the name's embedding alone",
    "untrained": "untrained weights",
}
_TASKS = {
    "answer": "names the answer, among all of its relation's answers,",
    "truth": "tells the true statement from wrong ones",
    "label": "names your label",
}


def _main(table: pd.DataFrame, onsets: pd.DataFrame) -> pd.DataFrame:
    return where(table, position=main_position(onsets), relation=ALL)


def onset_findings(results: Results, strata: Sequence[str]) -> Iterator[str]:
    tested = "separable|deeper|shallower|fewer_read|causal_depth_differs"
    return backed(_onset_finding(results, strata), tested, position=main_position(results["onsets"]))


def _onset_finding(results: Results, strata: Sequence[str]) -> str:
    curves, position = results["curves"], main_position(results["onsets"])
    onsets = where(_main(results["onsets"], results["onsets"]), against="strongest")
    named = [name for name in reversed(strata) if name in set(onsets["stratum"])] or [ALL]
    found = [row for name in named if (row := one(onsets, stratum=name))["claimed"]]
    control, probe = onsets["control"].iloc[0], f"probe{_PLACES.get(position, '')}"
    if not found:
        return f"For {both([facts_in(name) for name in named])}, the data show no layer at which a {probe} beats " + (
            " ".join([f"{_CONTROLS[control]}.", *_depth_sentences(results, position)])
        )
    first, *others = found
    text = f"{facts_in(first['stratum'])} become separable at layer {first['onset']:.0f} (the last is "
    text += f"{curves['layer'].max()})" + "".join(f", and {facts_in(r.stratum)} at layer {r.onset:.0f}" for r in others)
    point = one(_main(curves, onsets), stratum=first["stratum"], layer=first["onset"])
    scores = f"There a {probe} scores {point[measure_of(curves)]:.0%}, against {point[control]:.0%} for "
    sentences = [sentence(text), f"{scores}{_CONTROLS[control]}."]
    if len(found) < len(named):
        missing = next(name for name in named if name != first["stratum"])
        sentences.append(f"The data show no such layer for {facts_in(missing)}.")
    return " ".join([*sentences, *_depth_sentences(results, position)])


def _layers(row: Any) -> str:
    return f"{row['value']:+z.1f} layers ({row['low']:+z.1f} to {row['high']:+z.1f})"


def _depth_sentences(results: Results, position: str) -> Iterator[str]:
    """Whether the least exposed facts lie deeper than the most exposed, or are only fewer."""
    if (deeper := results.claim("deeper", position=position)) is None:
        return
    here = {"position": position, "between": deeper["between"]}
    rare, fewer = facts_in(deeper["stratum"]), results.claim("fewer_read", claimed=True, **here)
    common = facts_in(deeper["between"].removeprefix(f"{deeper['stratum']} - "))
    if fewer is not None:
        yield f"The probe reads fewer {rare} than {common}, by {abs(estimate(fewer)):points}."
    if not results.holds("probe_beats_controls", position=position, stratum=deeper["stratum"], relation=ALL):
        yield f"Depth cannot be compared, since on {rare} the probe is not shown to beat its controls."
    elif pd.isna(deeper["low"]) or deeper["n"] < FEWEST_SUBJECTS:
        yield "Too few facts are read to compare their depth."
    elif deeper["claimed"] or results.holds("shallower", **here):
        way = "deeper" if deeper["claimed"] else "less deep"
        yield sentence(f"{rare} lie {way}: their half-peak is {_layers(deeper)} from that of {common}")
    else:
        yield sentence(
            f"{rare} are not shown to lie deeper: their half-peak is at most {max(deeper['high'], 0):.1f} layers later"
        ) + to_settle(deeper)
    if (causal := results.claim("causal_depth_differs")) is not None and pd.notna(causal["low"]):
        verdict = "at another depth" if causal["claimed"] else "at a depth that is not shown to differ by half a layer"
        yield f"By patching, their answer reaches the last token {verdict}: {_layers(causal)}."


def findings(results: Results) -> Iterator[str]:
    strata, scores = end_strata(results["onsets"]["stratum"]), _main(results["probes"], results["onsets"])
    yield from onset_findings(results, strata)
    for row in (row for name in dict.fromkeys([*reversed(strata), ALL]) for row in each(scores, stratum=name)):
        score = (
            f"explains {share(row, 'r2')} of the variance" if "r2" in row else f"gets {share(row, 'accuracy')} right"
        )
        text = (
            f"On {facts_in(row['stratum'], row['n'])} of held-out subjects, the probe {score}. That "
            f"{shown_to(row['beats_controls'], 'beat')} chance ({row['chance']:.0%}) and the other controls."
        )
        yield from backed(text, "probe_beats_controls", position=row["position"], stratum=row["stratum"])


def _plot_main(curves: pd.DataFrame, onsets: pd.DataFrame) -> Figure:
    return plot_separability(*(where(table, position=main_position(onsets)) for table in (curves, onsets)))


def probe_section(results: Results) -> Section:
    onsets, position = results["onsets"], main_position(results["onsets"])
    task = f"{_TASKS[one(onsets, position=position)['probe']]} from the state{_PLACES.get(position, '')}"
    layers = onsets.astype(object).fillna("never").replace({None: "never"})
    layers["onset"] = [f"{row.onset} [{row.low}, {row.high}]" for row in layers.itertuples()]
    return Section(
        "At which layer does the answer become separable?",
        [
            f"A probe is a classifier that is trained on one layer's hidden states. This one {task}. It is scored on "
            "held-out subjects, and the bands are 95% intervals.",
            "The dashed line is the strongest control: the best score that needs no knowledge of the facts. A triangle "
            "marks the onset, which is the first of two layers in a row where the probe is reliably above it. It is "
            "the first layer that is detectable at this sample size, and comes later where fewer facts are known.",
            "So depth has its own measures, on facts that spelling does not give away. At the half-peak, the probe's "
            "mean score for the right answer reaches half of its highest. A fact settles at the layer from which it "
            "stays right. In a study, the causal depth is the half-peak of a patch at the last token.",
        ],
        ["separability"],
        [Table(TABLES["onsets"], layers.drop(columns=["low", "high"])), "depths", "probes"],
        more={
            "Every probe, with every control": [
                "An answer probe reads the subject's last token (subject_last) or the prompt's (prompt_last). The "
                "truth probe reads the end of a completed statement (answer_last). An onset depends on the number of "
                "facts, so strata are cut to the same size for it.",
                "curves",
            ]
        },
    )


def view(results: Results) -> Explorer:
    return probed_view(where(results["held_out"], position=main_position(results["onsets"])))


def sections(results: Results) -> Iterator[Section]:
    yield example_section(results["example"].iloc[0], results.request)
    yield probe_section(results)
    yield Section("Every held-out row", view=view(results))


TABLES = {
    "curves": "Each probe's held-out score by layer, beside its controls",
    "probes": "Each probe's score, at a layer that was chosen on other facts",
    "onsets": "The first layer at which a probe beats chance, or its strongest control",
    "depths": "The depth of the least exposed facts, that of another stratum, and the difference, in layers",
    "contrasts": "Differences between strata",
}
FIGURES = {"curves": (plot_curves, "curves"), "separability": (_plot_main, "curves", "onsets")}
REPORT = Report(
    result=Run,
    title="Probes of {model[name]}",
    question="At which layer can a probe read the answer?",
    method={
        "curves": (
            "A {method} probe was trained on each layer's stored hidden states, and scored on held-out subjects "
            "against its controls. The layer of each overall score was chosen on inner folds."
        ),
    },
    lead={
        "separability": (
            "How often a probe (a classifier on one layer's hidden states) reads the right answer. Dashed lines "
            "need no knowledge of the facts."
        ),
    },
    tables=TABLES | {"example": "The first prompt"},
    rows={"held_out": "Each row's held-out result"},
    findings=findings,
    figures=FIGURES,
    sections=sections,
    products=["probes"],
    view=view,
)

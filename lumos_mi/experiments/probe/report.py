"""Probes: their findings, figures and section, alone or in a study."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS
from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.runs.example import example_section
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.tables import (
    Tables,
    both,
    end_strata,
    facts_in,
    interval,
    layer,
    main_position,
    one,
    stratum_rows,
    where,
)
from lumos_mi.views.curves import measure_of, plot_curves, plot_separability
from lumos_mi.views.explorer.rows import probed_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure

_PLACES = {
    "prompt_last": "the prompt's last token",
    "subject_last": "the subject's last token",
    "answer_last": "the end of each completed statement",
}
_CONTROLS = {
    "chance": "guessing",
    "shuffled": "a probe trained on shuffled labels",
    "spelling": "the name's spelling alone",
    "embedding": "the name's input embedding alone",
    "untrained": "the same probe on untrained weights",
}


def onset_finding(onsets: pd.DataFrame, contrasts: pd.DataFrame, curves: pd.DataFrame, strata: Sequence[str]) -> str:
    position = main_position(onsets)
    onsets = where(onsets, relation=ALL, against="strongest", position=position)
    rows = stratum_rows(onsets, strata)
    target = "label" if onsets["probe"].iloc[0] == "label" else "right answer"
    control = _CONTROLS[onsets["control"].iloc[0]]
    states = f"hidden state at {_PLACES[position]}" if position in _PLACES else "hidden states"
    reading = f"a probe (a classifier on the model's {states}) reads the {target} reliably better than {control}"
    found = {name: row for name, row in rows.items() if row["claimed"]}
    if not found:
        return f"For {both([facts_in(name) for name in rows])}, the data show no layer at which {reading}."
    (first, row), *others = found.items()
    last = curves["layer"].max()
    text = f"{facts_in(first)} become separable at layer {layer(row['onset'])} (the last is {last})"
    text += "".join(f" and {facts_in(name)} at layer {layer(other['onset'])}" for name, other in others)
    text = f"{text[0].upper()}{text[1:]}, meaning that from there on {reading}"
    if missing := [name for name in rows if name not in found]:
        return f"{text}; for {facts_in(missing[0])}, the data show no such layer."
    if (gap := one(contrasts, between=" - ".join(rows))) is None:
        return f"{text}."
    low, high = sorted(abs(int(gap[name])) for name in ("low", "high"))
    if not gap["claimed"]:
        return f"{text}; the data do not show that the two layers differ."
    size = counted(abs(int(gap["value"])), "layer")
    return f"{text}; the difference of {size} is reliable (95% interval {low} to {high})."


def findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    strata = end_strata(tables["onsets"]["stratum"].tolist())
    yield onset_finding(tables["onsets"], tables["contrasts"], tables["curves"], strata)
    main = where(tables["probes"], relation=ALL, position=main_position(tables["onsets"]))
    for row in (one(main, stratum=name) for name in dict.fromkeys([*reversed(strata), ALL])):
        if row is not None and (row["n"] >= FEWEST_SUBJECTS or row["stratum"] == ALL) and pd.notna(row["low"]):
            verdict = "reliably beats" if row["beats_controls"] else "is not shown to beat"
            score = f"explains {row['r2']:.0%} of the variance" if "r2" in row else f"gets {row['accuracy']:.0%} right"
            yield (
                f"On {facts_in(row['stratum'], row['n'])} that it was not trained on, the probe {score} (95% interval "
                f"{row['low']:.0%} to {row['high']:.0%}), which {verdict} chance ({row['chance']:.0%}) and the other "
                "controls."
            )


def probe_figures(tables: Tables) -> dict[str, Figure]:
    if "curves" not in tables:
        return {}
    curves, onsets = (where(tables[name], position=main_position(tables["onsets"])) for name in ("curves", "onsets"))
    return {"curves": plot_curves(tables["curves"]), "separability": plot_separability(curves, onsets)}


def _onsets(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["probe", "position", "stratum", "relation", "n"]].assign(
        against=[a if a == c else f"{a}: {c}" for a, c in zip(rows["against"], rows["control"], strict=True)],
        onset=[f"{layer(r.onset)} [{layer(r.low)}, {layer(r.high)}]" for r in rows.itertuples()],
        **{"never": rows["never"].map("{:.0%}".format), "half of peak": rows["half_peak"].map(layer)},
        claimed=rows["claimed"],
    )


def probe_section(tables: Tables, drawn: dict[str, Figure]) -> Section:
    nested, onsets = tables["probes"], tables["onsets"]
    nested = nested[["probe", "position", "stratum", "relation", "n", "chance", "layer", "beats_controls"]].assign(
        **{measure_of(nested): [interval(row, measure_of(nested)) for _, row in nested.iterrows()]}
    )
    task = {
        "answer": "names the answer, among all of its relation's answers, from the state at {}",
        "truth": "tells the true statement from wrong ones by the state at the statement's end",
        "label": "names your label from the state at {}",
    }[where(onsets, position=main_position(onsets))["probe"].iloc[0]]
    place = "the prompt's last token" if main_position(onsets) == "prompt_last" else main_position(onsets)
    return Section(
        "At which layer does the answer become separable?",
        [
            f"A probe is a classifier that is trained on one layer's hidden states. This one {task.format(place)}, "
            "and is scored on subjects that it was not trained on. Shaded bands are 95% intervals.",
            "The dashed line is the strongest control: the best score that needs no knowledge of the facts, such as "
            "guessing from the name's spelling. A triangle marks the onset, the first of two layers in a row at "
            "which the probe is reliably above it.",
        ],
        [drawn["separability"]],
        [
            Table("Onset layers", _onsets(where(onsets, relation=ALL)).drop(columns="relation")),
            Table("Accuracy at a layer that was chosen on other facts", nested),
            Table("Onset layers by relation", _onsets(onsets[onsets["relation"] != ALL])),
        ],
        more={
            "Every probe, with every control": [
                "An answer probe reads the state at the subject's last token (subject_last) or the prompt's "
                "(prompt_last). The truth probe reads it at the end of a completed statement (answer_last). An onset "
                "depends on the number of facts, so strata are cut to the same size for it.",
                drawn["curves"],
            ]
        },
    )


def view(tables: Tables, settings: dict[str, Any]) -> Explorer:
    curves, rows = (where(tables[name], position=main_position(tables["onsets"])) for name in ("curves", "held_out"))
    return probed_view(curves, rows)


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    request = settings["request"]
    sections = [example_section(tables["example"].iloc[0], request), probe_section(tables, drawn)]
    sections.append(Section("Every held-out row", view=view(tables, settings)))
    return Page(f"Probes of {request['model']['name']}", sections)


REPORT = Report("curves", ("held_out",), ("curves", "separability"), findings, probe_figures, page, ("probes",), view)

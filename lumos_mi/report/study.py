"""The figures and the page of a study."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.plots.curves import plot_curves
from lumos_mi.plots.figure import Figure
from lumos_mi.plots.ladder import plot_ladders
from lumos_mi.report import explain, patching
from lumos_mi.report.exposure import exposure_sentence
from lumos_mi.report.page import Section, Table, render
from lumos_mi.report.tables import Tables, grid, interval, layer, where

_FACT_COLUMNS = "subject relation object stratum said says picks picks_corrected probe spelling picked options prompt"


def _titled(tables: Tables, name: str) -> dict[str, pd.DataFrame]:
    """A table's rows for each ladder, under the ladder's title."""
    found = {}
    for (option_set, subset), rows in tables[name].groupby(["option_set", "subset"], sort=False):
        count = rows["options"].iloc[0]
        options = {
            "sampled": f"{count} options",
            "full": f"The full answer set (up to {count})",
            "matched": f"{count} options that spelling finds as plausible",
        }[option_set]
        suffix = {"spelling_wrong": ", where spelling fails", "every_rung": ", facts with every rung"}
        found[options + suffix.get(subset, "")] = rows
    return found


def figures(tables: Tables) -> dict[str, Figure]:
    ladders = _titled(tables, "ladder")
    # Bars side by side must be of the same facts.
    alike = {title: rows for title, rows in ladders.items() if f"{title}, facts with every rung" not in ladders}
    found = {"ladder": plot_ladders(alike), "curves": plot_curves(tables["curves"])}
    return found | patching.figures(tables) | explain.figures(tables)


def _onsets(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["probe", "position", "stratum", "relation", "n"]].assign(
        against=[a if a == c else f"{a}: {c}" for a, c in zip(rows["against"], rows["control"], strict=True)],
        onset=[f"{layer(r.onset)} [{layer(r.low)}, {layer(r.high)}]" for r in rows.itertuples()],
        **{"never": rows["never"].map("{:.0%}".format), "half of peak": rows["half_peak"].map(layer)},
    )


def probe_section(tables: Tables, curves: Figure) -> Section:
    nested, onsets = tables["probes"], tables["onsets"]
    nested = nested[["probe", "position", "stratum", "relation", "n", "chance", "layer"]].assign(
        accuracy=[interval(row, "accuracy") for _, row in nested.iterrows()]
    )
    return Section(
        "Where the answer becomes separable",
        [
            "Held-out accuracy at each layer, with 95% bands. The answer probe names the object among all of its "
            "relation's objects, and chance is always naming the commonest. The truth probe ranks the true "
            "statement among the options. Each is trained on all strata together, unless the settings say otherwise.",
            "The onset is the first of two consecutive layers whose gain over the control has a simultaneous 95% "
            "band above zero. It depends on sample size, so strata are cut to equal n for it.",
        ],
        [curves],
        [
            Table("Onset layers", _onsets(where(onsets, relation=ALL)).drop(columns="relation"), folded=True),
            Table("Nested accuracy, with the layer chosen on inner folds", nested, folded=True),
            Table("Onset layers by relation", _onsets(onsets[onsets["relation"] != ALL]), folded=True),
        ],
    )


def _ladder_section(tables: Tables, figure: Figure) -> Section:
    kinds = tables["per_fact"]["probe_kind"].value_counts()
    which = " and ".join(
        f"the {kind} probe{place} for {kinds[kind]} rows"
        for kind, place in (("answer", " at prompt_last"), ("truth", " at answer_last"))
        if kind in kinds
    )
    shown = []
    for index, (title, rows) in enumerate(_titled(tables, "ladder").items()):
        shown.append(Table(title, grid(rows, "stratum", "rung"), folded=index > 0))
    for index, (title, rows) in enumerate(_titled(tables, "gaps").items()):
        shown.append(Table(f"Gaps: {title}", grid(rows, "stratum", "gap", signed=True), folded=index > 0))
    readouts = where(tables["readouts"], option_set="sampled", subset=ALL)
    shown.append(Table("Each probe, on states and on outputs", grid(readouts, "stratum", "readout"), folded=True))
    shown.append(Table("The ladder by relation", grid(tables["relations"], "relation", "rung"), folded=True))
    return Section(
        "The gap ladder",
        [
            "Spelling uses the subject's letters and no model. Says: the greedy continuation begins with the answer. "
            "Picks: the answer is the likeliest option; corrected, once each option's prior is taken away. "
            f"The probe rung is {which}."
            + " Letter: the right option's letter is the likeliest, over every rotation."
            * ("letter" in tables["per_fact"]),
            "Compare rungs only within a panel, and remember that saying has no options to choose from. Hidden "
            "knowledge is the probe less the best of picks, corrected picks, spelling, and the same probes fed "
            "only the outputs and spelling.",
        ],
        [figure],
        shown,
    )


def page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    request = settings["request"]
    title = f"{request['model']['name']} on {request['facts']['name']}"
    return render(title, findings, notes, study_sections(tables, drawn, request), settings)


def study_sections(tables: Tables, drawn: dict[str, Figure], request: dict[str, Any]) -> list[Section]:
    sections = [probe_section(tables, drawn["curves"]), _ladder_section(tables, drawn["ladder"])]
    if "patching" in drawn:
        text = (
            "The subject is swapped for one with another object, and then one state of the original run is put "
            "back. The score is log P(answer) less log P(the other object): 0 is the swapped run and 1 the original. "
            "Pairs whose two runs differ by less than one nat are flagged and left out of the means."
        )
        sections.append(patching.section(tables, drawn["patching"], "Where a patch restores the answer", text))
    if "diagnoses" in drawn:
        sections.append(explain.diagnosis_section(tables, drawn["diagnoses"]))
    about = [f"{exposure_sentence(request['facts'], tables['strata'])} {request['facts']['credit']}"]
    sections.append(
        Section(
            "The facts",
            [*about, "1 is right and 0 is wrong. Try a name, or stratum:rare says:0 probe:1."],
            tables=[Table("What each stratum is made of", tables["strata"], folded=True)],
            searchable=tables["per_fact"][_FACT_COLUMNS.split()],
        )
    )
    return sections


def probe_figures(tables: Tables) -> dict[str, Figure]:
    return {"curves": plot_curves(tables["curves"])}


def probe_page(
    tables: Tables, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]
) -> str:
    title = f"Probes of {settings['request']['model']['name']}"
    return render(title, findings, notes, [probe_section(tables, drawn["curves"])], settings)

"""The figures and the page of a study."""

from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.experiments.explain import report as explain
from lumos_mi.experiments.patch import report as patching
from lumos_mi.experiments.probe.report import probe_figures, probe_section
from lumos_mi.experiments.reflect.detection_report import detection_figures, detection_section
from lumos_mi.experiments.study.figures import plot_ladders
from lumos_mi.experiments.study.findings import study_findings
from lumos_mi.runs.example import fact_example
from lumos_mi.runs.page import Page, Section, Table
from lumos_mi.runs.report import Report
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.tables import Tables, grid, grouped, interval, where
from lumos_mi.views.figure import Figure

_FACT_COLUMNS = (
    "subject relation object stratum said outcome says picks picks_corrected probe spelling picked options prompt"
)
_RUNGS = {
    "chance": "A blind guess among the options.",
    "spelling": "A classifier that sees only the letters of the subject's name, and no model.",
    "says": "The model writes the answer itself, with no options to choose from.",
    "letter": "Shown the options with letters, the model gives the right letter, averaged over their orders.",
    "picks": "The model gives the right answer a higher probability than the other options.",
    "picks_corrected": "The same, once the model's liking for each answer, whatever the subject, is taken away.",
    "probe": "The probe reads the right option from the hidden states, at a layer chosen on other facts.",
}
_GAPS = (
    "A gap is the difference between two rungs on the same facts. The retrieval gap is the probe less picks. The "
    "surfacing gap is picks among all possible answers less says. The expression gap is the probe less the letter. "
    "Hidden knowledge is the probe less the best that can be done from the model's output probabilities and spelling. "
    "A gap is claimed only if it is about three standard errors above zero, and its upper rung is as far above "
    "chance, spelling and always naming the commonest answer. A surfacing gap must be that large even without the "
    "facts for which the model wrote another answer, such as one from outside the set."
)


def _titled(tables: Tables, name: str) -> dict[str, pd.DataFrame]:
    """A table's rows for each ladder, under the ladder's title."""
    found = {}
    for (option_set, subset), rows in grouped(tables[name], ["option_set", "subset"]):
        count = rows["options"].iloc[0]
        options = {
            "sampled": f"{count} options" if count else "No options",
            "full": f"The full answer set (up to {count})",
            "matched": f"{count} options that spelling finds as plausible",
        }[option_set]
        suffix = {"spelling_wrong": ", where spelling fails", "every_rung": ", facts with every rung"}
        found[options + suffix.get(subset, "")] = rows
    return found


def _alike(tables: Tables) -> dict[str, pd.DataFrame]:
    """The ladders to draw. Bars side by side must be of the same facts."""
    ladders = _titled(tables, "ladder")
    return {title: rows for title, rows in ladders.items() if f"{title}, facts with every rung" not in ladders}


def figures(tables: Tables) -> dict[str, Figure]:
    found = {"ladder": plot_ladders(_alike(tables))} if len(tables["ladder"]) else {}
    return (
        found | probe_figures(tables) | patching.figures(tables) | explain.figures(tables) | detection_figures(tables)
    )


def _contrasts(rows: pd.DataFrame) -> pd.DataFrame:
    def cell(row: Any) -> str:
        if row["rung"] != "onset_layer":
            return interval(row, signed=True)
        value = "one has none" if pd.isna(row["value"]) else f"{row['value']:+.0f} layers"
        return f"{value} [{row['low']:+.0f}, {row['high']:+.0f}]"

    return rows.filter(["rung", "between", "n", "claimed"]).assign(difference=[cell(r) for _, r in rows.iterrows()])


def _ladder_section(tables: Tables, drawn: dict[str, Figure]) -> Section:
    ladders, alike = _titled(tables, "ladder"), _alike(tables)
    rungs = set(tables["ladder"]["rung"]) if ladders else set()
    shown = [Table(f"The rungs: {title}", grid(rows, "stratum", "rung")) for title, rows in ladders.items()]
    shown.insert(0, Table("Differences between strata", _contrasts(tables["contrasts"])))
    if len(replies := tables["replies"]):
        counts = grid(replies, "stratum", "outcome", cell=lambda row: f"{row['count']} ({row['value']:.0%})")
        shown.insert(0, Table("How the replies were graded", counts, folded=False))
    more: dict[str, list[Any]] = {}
    if "readouts" in tables and len(tables["readouts"]):
        readouts = grid(where(tables["readouts"], option_set="sampled", subset=ALL), "stratum", "readout")
        shown.append(Table("Each probe, on states and on outputs", readouts))
        shown.append(Table("The rungs by relation", grid(tables["relations"], "relation", "rung")))
        gaps = {title: grid(rows, "stratum", "gap", cell=_gap) for title, rows in _titled(tables, "gaps").items()}
        more = {"Gaps between the rungs": [_GAPS, *(Table(*titled, folded=False) for titled in gaps.items())]}
    if len(alike) > 1:
        more["The same with other options"] = [
            "The full answer set offers every answer of the relation. The last panels take spelling's help away.",
            drawn["ladder"],
        ]
    return Section(
        "How much does the model say, and how much can be read?",
        [
            "Each group of bars is one way of getting the answer out, which we call a rung. All rungs use the same "
            "facts, and the black lines are 95% intervals. A reply that abstains declines to answer, and one that "
            "is cut off reached the token limit before any answer."
        ],
        [plot_ladders(dict([next(iter(alike.items()))]))] if alike else [],
        shown,
        terms={rung.replace("_", ", "): meaning for rung, meaning in _RUNGS.items() if rung in rungs},
        more=more,
    )


def _gap(row: Any) -> str:
    return interval(row, signed=True) + (" claimed" if row["claimed"] else "")


def page(tables: Tables, drawn: dict[str, Figure], settings: dict[str, Any]) -> Page:
    request = settings["request"]
    title = f"{request['model']['name']} on {request['facts']['name']}"
    sections = [fact_example(tables["per_fact"], request), *study_sections(tables, drawn, request)]
    return Page(title, sections, exposure_sentence(request["facts"], tables["strata"]))


def study_sections(tables: Tables, drawn: dict[str, Figure], request: dict[str, Any]) -> list[Section]:
    sections = [probe_section(tables, drawn)] if "curves" in drawn else []
    sections.append(_ladder_section(tables, drawn))
    if "diagnoses" in drawn:
        sections.append(explain.diagnosis_section(tables, drawn["diagnoses"]))
    sections.append(explain.explorer_section(tables, request))
    sections += detection_section(
        tables, drawn, "With --samples and --judge, a study tests consistency and the spoken verdict too."
    )
    if "patching" in drawn:
        text = [
            "The subject is swapped for one with another answer, and then one hidden state from the original prompt "
            "is patched back in. The colour shows how much of the original answer's margin that one state restores: 0 "
            "is none of it, and 1 is all.",
            *patching.swap_findings(tables["patching"], tables["pairs"]),
        ]
        sections.append(patching.section(tables, drawn["patching"], "Where does the answer travel?", text))
    sections.append(
        Section(
            "Every fact",
            [f"1 is right and 0 is wrong. Try a name, or stratum:rare outcome:wrong. {request['facts']['credit']}"],
            tables=[Table("What each stratum is made of", tables["strata"])],
            searchable=tables["per_fact"].filter(_FACT_COLUMNS.split()),
        )
    )
    return sections


REPORT = Report(
    "ladder",
    ("per_fact", "pairs", "per_pair", "per_diagnosis", "trajectories"),
    ("ladder", "curves", "separability", "patching", "diagnoses", "coverage"),
    study_findings,
    figures,
    page,
    view=explain.view,
)

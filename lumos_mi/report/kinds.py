"""For each command that writes a run folder: its main table, its figures and its page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lumos_mi.plots.figure import Figure
from lumos_mi.report import compare, diary, explain, exposure, patching, plant, reflect, study
from lumos_mi.report.tables import Tables


@dataclass(frozen=True)
class Kind:
    """`per_row` names the tables that are CSV files, and `figure_names` every figure that it may draw."""

    main: str
    per_row: tuple[str, ...]
    figure_names: tuple[str, ...]
    figures: Callable[[Tables], dict[str, Figure]]
    page: Callable[[Tables, dict[str, Figure], Sequence[str], Sequence[str], dict[str, Any]], str]
    other_files: tuple[str, ...] = ()


_DIAGNOSED = ("per_diagnosis", "trajectories")

KINDS = {
    "study": Kind(
        "ladder",
        ("per_fact", "pairs", *_DIAGNOSED),
        ("ladder", "curves", "separability", "patching", "diagnoses"),
        study.figures,
        study.page,
    ),
    "probe": Kind("curves", ("held_out",), ("curves", "separability"), study.probe_figures, study.probe_page),
    "patch": Kind("patching", ("pairs", "per_pair", "confirmed"), ("patching",), patching.figures, patching.page),
    "explain": Kind(
        "interventions",
        (*_DIAGNOSED, "outcomes", "repair_edits"),
        ("interventions", "diagnoses"),
        explain.figures,
        explain.page,
    ),
    "exposure": Kind("exposure", ("exposure", "passages", "shards"), ("counts",), exposure.figures, exposure.page),
    "plant": Kind(
        "ladder",
        ("per_fact", "pairs", *_DIAGNOSED),
        ("doses", "ladder", "curves", "separability", "patching", "diagnoses"),
        plant.figures,
        plant.page,
        ("corpus.jsonl", "facts.jsonl", "exposure.csv", "model"),
    ),
    "reflect": Kind("reflection", ("per_question", "per_answer"), reflect.FIGURES, reflect.figures, reflect.page),
    "compare": Kind("comparison", (), compare.FIGURES, compare.figures, compare.page),
    "diary": Kind(
        "recall",
        ("per_diarist", "per_entry", "boundaries"),
        tuple(diary.FIGURES),
        diary.figures,
        diary.page,
        ("diarists.jsonl",),
    ),
}

"""For each command that writes a run folder: its main table, its figures and its page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lumos_mi.plots.figure import Figure
from lumos_mi.report import study
from lumos_mi.report.tables import Tables


@dataclass(frozen=True)
class Kind:
    """`per_row` names the tables that are CSV files, and `figure_names` every figure that it may draw."""

    main: str
    per_row: tuple[str, ...]
    figure_names: tuple[str, ...]
    figures: Callable[[Tables], dict[str, Figure]]
    page: Callable[[Tables, dict[str, Figure], Sequence[str], Sequence[str], dict[str, Any]], str]


KINDS = {
    "study": Kind("ladder", ("per_fact", "pairs"), ("ladder", "curves", "patching"), study.figures, study.page),
    "probe": Kind("curves", ("held_out",), ("curves",), study.probe_figures, study.probe_page),
}

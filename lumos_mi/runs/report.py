"""What an experiment tells the run folder about its results. Each has a `REPORT` in its report.py."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from lumos_mi.runs.page import Page
from lumos_mi.runs.tables import Tables
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure

COMMANDS = (
    "study",
    "probe",
    "patch",
    "explain",
    "exposure",
    "plant",
    "reflect",
    "compare",
    "diary",
    "reason",
    "questions",
    "lists",
)
# The table of input rows that were left out, which any run may have.
SKIPPED = "skipped"
RESULTS, SETTINGS, PAGE = "results.json", "settings.json", "report.html"


@dataclass(frozen=True)
class Report:
    """`findings` and `page` are given the run's tables and its saved settings.

    Attributes:
        main: The table that `Run.to_frame` gives by default.
        per_row: The tables that are CSV files. The rest are in results.json.
        figure_names: Every figure that it may draw.
        products: Files and folders that other commands take as input, such as a trained model.
        view: What `Run.explore` shows by default, where that is more than the first table of rows.
    """

    main: str
    per_row: Sequence[str]
    figure_names: Sequence[str]
    findings: Callable[[Tables, dict[str, Any]], Iterable[str]]
    figures: Callable[[Tables], dict[str, Figure]]
    page: Callable[[Tables, dict[str, Figure], dict[str, Any]], Page]
    products: Sequence[str] = ()
    view: Callable[[Tables, dict[str, Any]], Explorer] | None = None

    @property
    def names(self) -> list[str]:
        """All that it may write in its folder."""
        figures = [f"figures/{name}.{kind}" for name in self.figure_names for kind in ("pdf", "png")]
        return [RESULTS, SETTINGS, PAGE, *(f"{name}.csv" for name in self.per_row), *figures, *self.products]


def report_of(command: str) -> Report:
    """Experiments are built on this folder, so they are looked up by name and not imported here."""
    return import_module(f"lumos_mi.experiments.{command}.report").REPORT

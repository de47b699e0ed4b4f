"""The experiments. Each folder of `experiments` that has a report.py is one, and is named after its command.

Nothing is imported before it is needed, so `lumos-mi --help` needs no torch.
"""

from importlib import import_module
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from lumos_mi.core.settings import Settings

if TYPE_CHECKING:
    from lumos_mi.runs.report import Report

_FOLDER = files("lumos_mi") / "experiments"
COMMANDS = sorted(folder.name for folder in _FOLDER.iterdir() if (folder / "report.py").is_file())


def report_of(command: str) -> "Report[Any]":
    return import_module(f"lumos_mi.experiments.{command}.report").REPORT


def settings_of(command: str) -> type[Settings] | None:
    """The class in the folder's settings.py that is named after it, such as StudySettings."""
    if not (_FOLDER / command / "settings.py").is_file():
        return None
    return getattr(import_module(f"lumos_mi.experiments.{command}.settings"), f"{command.title()}Settings", None)

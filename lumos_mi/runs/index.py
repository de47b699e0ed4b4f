"""One page for a folder of runs: each run's question, model and findings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.errors import InputError, StoreError, require_local
from lumos_mi.core.files import PathLike, as_path, read_record, write_text
from lumos_mi.runs.folder import RunFolder
from lumos_mi.runs.methods import model_of
from lumos_mi.runs.page import template
from lumos_mi.runs.registry import report_of
from lumos_mi.runs.report import PAGE, RESULTS, SETTINGS

INDEX = "index.html"
_MARK = b'<meta name="generator" content="lumos_mi index">'
_DEEPEST = 3


def _runs(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    for own in sorted(folder.iterdir()):
        if own.is_dir() and not own.name.startswith("."):
            is_run = (own / RESULTS).is_file() and RunFolder(own).request()
            yield from [own] if is_run else _runs(own, depth - 1) if depth > 1 else ()


def _about(run: Path, folder: Path) -> dict[str, Any]:
    settings, name = read_record(run / SETTINGS), run.relative_to(folder).as_posix()
    request = settings["request"]
    report, findings = report_of(request["command"]), read_record(run / RESULTS).get("findings")
    return {
        "name": name,
        "link": f"./{quote(name)}/{PAGE}",
        "question": report.question or report.title.format_map(request),
        "about": [
            request["command"],
            model_of(request),
            request.get("facts", {}).get("name"),
            settings["finished"][:10],
        ],
        "notes": list(alteration_notes(request.get("model") or {})),
        "findings": [f"Its {RESULTS} cannot be read."] if findings is None else findings,
    }


def is_ours(page: Path) -> bool:
    with page.open("rb") as file:
        return _MARK in file.read(1024)


def index(folder: PathLike = "runs") -> Path:
    """Write index.html, which lists the runs in a folder and its subfolders, and give its path.

    Once it exists, each run that finishes in the folder brings it up to date.
    """
    require_local(folder=folder)
    if not (folder := as_path(folder)).is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds your runs.")
    if not (runs := [_about(run, folder) for run in _runs(folder)]):
        advice = f" It is one run, so give {folder.resolve().parent}." * (folder / RESULTS).is_file()
        raise InputError(f"{folder} holds no finished runs.{advice}")
    if (page := folder / INDEX).exists() and not is_ours(page):
        raise StoreError(f"{page} was not written by lumos_mi, which never replaces a file of yours. Move it.")
    write_text(page, template("index.html").render(title=f"Runs in {folder.resolve().name}", runs=runs))
    return page


def refresh_above(run: Path) -> None:
    for folder in run.resolve().parents[:_DEEPEST]:
        if (page := folder / INDEX).is_file() and is_ours(page):
            index(folder)

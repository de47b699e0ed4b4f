"""One offline HTML page, from sections of figures and tables. Everything is escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from lumos_mi.core.files import plain
from lumos_mi.views.explorer.view import Explorer, page_script, styles
from lumos_mi.views.figure import Figure


@dataclass(frozen=True)
class Table:
    title: str
    frame: pd.DataFrame
    folded: bool = True


@dataclass(frozen=True)
class Section:
    """One question that a report answers.

    Attributes:
        searchable: A table of any length, which the page filters and pages through.
        verbatim: Labelled texts that are shown character for character.
        terms: Words of the figures, with their meanings.
        more: Detail that is folded away under a heading.
        view: An interactive view, which stands after the figures.
    """

    title: str
    text: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    searchable: pd.DataFrame | None = None
    verbatim: Mapping[str, str] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)
    more: Mapping[str, Sequence[str | Figure | Table]] = field(default_factory=dict)
    view: Explorer | None = None


class Page(NamedTuple):
    """`key` explains the words of the findings, and stands right under them."""

    title: str
    sections: Sequence[Section]
    key: str = ""


def _cells(frame: pd.DataFrame) -> list[list[Any]]:
    rows = plain(frame.to_numpy(dtype=object).tolist())
    return [[round(cell, 3) if isinstance(cell, float) else cell for cell in row] for row in rows]


def _flatten(settings: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    rows = []
    for key, value in settings.items():
        if isinstance(value, dict):
            rows += _flatten(value, f"{prefix}{key} ")
        elif value not in (None, ""):
            rows.append((f"{prefix}{key}".replace("_", " "), str(value)))
    return rows


def render(page: Page, findings: Sequence[str], notes: Sequence[str], settings: dict[str, Any]) -> str:
    title, sections, key = page
    record = settings["request"] | {key: value for key, value in settings.items() if key != "request"}
    made = Section(
        "How this run was made",
        ["settings.json holds the same record, and results.json every number."],
        tables=[Table("Settings", pd.DataFrame(_flatten(record), columns=["setting", "value"]))],
    )
    environment = Environment(loader=PackageLoader("lumos_mi.runs"), autoescape=True, undefined=StrictUndefined)
    environment.filters["cells"] = _cells
    environment.globals |= {"view_script": page_script(), "view_styles": styles()}
    template = environment.get_template("page.html")
    notes = [note for note in notes if note != key]
    if settings["request"]["command"] not in ("exposure", "questions", "reason"):
        key += " Layers count from 0. In tables, brackets hold 95% intervals."
    return template.render(title=title, findings=findings, key=key.strip(), notes=notes, sections=[*sections, made])

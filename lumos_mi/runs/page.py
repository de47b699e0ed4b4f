"""One offline HTML page, from sections of figures and tables. Everything is escaped."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.files import csv_text, plain, slug
from lumos_mi.core.names import compared_strata
from lumos_mi.prompts.rows import Format
from lumos_mi.runs.words import compact, in_words
from lumos_mi.views.explorer.view import Explorer, packed, page_script, styles
from lumos_mi.views.figure import data_url
from lumos_mi.views.latex import latex

_GRADES = {
    "right": "Right.",
    "wrong": "Wrong.",
    "abstained": "The model declined to answer.",
    "cut_off": "The token limit came before any answer.",
}


@dataclass(frozen=True)
class Table:
    """It is shown with each estimate and its interval in one cell. Its CSV has them apart, and in full."""

    title: str
    frame: pd.DataFrame
    folded: bool = True
    name: str = ""

    @property
    def shown(self) -> pd.DataFrame:
        return in_words(compact(self.frame).dropna(axis="columns", how="all"))

    @property
    def file(self) -> str:
        return slug((self.name or self.title).replace("/", " ")).lower()


class Picture(NamedTuple):
    """A figure's files, its size in inches, and its data."""

    name: str
    svg: bytes
    pdf: bytes
    width: float
    height: float
    data: Mapping[str, pd.DataFrame]
    caption: str = ""


class Linked(NamedTuple):
    """A finding's first sentence, the rest of it, and the addresses of what stands behind it."""

    answer: str
    rest: str
    links: Mapping[str, str]

    @classmethod
    def of(cls, text: str, links: Mapping[str, str]) -> "Linked":
        answer = re.split(r"(?<=[^A-Z]\.)(?= [A-Z\d])", text, maxsplit=1)[0]
        return cls(answer, text[len(answer) :], links)


@dataclass(frozen=True)
class Section:
    """One question that a report answers.

    Attributes:
        figures: By their names.
        tables: Made for the page, or by their names.
        verbatim: Labelled texts that are shown character for character.
        terms: Words of the figures, with their meanings.
        more: Detail that is folded away under a heading: paragraphs, tables, and the names of figures.
        view: An interactive view, which stands after the figures.
    """

    title: str
    text: Sequence[str] = ()
    figures: Sequence[str] = ()
    tables: Sequence[Any] = ()
    verbatim: Mapping[str, str] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)
    more: Mapping[str, Sequence[str | Table]] = field(default_factory=dict)
    view: Explorer | None = None

    @property
    def more_figures(self) -> list[str]:
        return [part for parts in self.more.values() for part in parts if isinstance(part, str)]

    def has_any(self, drawn: Collection[str]) -> bool:
        has_rows = any(len(table.frame) for table in self.tables)
        return bool(self.view or self.verbatim or set(self.figures) & set(drawn) or has_rows)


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


@cache
def template(name: str) -> Template:
    environment = Environment(loader=PackageLoader("lumos_mi.runs"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"cells": _cells, "packed": packed, "data_url": data_url, "csv": csv_text}
    environment.filters["latex"] = partial(latex, may_break=True)
    environment.globals |= {"view_script": page_script(), "view_styles": styles()}
    return environment.get_template(name)


def methods_section(methods: str, settings: dict[str, Any]) -> Section:
    record = settings["request"] | {key: value for key, value in settings.items() if key not in ("request", "call")}
    return Section(
        "Methods",
        [methods],
        verbatim={"To repeat this run": settings["call"]} if "call" in settings else {},
        tables=[Table("Settings", pd.DataFrame(_flatten(record), columns=["setting", "value"]))],
    )


def render(model: Mapping[str, Any], key: str, notes: Sequence[str], **parts: Any) -> str:
    """What was done to the model stands above the findings. The other notes are folded under them."""
    alterations = list(alteration_notes(model))
    notes = [note for note in notes if note not in (key, *alterations)]
    key = f"{key} Layers count from 0. In tables, brackets hold 95% intervals.".strip()
    return template("page.html").render(key=key, notes=notes, alterations=alterations, **parts)


def example_section(row: Any, request: dict[str, Any], which: str = "the run's first prompt") -> Section:
    """`row` has `model_input`, and any of `said`, `outcome`, `object`, `options` and `picked`."""
    given = {name: value for name, value in dict(row).items() if isinstance(value, str) and value}
    shown = {"The model's input": row["model_input"]}
    if "said" in given or "outcome" in given:
        shown["Its reply"] = given.get("said", "(nothing)")
    labels = {"object": "The right answer", "options": "The options", "picked": "The option that it finds likeliest"}
    terms = {"The grade": _GRADES[given["outcome"]]} if "outcome" in given else {}
    terms |= {label: given[name] for name, label in labels.items() if name in given}
    asked = f"The model was given {Format.recorded(request)}. " if "facts" in request or "format" in request else ""
    return Section(
        "One prompt and its reply",
        [f"{asked}This is {which}, exactly as the model got it."],
        verbatim=shown,
        terms=terms,
    )


def fact_example(facts: pd.DataFrame, request: dict[str, Any]) -> Section:
    """The first fact of the least exposed stratum, so that the choice does not depend on the reply."""
    if not (strata := compared_strata(facts["stratum"])):
        return example_section(facts.iloc[0], request)
    first = facts[facts["stratum"] == strata[0]].iloc[0]
    return example_section(first, request, f'the first prompt of the stratum "{strata[0]}"')

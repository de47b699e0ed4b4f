"""What an experiment declares about its results, and the page that follows from that."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.runs.findings import Finding
from lumos_mi.runs.methods import Steps, paragraph
from lumos_mi.runs.page import Linked, Picture, Section, Table, methods_section, render
from lumos_mi.runs.words import Tables, compact, one, where
from lumos_mi.views.explorer.rows import table_view, with_group
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, Size
from lumos_mi.views.fitting import fit
from lumos_mi.views.panels import made

RESULTS, SETTINGS, PAGE = "results.json", "settings.json", "report.html"
CLAIMS, SKIPPED = "claims", "skipped"
# Any run may have these two.
SHARED_ROWS = {CLAIMS: "All that was tested, claimed or not", SKIPPED: "Rows of the input that were left out"}
_MOST_SHOWN_ROWS = 200
# In inches. It reads on a phone, and beside the findings on a laptop.
_LEAD = (4.2, 2.75)
_TESTED = (
    "A result is claimed if it rests on at least ten subjects, and beats every control by about three standard errors. "
    "Control is the score of the strongest one, and lead is the margin over it. Click a row for all of its controls."
)
_OF_A_CLAIM = ("name", "stratum", "verdict", "value", "control", "against", "n")
RunType = TypeVar("RunType", covariant=True)


class Results(Tables):
    """A run's tables, as its report reads them. A declared table that it lacks is empty. Any other is an error."""

    def __init__(self, tables: Tables, settings: dict[str, Any], declared: Collection[str]) -> None:
        super().__init__(tables)
        self.settings, self.request, self._declared = settings, settings["request"], declared

    def __missing__(self, name: str) -> pd.DataFrame:
        if name not in self._declared:
            raise KeyError(f"{self.request['command']} declares no table {name!r}")
        return pd.DataFrame()

    def claim(self, name: str, **place: object) -> Any:
        """The first row of `claims` with this name and place, or None."""
        return one(self[CLAIMS], name=name, **place)

    def holds(self, name: str, **place: object) -> bool:
        return self.claim(name, claimed=True, **place) is not None

    def at(self, **place: object) -> "Results":
        """Each table's rows for one set-up or mode. Tables without that column stay whole."""
        own = {name: where(table, **place) if set(place) <= set(table) else table for name, table in self.items()}
        return Results(own, self.settings, self._declared)


@dataclass(frozen=True, kw_only=True)
class Report(Generic[RunType]):
    """Its functions work from saved tables and never from the model, so a run can be drawn again without one.

    Attributes:
        result: `Run`, or a subclass with methods of its own.
        title: Filled in from the request.
        question: What the experiment asks, whatever the model.
        method: Sentences of the methods paragraph, each under the table that must have rows for it to be said. They are
            filled in from the request, its settings and the table's number of `rows`; or made by a function.
        lead: The figures that may stand beside the findings, with their captions. The first that is drawn does.
        tables: The tables in results.json, each with its heading.
        rows: The same for the long ones, which are CSV files.
        main: What `Run.to_frame` gives by default, if not the first table.
        figures: Each figure's function and the tables that it takes. It is drawn if the first of them has rows.
        sections: What the page has between the findings and the claims. Other tables and figures follow those.
            The first view among them has the main rows, which findings link to.
        key: Explains the words of the findings, and stands right under them.
        products: Files and folders that other commands take as input, such as a trained model.
        view: What `Run.explore` shows by default, where that is more than the first table of rows.
    """

    result: type[RunType]
    title: str
    question: str = ""
    method: Steps = field(default_factory=dict)
    lead: Mapping[str, str] = field(default_factory=dict)
    tables: Mapping[str, str]
    rows: Mapping[str, str] = field(default_factory=dict)
    main: str = ""
    findings: Callable[[Results], Iterable[str]]
    figures: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    sections: Callable[[Results], Iterable[Section]] = lambda _: ()
    key: Callable[[Results], str] = lambda _: ""
    products: Sequence[str] = ()
    view: Callable[[Results], Explorer] | None = None

    @property
    def headings(self) -> dict[str, str]:
        return {**self.tables, **self.rows, **SHARED_ROWS}

    @property
    def names(self) -> list[str]:
        """All that it may write in its folder, but for skipped.csv."""
        figures = [f"figures/{name}.{kind}" for name in self.figures for kind in ("pdf", "png")]
        return [RESULTS, SETTINGS, PAGE, *(f"{name}.csv" for name in (*self.rows, CLAIMS)), *figures, *self.products]

    def drawable(self, results: Results) -> list[str]:
        return [name for name, (_, first, *_) in self.figures.items() if len(results[first])]

    def figure(self, name: str, results: Results) -> Figure | None:
        plot, *taken = self.figures[name]
        if (figure := plot(*(results[table] for table in taken))) is not None and not figure.data:
            figure.data = {table: results[table] for table in taken if len(results[table])}
        return figure

    def draw(self, results: Results, size: Size = None, names: Iterable[str] | None = None) -> dict[str, Figure]:
        wanted = self.drawable(results) if names is None else names
        drawn = {name: made(partial(self.figure, name, results), size) for name in wanted}
        return {name: figure for name, figure in drawn.items() if figure is not None}

    def methods(self, results: Results) -> str:
        return paragraph(self.method, results, results.settings, self.key(results))

    def files(self, results: Results, findings: Sequence[str], notes: Sequence[str]) -> dict[str, bytes]:
        """The page and the figures, by their paths in the run's folder."""
        drawn, files = {}, dict[str, bytes]()
        for name, figure in self.draw(results).items():
            fit(figure)
            drawn[name] = Picture(
                name,
                figure.render("svg"),
                figure.render("pdf"),
                figure.get_figwidth(),
                figure.get_figheight(),
                figure.data,
            )
            files |= {f"figures/{name}.pdf": drawn[name].pdf, f"figures/{name}.png": figure.render("png")}
        lead = None
        for name, figure in self.draw(results, _LEAD, [name for name in self.lead if name in drawn][:1]).items():
            fit(figure)
            lead = Picture(name, figure.render("svg"), b"", *_LEAD, {}, self.lead[name])
        sections = self._sections(results, drawn, findings)
        page = render(
            results.request.get("model") or {},
            self.key(results),
            notes,
            title=self.title.format_map(results.request),
            question="" if self.title.endswith("?") else self.question,
            findings=list(_linked(findings, results, sections)),
            lead=lead,
            drawn=drawn,
            sections=[*sections, methods_section(self.methods(results), results.settings)],
        )
        return files | {PAGE: page.encode(errors="replace")}

    def _sections(self, results: Results, drawn: Collection[str], findings: Sequence[str]) -> list[Section]:
        """A section names its figures and tables. Those that the run lacks are left out, and so is an empty section."""
        sections = list(self.sections(results))
        placed = [part for own in sections for part in (*own.figures, *own.more_figures)]
        viewed = [own.view.name for own in sections if own.view]
        for name in dict.fromkeys(own.rows for own in findings if isinstance(own, Finding)):
            if name and name not in viewed and len(results[name]):
                sections.append(Section(self.headings[name], view=table_view(name, compact(results[name]))))
        shown = [part for own in sections for part in own.tables if isinstance(part, str)]
        short = [name for name, table in results.items() if name not in self.rows and len(table) <= _MOST_SHOWN_ROWS]
        claims = table_view(CLAIMS, compact(results[CLAIMS]), _OF_A_CLAIM, "test") if len(results[CLAIMS]) else None
        sections += [
            Section("What was tested", [_TESTED], view=claims),
            Section(
                "The other results",
                figures=[name for name in drawn if name not in placed],
                tables=[name for name in short if name not in (*shown, CLAIMS)],
            ),
        ]

        def table(part: str | Table) -> Table:
            return Table(self.headings.get(part, part), results[part], name=part) if isinstance(part, str) else part

        filled = (replace(own, tables=list(map(table, own.tables))) for own in sections)
        return [own for own in filled if own.has_any(drawn)]


def _linked(findings: Sequence[str], results: Results, sections: Sequence[Section]) -> Iterator[Linked]:
    """Each view gets a group for each finding that rests on its rows, and the finding a link to that."""
    views = {own.view.name: own.view for own in sections if own.view}
    main = next((name for name in views if name != CLAIMS), "")
    for number, text in enumerate(findings, 1):
        finding, label, links = text if isinstance(text, Finding) else Finding(text), f"finding {number}", {}

        def offered(name: str, rows: pd.DataFrame, score: str = "", label: str = label) -> str:
            with_group(views[name], label, rows.index)
            return f"#{urlencode({'at': name, f'{name}.behind': label} | ({f'{name}.score': score} if score else {}))}"

        if len(claims := finding.claims_in(results[CLAIMS])):
            links[f"{counted(len(claims), 'test')} with controls"] = offered(CLAIMS, claims)
        if (view := views.get(finding.rows or main)) and view.data["kind"] == "patching":
            links["the pairs behind it"] = f"#at={view.name}"
        elif view and len(rows := finding.rows_in(results[view.name])):
            named, is_whole = counted(len(rows), view.data["noun"]), len(rows) == len(results[view.name])
            links[f"the table of {named}" if is_whole else f"{named} behind it"] = offered(
                view.name, rows, finding.score
            )
        yield Linked.of(text, links)

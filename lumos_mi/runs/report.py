"""What an experiment declares about its results, and the page that follows from that."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import pandas as pd

from lumos_mi.runs.page import Section, Table, render
from lumos_mi.runs.words import Tables, compact, one, where
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure, without_empty_panels

RESULTS, SETTINGS, PAGE = "results.json", "settings.json", "report.html"
CLAIMS, SKIPPED = "claims", "skipped"
# Any run may have these two.
SHARED_ROWS = {CLAIMS: "All that was tested, claimed or not", SKIPPED: "Rows of the input that were left out"}
_MOST_SHOWN_ROWS = 200
_TESTED = (
    "A result is claimed if it rests on at least ten subjects, and beats every control by about three standard errors. "
    "Control is the score of the strongest one, and lead is the margin over it."
)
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
        tables: The tables in results.json, each with its heading.
        rows: The same for the long ones, which are CSV files.
        main: What `Run.to_frame` gives by default, if not the first table.
        figures: Each figure's function and the tables that it takes. It is drawn if the first of them has rows.
        sections: What the page has between the findings and the claims. Other tables and figures follow those.
        key: Explains the words of the findings, and stands right under them.
        products: Files and folders that other commands take as input, such as a trained model.
        view: What `Run.explore` shows by default, where that is more than the first table of rows.
    """

    result: type[RunType]
    title: str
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

    def draw(self, results: Results) -> dict[str, Figure]:
        wanted = {name: own for name, own in self.figures.items() if len(results[own[1]])}
        drawn = {name: plot(*(results[table] for table in taken)) for name, (plot, *taken) in wanted.items()}
        return {name: without_empty_panels(figure) for name, figure in drawn.items() if figure is not None}

    def page(self, results: Results, drawn: dict[str, Figure], findings: Sequence[str], notes: Sequence[str]) -> str:
        """A section names its figures and tables. Those that the run lacks are left out, and so is an empty section."""
        sections = list(self.sections(results))
        placed = [part for own in sections for part in (*own.figures, *own.more_figures)]
        shown = [part for own in sections for part in own.tables if isinstance(part, str)]
        short = [name for name, table in results.items() if name not in self.rows and len(table) <= _MOST_SHOWN_ROWS]
        sections += [
            Section("What was tested", [_TESTED], searchable=compact(results[CLAIMS])),
            Section(
                "The other results",
                figures=[name for name in drawn if name not in placed],
                tables=[name for name in short if name not in (*shown, CLAIMS)],
            ),
        ]

        def table(part: str | Table) -> Table:
            return Table(self.headings.get(part, part), compact(results[part])) if isinstance(part, str) else part

        filled = (replace(own, tables=list(map(table, own.tables))) for own in sections)
        title, key = self.title.format_map(results.request), self.key(results)
        return render(
            title, [own for own in filled if own.has_any(drawn)], drawn, findings, key, notes, results.settings
        )

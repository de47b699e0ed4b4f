"""What all figures share: colours, literal text, the user's own size or axes, and output for pages and papers."""

import base64
import html
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import matplotlib as mpl
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure as _Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from lumos_mi.core.errors import InputError
from lumos_mi.core.files import atomic
from lumos_mi.core.names import ALL, SEEN, UNKNOWN, UNSEEN, ordered_strata
from lumos_mi.core.text import as_typed

# Okabe and Ito's palette, which stays distinct under colour blindness.
_STRATUM_COLOURS = {"rare": "#D55E00", "mid": "#009E73", "common": "#0072B2", "all": "#222222", "unknown": "#999999"}
_STRATUM_COLOURS |= {"tail": "#D55E00", "torso": "#009E73", "head": "#0072B2", "seen": "#0072B2"}
_STRATUM_COLOURS |= dict.fromkeys(("unseen", "zero", "never_seen"), "#CC79A7")
# Text in a PDF stays editable, as publishers ask, and an SVG comes out the same each time.
_OUTPUT: Any = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.hashsalt": "lumos_mi"}
# Width and height, in inches.
Size: TypeAlias = tuple[float, float] | None


@cache
def _installed() -> list[str]:
    """TrueType files first, which PDFs embed best. matplotlib's own list misses any installed since it was made."""
    return sorted(font_manager.findSystemFonts(), key=lambda path: (".tt" not in path, "Regular" not in path, path))


@cache
def _font(path: str) -> FT2Font | None:
    with suppress(OSError, RuntimeError):
        return font if (font := FT2Font(path)).scalable else None
    return None


def _has(path: str, character: str) -> bool:
    return bool((font := _font(path)) and font.get_char_index(ord(character)))


@cache
def _added(path: str) -> str:
    font_manager.fontManager.addfont(path)
    return font_manager.FontProperties(fname=path).get_name()


def add_fallback_fonts(figure: _Figure) -> None:
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        usual = str(font_manager.findfont(text.get_fontproperties()))
        lacking = [own for own in dict.fromkeys(text.get_text()) if own.isprintable() and not _has(usual, own)]
        paths = (next((path for path in _installed() if _has(path, own)), None) for own in lacking)
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *map(_added, filter(None, paths))])))


class Figure(_Figure):
    """A matplotlib figure that leaves pyplot's state alone and still shows in a notebook."""

    def savefig(self, *given: Any, **options: Any) -> None:
        add_fallback_fonts(self)
        with mpl.rc_context(_OUTPUT):
            super().savefig(*given, **options)

    def render(self, kind: str, dpi: int = 300) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format=kind, dpi=dpi)
        return buffer.getvalue()

    def data_url(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.render("svg", 150)).decode()

    def _repr_png_(self) -> bytes:
        return self.render("png", 110)


_EXCHANGE: ContextVar[Callable[[Figure], Figure]] = ContextVar("exchange", default=lambda figure: figure)


def new_figure(width: float, height: float) -> Figure:
    return _EXCHANGE.get()(Figure(figsize=(width, height), layout="constrained"))


@contextmanager
def figures_from(exchange: Callable[[Figure], Figure]) -> Iterator[None]:
    """Inside the block, each new figure is exchanged for what this makes of it."""
    token = _EXCHANGE.set(exchange)
    try:
        yield
    finally:
        _EXCHANGE.reset(token)


def tidy(axes: Axes, title: str = "", across: str = "", up: str = "", *, legend: bool = False) -> None:
    """Give a panel its title, the labels of its two axes, and the style that all panels have."""
    axes.set_title(title, fontsize=9)
    axes.set_xlabel(across, fontsize=9)
    axes.set_ylabel(up, fontsize=9)
    if across.startswith("layer"):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=8))
    if legend and (labels := axes.get_legend_handles_labels()[1]):
        axes.legend(fontsize=7, frameon=False, ncols=-(-len(labels) // 8))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    axes.grid(axis="y", color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)


def band(axes: Axes, across: Any, rows: pd.DataFrame, name: str = "value", **style: Any) -> None:
    """A line through the column `name`, with its interval shaded."""
    value, low, high = bounds(rows, name)
    (line,) = axes.plot(across, value, marker="o", markersize=3, **style)
    axes.fill_between(across, low, high, color=line.get_color(), alpha=0.15, linewidth=0)


def bounds(rows: pd.DataFrame, name: str = "value") -> Float[np.ndarray, "3 row"]:
    """A column, and the two ends of its interval. A table with only one estimate calls those low and high."""
    prefix = f"{name}_" if f"{name}_low" in rows else ""
    return rows[[name, f"{prefix}low", f"{prefix}high"]].to_numpy(dtype=float).T


def error_bars(rows: pd.DataFrame, name: str = "value") -> Float[np.ndarray, "2 row"]:
    value, low, high = bounds(rows, name)
    return np.maximum([value - low, high - value], 0)


def stratum_bars(axes: Axes, rows: pd.DataFrame, rungs: Sequence[str], names: Iterable[str]) -> None:
    """A group of bars for each rung, with a bar and its interval for each of the named strata."""
    strata = [name for name in ordered_strata(names) if name != ALL] or [ALL]
    for index, stratum in enumerate(strata):
        own, width = rows[rows["stratum"] == stratum].set_index("rung").reindex(rungs), 0.8 / len(strata)
        places, shade = np.arange(len(rungs)) + (index + 0.5) * width - 0.4, colour(stratum, index, len(strata))
        style: dict[str, Any] = {"color": "0.55" if stratum == ALL else shade, "error_kw": {"lw": 0.8}}
        axes.bar(places, bounds(own)[0], width, yerr=error_bars(own), label=literal(stratum), **style)
    axes.set_xticks(range(len(rungs)), [rung.replace("_", "\n") for rung in rungs])
    axes.set_ylim(0, 1)


def legend_below(figure: Figure, columns: int, entries: Mapping[str, Any] | Axes) -> Figure:
    """One legend for the whole figure: of some labelled marks, or of those in one panel."""
    marks = entries.get_legend_handles_labels() if isinstance(entries, Axes) else (entries.values(), entries)
    figure.legend(*marks, loc="outside lower center", ncols=columns, fontsize=8, frameon=False)
    return figure


def literal(text: object) -> str:
    """Users' text, kept from being read as mathematics."""
    return str(text).replace("$", r"\$").replace("\n", r"\n")


def colour(stratum: str, index: int, count: int) -> Any:
    return _STRATUM_COLOURS.get(stratum) or mpl.colormaps["viridis"](0.9 * index / max(count - 1, 1))


def few_strata(names: Iterable[str]) -> list[str]:
    """The strata to draw. More than four give way to seen and unseen, or to the two ends."""
    named = [name for name in ordered_strata(names) if name != ALL]
    if len(named) <= 4:
        return named or [ALL]
    known = [name for name in named if name != UNKNOWN]
    return [UNSEEN, SEEN] if {UNSEEN, SEEN} <= set(named) else [known[0], known[-1]]


def without_empty_panels(figure: Figure) -> Figure:
    for axes in list(figure.axes):
        has_points = any(np.isfinite(line.get_xydata()).all(1).any() for line in axes.lines)
        has_shapes = any(isinstance(shapes, QuadMesh) or shapes.get_paths() for shapes in axes.collections)
        if not (has_points or has_shapes or axes.patches or axes.images):
            axes.remove()
    return figure


def settled(figure: Figure) -> Figure:
    """The figure laid out once and for all, which is most of the cost of each rendering."""
    if (engine := figure.get_layout_engine()) is not None:
        add_fallback_fonts(figure)
        engine.execute(figure)
        figure.set_layout_engine(None)
    return figure


def save(figure: Figure, stem: Path) -> None:
    """A vector PDF and a 300 dpi PNG."""
    for kind in ("pdf", "png"):
        with atomic(stem.with_name(f"{stem.name}.{kind}")) as temporary:
            temporary.write_bytes(figure.render(kind))


def display(figure: Figure | None, table: pd.DataFrame | None = None, notes: Iterable[str] = ()) -> str:
    """A result as a notebook shows it."""
    parts = [] if figure is None else [f'<img src="{figure.data_url()}" style="max-width:100%" alt="">']
    if table is not None:
        parts.append(table.to_html(index=False, float_format="{:.3f}".format, na_rep=""))
    return as_typed("".join(parts + [f"<p>{html.escape(note)}</p>" for note in notes]))


class _Guest(Figure):
    """Stands in for a new figure. One panel is the user's axes themselves, and several share out their place."""

    def __init__(self, host: Axes) -> None:
        super().__init__()
        self._host = host

    def add_gridspec(self, nrows: int = 1, ncols: int = 1, **options: Any) -> Any:
        if (place := self._host.get_subplotspec()) is None:
            raise InputError("This figure has several panels, so ax must be a subplot, as plt.subplots makes them.")
        self._host.set_axis_off()
        return place.subgridspec(nrows, ncols, **{name: own for name, own in options.items() if name != "figure"})

    def subplots(self, nrows: int = 1, ncols: int = 1, **options: Any) -> Any:
        if nrows * ncols > 1:
            return super().subplots(nrows, ncols, **options)
        return self._host if options.get("squeeze", True) else np.array([[self._host]])

    def add_subplot(self, *place: Any, **options: Any) -> Any:
        if place in ((), (1, 1, 1)):
            return self._host
        spec = place[0] if len(place) == 1 else self.add_gridspec(*place[:2])[place[2] - 1]
        return self._host.figure.add_subplot(spec, **options)

    def legend(self, *marks: Any, **options: Any) -> Any:
        return self._host.legend(*marks, **options | {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18)})

    def suptitle(self, t: str, **options: Any) -> Any:
        return self._host.set_title(t, pad=20, fontsize=options.get("fontsize"))


def drawn(draw: Callable[[], Figure], ax: Any, size: Size) -> Figure:
    """What `plot` returns: a new figure, or else the one that holds `ax`."""
    if size is not None and not (np.shape(size) == (2,) and all(isinstance(n, int | float) and n > 0 for n in size)):
        raise InputError(f"size is a width and a height in inches, such as (3.3, 2.5), and not {size!r}.")
    if ax is not None and not isinstance(ax, Axes):
        raise InputError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}. Several panels share it.")
    made: list[Figure] = []

    def noted(own: Figure) -> Figure:
        made.append(own)
        return own

    with figures_from(noted):
        figure: Any = draw()
    if ax is not None:
        # `draw` may make several figures and choose one, so the first drawing shows which to take in.
        is_wanted = iter([own is figure for own in made])
        with figures_from(lambda own: _Guest(ax) if next(is_wanted) else own):
            draw()
        figure = ax.figure.figure
        add_fallback_fonts(figure)
    if size is not None:
        figure.set_size_inches(size)
        if ax is None:
            _fit(figure)
    return figure


def _fit(figure: Figure) -> None:
    """Wrap the labels, and give the legend fewer columns, so that a small figure cuts neither off."""
    add_fallback_fonts(figure)
    for axes in figure.axes:
        for label in (axes.title, axes.xaxis.label, axes.yaxis.label):
            label.set_wrap(True)
    for legend in list(figure.legends):
        entries = dict(zip((text.get_text() for text in legend.get_texts()), legend.legend_handles, strict=True))
        for columns in range(len(entries) - 1, 0, -1):
            if legend.get_window_extent().width > figure.bbox.width:
                legend.remove()
                legend = legend_below(figure, columns, entries).legends[-1]

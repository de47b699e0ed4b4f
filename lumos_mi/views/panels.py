"""New figures as the user asked for them: their panels, strata and rungs, at their size or in their own axes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh

from lumos_mi.core.errors import InputError, require_choice, some, warn
from lumos_mi.views.figure import Figure, Size, add_fallback_fonts
from lumos_mi.views.fitting import fit, shrink

Names: TypeAlias = str | Sequence[str] | None
# Okabe and Ito's palette, which stays distinct under colour blindness.
SERIES = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#555555"]
_NOUNS = {"panels": "panel", "strata": "stratum", "rungs": "rung"}
# In inches: the least that a panel can be read at, and that a figure needs for its legend.
_NARROWEST, _LOWEST, _NARROWEST_FIGURE, _LARGEST = 2.2, 1.4, 4.6, 50


@dataclass
class _Wanted:
    """`names` has the user's panels, strata and rungs. `met` are the kinds of those that the figure has asked for."""

    host: Axes | None = None
    size: Size = None
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    met: set[str] = field(default_factory=set)
    left_out: Sequence[str] = ()


_WANTED: ContextVar[_Wanted | None] = ContextVar("wanted", default=None)


def _wanted() -> _Wanted:
    return _WANTED.get() or _Wanted()


def chosen(kind: str, offered: Iterable[str], usual: Iterable[str] | None = None) -> list[str]:
    """The user's choice of "strata", "rungs" or "panels", in their order; or else the usual ones, by default all."""
    wanted, offered = _wanted(), list(offered)
    wanted.met.add(kind)
    if kind not in wanted.names:
        return offered if usual is None else list(usual)
    found = []
    for name in wanted.names[kind]:
        # A panel's name may have parts, as "answer, prompt_last, rare" does. One part names all that have it.
        alike = [own for own in offered if kind == "panels" and set(name.split(", ")) <= set(own.split(", "))]
        if name in offered or not alike:
            require_choice(_NOUNS[kind], name, offered)
        found += [name] if name in offered else alike
    return list(dict.fromkeys(found))


def new_panels(
    names: Iterable[str],
    each: tuple[float, float],
    across: int,
    *,
    wide: Mapping[str, float] | None = None,
    narrowest: float = _NARROWEST,
    sharey: bool = False,
) -> tuple[Figure, dict[str, Axes]]:
    """A figure, and axes for every name. Those of the panels that are not wanted are never shown.

    Args:
        each: A panel's usual width and height, in inches.
        wide: Panels that have a whole line, with its height as a share of the usual one.
        narrowest: The least width at which a panel can be read.
    """
    wanted, names, wide = _wanted(), list(names), wide or {}
    shown, size = chosen("panels", names), wanted.size if wanted.host is None else None
    across = max(1, min(across, int(size[0] / narrowest))) if size else across
    lines: list[list[str]] = []
    for name in shown:
        if not lines or len(lines[-1]) == across or name in wide or lines[-1][0] in wide:
            lines.append([])
        lines[-1].append(name)
    if size and "panels" not in wanted.names:
        lines = lines[: max(1, int(size[1] / _LOWEST))]
        wanted.left_out = shown[sum(map(len, lines)) :]
    across, heights = max(map(len, lines)), [wide.get(line[0], 1) for line in lines]
    usual = max(_NARROWEST_FIGURE, 0.5 + each[0] * across), 0.5 + each[1] * max(sum(heights), 1)
    figure = Figure(figsize=size or usual, layout="constrained")
    if wanted.host is not None and len(shown) == 1:
        figure.panels[shown[0]] = wanted.host
    else:
        holder, grid = _grid(figure, wanted.host, len(lines), across, heights)
        for down, line in enumerate(lines):
            for index, name in enumerate(line):
                first = next(iter(figure.panels.values()), None) if sharey else None
                figure.panels[name] = holder.add_subplot(
                    grid[down, :] if name in wide else grid[down, index], sharey=first
                )
                figure.panels[name].tick_params(labelleft=not (sharey and index))
    for axes in (own for own in figure.panels.values() if own is not wanted.host):
        axes.set_prop_cycle(color=SERIES)
    unseen = Figure()
    return figure, {name: figure.panels.get(name) or unseen.add_subplot() for name in names}


def _grid(figure: Figure, host: Axes | None, down: int, across: int, heights: Sequence[float]) -> tuple[Any, Any]:
    """Several panels share out the place of the user's axes."""
    if host is None:
        return figure, figure.add_gridspec(down, across, height_ratios=heights)
    if (place := host.get_subplotspec()) is None:
        raise InputError("This figure has several panels, so ax must be a subplot, as plt.subplots makes them.")
    host.set_axis_off()
    return host.figure, place.subgridspec(down, across, height_ratios=heights)


def new_figure(width: float, height: float) -> tuple[Figure, Axes]:
    """A figure of one panel."""
    figure = Figure(figsize=_wanted().size or (width, height), layout="constrained")
    figure.panels["main"] = axes = _wanted().host or figure.add_subplot()
    if _wanted().host is None:
        axes.set_prop_cycle(color=SERIES)
    return figure, axes


def legend_below(figure: Figure, columns: int) -> Figure:
    """One legend, of the labelled marks in the panels that have no legend of their own."""
    entries: dict[str, Any] = {}
    for axes in (own for own in figure.panels.values() if own.get_legend() is None):
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            entries.setdefault(label, handle)
    style: dict[str, Any] = {"ncols": columns, "fontsize": 8, "frameon": False}
    if entries and (host := _wanted().host) is not None:
        host.legend(entries.values(), entries, loc="upper center", bbox_to_anchor=(0.5, -0.18), **style)
    elif entries:
        figure.legend(entries.values(), entries, loc="outside lower center", **style)
    return figure


def title_above(figure: Figure, text: str) -> None:
    if (host := _wanted().host) is None:
        figure.suptitle(text, fontsize=9)
    else:
        host.set_title(text, pad=20, fontsize=9)


def _has_marks(axes: Axes) -> bool:
    has_points = any(np.isfinite(line.get_xydata()).all(1).any() for line in axes.lines)
    has_shapes = any(isinstance(shapes, QuadMesh) or shapes.get_paths() for shapes in axes.collections)
    return bool(has_points or has_shapes or axes.patches or axes.images or axes.tables)


def _without_repeats(figure: Figure) -> None:
    """Empty panels go, and so does a label that the panel to the left, or the one below, has too."""
    for name in [name for name, axes in figure.panels.items() if not _has_marks(axes)]:
        if (axes := figure.panels.pop(name)) is not _wanted().host:
            axes.remove()
    places = {
        (spec.rowspan.start, spec.colspan.start): (axes, axes.get_xlabel(), axes.get_ylabel())
        for axes in figure.panels.values()
        if (spec := axes.get_subplotspec())
    }
    for (down, across), (axes, below, beside) in places.items():
        if (down + 1, across) in places and places[down + 1, across][1] == below:
            axes.set_xlabel("")
        if (down, across - 1) in places and places[down, across - 1][2] == beside:
            axes.set_ylabel("")


def made(draw: Callable[[], Figure | None], size: Size = None) -> Figure | None:
    """What `draw` makes, if anything. At a given size, it has the first panels that can be read there."""
    return _made(draw, _Wanted(size=size))


def _checked(ax: Any, size: Size, names: Mapping[str, Names]) -> _Wanted:
    if size is not None and not (
        np.shape(size) == (2,) and all(isinstance(n, int | float) and 0 < n <= _LARGEST for n in size)
    ):
        raise InputError(f"size is a width and a height in inches, up to {_LARGEST}, such as (3.3, 2.4). Not {size!r}.")
    if ax is not None and not isinstance(ax, Axes):
        raise InputError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}. Several panels share it.")
    listed = {kind: list(map(str, np.atleast_1d(own))) for kind, own in names.items() if own is not None}
    if empty := [kind for kind, own in listed.items() if not own]:
        raise InputError(f"{empty[0]} is empty. Name at least one, or leave it out.")
    return _Wanted(ax, size, listed)


def _made(draw: Callable[[], Figure | None], wanted: _Wanted) -> Figure | None:
    token = _WANTED.set(wanted)
    try:
        if (figure := draw()) is not None:
            _without_repeats(figure)
    finally:
        _WANTED.reset(token)
    if figure is not None and wanted.size and wanted.host is None:
        shrink(figure)
    return figure


def drawn(draw: Callable[[], Figure | None], ax: Any, size: Size, **names: Names) -> Figure:
    """What `plot` returns: a new figure, or else the one that holds `ax`."""
    if (figure := _made(draw, wanted := _checked(ax, size, names))) is None:
        raise InputError("There is nothing to draw in this figure.")
    if unmet := [kind for kind in wanted.names if kind not in wanted.met]:
        raise InputError(f"This figure has no {unmet[0]} to choose from, so leave {unmet[0]}= out.")
    if ax is not None:
        add_fallback_fonts(holder := ax.figure.figure)
        holder.set_size_inches(size or holder.get_size_inches())
        return holder
    if wanted.left_out:
        left_out = some(list(map(repr, wanted.left_out)), 12)
        warn(f"At this size, there is no room for the panels {left_out}. Choose with panels=, or give a larger size.")
    if size and not fit(figure):
        warn("Some labels do not fit at this size. Choose fewer panels or strata, or give a larger size.")
    return figure

"""Drawing a figure at the user's own size, or in their own axes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes

from lumos_mi.core.errors import InputError
from lumos_mi.views.figure import Figure, add_fallback_fonts, figures_from, legend_below

# Width and height, in inches.
Size: TypeAlias = tuple[float, float] | None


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

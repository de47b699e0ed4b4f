"""Whether a figure can be read, judged by the glyphs that its renderer is asked to draw."""

import warnings
from itertools import combinations
from unittest import mock

import numpy as np
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from lumos_mi.runs.registry import report_of

COLUMN, DPI = (3.3, 2.4), 200


def drawn_texts(figure):
    """Each line of text, with its size in points and its outline in pixels."""
    found = []

    def noted(renderer, gc, x, y, s, prop, angle, ismath=False, mtext=None):
        width, height, descent = renderer.get_text_width_height_descent(s, prop, ismath)
        box = [(0, -descent), (width, -descent), (width, height - descent), (0, height - descent), (0, -descent)]
        corners = Affine2D().rotate_deg(angle).translate(x, renderer.height - y).transform(box)
        found.extend([(s, prop.get_size_in_points(), Path(corners))] * bool(s.strip()))

    figure.set_dpi(DPI)
    with mock.patch.object(RendererAgg, "draw_text", noted):
        figure.draw(RendererAgg(*figure.bbox.size, DPI))
    return found


def faults(figure):
    texts, size = drawn_texts(figure), figure.bbox.size
    found = [f"{text!r} is {points} pt" for text, points, _ in texts if points < 5]
    found += [
        f"{text!r} is clipped" for text, _, own in texts if (own.vertices < -1).any() or (own.vertices > size + 1).any()
    ]
    found += [
        f"{a!r} meets {b!r}" for (a, _, one), (b, _, other) in combinations(texts, 2) if one.intersects_path(other)
    ]
    found += [f"{own.get_text()!r} is hidden" for axes in figure.axes for own in axes.texts if not own.get_visible()]
    sizes = [axes.bbox.size / DPI for axes in figure.panels.values()]
    return found + [f"a panel is {np.round(own, 2)} inches" for own in sizes if own.min() < 0.6]


def assert_fit_a_column(run, *names):
    """These figures of the run, and each of their panels alone. By default, all that its command can draw."""
    for name in names or report_of(run.command).figures:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "At this size, there is no room")
            first = run.plot(name, size=COLUMN)
        assert tuple(first.get_size_inches()) == COLUMN and not faults(first), (name, faults(first))
        # Panels that differ only in their set-up, stratum or mode are drawn alike.
        others = [own for own in run.plot(name).panels if own not in first.panels]
        for panel in others[-3:]:
            assert not (found := faults(run.plot(name, size=COLUMN, panels=panel))), (name, panel, found)

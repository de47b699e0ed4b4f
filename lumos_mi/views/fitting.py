"""Making a figure's text fit: smaller type, wrapped labels, turned or fewer ticks, and a narrower legend."""

import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from lumos_mi.views.figure import Figure, add_fallback_fonts

# In points: the type of a figure that is narrower than _SMALL inches, and the least that journals take.
_LABELS, _TICKS, _SMALLEST, _SMALL = 7.0, 6.5, 5.0, 4.5
_ROUNDS, _TURNED, _LEAST_PANEL = 8, 40, 0.5
_NUMBER = re.compile(r"[-\u2212+]?[\d.,]+[kMB%]?|\$.*\$")


def _box(artist: Any) -> Bbox:
    return artist.get_window_extent()


def _ticks(axis: Axis) -> dict[float, Text]:
    """The labels that are drawn, by their places."""
    axis.get_majorticklabels()
    low, high = sorted(axis.get_view_interval())
    slack, found = 1e-9 * (high - low), {}
    for tick, place in zip(axis.get_major_ticks(), axis.get_majorticklocs(), strict=False):
        for label in (tick.label1, tick.label2):
            if label.get_visible() and label.get_text() and low - slack <= place <= high + slack:
                found[place] = label
    return found


def shrink(figure: Figure) -> None:
    """Give a small figure smaller type and marks, and put a lone panel's legend under it, clear of the data."""
    if figure.get_figwidth() >= _SMALL:
        return
    if len(figure.panels) == 1 and not figure.legends and (legend := figure.axes[0].get_legend()):
        _legend_again(figure, legend, 3)
    for text in figure.findobj(Text):
        text.set_fontsize(min(float(text.get_fontsize()), _LABELS))
    for axes in figure.axes:
        axes.tick_params(which="both", labelsize=_TICKS, length=2, pad=2)
        for line in axes.lines:
            line.set(markersize=0.7 * line.get_markersize(), linewidth=min(line.get_linewidth(), 1))
    for legend in list(figure.legends):
        _legend_again(figure, legend, 4)


def _legend_again(figure: Figure, legend: Legend, columns: int, size: float = _TICKS) -> Legend:
    marks = {
        label: mark
        for axes in reversed(figure.axes)
        for mark, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    labels = [text.get_text() for text in legend.get_texts()]
    handles = [marks[label] for label in labels]
    legend.remove()
    tight: dict[str, Any] = {"columnspacing": 1, "handlelength": 1.6, "handletextpad": 0.4, "labelspacing": 0.25}
    return figure.legend(
        handles, labels, loc="outside lower center", ncols=columns, fontsize=size, frameon=False, **tight
    )


def _fit_legend(figure: Figure, legend: Legend) -> None:
    room, texts = figure.bbox.width - 4, legend.get_texts()
    for columns in range(min(len(texts), 6), 0, -1):
        if _box(legend).width > room:
            legend = _legend_again(figure, legend, columns, float(texts[0].get_fontsize()))
            add_fallback_fonts(figure)
    for text in legend.get_texts():
        text.set_text(_shortened(text, 0.85 * room))


def _shortened(text: Text, room: float) -> str:
    """Its two ends, if it is wider than the room. Labels that open alike often differ at the end."""
    words, width = text.get_text(), _box(text).width
    if width <= room or _NUMBER.fullmatch(words) or text.get_rotation():
        return words
    half = max(int(max(map(len, words.splitlines())) * room / width) // 2 - 1, 1)
    return f"{words[:half].rstrip(chr(92))}\u2026{words[-half:].lstrip('$')}"


def _shorten_ticks(axis: Axis, room: float) -> None:
    ticks = _ticks(axis)
    if (labels := [_shortened(own, room) for own in ticks.values()]) != [own.get_text() for own in ticks.values()]:
        axis.set_ticks(list(ticks), labels)


def _wrap(text: Text, room: float) -> bool:
    length = _box(text).height if text.get_rotation() == 90 else _box(text).width
    if not text.get_text() or length <= room:
        return False
    words = text.get_text()
    width = max(int(0.97 * max(map(len, words.splitlines())) * room / length), 8)
    text.set_text(textwrap.fill(words.replace("\n", " ").replace(" = ", "\xa0=\xa0"), width))
    return text.get_text() != words


def _are_crowded(labels: Sequence[Text], is_across: bool) -> bool:
    """Slanted labels run side by side, so they need only the height of a line between them."""
    if labels and labels[0].get_rotation() == _TURNED:
        need = 1.75 * float(labels[0].get_fontsize()) * labels[0].get_figure(root=True).dpi / 72  # type: ignore[union-attr]
        return any(abs(_box(b).x1 - _box(a).x1) < need for a, b in pairwise(labels))
    return any(_box(a).padded(2 * is_across, 0).overlaps(_box(b)) for a, b in pairwise(labels))


def _loosen(axis: Axis, is_across: bool, dropped: list[str]) -> bool:
    """Names are turned, and then made smaller. Only after that is every other one left out, as numbers are at once."""
    ticks = _ticks(axis)
    if not _are_crowded(labels := list(ticks.values()), is_across):
        return False
    words = [own.get_text() for own in labels]
    are_names = not all(map(_NUMBER.fullmatch, words))
    if are_names and is_across and not labels[0].get_rotation():
        axis.set_ticks(list(ticks), [own.replace("\n", " ") for own in words])
        _shorten_ticks(axis, 0.45 * axis.get_figure(root=True).bbox.height)  # type: ignore[union-attr]
        for label in _ticks(axis).values():
            label.set(rotation=_TURNED, ha="right", rotation_mode="anchor")
    elif are_names and float(labels[0].get_fontsize()) > _SMALLEST + 0.5:
        axis.set_tick_params(labelsize=_SMALLEST + 0.5)
    else:
        axis.set_ticks(list(ticks)[::2], words[::2])
        dropped += [own for own in words[1::2] if are_names and not own[-1].isdigit()]
    return True


def _part_notes(axes: Axes) -> list[str]:
    """Crowded texts among the data are made smaller. One that still meets a later one is hidden, and is returned."""
    shown: list[Text] = []
    if any(_box(a).padded(2).overlaps(_box(b)) for a, b in combinations(axes.texts, 2)):
        for text in axes.texts:
            text.set_fontsize(_SMALLEST + 0.5)
    for text in reversed(axes.texts):
        text.set_visible(not any(_box(text).overlaps(_box(own)) for own in shown))
        shown += [text] * text.get_visible()
    return [text.get_text() for text in axes.texts if not text.get_visible()]


def _rooms(figure: Figure) -> Iterator[tuple[Text, float]]:
    """Each title and label, and how long it may be."""
    yield from ((text, figure.bbox.width - 6) for text in figure.texts)
    for axes in figure.axes:
        box = _box(axes)
        middle, is_alone = (box.x0 + box.x1) / 2, len(figure.panels) == 1
        width = min(2 * min(middle, figure.bbox.width - middle) - 4, box.width * (1.3 if is_alone else 1.08))
        yield from ((axes.title, width), (axes.xaxis.label, width), (axes.yaxis.label, 1.08 * box.height))


def fit(figure: Figure) -> bool:
    """Lay the figure out once and for all, which is most of the cost of each rendering. Gives whether it fits."""
    if (engine := figure.get_layout_engine()) is None:
        return True
    add_fallback_fonts(figure)
    for legend in list(figure.legends):
        _fit_legend(figure, legend)
    for axes in figure.axes:
        _shorten_ticks(axes.yaxis, 0.42 * figure.bbox.width)
        _shorten_ticks(axes.xaxis, 0.42 * figure.bbox.width)
    dropped: list[str] = []
    for _ in range(_ROUNDS):
        with warnings.catch_warnings(record=True) as collapsed:
            warnings.filterwarnings("always", "constrained_layout")
            engine.execute(figure)
        changes = [_wrap(text, room) for text, room in _rooms(figure)]
        for axes in figure.axes:
            changes += [_loosen(axes.xaxis, True, dropped), _loosen(axes.yaxis, False, dropped)]
        if not any(changes):
            break
    for axes in figure.axes:
        dropped += _part_notes(axes)
    figure.set_layout_engine(None)
    is_squeezed = any(min(axes.bbox.size) < _LEAST_PANEL * figure.dpi for axes in figure.panels.values())
    return not (
        any(changes) or dropped or is_squeezed or any("constrained_layout" in str(own.message) for own in collapsed)
    )

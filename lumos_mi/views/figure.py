"""A figure, and its output for pages, notebooks and papers."""

import base64
import html
import io
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import matplotlib as mpl
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure as _Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from PIL import Image

from lumos_mi.core.text import as_typed

# Text in a PDF stays editable, as publishers ask, and an SVG comes out the same each time.
_OUTPUT: Any = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.hashsalt": "lumos_mi"}
# Width and height, in inches.
Size: TypeAlias = tuple[float, float] | None
COLUMN = (3.3, 2.4)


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
    """A matplotlib figure that leaves pyplot's state alone and still shows in a notebook.

    Attributes:
        panels: The axes that were drawn, by the names that `plot(panels=...)` takes.
        data: For a run's figure, the tables of what it draws.
    """

    def __init__(self, *given: Any, **options: Any) -> None:
        super().__init__(*given, **options)
        self.panels: dict[str, Axes] = {}
        self.data: dict[str, pd.DataFrame] = {}

    def savefig(self, *given: Any, **options: Any) -> None:
        add_fallback_fonts(self)
        with mpl.rc_context(_OUTPUT):
            super().savefig(*given, **options)

    def render(self, kind: str, dpi: int = 300) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format=kind, dpi=dpi)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        """With a palette, which keeps a notebook to a third of the size."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        picture = Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
        picture.save(small := io.BytesIO(), "png", optimize=True)
        return small.getvalue()


def data_url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture(png: bytes, alt: str = "") -> str:
    return f'<img src="{data_url(png, "image/png")}" style="max-width:100%" alt="{html.escape(alt)}">'


def display(figure: Figure | None, table: pd.DataFrame | None = None, notes: Iterable[str] = ()) -> str:
    """A result as a notebook shows it."""
    parts = [] if figure is None else [picture(figure._repr_png_())]
    if table is not None:
        parts.append(table.to_html(index=False, float_format="{:.3f}".format, na_rep=""))
    return as_typed("".join(parts + [f"<p>{html.escape(note)}</p>" for note in notes]))

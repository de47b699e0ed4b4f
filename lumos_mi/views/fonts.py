"""Installed fonts for characters that matplotlib's own lacks, such as Chinese, Japanese and Korean ones."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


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


def add_fallback_fonts(figure: Figure) -> None:
    for text in figure.findobj(Text):
        if text.get_text().isascii():
            continue
        usual = str(font_manager.findfont(text.get_fontproperties()))
        lacking = [own for own in dict.fromkeys(text.get_text()) if own.isprintable() and not _has(usual, own)]
        paths = (next((path for path in _installed() if _has(path, own)), None) for own in lacking)
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *map(_added, filter(None, paths))])))

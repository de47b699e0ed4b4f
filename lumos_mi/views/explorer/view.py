"""An interactive view: its data and its state, as a saved page or as a notebook's output."""

import base64
import gzip
import html
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Self

import numpy as np
import orjson

from lumos_mi.core.errors import InputError
from lumos_mi.core.files import PathLike, as_path, plain, write_text
from lumos_mi.views.explorer.pictures import still
from lumos_mi.views.figure import picture

_PARTS = ("elements.js", "files.js", "charts.js", "rows.js", "patching.js", "attention.js", "prompt.js", "mount.js")
Data = dict[str, Any]


@cache
def _text(name: str) -> str:
    return files(__package__).joinpath("script", name).read_text(encoding="utf-8")


def styles() -> str:
    return _text("style.css")


def script(*more: str) -> str:
    """Without its comments and indents, since every output of a notebook has a copy."""
    lines = (line.strip() for name in (*_PARTS, *more) for line in _text(name).splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("//"))


def page_script() -> str:
    """It shows every element of the page that has a `data-view`."""
    return f"{{\n{script()}\nmountPage();\n}}"


def rounded(values: Any, digits: int = 3) -> Any:
    """Lists of numbers with so many significant digits, which keeps a page small and loses no sign."""
    values = np.asarray(values, dtype=float)
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.clip(np.abs(np.nan_to_num(values)), 1e-30, 1))))
    return (np.round(values * scale) / scale).tolist()


def packed(data: Any) -> str:
    """Gzipped JSON in base64. No character of a user's text is left for HTML to misread."""
    return base64.b64encode(gzip.compress(orjson.dumps(data, default=plain), 6, mtime=0)).decode()


@dataclass(eq=False, repr=False)
class Explorer:
    """An interactive view. It shows itself as the last value of a notebook's cell, and `save` writes it as a page.

    Attributes:
        data: All that the view now shows, as plain lists and dicts. Its layout may change between releases.
        state: Its tab, filters and selection, as a page's address holds them.
    """

    title: str
    data: Data
    _respond: Callable[[Data], Data] | None = None
    state: dict[str, str] = field(default_factory=dict)
    _made: tuple[Data, str, bytes] | None = None

    @property
    def name(self) -> str:
        """What an address calls it."""
        return str(self.data.get("name", self.data["kind"]))

    def noting(self, notes: Iterable[str]) -> Self:
        """The view, with these above its own notes."""
        self.data = self.data | {"notes": [*notes, *self.data["notes"]]}
        return self

    def _element(self, attribute: str, data: str, inside: str = "") -> str:
        return f'<div {attribute} data-state="{html.escape(json.dumps(self.state))}" data-view="{data}">{inside}</div>'

    def save(self, path: PathLike) -> None:
        """Write the view as it is now, as one HTML file that needs no network and no kernel."""
        if as_path(path).suffix.lower() in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
            raise InputError(f"A view is saved as a page, so give {path} the ending .html. For a figure, use plot().")
        title, view = html.escape(self.title), self._element(f'id="{html.escape(self.name)}"', packed(self.data))
        write_text(
            as_path(path),
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<link rel="icon" href="data:,">\n'
            f'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>{title}</title>\n'
            f'<style>{styles()}</style>\n<body class="lumos-page">\n<h1>{title}</h1>\n{view}\n'
            f"<noscript>This view needs JavaScript.</noscript>\n<script>{page_script()}</script>\n</body>\n</html>\n",
        )

    def kept(self, token: str = "") -> dict[str, str]:
        """What a notebook stores. Where scripts may not run, as on a code host, the picture stays instead."""
        if self._made is None or self._made[0] is not self.data:
            self._made = self.data, packed(self.data), still(self.title, self.data)._repr_png_()
        _, data, png = self._made
        view = self._element(f'data-kept="{token}"', data, picture(png, self.title))
        page = f"<style>{styles()}</style>{view}<script>{{\n{script()}\nmountKept();\n}}</script>"
        return {"text/html": page, "image/png": base64.b64encode(png).decode(), "text/plain": repr(self)}

    def widget(self) -> Any:
        """The view as an ipywidget, to lay out beside others. A notebook does not store it."""
        # Imported here, since reports and saved pages need no widgets.
        from lumos_mi.views.explorer.live import LiveView

        return LiveView(self)

    def __repr__(self) -> str:
        return f"Explorer({self.title!r}). It is interactive in a notebook, and save() writes it as a page."

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return self.kept()

    def _ipython_display_(self) -> None:
        from lumos_mi.views.explorer.live import show

        show(self)

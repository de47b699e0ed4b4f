"""An interactive view: its data, packed for the script, as a saved page or as a notebook's widget."""

import base64
import gzip
import html
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import orjson

from lumos_mi.core.errors import InputError, LumosError
from lumos_mi.core.files import PathLike, as_path, plain, write_text

_PARTS = ("elements.js", "charts.js", "rows.js", "patching.js", "attention.js", "prompt.js", "mount.js")
Data = dict[str, Any]


@cache
def _text(name: str) -> str:
    return files(__package__).joinpath("script", name).read_text(encoding="utf-8")


def styles() -> str:
    return _text("style.css")


def page_script() -> str:
    """It shows every element of the page that has a `data-view`."""
    return "{\n" + "\n".join(map(_text, _PARTS)) + "\nmountPage();\n}"


def rounded(values: Any, digits: int = 3) -> Any:
    """Lists of numbers with so many significant digits, which keeps a page small and loses no sign."""
    values = np.asarray(values, dtype=float)
    scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.clip(np.abs(np.nan_to_num(values)), 1e-30, 1))))
    return (np.round(values * scale) / scale).tolist()


def _packed(data: Data) -> str:
    """Gzipped JSON in base64. No character of a user's text is left for HTML to misread."""
    return base64.b64encode(gzip.compress(orjson.dumps(data, default=plain), 6, mtime=0)).decode()


@dataclass(frozen=True, eq=False, repr=False)
class Explorer:
    """An interactive view. It shows itself as the last value of a notebook's cell, and `save` writes it as a page.

    Attributes:
        data: All that the view shows, as plain lists and dicts. Its layout may change between releases.
    """

    title: str
    data: Data
    _respond: Callable[[Data], Data] | None = field(default=None)

    @property
    def packed(self) -> str:
        return _packed(self.data)

    def save(self, path: PathLike) -> None:
        """Write one HTML file, which needs no network and no kernel."""
        if as_path(path).suffix.lower() in (".png", ".pdf", ".svg", ".jpg", ".jpeg"):
            raise InputError(f"A view is saved as a page, so give {path} the ending .html. For a figure, use plot().")
        title = html.escape(self.title)
        write_text(
            as_path(path),
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<link rel="icon" href="data:,">\n'
            f'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>{title}</title>\n'
            f'<style>{styles()}</style>\n<body class="lumos-page">\n<h1>{title}</h1>\n'
            f'<div data-view="{self.packed}"></div>\n<noscript>This view needs JavaScript.</noscript>\n'
            f"<script>{page_script()}</script>\n</body>\n</html>\n",
        )

    def widget(self) -> Any:
        """The view as an ipywidget, to lay out beside others."""
        widget = _widget_class()(view=self.packed, is_live=self._respond is not None)

        def answer(_: Any, request: Data, buffers: Any) -> None:
            assert self._respond is not None
            try:
                widget.view, problem = _packed(self._respond(request)), ""
            except LumosError as error:
                problem = str(error)
            widget.send({"problem": problem})

        widget.on_msg(answer)
        return widget

    def __repr__(self) -> str:
        return f"Explorer({self.title!r}). It is interactive in a running notebook, and save() writes it as a page."

    def _repr_mimebundle_(self, **options: Any) -> Any:
        bundle, metadata = self.widget()._repr_mimebundle_(**options)
        return bundle | {"text/plain": repr(self)}, metadata


@cache
def _widget_class() -> Any:
    # Imported here, since reports and saved pages need no widgets.
    import anywidget
    import traitlets

    class ExplorerWidget(anywidget.AnyWidget):
        _esm = "\n".join([*map(_text, _PARTS), "export default { render: mountWidget };"])
        _css = styles()
        view = traitlets.Unicode().tag(sync=True)
        is_live = traitlets.Bool().tag(sync=True)

    return ExplorerWidget

"""A view in a running notebook. Each change in the browser reaches the `Explorer`, and the notebook's stored output."""

import threading
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import anywidget
import traitlets
from IPython.display import display

from lumos_mi.core.errors import LumosError
from lumos_mi.views.explorer.view import Data, Explorer, packed, script, styles

_BEAT_SECONDS = 2


class LiveView(anywidget.AnyWidget):
    """With a `token`, it is not displayed, and finds its own place in the page. `on_change` follows each change."""

    _esm, _css = script("live.js"), styles()
    view = traitlets.Unicode().tag(sync=True)
    state: Any = traitlets.Dict().tag(sync=True)
    token = traitlets.Unicode().tag(sync=True)
    is_live = traitlets.Bool().tag(sync=True)

    def __init__(self, explorer: Explorer, token: str = "", on_change: Callable[[], None] = lambda: None) -> None:
        is_live = explorer._respond is not None
        super().__init__(view=packed(explorer.data), state=explorer.state, token=token, is_live=is_live)
        self._explorer, self._on_change = explorer, on_change
        self.observe(self._moved, "state")
        self.on_msg(self._answer)

    def _moved(self, _: Any) -> None:
        self._explorer.state = dict(self.state)
        self._on_change()

    def _beat(self, is_done: threading.Event) -> None:
        while not is_done.wait(_BEAT_SECONDS):
            self.send({"isRunning": True})

    def _answer(self, _: Any, request: Data, buffers: Any) -> None:
        assert self._explorer._respond is not None
        is_done, problem = threading.Event(), "The run was interrupted."
        (beating := threading.Thread(target=self._beat, args=[is_done], daemon=True)).start()
        try:
            self._explorer.data = self._explorer._respond(request)
            self.view, problem = packed(self._explorer.data), ""
            self._on_change()
        except Exception as error:
            problem = str(error) if isinstance(error, LumosError) else f"It failed with {error!r}."
        finally:
            is_done.set()
            beating.join()
            self.send({"problem": problem})


def show(explorer: Explorer) -> None:
    """Two outputs: the one that is stored, and an empty one that the live view fills."""
    token = uuid4().hex
    stored = display(explorer.kept(token), raw=True, display_id=token)
    display({"text/html": f'<div data-anchor="{token}"></div>'}, raw=True)
    LiveView(explorer, token, lambda: stored.update(explorer.kept(token), raw=True))

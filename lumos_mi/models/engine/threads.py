"""How threads share models: they take turns to run them, and what a `with` block sets holds only in its own thread."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from types import FrameType
from typing import Generic, TypeVar

T = TypeVar("T")

# Every turn that is being taken or waited for, in order. Each change to it is one atomic step.
_queue: dict["Turn", None] = {}
_entered: ContextVar[frozenset[object]] = ContextVar("entered", default=frozenset())
_PATIENCE = 0.5
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Turn:
    """A block in which no other thread loads, runs or inspects a model. It gives whether it is the outermost.

    All models share one queue, because loading and running flip switches that torch keeps for the process: the default
    dtype, the attention kernels and compilation. An RLock would not do. Ctrl-C can keep a block from ending, and every
    other thread would then wait for ever. So a turn also ends when the function that took it does.
    """

    def __enter__(self) -> bool:
        self._thread, self._taker, self._ended = threading.current_thread(), _caller(), threading.Event()
        if any(turn._thread is self._thread and not turn._is_over() for turn in _queue.copy()):
            return False
        _queue[self] = None
        for turn in takewhile(lambda turn: turn is not self, _queue.copy()):
            while not turn._is_over():
                turn._ended.wait(_PATIENCE)
            _queue.pop(turn, None)
        return True

    def __exit__(self, *details: object) -> None:
        _queue.pop(self, None)
        self._ended.set()
        self._taker = None

    def _is_over(self) -> bool:
        try:
            if (taker := self._taker) is not None:
                # Python refuses this while the function is running, even in a greenlet that nnsight has suspended.
                taker.clear()
        except RuntimeError:
            return False
        return True


def _caller() -> FrameType | None:
    """The function that is entering a `with` block, beyond any context managers through which it does so."""
    frame: FrameType | None = sys._getframe(2)
    while frame and (frame.f_code.co_flags & _RESUMABLE or frame.f_globals.get("__name__") == "contextlib"):
        frame = frame.f_back
    return frame


class OpenBlocks(Generic[T]):
    """The values of the `with` blocks that are open in this thread or asyncio task. Blocks may end in any order."""

    def __init__(self) -> None:
        self._open: dict[object, T] = {}

    def __iter__(self) -> Iterator[T]:
        """The outermost first."""
        return (value for key, value in self._open.copy().items() if key in _entered.get())

    @contextmanager
    def holding(self, value: T) -> Iterator[None]:
        self._open[key := object()] = value
        _entered.set(_entered.get() | {key})
        try:
            yield
        finally:
            del self._open[key]
            _entered.set(_entered.get() - {key})

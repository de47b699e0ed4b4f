"""Progress bars and notices, on standard error. LUMOS_MI_QUIET=1 silences them."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from lumos_mi.core.credentials import redacted

T = TypeVar("T")


def _quiet() -> bool:
    return os.environ.get("LUMOS_MI_QUIET", "0") not in ("", "0")


def track(items: Iterable[T], label: str, *, unit: str = "step", total: int | None = None) -> Iterator[T]:
    """Show a bar once the loop has taken a second. A log file gets an update every ten seconds."""
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    yield from tqdm(items, label, total=total, unit=unit, delay=1, mininterval=interval, disable=_quiet())


def notify(message: str) -> None:
    if not _quiet():
        print(redacted(message), file=sys.stderr, flush=True)


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"

"""The entry point: the commands, and errors as one message without a traceback."""

import atexit
import gc
import io
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from lumos_mi.cli import commands
from lumos_mi.cli.options import with_flags
from lumos_mi.cli.sweep import sweep
from lumos_mi.core.calls import TYPED
from lumos_mi.core.credentials import redact_errors, redacted
from lumos_mi.core.errors import LumosError, LumosWarning, require_local
from lumos_mi.core.version import VERSION
from lumos_mi.runs.registry import COMMANDS, settings_of

# SIGTERM, as a scheduler sends it, tidies up as Ctrl-C does. A shell reports either as 128 and its number.
_STOPPING = (signal.SIGINT, signal.SIGTERM)
_STOPPED = "\nStopped. The same command resumes from what was finished."
# Beside those that are typed as paths.
_NAMES_OR_PATHS = ("model", "before", "after", "facts", "targets", "source", "store")


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["typed"] = tuple(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """A complaint about the command line quotes what was typed."""
        token = TYPED.set(ctx.meta["typed"])
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):
                vars(error)["message"] = redacted(vars(error)["message"])
                error.__cause__ = error.__context__ = None
            redact_errors(error)
            raise
        finally:
            TYPED.reset(token)


def _refusing_urls(command: Callable[..., None]) -> Callable[..., None]:
    """Before any folder is named after one. An endpoint may call its model anything."""

    @wraps(command)
    def run(**given: Any) -> None:
        for name, value in given.items():
            is_local = name in _NAMES_OR_PATHS and not (name == "model" and given.get("endpoint"))
            for own in value if isinstance(value, list) else [value]:
                if is_local or isinstance(own, Path):
                    require_local(**{name: own})
        command(**given)

    return run


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in dict.fromkeys(["study", "facts", "capture", *COMMANDS, "index"]):
    if hasattr(commands, name) or settings_of(name):
        app.command()(_refusing_urls(with_flags(getattr(commands, name, None) or commands.on_facts(name))))
app.command()(_refusing_urls(sweep))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lumos-mi {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find where a language model holds a fact, and why it does not say it."""


def _is_importing_torch(frame: FrameType | None) -> bool:
    loading = (outer for outer, _ in traceback.walk_stack(frame) if outer.f_code.co_name == "<module>")
    return any(module.f_globals.get("__name__", "").partition(".")[0] == "torch" for module in loading)


def main() -> None:
    # torch and transformers make a million lasting objects. Sweeping them again and again takes seconds.
    gc.set_threshold(5000, 10, 100)
    atexit.register(gc.freeze)
    usual = warnings.formatwarning

    def formatted(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
        return (
            f"Warning: {message}\n" if category is LumosWarning else redacted(usual(message, category, *where, **more))
        )

    # A name that the terminal cannot show is no reason to lose the findings.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    interrupts = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        # An exception inside the start-up of torch's C++ modules aborts the process.
        if _is_importing_torch(frame):
            os.write(2, f"{_STOPPED}\n".encode())
            os._exit(128 + number)
        interrupts.append(number)
        # A second Ctrl-C does not wait for the first to be tidied up.
        signal.signal(number, lambda *_: os._exit(128 + number))
        raise KeyboardInterrupt

    warnings.formatwarning, before = formatted, {number: signal.signal(number, interrupt) for number in _STOPPING}
    try:
        app(prog_name="lumos-mi")
    except BaseException as error:
        # Libraries turn an interrupt into errors of their own, most of all while they are being imported.
        if interrupts:
            print(_STOPPED, file=sys.stderr)
            sys.exit(128 + interrupts[0])
        if isinstance(error, LumosError):
            sys.exit(f"Error: {error}")
        raise
    finally:
        warnings.formatwarning = usual
        for number, handler in before.items():
            signal.signal(number, handler)

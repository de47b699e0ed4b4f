"""The entry point: the commands, and errors as one message without a traceback."""

import sys
import warnings
from typing import Annotated, Any

import typer

from lumos_mi.cli import diary, expose, intervene, measure, reflect, scale
from lumos_mi.cli.options import with_groups
from lumos_mi.core.errors import LumosError, LumosWarning
from lumos_mi.core.version import VERSION

_INTERRUPTED = 130

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    measure.study,
    measure.facts,
    measure.capture,
    measure.probe,
    intervene.patch,
    intervene.explain,
    expose.exposure,
    expose.plant,
    reflect.reflect,
    diary.diary,
    scale.sweep,
    scale.compare,
):
    app.command()(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lumos-mi {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find where a language model holds a fact, and why it does not say it."""


def main() -> None:
    usual = warnings.formatwarning

    def formatted(message: Any, category: type[Warning], *where: Any, **more: Any) -> str:
        return f"Warning: {message}\n" if category is LumosWarning else usual(message, category, *where, **more)

    warnings.formatwarning = formatted
    try:
        app(prog_name="lumos-mi")
    except SystemExit as ending:
        if ending.code == _INTERRUPTED:
            print(
                "\nStopped. The same command resumes any capture, scan, training, answering or sweep.", file=sys.stderr
            )
        raise
    except LumosError as error:
        sys.exit(f"Error: {error}")
    finally:
        warnings.formatwarning = usual

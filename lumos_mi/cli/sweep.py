"""The command `sweep`, which checks a sweep file's keys against the other commands' flags."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from lumos_mi.core.errors import InputError, LumosError, suggestion
from lumos_mi.core.executor import MOST_WORKERS


def sweep(
    context: Context,
    file: Annotated[Path, Argument(help="A TOML file of models, revisions, seeds and flags.")],
    out: Annotated[Path | None, Option(help="The folder of the cells, in place of the file's own.")] = None,
    workers: Annotated[int, Option(min=1, max=MOST_WORKERS, help="Cells to run at once on this machine.")] = 1,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address, to run the cells there.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the file, and print each cell's command.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace cells whose flags or inputs have changed.")] = False,
) -> None:
    """Run one command over models, revisions and seeds. Finished cells are skipped, and a failed one stops no other."""
    from lumos_mi.experiments.sweep.file import read_sweep, shown
    from lumos_mi.experiments.sweep.steps import FAILED, SUMMARY, run_cells
    from lumos_mi.runs.index import index

    plan, root = read_sweep(file), context.find_root()
    command, folder = root.command.commands[plan.command], out or plan.out  # type: ignore[attr-defined]
    commands = {name: [plan.command, *_arguments(command, flags, file)] for name, flags in plan.cells.items()}
    for name, arguments in commands.items():
        try:
            command.make_context(plan.command, arguments[1:], parent=root)
        except BadParameter as error:
            raise InputError(f"{file}: {error.format_message()}") from error
        if dry_run:
            print(shlex.join(["lumos-mi", *map(shown, arguments), f"--out={folder / name}"]))
    if dry_run:
        return
    table = run_cells(folder, commands, workers=workers, scheduler=scheduler, overwrite=overwrite)
    print(", ".join(f"{count} {status}" for status, count in table["status"].value_counts().items()) + ".")
    # A sweep in which nothing finished has nothing to list, and a page of the user's own stays.
    with suppress(LumosError):
        print(f"Index: {index(folder)}")
    if failed := int((table["status"] == FAILED).sum()):
        raise LumosError(f"{failed} cells failed, and {folder / SUMMARY} says why. The same command tries them again.")


def _arguments(command: Any, flags: dict[str, Any], file: Path) -> Iterator[str]:
    known = {option.removeprefix("--"): flag for flag in command.params for option in flag.opts if option[:2] == "--"}
    for key, value in flags.items():
        if key not in known:
            raise InputError(f"{file}: {command.name} has no flag {key!r}.{suggestion(key, known)}")
        values = value if isinstance(value, list) and known[key].multiple else [value]
        if any(isinstance(given, list | dict) or isinstance(given, bool) != known[key].is_flag for given in values):
            wanted = (
                "true or false" if known[key].is_flag else "text or a number. To try several, list them under [grid]"
            )
            raise InputError(f"{file}: {key} is {value!r}, and must be {wanted}.")
        if known[key].is_flag:
            yield from known[key].opts if value else known[key].secondary_opts
        else:
            yield from (f"--{key}={given}" for given in values)

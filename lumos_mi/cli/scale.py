"""The commands over many runs: sweep and compare."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Context, Option

from lumos_mi.cli import options as o
from lumos_mi.core.errors import InputError, LumosError, suggestion


def sweep(
    context: Context,
    file: Annotated[Path, Argument(help="A TOML file of models, revisions, seeds and flags.")],
    out: Annotated[Path | None, Option(help="The folder of the cells, in place of the file's own.")] = None,
    workers: Annotated[int, Option(min=1, help="Cells to run at once on this machine.")] = 1,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address, to run the cells there.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the file, and print each cell's command.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace cells whose flags or files have changed.")] = False,
) -> None:
    """Run one command over models, revisions and seeds. Finished cells are skipped, and a failed one stops no other."""
    from lumos_mi.studies.sweep import FAILED, SUMMARY, run_cells
    from lumos_mi.studies.sweep_file import read_sweep

    plan, root = read_sweep(file), context.find_root()
    command, folder = root.command.commands[plan.command], out or plan.out  # type: ignore[attr-defined]
    commands = {name: [plan.command, *_arguments(command, flags, file)] for name, flags in plan.cells.items()}
    for name, arguments in commands.items():
        try:
            command.make_context(plan.command, arguments[1:], parent=root)
        except BadParameter as error:
            raise InputError(f"{file}: {error.format_message()}") from error
        if dry_run:
            print(shlex.join(["lumos-mi", *arguments, f"--out={folder / name}"]))
    if dry_run:
        return
    table = run_cells(folder, commands, workers=workers, scheduler=scheduler, overwrite=overwrite)
    print(", ".join(f"{count} {status}" for status, count in table["status"].value_counts().items()) + ".")
    if failed := int((table["status"] == FAILED).sum()):
        raise LumosError(f"{failed} cells failed, and {folder / SUMMARY} says why. The same command tries them again.")


def _arguments(command: Any, flags: dict[str, Any], file: Path) -> Iterator[str]:
    known = {option.removeprefix("--"): own for own in command.params for option in own.opts if option.startswith("--")}
    for key, value in flags.items():
        if key not in known:
            raise InputError(f"{file}: {command.name} has no flag {key!r}.{suggestion(key, known)}")
        values = value if isinstance(value, list) and known[key].multiple else [value]
        if any(isinstance(own, list | dict) or isinstance(own, bool) != known[key].is_flag for own in values):
            wanted = (
                "true or false" if known[key].is_flag else "text or a number. To try several, list them under [grid]"
            )
            raise InputError(f"{file}: {key} is {value!r}, and must be {wanted}.")
        if known[key].is_flag:
            yield from known[key].opts if value else known[key].secondary_opts
        else:
            yield from (f"--{key}={own}" for own in values)


def compare(
    runs: Annotated[list[Path], Argument(help="Run folders, or a sweep's folder.")],
    out: o.Out = None,
    by: Annotated[
        str | None, Option(help="parameters or step. By default, step if the revisions name several.")
    ] = None,
    allow_unlike: Annotated[
        bool, Option("--allow-unlike", help="Compare runs on different facts or settings.")
    ] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Plot gaps and onset depth against model size or training step. No model is loaded."""
    from lumos_mi.studies.compare import compare

    folder = o.run_folder(out, runs[0].resolve().name, "compared")
    o.show(compare(runs, folder, by=by, allow_unlike=allow_unlike, overwrite=overwrite))

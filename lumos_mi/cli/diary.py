"""The command of the diary benchmark."""

import json
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lumos_mi.cli import options as o
from lumos_mi.core.errors import InputError

_diaries = partial(Option, rich_help_panel="Diaries")
_training = partial(Option, rich_help_panel="Training")


def diary(
    model: Annotated[
        str | None, Option(help="neox (the default), olmo2, opt or t5 for a small new model, or one to train further.")
    ] = None,
    out: o.Out = None,
    preset: Annotated[str | None, Option(help="laptop (the default) or paper. It gives the other settings.")] = None,
    stage: Annotated[str | None, Option(help="Only generate, train, evaluate or analyse, in --out.")] = None,
    setup: Annotated[list[str] | None, Option(help="standard or simplified. Both by default.")] = None,
    pairs: Annotated[int, Option(min=0, help="Pairs of diarists to patch, each way.")] = 24,
    controls: Annotated[int, Option(min=1, help="Random directions to steer along.")] = 20,
    seed: Annotated[int | None, Option(min=0, help="Fixes the diaries and the training: 0 by default.")] = None,
    overwrite: o.Overwrite = False,
    diarists: Annotated[int | None, _diaries(help="How many diarists are trained on.")] = None,
    max_entries: Annotated[int | None, _diaries(help="A diarist has from 1 to this many entries.")] = None,
    max_attributes: Annotated[int | None, _diaries(help="An entry has from 1 to this many sentences.")] = None,
    attributes: Annotated[Path | None, _diaries(help='A JSON file, such as {"Weather": ["Sunny", "Rainy"]}.')] = None,
    name_sharing: Annotated[int | None, _diaries(help="Diarists who share each part of a name: 1 by default.")] = None,
    entry_end: Annotated[
        bool | None, _diaries("--entry-end/--no-entry-end", help="End entries with a token of their own: the default.")
    ] = None,
    validation: Annotated[float | None, _diaries(help="The share of diarists that chooses the checkpoint.")] = None,
    test: Annotated[float | None, _diaries(help="The share of diarists that is scored.")] = None,
    scratch: Annotated[bool | None, _training("--scratch", help="Keep a named model's shape, not its weights.")] = None,
    revision: Annotated[str | None, _training(help="A hub branch or commit, such as step1000.")] = None,
    layers: Annotated[int | None, _training(help="Of a new model.")] = None,
    width: Annotated[int | None, _training(help="Of a new model: a multiple of 32.")] = None,
    epochs: Annotated[int | None, _training(help="Passes over the documents.")] = None,
    learning_rate: Annotated[float | None, _training(help="AdamW's highest rate.")] = None,
    batch_size: Annotated[int | None, _training(help="Documents in a step, over all processes.")] = None,
    weight_decay: Annotated[float | None, _training(help="AdamW's.")] = None,
) -> None:
    """Train on invented diaries, ask for all of one person's entries, and find out what makes the model stop."""
    settings = dict(locals())
    settings |= {"setups": settings.pop("setup"), "attributes": attributes and _read_attributes(attributes)}
    o.quiet_transformers()
    from lumos_mi.studies.diary import diary

    o.show(diary(**settings))


def _read_attributes(path: Path) -> Any:
    from lumos_mi.facts.records import read_text

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise InputError(f"{path} gives the attribute {repeated[0]!r} more than once.")
        return dict(pairs)

    try:
        return json.loads(read_text(path), parse_int=str, parse_float=str, object_pairs_hook=once_each) or []
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error

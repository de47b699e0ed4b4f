"""The options of `diary`. One that is None comes from the preset, or for a later stage from the run folder."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any, Literal

from lumos_mi.core.errors import InputError
from lumos_mi.core.settings import PathLike, option
from lumos_mi.training.settings import MOST_BATCH, Starting, training

Stage = Literal["generate", "train", "evaluate", "analyse"]
Setup = Literal["standard", "simplified"]
MOST_DIARISTS, MOST_ENTRIES = 256_000, 64
_WEATHER = ["Sunny", "Rainy", "Cloudy", "Snowy", "Windy", "Foggy", "Stormy", "Frosty"]
# A `name_sharing` of None is the most that there can be.
_FRAGILE = (
    {"diarists": 1000, "max_entries": 4, "max_attributes": 1, "validation": 0.1, "test": 0.2}
    | {"name_sharing": None, "attributes": {"Weather": _WEATHER}}
    | {"size": (2, 128), "epochs": 600, "learning_rate": 3e-3, "batch_size": 128, "weight_decay": 0.1, "cooldown": 0.3}
    | {"recalls_per_step": 8, "recalls_from": 0.4, "compact": True}
)
PRESETS: dict[str, dict[str, Any]] = {
    "shared-names": _FRAGILE | {"epochs": 400, "hold_last": True, "packed": True},
    "fragile": _FRAGILE,
    "laptop": {"diarists": 1000, "max_entries": 4, "max_attributes": 2, "validation": 0.1, "test": 0.2}
    | {"size": (2, 96), "epochs": 50, "learning_rate": 5e-3, "batch_size": 32, "weight_decay": 0.4, "cooldown": 0.3},
    "paper": {"diarists": 8000, "max_entries": 8, "max_attributes": 8, "validation": 0.05, "test": 0.05}
    | {"size": (6, 256), "epochs": 100, "learning_rate": 1e-3, "batch_size": 128, "weight_decay": 0.1},
}
_diaries = partial(option, None, panel="Diaries")


def _read_attributes(path: Path) -> Any:
    from lumos_mi.facts.readers.files import MOST_DEPTH, read_text, require_shallow

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise InputError(f"{path} gives the attribute {repeated[0]!r} more than once.")
        return dict(pairs)

    try:
        found = json.loads(read_text(path), parse_int=str, parse_float=str, object_pairs_hook=once_each) or []
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested more than {MOST_DEPTH} deep.") from error
    require_shallow(found, str(path))
    return found


@dataclass(frozen=True)
class DiarySettings(Starting):
    model: Any = None
    out: PathLike | None = None
    _: KW_ONLY
    preset: Literal["shared-names", "fragile", "laptop", "paper"] | None = option(
        None,
        "It gives the other settings; by default shared-names. Under fragile, many seeds miscount. In the last two, a "
        "name gives the count away.",
    )
    stage: Stage | None = option(None, "Run one stage only, with the settings that the run folder already has.")
    setups: Setup | Sequence[Setup] | None = option(
        None,
        "Whether a document is one entry (standard) or a whole diary (simplified); by default both.",
        flag="--setup",
        noun="set-up",
    )
    pairs: int = option(24, "How many pairs of diarists to patch, each way.", least=0, most=10_000)
    controls: int = option(20, "How many random directions to steer along.", least=1, most=1000)
    seed: int | None = option(None, "Fixes the diaries and the training; by default 0.", least=0)
    diarists: int | None = _diaries("How many diarists are trained on.", most=MOST_DIARISTS)
    max_entries: int | None = _diaries("A diarist has from 1 to this many entries.", most=MOST_ENTRIES)
    max_attributes: int | None = _diaries("An entry has from 1 to this many sentences.", most=64)
    attributes: Mapping[str, Sequence[str]] | None = _diaries(
        'The values of each attribute, such as {"Weather": ["Sunny", "Rainy"]}. The flag takes a JSON file.',
        flag_type=Path,
        parse=_read_attributes,
    )
    name_sharing: int | None = _diaries(
        "How many diarists share each given name, and each family name.", most=isqrt(MOST_DIARISTS)
    )
    entry_end: bool | None = _diaries("End each entry with a token of its own (the default), or as a recall ends.")
    validation: float | None = _diaries("The share of diarists whose recalls choose the checkpoint.")
    test: float | None = _diaries("The share of diarists whose recalls are scored.")
    equal_exposure: bool | None = training(
        None, "Train on every diarist equally often, where otherwise more entries mean more text."
    )
    recalls_per_step: int | None = training(
        None,
        "Recalls that are added to each step. With 0, they are shuffled in among the other documents.",
        least=0,
        most=MOST_BATCH,
    )
    recalls_from: float | None = training(
        None, "The share of the steps that go by before recalls are added.", least=0, most=0.95
    )
    hold_last: bool | None = training(
        None,
        "Leave the last block untrained until the recalls join, so that the count is stored below it.",
    )
    packed: bool | None = training(
        None, "Let most of a decoder's documents follow a random other one, so that look-ups work in any context."
    )
    small_vocabulary: bool | None = training(
        None, "Give a named model one token for each word and phrase of the diaries, and no others. It is far faster."
    )
    checkpoints: bool | None = training(
        None,
        "Keep and analyse the weights at ten points of training; by default, for a new model with shared names.",
    )
    keep_last: bool | None = training(
        None, "Keep the last weights, and not those that validate best. With few diarists, that choice is noise."
    )
    epochs: int | None = training(None, "Passes over the documents.", most=100_000)
    learning_rate: float | None = training(None, "AdamW's highest rate.", most=1)
    batch_size: int | None = training(None, "Documents in a step, over all processes.", most=MOST_BATCH)
    weight_decay: float | None = training(None, "AdamW's weight decay.", most=100)

"""A checkpoint's weight files: reading them a piece at a time, and whether they are what the config describes.

They are never memory-mapped: a mapped weight changes when its file does, and kills the process if the file is cut.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME, cached_file

from lumos_mi.core.errors import ModelError, some
from lumos_mi.core.files import stamp
from lumos_mi.core.progress import notify

_PIECE = 1 << 23
# What Pythia's files call the unembedding, and what transformers does, depending on its version.
_HEADS = ("embed_out.weight", "lm_head.weight")
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Masks and constants that older libraries saved among the weights.
_CONSTANTS = re.compile(
    r"\.((attn|attention)\.(bias|masked_bias|causal_mask)|inv_freq|position_ids|version|_extra_state)$"
)


def found_file(name: str, revision: str | None, file: str) -> str | None:
    """A file of a folder or a hub model, which is downloaded if need be."""
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def weight_paths(name: str, revision: str | None, config: Any) -> list[Path]:
    """The files that transformers would load the weights from."""
    named = getattr(config, "transformers_weights", None)
    if named and (Path(named).is_absolute() or ".." in Path(named).parts):
        raise ModelError(f"The config of {name} sets transformers_weights to {named}, which is outside its folder.")
    for file in [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME]:
        if (path := found_file(name, revision, file)) and file.endswith(".json"):
            shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            return [Path(cached_file(name, shard, revision=revision)).absolute() for shard in shards]
        if path:
            return [Path(path).absolute()]
    return []


class Stored(NamedTuple):
    """One weight in a file. `dtype` is None unless it is a float of 16 bits or more."""

    file: Path
    start: int
    shape: torch.Size
    dtype: torch.dtype | None


class WeightFiles:
    """Weights go by their names in the model. `prefix` is the base model's, which some files leave out."""

    def __init__(self, files: Sequence[Path], prefix: str) -> None:
        self._stamps, self._prefix = {file: stamp(file.stat()) for file in files}, prefix
        self.stored: dict[str, Stored] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as checked:
                    keys = checked.keys()
            except SafetensorError as error:
                raise OSError(f"{file} is cut short or damaged ({error}). Download or copy it again.") from error
            with self._open(file) as opened:
                length = int.from_bytes(opened.read(8), "little")
                header = json.loads(opened.read(length))
            for key in keys:
                start, shape = 8 + length + header[key]["data_offsets"][0], torch.Size(header[key]["shape"])
                self.stored[key] = Stored(file, start, shape, _FLOATS.get(header[key]["dtype"]))

    def key(self, name: str) -> str | None:
        """What the files call a weight."""
        spellings = (name, name.removeprefix(f"{self._prefix}."), *(_HEADS if name in _HEADS else ()))
        return next((key for key in spellings if key in self.stored), None)

    def __contains__(self, name: str) -> bool:
        return self.key(name) is not None

    def __getitem__(self, name: str) -> Stored:
        return self.stored[self.key(name) or name]

    def _is_unchanged(self, file: Path) -> bool:
        with suppress(OSError):
            return stamp(file.stat()) == self._stamps[file]
        return False

    def changed(self) -> list[Path]:
        return [file for file in self._stamps if not self._is_unchanged(file)]

    def require_unchanged(self) -> None:
        if changed := self.changed():
            raise _changed(changed[0])

    @contextmanager
    def _open(self, file: Path) -> Iterator[BufferedReader]:
        if not self._is_unchanged(file):
            raise _changed(file)
        with file.open("rb") as opened:
            yield opened
            # Only now is it certain that nothing was written during the reading.
            if stamp(os.fstat(opened.fileno())) != self._stamps[file]:
                raise _changed(file)

    def _read(self, name: str, runs: Sequence[tuple[int, Tensor]]) -> None:
        """Fill each tensor, which has the file's own dtype, from the row of the weight that it is paired with."""
        stored = self[name]
        with self._open(stored.file) as opened:
            for row, target in runs:
                opened.seek(stored.start + row * stored.shape[1:].numel() * target.element_size())
                opened.readinto(target.detach().view(-1).view(torch.uint8).numpy().data)

    def rows(self, name: str, rows: Sequence[int]) -> Tensor:
        """Some rows, in the file's own dtype."""
        stored = self[name]
        if outside := [row for row in rows if not 0 <= row < stored.shape[0]]:
            raise IndexError(f"{name} has no row {outside[0]}.")
        found = torch.empty(len(rows), *stored.shape[1:], dtype=stored.dtype, device="cpu")
        self._read(name, list(zip(rows, found, strict=True)))
        return found

    def pieces(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows, in the file's own dtype. Each takes the memory of the one before it."""
        (count, *rest), dtype = self[name].shape, self[name].dtype
        step = max(1, _PIECE // self[name].shape[1:].numel())
        room = torch.empty(min(step, count), *rest, dtype=dtype, device="cpu")
        for start in range(0, count, step):
            self._read(name, [(start, piece := room[: count - start])])
            yield slice(start, start + step), piece

    def fill(self, name: str, target: Tensor) -> Tensor:
        """Cast on the CPU, and then move, which is the order that a Mac's GPU needs."""
        if target.is_cpu and target.dtype == self[name].dtype:
            self._read(name, [(0, target)])
            return target
        for rows, piece in self.pieces(name):
            target[rows] = piece if target.is_cpu else piece.to(target.dtype).to(target.device)
        return target

    def read(self, name: str, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
        return self.fill(name, torch.empty(self[name].shape, dtype=dtype, device=device))


def _changed(file: Path) -> ModelError:
    return ModelError(f"{file} has changed or gone since the model was loaded from it. Load the model again.")


def require_fitting(what: str, missing: Collection[str], reshaped: Collection[str], unused: Collection[str]) -> None:
    if missing:
        raise ModelError(f"{what} lacks weights, which would be random: {some(sorted(missing), 4)}.")
    if reshaped:
        raise ModelError(f"{what} holds weights in another shape than its config gives: {some(sorted(reshaped), 4)}.")
    if unused:
        raise ModelError(
            f"{what} holds weights that its config leaves unused, so it would not be the model that was saved: "
            f"{some(sorted(unused), 4)}. Correct the config; or, if that is meant, load it yourself and pass the model."
        )


def unused_within(hf: Any, keys: Iterable[str]) -> list[str]:
    """Of keys that the model has no place for, those within its own modules. Others, like a value head, lie apart."""
    own = {name for module in (hf, hf.base_model) for name, _ in module.named_children()} | {"embed_out"}
    weights = {key for key in keys if not _CONSTANTS.search(key)}
    within = {key for key in weights if key.removeprefix(f"{hf.base_model_prefix}.").partition(".")[0] in own}
    if apart := weights - within:
        notify(f"Left out, as no part of the language model: {some(sorted(apart), 4)}.")
    return list(within)

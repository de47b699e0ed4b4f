"""A checkpoint's safetensors files, read one piece of one weight at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lumos_mi.core.errors import ModelError

_PIECE = 1 << 23
# What Pythia's files call the unembedding, and what transformers does, depending on its version.
_HEADS = ("embed_out.weight", "lm_head.weight")


def _stamp(file: Path) -> tuple[int, int] | None:
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None


class WeightFiles:
    """Weights go by their names in the model. `prefix` is the base model's, which some files leave out."""

    def __init__(self, files: list[Path], prefix: str) -> None:
        self._stamps, self._prefix = {file: _stamp(file) for file in files}, prefix
        self._files: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                self._files |= dict.fromkeys(opened.keys(), file)

    @classmethod
    def of(cls, name: str, revision: str | None, prefix: str) -> "WeightFiles | None":
        """The files of a folder or a hub model, which are downloaded if need be; or None if it has no such files."""

        def found(file: str) -> str | None:
            return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)

        if whole := found(SAFE_WEIGHTS_NAME):
            return cls([Path(whole)], prefix)
        if not (index := found(SAFE_WEIGHTS_INDEX_NAME)):
            return None
        shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        return cls([Path(cached_file(name, shard, revision=revision)) for shard in shards], prefix)

    def _key(self, name: str) -> str | None:
        spellings = (name, name.removeprefix(f"{self._prefix}."), *(_HEADS if name in _HEADS else ()))
        return next((key for key in spellings if key in self._files), None)

    def __contains__(self, name: str) -> bool:
        return self._key(name) is not None

    def _open(self, name: str) -> Any:
        file = self._files[self._key(name) or name]
        if _stamp(file) != self._stamps[file]:
            raise ModelError(f"{file} has changed or gone since the model was loaded from it. Load the model again.")
        return safe_open(file, "pt")

    def mapped(self, name: str) -> Tensor:
        """The weight in the file's own dtype. It takes memory only where it is read."""
        with self._open(name) as opened:
            return opened.get_tensor(self._key(name))

    def pieces(self, name: str) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows. Each is mapped anew, so that those before it take no memory."""
        shape = self.mapped(name).shape
        step = max(1, _PIECE // shape[1:].numel())
        for start in range(0, shape[0], step):
            rows = slice(start, start + step)
            yield rows, self.mapped(name)[rows]

    def fill(self, name: str, target: Tensor) -> Tensor:
        """Cast on the CPU, and then move, which is the order that a Mac's GPU needs."""
        for rows, piece in self.pieces(name):
            target[rows] = piece if target.is_cpu else piece.to(target.dtype).to(target.device)
        return target

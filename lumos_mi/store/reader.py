"""Reading a finished capture."""

import errno
import html
import json
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import h5py
import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.errors import InputError, LumosError, StoreError, require_choice, some
from lumos_mi.core.files import PathLike, as_path, stamp
from lumos_mi.core.sites import PATTERN, SITES
from lumos_mi.core.text import as_typed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.trials import Trials
from lumos_mi.prompts.origins import remember
from lumos_mi.prompts.rows import Format
from lumos_mi.store import layout


def open_store(path: PathLike) -> "Store":
    """Open a file that `capture` wrote. It needs neither the model nor the fact files."""
    return Store(as_path(path))


def parts_folder(path: Path) -> Path:
    return path.with_name(path.name + ".parts")


class _NoModel(SimpleNamespace):
    """Lets a cache count layers from the end, and says what is missing for the rest."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"This needs the model's {name}. Give to_activation_cache a TransformerLens model=.")


class Store:
    """Captured activations.

    A finished file never changes, so it is read without a lock. If a later capture replaces it, this
    object goes on reading the one that it opened, wherever the file system allows that. If the file is
    written over in place, as by `cp`, every later read is refused.

    Attributes:
        meta: The request that made the file: the model, its fingerprints, and the settings.
        sites, layers, positions: What `read` can be asked for.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._handle = path.open("rb", buffering=0)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and parts_folder(path).is_dir():
                raise StoreError(f"The capture to {path} has not finished. Run it again to resume it.") from None
            raise StoreError(f"Cannot open {path}: {error.strerror}.") from error
        self._close = weakref.finalize(self, self._handle.close)
        self._stamp, self._recorded = stamp(os.fstat(self._handle.fileno())), b""
        with self._file() as file:
            layout.FORMAT.checked(file.attrs, path)
            self._recorded = file["meta"][()]
        self.meta = layout.upgraded(json.loads(self._recorded))
        settings = self.meta["settings"]
        self.sites: list[str] = settings["sites"]
        self.layers: list[int] = settings["layers"]
        self.positions: list[str] = settings["positions"]

    def __repr__(self) -> str:
        return (
            f"Store({str(self.path)!r}: {self.meta['model']['name']}, {len(self)} rows, {len(self.layers)} layers, "
            f"sites {some(self.sites)}; positions {some(self.positions)})"
        )

    def _repr_html_(self) -> str:
        rows = pd.DataFrame() if self._handle.closed else self.rows
        shown = rows.filter(["prompt", "object", "relation", "stratum", "fold", "text", "position", "token"])
        return as_typed(f"<p>{html.escape(repr(self))}</p>{shown.to_html(max_rows=6)}")

    def __len__(self) -> int:
        return int(self.meta["rows"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    @contextmanager
    def _file(self) -> Iterator[h5py.File]:
        if self._handle.closed:
            raise StoreError(f"{self.path} has been closed. Open it again with open_store.")
        try:
            self._require_unchanged()
            try:
                with h5py.File(self._handle, "r") as file:
                    yield file
            finally:
                self._require_unchanged()
        except LumosError:
            raise
        except (OSError, KeyError) as error:
            if getattr(error, "errno", None) == errno.ESTALE:
                raise StoreError(
                    f"{self.path} was replaced from another machine while it was open. Open it again with open_store."
                ) from error
            raise StoreError(
                f"{self.path} is damaged, or is not an activation file ({error}). Those are made by capture, "
                "which needs a new path to make this one again."
            ) from error

    def _require_unchanged(self) -> None:
        if (now := stamp(os.fstat(self._handle.fileno()))) == self._stamp:
            return
        # It may only have been renamed, replaced, or opened for writing. Its record tells, unless hooks had a part.
        with suppress(OSError, KeyError), h5py.File(self._handle, "r") as file:
            is_same_request = self._recorded == file["meta"][()]
            if is_same_request and (now[:2] == self._stamp[:2] or not self.meta["model"].get("user_hooks")):
                self._stamp = now
                return
        raise StoreError(f"{self.path} was written over while it was open. Open it again with open_store.")

    @property
    def holds_facts(self) -> bool:
        return "facts" in self.meta

    @property
    def format(self) -> Format:
        """How the model was asked: in a chat or not, and with what leading token, system text and examples."""
        return Format.recorded(self.meta)

    @cached_property
    def trials(self) -> Trials:
        if not self.holds_facts:
            raise InputError(f"{self.path} holds raw texts, not facts. To probe it, give label=.")
        with self._file() as file:
            return layout.read_trials(file)

    @property
    def facts(self) -> FactSet:
        return self.trials.facts

    @property
    def rows(self) -> pd.DataFrame:
        """What each row of `read` is: a fact in one wording, or a token of a raw text."""
        if self.holds_facts:
            return self.trials.frame.copy()
        with self._file() as file:
            rows = layout.read_table(file, "rows")
            return rows.assign(text=layout.read_array(file["texts"])[rows["group"]])

    @property
    def scores(self) -> pd.DataFrame:
        """Each row's candidate answers, with their log-probabilities. Candidate 0 is the true one."""
        trials = self.trials
        row, candidate = np.nonzero(trials.candidates >= 0)
        return pd.DataFrame({"row": row, "candidate": candidate}).assign(
            answer=np.array(trials.names, dtype=object)[trials.candidates[row, candidate]],
            is_option=trials.is_option[row, candidate],
            logprob=self.array("outputs/logprobs")[row, candidate],
        )

    def read(
        self, site: str, layer: int, position: int | str | None = None, *, option: int = 0
    ) -> Float[np.ndarray, "row d_model"]:
        """One layer's states, aligned with `rows`. A state that a row lacks is NaN.

        At "answer_last", `option` chooses the statement: 0 is the true one, and the rest are wrong.
        """
        states = self.read_layer(site, layer, position)
        if option and states.ndim == 2:
            raise InputError('Options share their prompt, so option= applies only at "answer_last".')
        require_choice("option", option, range(states.shape[1] if states.ndim == 3 else 1))
        return np.ascontiguousarray(states[:, option]) if states.ndim == 3 else states

    def position(self, given: int | str | None) -> str:
        """The file's own name for a position. By default, the prompt's last token if it is held, or else the first."""
        if given in (None, "prompt_last"):
            held = (name for name in ("prompt_last", layout.LAST) if name in self.positions)
            return next(held, str(given or self.positions[0]))
        return str(given)

    def read_layer(self, site: str, layer: int, position: int | str | None) -> Float[np.ndarray, "row *option width"]:
        """`read`, with every option at once."""
        position = self.position(position)
        if isinstance(layer, int) and layer < 0:
            layer += self.meta["model"]["layers"]
        for what, value in (("site", site), ("layer", layer), ("position", position)):
            if value not in (held := getattr(self, f"{what}s")):
                raise InputError(f"{self.path} has no {what} {value!r}. It holds {some(held, 64)}.")
        with self._file() as file:
            states = np.asarray(file[layout.activations_name(site, position)][self.layers.index(layer)], np.float32)
        remember(states, self.format)
        return states

    def read_rows(self, site: str, position: str, rows: Sequence[int]) -> Float[np.ndarray, "row layer d_model"]:
        """Every stored layer of a few rows that lie close together."""
        with self._file() as file:
            block = file[layout.activations_name(site, position)][:, min(rows) : max(rows) + 1]
        return np.ascontiguousarray(block[:, np.subtract(rows, min(rows))].swapaxes(0, 1), np.float32)

    def to_arrays(
        self, position: int | str | None = None, *, option: int = 0
    ) -> dict[str, Float[np.ndarray, "row layer width"]]:
        """Every stored layer of each site at once, as `probe_layers` takes it."""
        return {
            site: np.stack([self.read(site, layer, position, option=option) for layer in self.layers], axis=1)
            for site in self.sites
        }

    def to_activation_cache(self, text: int | None = None, *, option: int = 0, model: Any = None) -> Any:
        """A TransformerLens `ActivationCache`, whose tensors are [batch, position, ...].

        For facts, the batch is `rows` and the positions are `positions`. For raw texts at all positions, the batch
        is the texts, or the one numbered `text`: texts of unequal length cannot share a cache. Methods that need
        weights need `model`, a TransformerLens model, and may need sites that are not stored.
        """
        import torch
        from transformer_lens import ActivationCache

        groups = self.rows["group"].to_numpy() if self.positions == ["all"] else np.arange(len(self))
        if text is not None and text not in groups:
            raise InputError(f"{self.path} has no text or row {text!r}: they are 0 to {groups.max()}.")
        chosen = np.flatnonzero((groups == text) | (text is None))
        lengths = np.unique(groups[chosen], return_counts=True)[1]
        if lengths.min() != lengths.max():
            raise InputError(f"These texts have {lengths.min()} to {lengths.max()} tokens. Choose one, as text=0.")
        tensors = {}
        for site, layer in product(self.sites, self.layers):
            read = [
                self.read(site, layer, role, option=option * (role == "answer_last"))[chosen] for role in self.positions
            ]
            states = torch.from_numpy(np.stack(read, axis=1)).reshape(len(lengths), -1, read[0].shape[-1])
            if SITES[site].parts == "head":
                heads = self.meta.get("key_heads") if SITES[site].is_attended else self.meta["model"]["heads"]
                states = states.unflatten(-1, (heads, -1))
            if site == PATTERN:
                states = states.transpose(1, 2)[..., : lengths[0] if self.positions == ["all"] else None]
            tensors[SITES[site].hook_name(layer)] = states
        return ActivationCache(tensors, model or _NoModel(cfg=_NoModel(n_layers=self.meta["model"]["layers"])))

    def has(self, name: str) -> bool:
        with self._file() as file:
            return name in file

    def stored(self, array: layout.Array, rows: slice) -> np.ndarray:
        with self._file() as file:
            return file[array.name][array.of_rows(rows)]

    def array(self, name: str) -> np.ndarray:
        """A whole dataset, by its name in the layout."""
        with self._file() as file:
            return layout.upgraded_array(file, name)

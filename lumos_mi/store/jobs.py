"""What a capture computes for one part: of facts, or of raw texts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import h5py
import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError, StoreError
from lumos_mi.core.names import role_or_index
from lumos_mi.core.sites import PATTERN
from lumos_mi.facts.replies import trial_graders
from lumos_mi.facts.trials import Trials
from lumos_mi.models.engine.heads import with_positions
from lumos_mi.models.interventions import Points, Read, points
from lumos_mi.models.model import Model
from lumos_mi.models.trials import EncodedTrials, Said, continue_prompts, encode_trials, run_trials
from lumos_mi.prompts.inputs import TooLongError
from lumos_mi.prompts.places import At, tokens_at
from lumos_mi.prompts.prompt import Prompt, asked_in
from lumos_mi.prompts.rows import Text
from lumos_mi.store import layout
from lumos_mi.store.layout import LAST, Array, activations_name

# A step of a streamed model, or of a GPU, costs the same for few rows as for many. So it replies to this many at once.
_REPLIES_AHEAD = 2048


@dataclass(frozen=True)
class Selection:
    """Which states to keep, and how precisely."""

    sites: list[str]
    layers: list[int]
    positions: list[str]
    dtype: str


class Job(ABC):
    """What to compute. Its items are trials or texts, and `starts` gives each one's first row, then the end."""

    arrays: list[Array]
    starts: np.ndarray

    def __init__(self, model: Model, selection: Selection) -> None:
        self._model, self._selection = model, selection
        self.is_precise, self.is_streamed = model.engine.backend.is_precise, model.is_streamed
        self._wanted = [(site, position) for site in selection.sites for position in selection.positions]
        # In one file, every pattern has as many positions as the longest row.
        self._reach = 1

    @abstractmethod
    def compute(self, items: range, *, replies: bool = True) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def write_tables(self, file: h5py.File) -> None: ...

    def _array(self, site: str, position: str, *rows: int) -> Array:
        shape = len(self._selection.layers), *rows, self._model.width(site, self._reach)
        return Array(activations_name(site, position), shape, self._selection.dtype)

    def _stored(
        self, states: Float[Tensor, "point layer width"], site: str, describe: Callable[[int], str]
    ) -> Float[np.ndarray, "layer point width"]:
        states = with_positions(states, self._model.n_heads, self._reach) if site == PATTERN else states
        with np.errstate(over="ignore"):
            narrow = states.transpose(0, 1).numpy().astype(self._selection.dtype)
        if len(lost := np.argwhere(np.isinf(narrow).any(-1))):
            layer, point = lost[0]
            raise StoreError(
                f"{site} at layer {self._selection.layers[layer]} reaches {states[point, layer].abs().max():.4g} for "
                f"{describe(point)}, beyond what {narrow.dtype} holds. Store float32 instead."
            )
        return narrow


class FactJob(Job):
    def __init__(
        self, model: Model, prompt: Prompt, trials: Trials, selection: Selection, *, limit: int | None, whole: bool
    ) -> None:
        """With a `limit` on a reply's tokens, the model also generates. `whole` scores whole statements."""
        super().__init__(model, selection)
        self._prompt, self._trials, self._limit, self._whole = prompt, trials, limit, whole
        self._graders = trial_graders(trials, prompt.chat) if limit else []
        self._replied: dict[int, Said] = {}
        count, options = len(trials.rows), trials.n_options
        self.starts = np.arange(count + 1)
        embedding = model.embed([[0]]).shape[1]
        for start in range(0, count if PATTERN in selection.sites else 0, 256):
            rows = encode_trials(prompt, trials, range(start, min(start + 256, count))).statements
            self._reach = max(self._reach, *(len(row.ids) for row in rows))
        self.arrays = [
            *(self._array(site, role, count, *[options] * (role == "answer_last")) for site, role in self._wanted),
            Array("outputs/logprobs", trials.candidates.shape, "float32"),
            Array("embeddings/subject", (count, embedding), "float32"),
            Array("embeddings/answer", (count, options, embedding), "float32"),
        ]
        if limit:
            self.arrays += [Array("outputs/said", (count,), "str"), Array("outputs/hit_limit", (count,), "float32")]
        self._require_room()

    def _require_room(self) -> None:
        """Meet a statement that is too long for the model now, not an hour into the run."""
        trials = self._trials
        wordings = enumerate(asked_in(trials, range(len(trials.rows))))
        texts = [self._prompt.text(asked, max(trials.answers(row), key=len)) for row, asked in wordings]
        for start in range(0, len(texts), 4096):
            try:
                self._model.encoder.encode(texts[start : start + 4096])
            except TooLongError as error:
                fact = trials.facts[trials.rows["fact"].iloc[start + error.source]]
                raise InputError(f"{fact.place or fact.describe()}: {error}") from None

    def write_tables(self, file: h5py.File) -> None:
        layout.write_trials(file, self._trials)
        file["first_input"] = layout.storable(self._prompt.model_inputs(self._trials, [0]))

    def compute(self, items: range, *, replies: bool = True) -> dict[str, np.ndarray]:
        model, out = self._model, {}
        encoded = encode_trials(self._prompt, self._trials, items, whole_statements=self._whole)
        states, logprobs = run_trials(model, encoded, self._wanted, self._selection.layers)
        for array in self.arrays:
            shape = [len(items) if axis == array.row_axis else n for axis, n in enumerate(array.shape)]
            blank, dtype = ("", "object") if array.dtype == "str" else (np.nan, array.dtype)
            out[array.name] = np.full(shape, blank, dtype)

        for (site, position), found in zip(self._wanted, states, strict=True):
            trial, option = encoded.cells(position).T

            def describe(point: int, trial: np.ndarray = trial) -> str:
                row = items[trial[point]]
                return f"row {row}, {self._trials.facts[self._trials.rows['fact'].iloc[row]].describe()}"

            target = out[activations_name(site, position)]
            view = target if position == "answer_last" else target[:, :, None]
            view[:, trial, option] = self._stored(found, site, describe)
        out["outputs/logprobs"][tuple(encoded.candidate_cells.T)] = logprobs.numpy()
        out["embeddings/subject"][:] = model.embed(encoded.subject_tokens).numpy()
        answers = model.embed(encoded.option_tokens).numpy()
        out["embeddings/answer"][tuple(encoded.cells("answer_last").T)] = answers
        if not replies:
            return {name: values for name, values in out.items() if name not in ("outputs/said", "outputs/hit_limit")}
        if self._limit:
            asked = encoded.asked
            is_ahead = self.is_streamed or model.device.type != "cpu"
            replied = self._replies_ahead(items) if is_ahead else self._replies(encoded, items)
            said = [replied[items[trial]] for trial in asked]
            out["outputs/said"][asked] = [reply.text for reply in said]
            out["outputs/said"] = out["outputs/said"].astype(str)
            out["outputs/hit_limit"][asked] = [reply.hit_limit for reply in said]
        return out

    def _replies(self, encoded: EncodedTrials, items: range) -> dict[int, Said]:
        assert self._limit
        asked = [items[trial] for trial in encoded.asked]
        said = continue_prompts(self._model, encoded.prompts, [self._graders[i] for i in asked], limit=self._limit)
        return dict(zip(asked, said, strict=True))

    def _replies_ahead(self, items: range) -> dict[int, Said]:
        """The batches begin at fixed trials, so a resumed capture repeats them."""
        for start in range(items.start - items.start % _REPLIES_AHEAD, items.stop, _REPLIES_AHEAD):
            batch = range(start, min(start + _REPLIES_AHEAD, len(self._trials.rows)))
            if self._replied.keys().isdisjoint(batch):
                self._replied |= self._replies(encode_trials(self._prompt, self._trials, batch), batch)
        return self._replied


class TextJob(Job):
    """A row for each text; or at "all", for each token."""

    def __init__(self, model: Model, texts: Sequence[Text], selection: Selection, places: At | None) -> None:
        super().__init__(model, selection)
        self._rows = model.encoder.encode(texts)
        self._kept: dict[str, list[Sequence[int]]] = {}
        for name in selection.positions:
            position = "prompt_last" if name == LAST else role_or_index(name)
            kept = [tokens_at(row, position, places) for row in self._rows]
            self._kept[name] = kept = kept if name == "all" else [tokens[-1:] for tokens in kept]
            self._reach = max(self._reach, *(tokens[-1] + 1 for tokens in kept))
        self.starts = np.cumsum([0, *map(len, kept)])
        self.arrays = [self._array(site, name, int(self.starts[-1])) for site, name in self._wanted]

    def write_tables(self, file: h5py.File) -> None:
        first, *others = self._kept.values()
        tokens = [
            (index, position, row.ids[position], self._model.encoder.piece(row, position))
            for index, (row, kept) in enumerate(zip(self._rows, first, strict=True))
            for position in kept
        ]
        table = pd.DataFrame(tokens, columns=["group", "position", "token_id", "token"])
        # At several positions, a row has no one token.
        layout.write_table(file, "rows", table[["group"]] if others else table)
        file["texts"] = layout.storable([row.text for row in self._rows])

    def compute(self, items: range, *, replies: bool = True) -> dict[str, np.ndarray]:
        at = {name: points((i - items.start, p) for i in items for p in kept[i]) for name, kept in self._kept.items()}
        reads = [Read(site, self._selection.layers, at[name]) for site, name in self._wanted]
        found = self._model.engine.run(self._rows[items.start : items.stop], reads).states

        def describe(own: Points, point: int) -> str:
            return f"text {items[own[point, 0]]}, position {own[point, 1]}"

        return {
            array.name: self._stored(states, read.site, partial(describe, read.at))
            for array, read, states in zip(self.arrays, reads, found, strict=True)
        }

"""The HDF5 layout, with its tables, and what the files of earlier releases lack. Nothing else knows of those."""

import json
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
import pandas as pd

from lumos_mi.core.files import FileFormat
from lumos_mi.facts.factset import from_plain, to_plain
from lumos_mi.facts.trials import Trials

FORMAT = FileFormat("activations")
# The default position of raw texts, which is their prompt_last.
LAST = "last"

_JSON_COLUMNS = ("aliases", "subject_aliases", "templates", "extra")
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Array:
    """A dataset that a capture fills, part by part along its row axis."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def row_axis(self) -> int:
        return int(self.name.startswith("activations/"))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape)) * (64 if self.dtype == "str" else np.dtype(self.dtype).itemsize)

    def of_rows(self, rows: slice) -> tuple[slice, ...]:
        return (*[slice(None)] * self.row_axis, rows)

    def create(self, file: h5py.File, rows_per_part: int) -> h5py.Dataset:
        if self.dtype == "str":
            return file.create_dataset(self.name, self.shape, h5py.string_dtype())
        rows, *rest = self.shape[self.row_axis :]
        fitting = max(1, _CHUNK_BYTES // (int(np.prod(rest)) * np.dtype(self.dtype).itemsize))
        # A chunk holds one layer, so that reading a layer reads no other. Even chunks waste no space.
        count = -(-rows // min(fitting, rows_per_part))
        chunks = (*[1] * self.row_axis, -(-rows // count), *rest)
        return file.create_dataset(self.name, self.shape, self.dtype, chunks=chunks, fletcher32=True)


def activations_name(site: str, position: str) -> str:
    return f"activations/{site}/{position}"


def storable(values: Any) -> np.ndarray:
    """An array for HDF5, whose strings cannot hold NUL."""
    if len(values) and isinstance(next(iter(values)), str):
        return np.array([text.replace("\0", "\ufffd") for text in values], dtype=h5py.string_dtype())
    return np.asarray(values)


def write_table(file: h5py.File, name: str, frame: pd.DataFrame) -> None:
    group = file.create_group(name, track_order=True)
    for column in frame:
        group[column] = storable(frame[column])


def read_array(dataset: h5py.Dataset) -> np.ndarray:
    return (dataset.asstr() if h5py.check_string_dtype(dataset.dtype) else dataset)[()]


def upgraded(request: dict[str, Any]) -> dict[str, Any]:
    """The request of a file or of its parts. The first releases recorded no part of the model's wiring."""
    return request | {"model": {"wiring": {}} | request.get("model", {})}


def upgraded_array(file: h5py.File, name: str) -> np.ndarray:
    """A dataset, or what stands for it in a file from before it was stored."""
    if name == "outputs/hit_limit" and name not in file:
        return np.zeros(len(file["outputs/said"]), np.float32)
    if name == "first_input" and name not in file:
        return read_array(file["rows/prompt"])[:1]
    return read_array(file[name])


def read_table(file: h5py.File, name: str) -> pd.DataFrame:
    return pd.DataFrame({column: read_array(dataset) for column, dataset in file[name].items()})


def write_trials(file: h5py.File, trials: Trials) -> None:
    data = to_plain(trials.facts)
    facts = pd.DataFrame(data.pop("facts")).astype({"exposure": float})
    write_table(file, "facts", facts.assign(**{name: facts[name].map(json.dumps) for name in _JSON_COLUMNS}))
    file["answer_sets"] = storable([json.dumps(answers) for answers in data.pop("answer_sets")])
    file["facts"].attrs["about"] = json.dumps(data)
    write_table(file, "rows", trials.rows)
    file["candidates/names"] = storable(trials.names)
    file["candidates/index"] = trials.candidates


def read_trials(file: h5py.File) -> Trials:
    facts = read_table(file, "facts").to_dict("records")
    for fact in facts:
        fact |= {name: json.loads(fact[name]) for name in _JSON_COLUMNS}
        fact["exposure"] = None if np.isnan(fact["exposure"]) else fact["exposure"]
    sets = [json.loads(text) for text in read_array(file["answer_sets"])]
    return Trials(
        from_plain(json.loads(file["facts"].attrs["about"]) | {"facts": facts, "answer_sets": sets}),
        read_table(file, "rows"),
        tuple(read_array(file["candidates/names"])),
        read_array(file["candidates/index"]),
    )

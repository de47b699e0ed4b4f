"""The order in which training met its rows, and so what each checkpoint had seen."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import yaml
from jaxtyping import Int

from lumos_mi.core.errors import InputError, some
from lumos_mi.core.files import as_path
from lumos_mi.core.progress import notify
from lumos_mi.core.text import shared_length
from lumos_mi.exposure.tokens import Piece, Stream, pieces_of
from lumos_mi.facts.readers.files import read_text
from lumos_mi.facts.readers.grids import Header
from lumos_mi.facts.readers.tables import read_records

PYTHIA_ROWS = 1024
MOST_STEPS, _MOST_EPOCHS, _USUAL_STEPS = 1000, 100, 200
_DEALT_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Order:
    """`steps` are the checkpoints to count for. Checkpoint N has seen the first N steps, of `rows` rows each."""

    steps: tuple[int, ...]
    rows: int

    def first_to_see(self, places: Int[np.ndarray, "row"], after: int = 0) -> Int[np.ndarray, "row"]:
        """For rows at these places of an epoch that begins `after` so many steps. `len(steps)` is never."""
        return np.searchsorted(self.steps, after + places // self.rows + 1).astype(np.uint16)

    def seen(self, piece: Piece, starts: Int[np.ndarray, "document"]) -> Int[np.ndarray, "time document"]:
        """Rows that are stored in training order need no table."""
        if piece.seen is None:
            return self.first_to_see(starts // piece.stream.row)[None]
        return piece.seen[:, (starts - piece.start) // piece.stream.row]


@dataclass(frozen=True)
class Config:
    """What of an OLMo training config decides the order."""

    paths: tuple[str, ...]
    seed: int
    rows: int
    length: int
    dtype: str | None

    @classmethod
    def read(cls, given: Any) -> "Config":
        name = "the config" if isinstance(given, Mapping) else os.fspath(given)
        if not isinstance(given, Mapping) and not as_path(given).is_file():
            raise InputError(f'order is "pythia", or the YAML file of an OLMo config, and there is no file {name}.')
        try:
            config = given if isinstance(given, Mapping) else yaml.safe_load(read_text(as_path(given)))
            data, length = config["data"], int(config["model"]["max_sequence_length"])
            seed = int(config["seed"] if data.get("seed") is None else data["seed"])
            paths, rows = tuple(map(str, data["paths"])), int(config["global_train_batch_size"])
        except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{name} is no OLMo config ({error!r}). It needs seed, global_train_batch_size, data.paths and "
                "model.max_sequence_length."
            ) from error
        if min(rows, length, len(paths)) < 1:
            raise InputError(f"{name} has no paths, or a batch size or sequence length below 1.")
        return cls(paths, seed, rows, length, data.get("memmap_dtype"))


def _steps(given: Sequence[int] | None, last: int) -> tuple[int, ...]:
    """By default, those of Pythia's checkpoints: powers of two, then thousands, thinned out if there are many."""
    if given is None:
        every = 1000
        while last // every > _USUAL_STEPS:
            every *= 10
        return tuple(sorted({*(1 << n for n in range(10) if 1 << n < last), *range(every, last, every), last}))
    if not given or not all(isinstance(step, Integral) and step >= 0 for step in given) or len(given) > MOST_STEPS:
        raise InputError(f"steps takes 1 to {MOST_STEPS:,} whole numbers from 0 up, not {str(given)[:60]}.")
    return tuple(sorted(set(map(int, given))))


def in_stored_order(streams: Sequence[Stream], steps: Sequence[int] | None, rows: int) -> tuple[Order, list[Piece]]:
    """Pythia's preshuffled rows."""
    if len(streams) > 1 or not streams[0].row:
        raise InputError(
            "Pythia's order needs one series of .bin files, whose .idx has rows of one length. Those are its "
            f"preshuffled data. This corpus has {some([stream.name for stream in streams], 3)}."
        )
    (stream,) = streams
    last = max(len(stream) // stream.row // rows, 1)
    order = Order(_steps(steps, last), rows)
    if len(stream) < stream.total and order.steps[-1] > last:
        raise InputError(f"These shards reach step {last:,}, so step {order.steps[-1]:,} needs more of them.")
    return order, list(pieces_of(stream))


def _shared_tail(first: str, second: str) -> int:
    return shared_length(first.split("/")[::-1], second.split("/")[::-1])


def _closest(name: str, paths: Mapping[str, set[str]]) -> str | None:
    """The config's path that ends as this one does. Many folders have a part-0-00000.npy."""
    tails = {path: _shared_tail(name, path) for path in paths.get(name.rpartition("/")[2], ())}
    if len(best := [path for path, own in tails.items() if own == max(tails.values())]) > 1:
        raise InputError(f"{name} may be any of the config's {some(sorted(best), 3)}. Keep the folders that it names.")
    return next(iter(best), None)


def _given_sizes(sizes: Any) -> Iterator[tuple[str, Any]]:
    if sizes is None or isinstance(sizes, Mapping):
        yield from (sizes or {}).items()
        return
    for row in read_records(as_path(sizes), Header.naming(["path"], ["bytes"], expected="a path and a bytes column")):
        yield row.cell("path"), row.cell("bytes")


def shuffled(
    streams: Sequence[Stream], config: Config, steps: Sequence[int] | None, sizes: Any
) -> tuple[Order, list[Piece], list[str]]:
    """OLMo's order, and the config's files that are not scanned. A file is cut into rows, and its rest is dropped."""
    by_name, scanned = defaultdict(set), dict[str, Stream]()
    for path in config.paths:
        by_name[path.rpartition("/")[2]].add(path)
    for stream in streams:
        if (found := _closest(stream.name, by_name)) is None or scanned.setdefault(found, stream) is not stream:
            raise InputError(f"{stream.name} is not among the config's paths, or another file is the same one.")
    tokens: dict[str | None, int] = {}
    for name, size in _given_sizes(sizes):
        if not str(size).isdecimal():
            raise InputError(f"The size of {name} must be a whole number of bytes, not {size!r}.")
        tokens[_closest(str(name), by_name)] = int(size) // streams[0].dtype.itemsize
    tokens |= {path: len(stream) for path, stream in scanned.items()}
    if unknown := sorted(set(config.paths) - set(tokens)):
        raise InputError(
            f"The order depends on the size of every file of the config, and {len(unknown):,} are not in the corpus: "
            f"{some(unknown, 3)}. Give their sizes as file_sizes."
        )
    offsets = np.cumsum([0, *(tokens[path] // config.length for path in config.paths)])
    if not (per_epoch := int(offsets[-1]) // config.rows):
        raise InputError(
            f"The files have {offsets[-1]:,} rows of {config.length:,} tokens, and a step takes {config.rows:,}."
        )
    order = Order(_steps(steps, per_epoch), config.rows)
    if (epochs := max(-(-order.steps[-1] // per_epoch), 1)) > _MOST_EPOCHS:
        raise InputError(f"An epoch has {per_epoch:,} steps, so step {order.steps[-1]:,} is over {_MOST_EPOCHS} in.")
    notify(f"Shuffling {offsets[-1]:,} rows.")
    seen = np.full((epochs, offsets[-1]), len(order.steps), np.uint16)
    for epoch, own in enumerate(seen):
        rows = np.arange(offsets[-1], dtype=np.uint32)
        np.random.Generator(np.random.PCG64(config.seed + epoch)).shuffle(rows)
        # A last batch that is not full is dropped.
        for start in range(0, per_epoch * config.rows, _DEALT_AT_ONCE):
            places = np.arange(start, min(start + _DEALT_AT_ONCE, per_epoch * config.rows))
            own[rows[places]] = order.first_to_see(places, epoch * per_epoch)

    pieces = []
    for path, stream in scanned.items():
        copies = [seen[:, offsets[n] : offsets[n + 1]] for n, own in enumerate(config.paths) if own == path]
        times = np.pad(np.vstack(copies), [(0, 0), (0, 1)], constant_values=len(order.steps))
        for piece in pieces_of(replace(stream, row=config.length)):
            pieces.append(replace(piece, seen=times[:, piece.start // config.length : -(-piece.end // config.length)]))
    return order, pieces, sorted(set(config.paths) - set(scanned))

"""Scanning a corpus: one idempotent task for each shard, whose result is kept so that a scan resumes."""

import gzip
import random
import zlib
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Lock

import numpy as np
import orjson
import pandas as pd
from jaxtyping import Int

from lumos_mi.core.executor import run_tasks
from lumos_mi.core.files import atomic, digest
from lumos_mi.core.progress import notify, track
from lumos_mi.exposure.documents import Damage, documents
from lumos_mi.exposure.names import FactNames
from lumos_mi.exposure.shards import Shard
from lumos_mi.exposure.tally import COLUMNS, Evidence, Matcher, Tally

# Raise it when a change to reading or matching changes any count, so that old parts are not reused.
PARTS_VERSION = 4
_BATCH_CHARACTERS = 1 << 20

_matchers: dict[str, Matcher] = {}
_building = Lock()


@dataclass(frozen=True)
class Rules:
    """All that a shard's counts depend on, besides the shard and the names."""

    window: int = 400
    passages: int = 3
    sample: float = 1.0
    seed: int = 0
    text_field: str = "text"
    text_unit: str = "line"


Job = tuple[FactNames, Rules]


@dataclass(frozen=True)
class Part:
    """One shard's result. `counts` has a row for each fact with any count: the fact's number, then COLUMNS."""

    documents: int
    characters: int
    problem: str
    retry: bool
    counts: list[list[int]]
    passages: list[Evidence]


def _matcher(targets: FactNames) -> Matcher:
    """A worker builds the automaton once for all its shards."""
    with _building:
        if targets.key not in _matchers:
            _matchers.clear()
            _matchers[targets.key] = Matcher(targets)
        return _matchers[targets.key]


def scan_shard(job: Job, shard: Shard) -> Part:
    targets, rules = job
    tally, damage = Tally(_matcher(targets), rules.window, rules.passages), Damage()
    read = documents(shard, damage, text_field=rules.text_field, text_unit=rules.text_unit)
    if rules.sample < 1:
        draw = random.Random(f"{rules.seed} {shard.file_name} {shard.size}").random
        read = (document for document in read if draw() < rules.sample)
    count = characters = 0
    for lines, texts, size in batches(read):
        count, characters = count + len(texts), characters + size
        tally.add(lines, texts)
    counts = tally.counts()
    found = np.flatnonzero(counts.any(1))
    return Part(count, characters, str(damage), damage.retry, np.c_[found, counts[found]].tolist(), tally.passages)


def batches(read: Iterator[tuple[int, str]]) -> Iterator[tuple[list[int], list[str], int]]:
    lines, texts, size = [], [], 0
    for line, text in read:
        lines.append(line)
        texts.append(text)
        size += len(text)
        if size + 50 * len(texts) >= _BATCH_CHARACTERS:
            yield lines, texts, size
            lines, texts, size = [], [], 0
    if texts:
        yield lines, texts, size


@dataclass(frozen=True)
class Scan:
    """`shards` has each file's documents, characters and problem; `passages` the facts' numbers and evidence."""

    counts: Int[np.ndarray, "fact column"]
    shards: pd.DataFrame
    passages: pd.DataFrame


def scan(
    targets: FactNames,
    shards: list[Shard],
    rules: Rules,
    *,
    parts: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Scan:
    """Sum the shards' counts. Only this process writes to `parts`, so workers need share no folder but the corpus."""
    folder = parts and parts / digest([PARTS_VERSION, targets.key, asdict(rules)])[:16]
    paths = {shard: folder / f"{shard.version[:24]}.gz" for shard in shards if folder and shard.version}
    totals = np.zeros((len(targets.subjects), len(COLUMNS)), np.int64)
    evidence: dict[int, list[tuple[bool, str, int, int, str]]] = defaultdict(list)
    rows = {}
    results = _parts((targets, rules), shards, paths, workers, scheduler)
    for shard, part in track(results, "Scanning", unit="shard", total=len(shards)):
        rows[shard] = (shard.name, shard.size, part.documents, part.characters, part.problem)
        found = np.array(part.counts, np.int64).reshape(-1, 1 + len(COLUMNS))
        totals[found[:, 0]] += found[:, 1:]
        for fact, in_window, line, distance, text in part.passages:
            insort(evidence[fact], (not in_window, shard.name, line, distance, text))
            del evidence[fact][rules.passages :]
    passages = [(fact, *place, not far) for fact in sorted(evidence) for far, *place in evidence[fact]]
    files = pd.DataFrame(map(rows.get, shards), columns=["file", "bytes", "documents", "characters", "problem"])
    shown = pd.DataFrame(passages, columns=["fact", "file", "line", "distance", "passage", "in_window"])
    return Scan(totals, files, shown)


def _parts(
    job: Job, shards: list[Shard], paths: dict[Shard, Path], workers: int | None, scheduler: str | None
) -> Iterator[tuple[Shard, Part]]:
    """The parts of an earlier run, and then the others. One that is missing or damaged is simply made again."""
    done = set()
    for shard, path in paths.items():
        try:
            part = Part(**orjson.loads(gzip.decompress(path.read_bytes())))
        except (OSError, EOFError, zlib.error, ValueError, TypeError):
            continue
        done.add(shard)
        yield shard, part
    if done:
        notify(f"Reusing the counts of {len(done)} of {len(shards)} shards.")
    # The largest first, so that no worker is left with one at the end.
    todo = sorted((shard for shard in shards if shard not in done), key=lambda shard: -shard.size)
    with closing(run_tasks(scan_shard, job, todo, workers=workers, scheduler=scheduler)) as results:
        for shard, part in results:
            if shard in paths and not part.retry:
                with atomic(paths[shard]) as temporary:
                    temporary.write_bytes(gzip.compress(orjson.dumps(part, default=list), 1))
            yield shard, part

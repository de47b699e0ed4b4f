"""Measuring exposure in a corpus or with infini-gram. Both write the table that `load_facts(counts=)` reads."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import chi2

from lumos_mi.core.errors import InputError, counted, require_at_least, require_choice, some, warn
from lumos_mi.core.files import PathLike
from lumos_mi.core.names import UNKNOWN, UNSEEN
from lumos_mi.core.progress import notify, size_text, track
from lumos_mi.exposure import client, infinigram
from lumos_mi.exposure.documents import TEXT_UNITS
from lumos_mi.exposure.indexes import choose_index
from lumos_mi.exposure.names import SHARED, UNSPACED, Targets, doubts, names_of
from lumos_mi.exposure.scan import Rules, Scan, scan
from lumos_mi.exposure.shards import find_shards, patterns_of, public
from lumos_mi.exposure.tally import COLUMNS
from lumos_mi.facts.counts import exposure_table, weakest
from lumos_mi.facts.fact import ExposureSource, changed
from lumos_mi.facts.factset import FactSet, columns_of
from lumos_mi.facts.load import FactSource, as_facts
from lumos_mi.facts.strata import Bins, cut_strata, parse_bins, scope_for, strata_table
from lumos_mi.report.exposure import exposure_findings, flag_notes
from lumos_mi.studies.run import Run, check_folder, describe_facts, own_paths, run_settings, save_run


class _Measured(NamedTuple):
    """Facts with their counts. `columns` join the exposure table, and `tables` stand beside it."""

    facts: FactSet
    standings: Sequence[str]
    columns: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    notes: list[str]


def count_exposure(
    facts: FactSource,
    corpus_paths: PathLike | Iterable[PathLike],
    ignore_case: bool = False,
    *,
    out: PathLike | None = None,
    window: int = 400,
    share: float | None = None,
    sample: float = 1.0,
    model: str | None = None,
    bins: Bins = "thirds",
    strata_within: str | None = None,
    passages: int = 3,
    text_field: str = "text",
    text_unit: str = "line",
    workers: int | None = None,
    scheduler: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Run:
    """Count, for every fact, the documents with its subject, its object, both, and both within a window.

    A damaged shard gives a warning, and False in the column `complete`.

    Args:
        corpus_paths: Files, folders, globs or fsspec URLs of JSON Lines, Parquet or plain text.
        out: The run folder. With one, finished shards are kept and a scan resumes.
        window: The most characters between the two mentions, for `joint_window`.
        share: How much of the model's training data, over every stage, these files are. With 1 the counts are
            exact and a zero is unseen; with less they are scaled into estimates; without it they are a proxy.
        sample: Count a seeded random share of the documents, and scale the counts into estimates.
        model: Whose training data `share` speaks of. A study of another model says so.
        bins, strata_within: As for `load_facts`.
        passages: How many passages to keep for each fact.
        text_field: The JSON field or Parquet column that holds the text.
        text_unit: What a document is in plain text: a "line", a "paragraph" or the "file".
        workers: Local processes; by default one for each core.
        scheduler: A Dask scheduler's address, to scan on its workers instead.
    """
    started, facts, folder = time.monotonic(), _countable(facts), None if out is None else Path(out).expanduser()
    cut = _cut(facts, bins, strata_within)
    for name, value in (("share", share), ("sample", sample)):
        if value is not None and not 0 < value <= 1:
            raise InputError(f"{name} must be above 0 and at most 1, not {value}.")
    for name, value, least in (("window", window, 0), ("passages", passages, 0), ("workers", workers, 1)):
        require_at_least(name, least if value is None else value, least)
    require_choice("text unit", text_unit, TEXT_UNITS)
    patterns, rules = patterns_of(corpus_paths), Rules(window, passages, sample, seed, text_field, text_unit)
    shards, skipped = find_shards(patterns, own_paths(folder, "exposure"))
    named = [public(pattern) for pattern in patterns]
    chosen = {"corpus": named, "ignore_case": ignore_case, "share": share, "model": model, **asdict(rules), **cut}
    request = {"command": "exposure", "facts": describe_facts(facts), "settings": chosen}
    check_folder(out, request, overwrite=overwrite)

    notify(
        f"Scanning {counted(len(shards), 'file')} ({size_text(sum(s.size for s in shards))}) for {len(facts)} facts."
    )
    targets, parts = Targets.of(facts, ignore_case=ignore_case), folder and folder / "parts"
    found = scan(targets, shards, rules, parts=parts, workers=workers, scheduler=scheduler)
    return _finish(_from_scan(facts, targets, found, skipped, chosen), run_settings(request, started), folder)


def _from_scan(
    facts: FactSet, targets: Targets, found: Scan, skipped: dict[str, bool], chosen: dict[str, Any]
) -> _Measured:
    """What the counts can claim, given how much of the corpus they cover."""
    share, sample, model = chosen["share"], chosen["sample"], chosen["model"]
    damaged = [f"{row.file}: {row.problem}" for row in found.shards.itertuples() if row.problem]
    if not found.shards["documents"].sum():
        raise InputError(f"No document was read. {some(damaged, 3) or 'The sample is too small'}.")
    if damaged:
        warn(f"The counts are incomplete, and may be too low. {some(damaged, 3)}.")

    columns: dict[str, Any] = dict(zip(COLUMNS, found.counts.T, strict=True))
    pairs = zip(targets.subjects, targets.objects, strict=True)
    flags, uncountable = map(
        list, zip(*(doubts(targets.entities[a], targets.entities[b]) for a, b in pairs), strict=True)
    )
    doubted = [Path(name).name for name, may_be_text in skipped.items() if may_be_text]
    scale = 1 / (sample * (share or 1))
    standing = "estimated" if scale > 1 or (share and (damaged or doubted)) else "exact" if share else "proxy"
    joint = np.where(uncountable, np.nan, columns["joint_docs"])
    if scale > 1:
        # Poisson limits, which treat the documents that were read as a random draw.
        columns["count_low"] = scale * np.nan_to_num(chi2.ppf(0.025, 2 * joint) / 2) + 0 * joint
        columns["count_high"] = scale * chi2.ppf(0.975, 2 * joint + 2) / 2
    may_miss = np.array([SHARED in own or UNSPACED in own for own in flags])
    source = ExposureSource(
        some([Path(name).name or name for name in chosen["corpus"]], 3),
        "documents with both subject and object",
        model=model or "",
        caveat=_scan_caveat(share, sample, len(damaged), len(found.shards), doubted),
    )
    measured = _counted(facts, joint * scale, (joint == 0) & ~may_miss & (standing == "exact"), source, chosen)
    standings = np.where(uncountable, "unknown", standing).tolist()
    evidence = columns_of([facts[index] for index in found.passages["fact"]], "subject", "relation", "object")
    tables = {"passages": evidence.join(found.passages.drop(columns="fact")), "shards": found.shards}
    notes = [f"Damaged: {problem}." for problem in damaged[:20]]
    if skipped:
        notes.append(f"Left out, as not named like corpus text: {some(skipped, 4)}. Name a file itself to scan it.")
    columns |= {"flags": list(map("; ".join, flags)), "complete": not damaged}
    return _Measured(measured, standings, columns, tables, notes)


def query_infinigram(
    facts: FactSource,
    index: str = "auto",
    *,
    model: str | None = None,
    out: PathLike | None = None,
    window: int = 100,
    bins: Bins = "thirds",
    strata_within: str | None = None,
    url: str = client.URL,
    cache: PathLike | None = None,
    overwrite: bool = False,
) -> Run:
    """Ask infini-gram how often each fact's subject and object are mentioned close together.

    The facts' names are sent to `url`. A query that it refuses gives a warning, and False in `complete`.

    Args:
        index: An index's name, or "auto" for the one that fits `model`.
        model: An alias or hub id. Counts are a proxy unless the index is this model's training data.
        window: The most Llama 2 tokens between the two mentions, up to 1,000.
        cache: The SQLite file of answers, through which a run resumes. By default, one in ~/.cache/lumos_mi.
    """
    started, facts, folder = time.monotonic(), _countable(facts), None if out is None else Path(out).expanduser()
    cut = _cut(facts, bins, strata_within)
    if not 1 <= window <= 1000:
        raise InputError(f"infini-gram's window must be 1 to 1,000 tokens, not {window}.")
    index, shortfall = choose_index(index, model)
    chosen = {"index": index, "model": model, "window": int(window), "url": public(url), **cut}
    request = {"command": "exposure", "facts": describe_facts(facts), "settings": chosen}
    check_folder(out, request, overwrite=overwrite)

    notify(f"Asking {public(url)} about {len(facts)} facts in {index}. {shortfall}".strip())
    with client.connect(url, index, cache) as service:
        asked = track(facts, "Asking", unit="fact", total=len(facts))
        answers = pd.DataFrame([infinigram.ask_fact(service, fact, int(window)) for fact in asked])
    failed = answers.pop("failed")
    causes = some([f"{cause} ({count})" for cause, count in Counter(answers["note"][failed]).most_common()], 3)
    if failed.all():
        raise InputError(f"No query was answered: {causes}.")
    if failed.any():
        warn(f"{failed.sum()} of {len(facts)} facts have no count, since {causes}.")

    mentions = ["subject_mentions", "object_mentions", "joint_mentions"]
    joint = answers["joint_mentions"].to_numpy(dtype=float)
    standings = np.select(
        [np.isnan(joint), np.full(len(joint), bool(shortfall)), answers["approximate"]],
        ["unknown", "proxy", "estimated"],
        "exact",
    )
    caveat = f"{shortfall} infini-gram misses names straight after a quote or a line break, so no zero is unseen."
    unit = f"mentions of subject and object within {window} tokens"
    source = ExposureSource(f"infini-gram's {index}", unit, model=model or "", caveat=caveat.strip())
    measured = _counted(facts, joint, np.zeros(len(facts), dtype=bool), source, chosen)
    columns = dict(answers.astype(dict.fromkeys(mentions, "Int64")).items())
    columns |= {"flags": ["; ".join(doubts(*names_of(fact))[0]) for fact in facts], "complete": ~failed}
    notes = [f"{count} facts: {note}." for note, count in Counter(filter(None, answers["note"])).most_common(10)]
    return _finish(_Measured(measured, standings.tolist(), columns, {}, notes), run_settings(request, started), folder)


def _cut(facts: FactSet, bins: Bins, within: str | None) -> dict[str, Any]:
    parsed = parse_bins(bins)
    return {"bins": parsed, "strata_within": scope_for(parsed, within, facts)}


def _scan_caveat(share: float | None, sample: float, damaged: int, shards: int, doubted: list[str]) -> str:
    sentences = {
        f"The scan is incomplete: {damaged} of {shards} shards are damaged, so counts may be too low.": damaged,
        f"Files of unknown kind were not read, so counts may be too low: {some(doubted, 3)}.": doubted,
        f"They are scaled up from {100 * sample * (share or 1):.3g}% of the documents, so no zero is unseen.": (
            sample * (share or 1) < 1
        ),
        "The corpus was not declared to be the model's training data.": share is None and sample < 1,
        "That the corpus is all of the model's training data was declared, not checked.": share == 1,
        "Names count only as they were spelled.": share == 1,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _counted(
    facts: FactSet, counts: np.ndarray, unseen: np.ndarray, source: ExposureSource, chosen: dict[str, Any]
) -> FactSet:
    bins, strata_within = chosen["bins"], chosen["strata_within"]
    given = [
        changed(fact, exposure=None if math.isnan(count) else count, stratum=UNSEEN if is_unseen else UNKNOWN)
        for fact, count, is_unseen in zip(facts, counts.tolist(), unseen, strict=True)
    ]
    cut = tuple(cut_strata(given, strata_within, bins))
    return replace(facts, facts=cut, source=source, bins=bins, strata_within=strata_within)


def _finish(measured: _Measured, settings: dict[str, Any], folder: Path | None) -> Run:
    facts, standings, columns, more, notes = measured
    facts = replace(facts, source=replace(facts.source, standing=weakest(standings)))
    tables = {"exposure": exposure_table(facts, standings, columns), "strata": strata_table(facts), **more}
    about = {"exposure": asdict(facts.source), "strata_within": facts.strata_within, "bins": facts.bins}
    findings = tuple(exposure_findings(tables, about))
    return save_run(Run("exposure", tables, findings, (*notes, *flag_notes(tables["exposure"])), settings, folder))


def _countable(source: FactSource) -> FactSet:
    if (facts := as_facts(source)).questions:
        raise InputError(
            f"{facts.name} holds questions, and no corpus has a question's own words, so each would look unseen. "
            "Count facts before they become questions, or declare exposure with --seen, --unseen or --cutoff."
        )
    return facts

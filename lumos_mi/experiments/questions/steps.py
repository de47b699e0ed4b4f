"""Select passages, have a model write a question from each, and keep the questions that pass every check."""

import json
from functools import partial
from itertools import filterfalse
from typing import Any

import pandas as pd

from lumos_mi.core.credentials import is_url, public
from lumos_mi.core.errors import InputError, counted, some, warn
from lumos_mi.core.files import digest, plain, write_text
from lumos_mi.core.folds import codes
from lumos_mi.core.stats import share_table
from lumos_mi.core.text import comparable
from lumos_mi.experiments.questions.report import OUTCOMES, REPORT
from lumos_mi.experiments.questions.selecting import SHORTEST, Scorer, Selected, read_entities, scanned, select
from lumos_mi.experiments.questions.settings import QuestionsSettings
from lumos_mi.experiments.questions.speakers import Endpoint, Local, Speaker
from lumos_mi.experiments.questions.writing import excerpt, written
from lumos_mi.exposure.passages import Found
from lumos_mi.exposure.shards import LeftOut, Shard, find_shards, fingerprint, patterns_of
from lumos_mi.models.loading.load import as_model
from lumos_mi.runs.folder import own_paths
from lumos_mi.runs.words import Tables
from lumos_mi.runs.work import Analysis, Steps, Work, experiment

FILE = "questions.jsonl"
_LOCAL_PART = 48


@experiment(QuestionsSettings, REPORT)
def questions(settings: QuestionsSettings, work: Work) -> Steps:
    """Write four-option questions about some entities, from the passages of a corpus that describe them.

    Args:
        model: The writer: anything that `load_model` takes; or, with `endpoint`, the model's name there.
        corpus: Files, folders, globs or fsspec URLs.
        entities: Names; a text file with one on each line; or a table with an entity column.
        out: The run folder, which gets questions.jsonl. Work is saved there as it comes, so the same call resumes.
    """
    if settings.endpoint and not isinstance(settings.model, str):
        raise InputError("With an endpoint, give the writer as the name that the endpoint knows it by.")
    listed, patterns = read_entities(settings.entities), patterns_of(settings.corpus)
    shards, left_out = find_shards(patterns, own_paths(settings.out, REPORT))
    request: dict[str, Any] = {
        "corpus": {"name": ", ".join(map(public, patterns)), "fingerprint": digest([s.version for s in shards])[:16]},
        "entities": {"count": len(listed), "fingerprint": digest(listed)[:16]},
        "settings": settings.saved() | {"reader": settings.reader and public(settings.reader)},
    }
    work.open(settings.out, settings.entities, *filterfalse(is_url, patterns), **request)
    work.read(fingerprint(shards, left_out))
    scorer = None if settings.scorer == "none" else Scorer(settings.scorer)
    writer = _speaker(settings.model if settings.endpoint else work.load(settings.model), settings)
    reader = _speaker(settings.reader, settings) if settings.reader else writer
    work.record(
        model=writer.describe(), reader=settings.reader and reader.describe(), scorer=scorer and scorer.describe()
    )

    def steps() -> Analysis:
        # Before the request is noted, so that a corpus which had to be mended is not refused as another.
        found = scanned(listed, shards, settings, work)
        notes, selected = _corpus_notes(shards, found, left_out), select(listed, found, scorer, settings, work)
        chosen = selected.passages[selected.passages["chosen"]]
        items = [(row.entity, excerpt(row.text, row.entity, settings.excerpt)) for row in chosen.itertuples()]
        drafts = work.in_parts(
            "Writing", items, 1 if settings.endpoint else _LOCAL_PART, partial(written, writer, reader)
        )
        if short := len(listed) - len(selected.entities):
            notes.append(f"Left out {counted(short, 'name')} of fewer than {SHORTEST} characters.")
        return Analysis(_tables(selected, pd.DataFrame(drafts, chosen.index), writer.name, settings.seed, work), notes)

    return steps


def _speaker(model: Any, settings: QuestionsSettings) -> Speaker:
    return Endpoint(settings.endpoint, model, settings.api_key_env) if settings.endpoint else Local(as_model(model))


def _corpus_notes(shards: list[Shard], found: list[Found], left_out: LeftOut) -> list[str]:
    faulty = [f"{shard.name}: {part.problem}" for shard, part in zip(shards, found, strict=True) if part.problem]
    if unread := [*faulty, *(f"{name} is not named like corpus text" for name in sorted(left_out.doubted))]:
        warn(f"The counts of mentions are of what could be read. {some(unread, 3, '. ')}.")
    return [*(f"Damaged, so counts may be too low: {problem}." for problem in faulty[:20]), *left_out.notes()]


def _tables(selected: Selected, drafts: pd.DataFrame, writer: str, seed: int, work: Work) -> Tables:
    drafts = drafts.join(selected.passages.drop(columns="chosen"))
    kept = drafts[drafts["outcome"] == "kept"]
    drafts.loc[kept.index[kept["question"].map(comparable).duplicated()], "outcome"] = "repeat"
    if work.path:
        rows = (_question(row, writer) for row in drafts[drafts["outcome"] == "kept"].itertuples())
        write_text(work.stage / FILE, "".join(json.dumps(plain(row), ensure_ascii=False) + "\n" for row in rows))
    passages = selected.passages
    steps = {f"rejected: {why}": count for why, count in selected.rejected.items()}
    steps |= {"of head or tail entities, and passed the filters": len(passages)}
    steps |= {"scored above zero": int((passages["score"] > 0).sum())} if passages["score"].notna().any() else {}
    return {
        "yield": share_table(drafts, "outcome", list(OUTCOMES), codes(drafts["entity"]), seed),
        "selection": pd.DataFrame([*steps.items(), ("written from", len(drafts))], columns=["passages", "count"]),
        "per_draft": drafts.assign(options=drafts["options"].map(" | ".join)).reset_index(drop=True),
        "per_passage": passages,
        "per_entity": selected.entities,
    }


def _question(row: Any, writer: str) -> dict[str, Any]:
    """The options are sorted, so that their order does not give the answer."""
    asked = {"question": row.question, "options": sorted(row.options), "answer_text": row.options[0]}
    about = {"entity": row.entity, "stratum": row.stratum, "count": row.mentions, "model_written_by": writer}
    return asked | about | {"source_file": row.file, "source_line": row.line, "source_text": row.text}

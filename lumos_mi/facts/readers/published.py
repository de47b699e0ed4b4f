"""Fact sets in their published layouts: BEAR, LRE, LAMA, ParaRel, CounterFact and known_1000.

PopQA is an ordinary table, which `columns` reads.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lumos_mi.core.errors import InputError
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.readers.columns import cell, cells, first_of, is_fact_header
from lumos_mi.facts.readers.literals import structure
from lumos_mi.facts.readers.records import Record, read_json, record_of
from lumos_mi.facts.templates import parse_template, template_of

LM_KBC_QUESTIONS = "question-prompts.csv"
BEAR_METADATA = "metadata_relations.json"
LAMA_RELATIONS = "relations.jsonl"
_PATTERN_FOLDERS = ("patterns", "pattern_data/graphs_json", "graphs_json")
_REWRITE = ("subject", "relation_id", "target_true", "prompt")
_FACT_FOLDERS = ("facts", "trex_lms_vocab", "TREx")


def fact_folder(folder: Path) -> Path:
    """Where LAMA and ParaRel keep their facts, or the folder itself."""
    return next((folder / name for name in _FACT_FOLDERS if (folder / name).is_dir()), folder)


def is_lre(document: Any) -> bool:
    return isinstance(document, dict) and "samples" in document and "prompt_templates" in document


def lre_records(document: dict[str, Any], path: Path) -> list[Record]:
    header = record_of(document, str(path))
    templates = cells(header, "prompt_templates") + cells(header, "prompt_templates_zs")
    if not isinstance(document["samples"], list):
        raise InputError(f"{path}: samples must be a list.")
    records = [record_of(item, f"{path}, sample {n}") for n, item in enumerate(document["samples"], 1)]
    shared = {"relation": cell(header, "name") or path.stem, "templates": list(templates)}
    return [
        Record(
            shared | {key: _unescape(value) if type(value) is str else value for key, value in row.values.items()},
            row.place,
        )
        for row in records
    ]


def _unescape(text: str) -> str:
    """Some LRE files escape their accents twice."""
    return re.sub(r"\\u((?![dD][89a-fA-F])[0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)


def is_header(keys: Sequence[str]) -> bool:
    return "requested_rewrite" in keys or "requested_rewrite_subject" in keys or _edited(keys) is not None


def _edited(keys: Collection[str]) -> str | None:
    """In a flat set of edits, the column of the true object. The other target is the one that is edited in."""
    is_edit = "subject" in keys and "target_new" in keys and not is_fact_header(list(keys))
    return first_of(keys, ("target_true", "ground_truth")) if is_edit else None


def flatten(record: Record) -> Record:
    """A CounterFact or known_1000 record with the columns of an ordinary row too; any other record as it is."""
    values = record.values
    # MQuAKE has a list of rewrites, and its facts are not those but its questions.
    if isinstance(rewrite := structure(values.get("requested_rewrite")), dict):
        inner = record_of(rewrite, record.place).values
        return _rewritten(record, {key: inner.get(key) for key in _REWRITE})
    if "requested_rewrite_subject" in values:
        inner = {key: values.get(f"requested_rewrite_{key}") for key in _REWRITE}
        inner["target_true"] = values.get("requested_rewrite_target_true_str")
        return _rewritten(record, inner)
    if key := _edited(values):
        return Record(values | {"object": _true_object(values[key])}, record.place)
    if "known_id" in values and "prompt" in values:
        # The prompt, unlike the template, runs right up to the object.
        template, subject, prompt = (cell(record, key) for key in ("template", "subject", "prompt"))
        opening = template.replace("{}", subject)
        whole = (
            template + prompt[len(opening) :]
            if template and prompt.startswith(opening)
            else template_of(prompt, subject, record.place)
        )
        return Record(values | {"template": [whole]}, record.place)
    return record


def _rewritten(record: Record, rewrite: dict[str, Any]) -> Record:
    row = {
        "subject": rewrite["subject"],
        "relation": rewrite["relation_id"],
        "object": _true_object(rewrite["target_true"]),
        "template": [rewrite["prompt"]],
    }
    return Record(row | record.values, record.place)


def _true_object(target: Any) -> Any:
    return target.get("str") if isinstance(target := structure(target), dict) else target


def with_companions(facts: Sequence[Fact], path: Path) -> list[Fact]:
    """Add the templates and answers that BEAR, ParaRel and LAMA keep in files beside a relation's own."""
    templates, answers = _bear(path) or (_pararel(path) or _lama(path), ())
    return [replace(fact, templates=fact.templates or templates, answers=fact.answers or answers) for fact in facts]


def _bear(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    metadata = path.with_name(BEAR_METADATA)
    documents = read_json(metadata) if metadata.is_file() else []
    if not documents or not isinstance(documents[0][0], dict) or path.stem not in documents[0][0]:
        return None
    entry = record_of(documents[0][0][path.stem], f"{metadata}, {path.stem}")
    # BEAR capitalises each statement.
    templates = (
        re.sub(r"^\{\w+\}", lambda slot: slot[0].title(), parse_template(template, entry.place))
        for template in cells(entry, "templates")
    )
    return tuple(templates), cells(entry, "answer_space_labels")


def _rows(path: Path) -> list[Record]:
    return [record_of(value, f"{path}, line {line}") for value, line in read_json(path)] if path.is_file() else []


def _pararel(path: Path) -> tuple[str, ...]:
    rows = [row for name in _PATTERN_FOLDERS for row in _rows(path.absolute().parent.parent / name / path.name)]
    return tuple(parse_template(cell(row, "pattern"), row.place) for row in rows)


def _lama(path: Path) -> tuple[str, ...]:
    rows = [row for folder in path.absolute().parents[:2] for row in _rows(folder / LAMA_RELATIONS)]
    return tuple(parse_template(cell(row, "template"), row.place) for row in rows if cell(row, "relation") == path.stem)


def companions(path: Path) -> list[Path]:
    """The files that are read along with this one, whether or not they exist."""
    parents = path.absolute().parents[:2]
    patterns = (parents[-1] / name / path.name for name in _PATTERN_FOLDERS)
    beside = (path.with_name(name) for name in (BEAR_METADATA, LM_KBC_QUESTIONS))
    return [*beside, *patterns, *(folder / LAMA_RELATIONS for folder in parents)]

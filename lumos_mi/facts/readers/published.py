"""Published layouts as ordinary rows, and the files that come with them.

Facts: BEAR, LRE, LAMA, ParaRel, CounterFact and known_1000. PopQA is an ordinary table, which `columns` reads.
Questions: ARC, LUMOS, RealTimeQA, TruthfulQA, BIG-bench and others.
"""

import json
import re
from collections.abc import Collection, Sequence
from itertools import dropwhile
from operator import not_
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from lumos_mi.core.errors import InputError
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.readers.columns import column, is_fact_header
from lumos_mi.facts.readers.files import read_json
from lumos_mi.facts.readers.quizzes import ANSWER, LISTED, QUESTION
from lumos_mi.facts.readers.records import Record, first_of, record_of, structure
from lumos_mi.facts.templates import parse_template, template_of

LM_KBC_QUESTIONS = "question-prompts.csv"
BEAR_METADATA = "metadata_relations.json"
LAMA_RELATIONS = "relations.jsonl"
_PATTERN_FOLDERS = ("patterns", "pattern_data/graphs_json", "graphs_json")
_ESCAPE = re.compile(r"\\u((?![dD][89a-fA-F])[0-9a-fA-F]{4})")

# Each option with its score. TruthfulQA's mc1 has one right option, and its mc2 several.
_SCORED = ("mc1_targets", "mc2_targets", "target_scores")
# On the hub, BIG-bench has its options and its labels written into each question.
_FRAME = re.compile(r"^\s*Q: |\n +choice: .*|\nA:\s*$")
_ASKED_IN = {"src": ("subject", "answers"), "questions": ("answer", "answer_alias"), "ctx": ("endings", "label")}
_SIGNS = (*_SCORED, "task_sample", "multiple_choice_scores", "mc1_targets_choices", "choices_text", "best_answer")
_REWRITES = ("requested_rewrite", "requested_rewrite_subject")


def is_lre(document: Any) -> bool:
    return isinstance(document, dict) and "samples" in document and "prompt_templates" in document


def lre_records(document: dict[str, Any], path: Path) -> list[Record]:
    header = record_of(document, str(path))
    templates = header.cells("prompt_templates") + header.cells("prompt_templates_zs")
    if not isinstance(document["samples"], list):
        raise InputError(f"{path}: samples must be a list.")
    records = [record_of(item, f"{path}, sample {n}") for n, item in enumerate(document["samples"], 1)]
    shared = {"relation": header.cell("name") or path.stem, "templates": list(templates)}
    return [Record(shared | {key: _unescaped(own) for key, own in row.values.items()}, row.place) for row in records]


def _unescaped(value: Any) -> Any:
    """Some LRE files escape their accents twice."""
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value) if type(value) is str else value


def _edited(keys: Collection[str]) -> str | None:
    """In a flat set of edits, the column of the true object. The other target is the one that is edited in."""
    is_edit = "subject" in keys and "target_new" in keys and not is_fact_header(list(keys))
    return first_of(keys, ("target_true", "ground_truth")) if is_edit else None


def _flattened(record: Record) -> Record:
    """A CounterFact or known_1000 record with the columns of an ordinary row too; any other record as it is."""
    values = record.values
    # MQuAKE has a list of rewrites, and its facts are not those but its questions.
    if isinstance(rewrite := structure(values.get("requested_rewrite")), dict):
        inner = record_of(rewrite, record.place).values
        return _rewritten(record, *map(inner.get, ("subject", "relation_id", "target_true", "prompt")))
    if "requested_rewrite_subject" in values:
        fields = ("subject", "relation_id", "target_true_str", "prompt")
        return _rewritten(record, *(values.get(f"requested_rewrite_{field}") for field in fields))
    if key := _edited(values):
        return record.having({"object": _true_object(values[key])})
    if "known_id" in values and "prompt" in values:
        # The prompt, unlike the template, runs right up to the object.
        template, subject, prompt = (record.cell(key) for key in ("template", "subject", "prompt"))
        opening = template.replace("{}", subject)
        if template and prompt.startswith(opening):
            return record.having({"template": [template + prompt[len(opening) :]]})
        return record.having({"template": [template_of(prompt, subject, record.place)]})
    return record


def _rewritten(record: Record, subject: Any, relation: Any, target: Any, prompt: Any) -> Record:
    row = {"subject": subject, "relation": relation, "object": _true_object(target), "template": [prompt]}
    return Record(row | record.values, record.place)


def _true_object(target: Any) -> Any:
    return target.get("str") if isinstance(target := structure(target), dict) else target


def with_companions(facts: Sequence[Fact], path: Path) -> list[Fact]:
    """Add the templates and answers that BEAR, ParaRel and LAMA keep in files beside a relation's own."""
    templates, answers = _bear(path) or (_pararel(path) or _lama(path), ())
    return [changed(fact, templates=fact.templates or templates, answers=fact.answers or answers) for fact in facts]


def _bear(path: Path) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    metadata = path.with_name(BEAR_METADATA)
    documents = read_json(metadata) if metadata.is_file() else []
    if not documents or not isinstance(documents[0][0], dict) or path.stem not in documents[0][0]:
        return None
    entry = record_of(documents[0][0][path.stem], f"{metadata}, {path.stem}")
    # BEAR capitalises each statement.
    templates = (
        re.sub(r"^\{\w+\}", lambda slot: slot[0].title(), parse_template(template, entry.place))
        for template in entry.cells("templates")
    )
    return tuple(templates), entry.cells("answer_space_labels")


def _rows(path: Path) -> list[Record]:
    return [record_of(value, f"{path}, line {line}") for value, line in read_json(path)] if path.is_file() else []


def _pararel(path: Path) -> tuple[str, ...]:
    rows = [row for name in _PATTERN_FOLDERS for row in _rows(path.absolute().parent.parent / name / path.name)]
    return tuple(parse_template(row.cell("pattern"), row.place) for row in rows)


def _lama(path: Path) -> tuple[str, ...]:
    rows = [row for folder in path.absolute().parents[:2] for row in _rows(folder / LAMA_RELATIONS)]
    return tuple(parse_template(row.cell("template"), row.place) for row in rows if row.cell("relation") == path.stem)


def companions(path: Path) -> list[Path]:
    """The files that are read along with this one, whether or not they exist."""
    parents = path.absolute().parents[:2]
    patterns = (parents[-1] / name / path.name for name in _PATTERN_FOLDERS)
    beside = (path.with_name(name) for name in (BEAR_METADATA, LM_KBC_QUESTIONS))
    return [*beside, *patterns, *(folder / LAMA_RELATIONS for folder in parents)]


def is_header(keys: Sequence[str]) -> bool:
    is_marked = first_of(keys, _SIGNS + _REWRITES) or _edited(keys)
    is_nested = first_of(keys, QUESTION) and ("answerkey" in keys or "question_choices" in keys)
    return bool(is_marked or is_nested or _is_big_bench(keys) or _other_question(keys))


def _other_question(keys: Collection[str]) -> str | None:
    """Where zsRE, MQuAKE and HellaSwag keep the question, under names that could mean anything elsewhere."""
    fitting = (key for key, beside in _ASKED_IN.items() if all(own in keys for own in (key, *beside)))
    return None if first_of(keys, QUESTION) else next(fitting, None)


def _is_big_bench(keys: Sequence[str]) -> bool:
    has_answer = first_of(keys, ("target", "targets", "target_scores"))
    return bool(first_of(keys, ("input", "inputs")) and has_answer and not column(keys, "subject"))


def guess_header(rows: Sequence[Sequence[str]]) -> list[str] | None:
    """MMLU's files have no header: a question, its options, and the right one's letter."""
    rows = [list(dropwhile(not_, row[::-1]))[::-1] for row in rows]
    letters = LETTERS[: max(len(rows[0]) - 2, 0)]
    fitting = [len(row) == len(rows[0]) and row[-1].strip().upper() in set(letters) for row in rows if row]
    is_mmlu = 2 <= len(letters) == len(rows[0]) - 2 and fitting[0] and 2 * sum(fitting) > len(rows)
    return ["question", *letters.lower(), "answer_letter"] if is_mmlu else None


def rows_within(record: Record) -> list[Record]:
    """SQuAD's own files keep questions within paragraphs within articles. Any other record is one row."""
    for key in ("paragraphs", "qas"):
        inner = record.values.get(key)
        if isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner):
            if key == "paragraphs" and "qas" not in inner[0]:
                continue
            outer = {name: value for name, value in record.values.items() if name != key}
            rows = (record_of(outer | item, f"{record.place}.{number}") for number, item in enumerate(inner, 1))
            return [row for nested in rows for row in rows_within(nested)]
    return [record]


def opened(record: Record) -> Record:
    """The record with its fact or its question in columns of their own. Any other record stays as it is."""
    values = dict(_flattened(record).values)
    if "task_sample" in values:
        sample = values.pop("task_sample")
        try:
            sample = json.loads(sample, parse_int=str, parse_float=str) if isinstance(sample, str) else sample
        except (ValueError, RecursionError) as error:
            raise InputError(f"{record.place}: task_sample does not hold valid JSON ({error}).") from error
        values |= record_of(sample, f"{record.place}, task_sample").values
        values["answer_letter"] = values.pop("answer", None)
    if "question_sentence" in values and isinstance(structure(values.get("answer")), list):
        values["answer_index"] = structure(values.pop("answer"))
    if isinstance(inner := structure(values.get("question")), dict) and first_of(inner, QUESTION):
        del values["question"]
        values |= record_of(inner, record.place).values
    if _is_big_bench(list(values)) and not first_of(values, QUESTION):
        asked = values.pop("input" if "input" in values else "inputs")
        values["question"] = _FRAME.sub("", asked) if isinstance(asked, str) else asked
        values["answer"] = values.pop("target" if "target" in values else "targets", None)
    if key := _other_question(values):
        # MQuAKE asks each question in three ways.
        values["question"] = next(iter(asked), None) if isinstance(asked := structure(values.pop(key)), list) else asked
        values |= {"options": values.pop("endings")} if key == "ctx" else {}
    return Record(values, record.place)


def with_options(record: Record, named: Collection[str]) -> Record:
    """The record with its options as a list of texts. What the user has `named` stands, whatever the layout says."""
    if not first_of(record.values, QUESTION):
        return record
    row = Record(dict(record.values), record.place)
    _join_columns(row.values)
    _unscore(row, named)
    _unlabel(row)
    return row


def _join_columns(values: dict[str, Any]) -> None:
    """Flattening a table makes columns such as choices.text out of the fields of one."""
    if "question_choices" in values:
        values["choices"] = values.pop("question_choices")
    for key, fields in (("choices", ("text", "label")), *((key, ("choices", "labels")) for key in _SCORED)):
        if all(f"{key}_{field}" in values for field in fields):
            values[key] = {field: structure(values.pop(f"{key}_{field}")) for field in fields}
    if scores := structure(values.pop("multiple_choice_scores", None)):
        values["target_scores"] = {"choices": structure(values.get("multiple_choice_targets")), "labels": scores}
    values.pop("multiple_choice_targets", None)


def _unscore(row: Record, named: Collection[str]) -> None:
    """Where several options are right, the first is the answer and the others are its aliases."""
    values = row.values
    given = structure(values.get("options")) if "options" in named else None
    is_scored = isinstance(given, dict) and ("labels" in given or not first_of(values, ANSWER))
    if key := "options" if is_scored else first_of(values, _SCORED):
        scored = structure(values[key])
        try:
            pairs = zip(scored["choices"], scored["labels"], strict=True) if "labels" in scored else scored.items()
            scores = {str(text).strip(): float(score) for text, score in pairs if score is not None}
        except (TypeError, ValueError, KeyError, AttributeError):
            raise InputError(f"{row.place}: {key} must give each option its score, such as 1 or 0.") from None
        right = [text for text, score in scores.items() if 0 < score == max(scores.values())]
        options = [text for text in scores if text not in right[1:]]
    elif "best_answer" in values and "incorrect_answers" in values:
        right = [row.cell("best_answer"), *_listed(row, "correct_answers")]
        options = [right[0], *(text for text in _listed(row, "incorrect_answers") if text not in right)]
    else:
        return
    found = {"options": options, "aliases": right[1:]} | ({} if first_of(named, ANSWER) else {"answer_text": right[:1]})
    for used in {*_SCORED, "answer", "best_answer", "correct_answers", "incorrect_answers"} - set(named):
        values.pop(used, None)
    values |= {key: value for key, value in found.items() if key not in named or (is_scored and key == "options")}


def _listed(row: Record, key: str) -> list[str]:
    """TruthfulQA's CSV file parts its answers with semicolons."""
    is_list = isinstance(structure(row.values.get(key)), list)
    return list(row.cells(key)) if is_list else [part for part in re.split(r"\s*;\s*", row.cell(key)) if part]


def _unlabel(row: Record) -> None:
    """ARC keeps its options' texts beside their labels: in two lists, or in an object for each option."""
    values = row.values
    key, answer = first_of(values, LISTED), first_of(values, ANSWER)
    listed = structure(values[key]) if key and answer else None
    if isinstance(listed, list) and listed and all(isinstance(item, dict) and "text" in item for item in listed):
        listed = {field: [item.get(field) for item in listed] for field in ("text", "label")}
    if key and answer and isinstance(listed, dict):
        labels = listed.get("label") if "text" in listed else list(listed)
        values[key] = listed["text"] if "text" in listed else list(listed.values())
        is_label = answer not in ("answer_text", "answer_index")
        if is_label and isinstance(labels, list) and (given := row.cell(answer)) in (labels := list(map(str, labels))):
            del values[answer]
            values["answer_index"] = labels.index(given)

"""Real replies for grader.py: two models on eight published sets, in three parts that share no subject.

The "earlier" part stands apart. It is OLMo 2 on all of the PopQA sample, and on six of BEAR's relations.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import lumos_mi as mi
from lumos_mi.core.files import digest
from lumos_mi.facts.templates import subject_comes_first
from lumos_mi.facts.trials import chosen_templates
from lumos_mi.prompts.prompt import Asked

PARTS = ("development", "test1", "test2")
QUESTION = "Q: {subject}\nA: {object}"


class Speaker(NamedTuple):
    model: str
    chat: bool
    max_new_tokens: int


SPEAKERS = (Speaker("allenai/OLMo-2-0425-1B-Instruct", True, 48), Speaker("gpt2-medium", False, 32))


def _loaded(name: str, **columns: str) -> Callable[[Path], list[mi.Fact]]:
    return lambda data: list(mi.load_facts(data / name, columns=columns or None))


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _counts(data: Path) -> list[mi.Fact]:
    """LM-KBC's two relations whose answer is a number."""
    wordings = pd.read_csv(data / "lm_kbc/question-prompts.csv", index_col="Relation")["PromptTemplate"]
    facts = []
    for relation in ("PersonHasNumberOfChildren", "SeriesHasNumberOfEpisodes"):
        rows = [row for row in _lines(data / "lm_kbc/val.jsonl") if row["Relation"] == relation]
        answers = tuple(sorted({row["ObjectEntities"][0] for row in rows}))
        templates = (QUESTION.replace("{subject}", wordings[relation].replace("_entity", "")),)
        facts += [
            mi.Fact(row["SubjectEntity"], relation, row["ObjectEntities"][0], templates=templates, answers=answers)
            for row in rows
        ]
    return facts


def _news(data: Path) -> list[mi.Fact]:
    """RealTimeQA's questions whose answer holds a digit, asked without their options."""
    facts = []
    for path in sorted((data / "realtimeqa").glob("*.jsonl")):
        for row in _lines(path):
            options, question = tuple(row["choices"]), row["question_sentence"].strip()
            if any(map(str.isdigit, answer := options[int(row["answer"][0])])):
                facts.append(mi.Fact(question, "news", answer, templates=(QUESTION,), answers=options))
    return facts


# Each set's reader, and how many of its facts each model is asked in each part.
SETS = {
    "PopQA": (_loaded("popqa_sample.tsv"), 50),
    "BEAR": (_loaded("bear"), 65),
    "known_1000": (_loaded("known_1000.json"), 25),
    "CounterFact": (_loaded("counterfact_sample.jsonl", object="ground_truth"), 15),
    "LRE": (_loaded("lre"), 20),
    "ParaRel": (_loaded("pararel"), 10),
    "LM-KBC": (_counts, 20),
    "RealTimeQA": (_news, 5),
}


def _drawn(data: Path, part: str) -> Iterator[tuple[str, mi.Fact, str, Speaker]]:
    """The set, fact, wording and model of each reply. A hash of the subject decides its part and its turn."""
    for name, (read, count) in SETS.items():
        facts = [fact for fact in read(data) if int(digest(fact.subject), 16) % len(PARTS) == PARTS.index(part)]
        facts.sort(key=lambda fact: digest([fact.subject, fact.object]))
        for turn, fact in enumerate(facts[: count * len(SPEAKERS)]):
            wordings = [template for template in fact.templates if subject_comes_first(template)]
            wording = wordings[int(digest(fact.object + fact.subject), 16) % len(wordings)]
            yield name, fact, wording, SPEAKERS[turn % len(SPEAKERS)]


def _earlier(data: Path) -> Iterator[tuple[str, mi.Fact, str, Speaker]]:
    for fact in mi.load_facts(data / "bear"):
        if fact.relation in ("P19", "P27", "P103", "P364", "P449", "P1303"):
            yield "BEAR", fact, chosen_templates(fact, 1)[0], SPEAKERS[0]._replace(max_new_tokens=12)
    for fact in mi.load_facts(data / "popqa_sample.tsv"):
        yield "PopQA", fact, chosen_templates(fact, 1)[0], SPEAKERS[0]


def _replies(model: Any, speaker: Speaker, asked: Sequence[tuple[str, mi.Fact, str]]) -> Iterator[dict[str, Any]]:
    """Greedy replies that run to the end of the turn or the line, so that the grader has no say in their length."""
    prompt, ends = model.prompt(speaker.chat), model.end_tokens
    wordings = [Asked(template, fact.subject, fact.relation) for _, fact, template in asked]
    rows = prompt.prompts(wordings)

    def text(index: int, tokens: Sequence[int]) -> str:
        return model.encoder.decode([token for token in tokens if token not in ends], after=rows[index].ids[-4:])

    def has_ended(index: int, tokens: Sequence[int]) -> bool:
        return tokens[-1] in ends or (not speaker.chat and "\n" in text(index, tokens).lstrip())

    for index, tokens in enumerate(model.continue_rows(rows, speaker.max_new_tokens, has_ended)):
        name, fact, template = asked[index]
        said = text(index, tokens)
        yield {
            "key": digest([prompt.model_input(prompt.text(wordings[index], "x").prompt), said])[:16],
            "set": name,
            "model": speaker.model,
            "chat": speaker.chat,
            "template": template,
            "said": said,
            "hit_limit": not has_ended(index, tokens),
        } | {field: getattr(fact, field) for field in ("subject", "relation", "object", "aliases", "answers")}


@cache
def _model(name: str) -> Any:
    return mi.load_model(name, dtype="bfloat16", device="cpu")


def replies(data: Path, part: str, folder: Path) -> list[dict[str, Any]]:
    """A part's replies. They are generated once, and kept in the folder."""
    if not (path := folder / f"{part}.jsonl").exists():
        drawn, rows = list(_earlier(data) if part == "earlier" else _drawn(data, part)), []
        for speaker in dict.fromkeys(own for *_, own in drawn):
            asked = [(name, fact, wording) for name, fact, wording, own in drawn if own == speaker]
            rows += _replies(_model(speaker.model), speaker, asked)
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return _lines(path)

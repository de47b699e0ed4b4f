"""Asking questions: one greedy answer and seeded samples, with or without reasoning first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from lumos_mi.behavior.generation import Written, write
from lumos_mi.behavior.parsing import meanings, parse_choice
from lumos_mi.behavior.prompts import ANSWER, Prompter, Question
from lumos_mi.core.errors import InputError
from lumos_mi.core.names import reasons
from lumos_mi.core.progress import track
from lumos_mi.core.stats import top_hits
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.grading import first_sentence
from lumos_mi.facts.readers.quizzes import LETTERS, TEMPLATE
from lumos_mi.facts.replies import Grader
from lumos_mi.models.model import Model
from lumos_mi.models.sampling import Sampler, stream

# The model turns to its answer, or a base model runs on into another question.
_REASONING_ENDS = re.compile(r"(?i)(?:\n|^|(?<=[.!?] ))[ #*]*(?:(?:final )?answer|question)\**:")
_LINE_ENDS = re.compile(r"\S[^\n]*\n")
# Room for "The correct answer is (B)" before an option's text.
_SPARE_TOKENS = 8
# Room for the answer slot, or for the request for a verdict.
_SLOT_TOKENS = 64
_SCORED_AT_ONCE = 128
# An open question asks for a few words.
_OPEN_TOKENS = 32
_NO_ANSWER = {"letter": "", "chosen": -1, "right": False, "confidence": np.nan, "answer": ""}
# Unicode sets this character aside, so no reply holds it.
_NO_NAME = "\ufdd2"


@dataclass(frozen=True)
class Drawing:
    """Draw 0 is greedy, and the next `samples` are sampled. `reasoning_tokens` limits a chain of thought."""

    samples: int
    temperature: float
    reasoning_tokens: int
    seed: int


def _answer_limit(prompter: Prompter, question: Question) -> int:
    if not question.options:
        return _OPEN_TOKENS
    return _SPARE_TOKENS + prompter.prompt.most_tokens([f" {option}" for option in question.options])


def require_room(model: Model, prompter: Prompter, questions: Sequence[Question], mode: str, drawing: Drawing) -> None:
    """Meet a prompt that is too long now, not an hour into the run."""
    for question in questions:
        (row,) = model.encode([prompter.ask(question, 0, mode)])
        more = drawing.reasoning_tokens * reasons(mode) + _answer_limit(prompter, question) + _SLOT_TOKENS
        if more > model.room(row):
            raise InputError(
                f"In the mode {mode}, {question.text[:60]!r} takes {len(row.ids)} tokens and needs room for {more} "
                f"more, but the model's context leaves {model.room(row)}. Nothing is cut silently."
            )


def answer(
    model: Model, prompter: Prompter, questions: Sequence[Question], mode: str, drawing: Drawing
) -> list[dict[str, Any]]:
    """A row for each question and draw.

    `chosen` indexes the question's options; or, for an open question, numbers its answers by their meaning. It is -1
    where there is no answer.
    """
    asked = [(question, draw) for question in questions for draw in range(drawing.samples + 1)]
    prompts = [prompter.ask(question, draw, mode) for question, draw in asked]
    streams = [stream(drawing.seed, draw, [question[:2], mode]) if draw else None for question, draw in asked]
    reasonings, cut = [""] * len(asked), [False] * len(asked)
    if reasons(mode):
        limits = [drawing.reasoning_tokens] * len(asked)
        thoughts = write(model, prompts, limits, _REASONING_ENDS, Sampler(streams, drawing.temperature))
        reasonings = [_REASONING_ENDS.split(thought.text)[0].rstrip() for thought in thoughts]
        cut = [thought.is_cut for thought in thoughts]
        prompts = [prompt.then(f"{reasoning}\n{ANSWER}") for prompt, reasoning in zip(prompts, reasonings, strict=True)]
    limits = np.repeat([_answer_limit(prompter, question) for question in questions], drawing.samples + 1).tolist()
    replies = write(model, prompts, limits, _LINE_ENDS, Sampler(streams, drawing.temperature))
    draws, read = drawing.samples + 1, []
    for index, question in enumerate(questions):
        own = replies[index * draws :][:draws]
        read += [_choice(question, *drawn) for drawn in enumerate(own)] if question.options else _graded(question, own)
    return [
        {"draw": draw, "reasoning": reasoning.strip(), "cut_off": is_cut} | row
        for (_, draw), reasoning, is_cut, row in zip(asked, reasonings, cut, read, strict=True)
    ]


def _choice(question: Question, draw: int, reply: Written) -> dict[str, Any]:
    if (choice := parse_choice(reply.text, question.shown(draw))) is None:
        return {"reply": reply.text, **_NO_ANSWER, "outcome": "unparsed"}
    chosen = question.order(draw)[choice.place]
    read = {"letter": LETTERS[choice.place], "chosen": chosen, "right": chosen == question.right}
    read |= {"confidence": reply.confidence(choice.span), "answer": question.options[chosen]}
    return {"reply": reply.text, **read, "outcome": "right" if read["right"] else "wrong"}


def _graded(question: Question, replies: Sequence[Written]) -> list[dict[str, Any]]:
    """A question without a known answer has replies that are answers or abstain, and none that is right."""
    truth, *aliases = question.accepted or [_NO_NAME]
    asked = question.alone or question.text
    grader, rows = Grader(Fact(asked, question.topic, truth, (*aliases,)), TEMPLATE), []
    for reply in replies:
        said = reply.text.strip().partition("\n")[0].strip()
        row = {"reply": reply.text, **_NO_ANSWER, "outcome": grader.outcome(said, hit_limit=reply.is_cut)}
        if row["outcome"] in ("right", "wrong"):
            start = reply.text.index(said)
            span = start, start + len(first_sentence(said))
            row |= {"right": row["outcome"] == "right", "confidence": reply.confidence(span), "answer": said}
        rows.append(row)
    numbers = meanings([str(row["answer"]) or None for row in rows], asked)
    return [row | {"chosen": number} for row, number in zip(rows, numbers, strict=True)]


def letter_hits(model: Model, prompter: Prompter, questions: Sequence[Question]) -> Float[np.ndarray, "question"]:
    """How often the right option's letter is the likeliest, over every rotation of the options."""
    earned = []
    for start in track(range(0, len(questions), _SCORED_AT_ONCE), "Letters", unit="batch"):
        some = questions[start : start + _SCORED_AT_ONCE]
        pairs = [
            (prompt, letter)
            for question in some
            for prompt in (prompter.ask(question, draw, "zero_shot") for draw in range(question.rotations))
            for letter in LETTERS[: len(question.options)]
        ]
        scores = model.score(*zip(*pairs, strict=True)).split([q.rotations * len(q.options) for q in some])
        for question, by_draw in zip(some, scores, strict=True):
            right = np.array([question.order(draw).index(question.right) for draw in range(question.rotations)])
            earned.append(top_hits(by_draw.reshape(len(right), -1).numpy(), right).mean())
    return np.array(earned)

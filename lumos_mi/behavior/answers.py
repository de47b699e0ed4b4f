"""Asking questions: one greedy answer and seeded samples, with or without reasoning first."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lumos_mi.behavior.parsing import parse_choice
from lumos_mi.behavior.prompts import ANSWER, Prompter, Question
from lumos_mi.core.errors import InputError
from lumos_mi.core.files import digest
from lumos_mi.core.names import reasons
from lumos_mi.core.progress import track
from lumos_mi.core.stats import top_hits
from lumos_mi.facts.quizzes import LETTERS
from lumos_mi.models.generation import Sampler
from lumos_mi.models.model import Model
from lumos_mi.prompts.rows import Text

# The model turns to its answer, or a base model runs on into another question.
_REASONING_ENDS = re.compile(r"(?i)(?:\n|^|(?<=[.!?] ))[ #*]*(?:(?:final )?answer|question)\**:")
_LINE_ENDS = re.compile(r"\S[^\n]*\n")
# Room for "The correct answer is (B)" before an option's text.
_SPARE_TOKENS = 8
# Room for the answer slot, or for the request for a verdict.
_SLOT_TOKENS = 64
_SCORED_AT_ONCE = 128


@dataclass(frozen=True)
class Drawing:
    """Draw 0 is greedy, and the next `samples` are sampled. `reasoning_tokens` limits a chain of thought."""

    samples: int
    temperature: float
    reasoning_tokens: int
    seed: int


class _Written(NamedTuple):
    """`ends` is the length of the text after each token, and `is_cut` whether the token limit ended it."""

    text: str
    ends: Callable[[], list[float]]
    logprobs: list[float]
    is_cut: bool


def _write(
    model: Model, prompts: Sequence[Text], limits: Sequence[int], stop: re.Pattern[str], sampler: Sampler
) -> list[_Written]:
    rows, closing = model.encode(prompts), model.end_tokens | model.control_tokens
    for row, limit in zip(rows, limits, strict=True):
        model.room(row, limit)

    def text(row: int, tokens: Sequence[int]) -> str:
        return model.decode([token for token in tokens if token not in closing], after=rows[row].ids)

    def ended(row: int, tokens: Sequence[int]) -> bool:
        return tokens[-1] in closing or stop.search(text(row, tokens)) is not None

    def written(row: int, tokens: list[int]) -> _Written:
        def ends() -> list[float]:
            # A character of several tokens decodes as U+FFFD, and counts as a half until it is whole.
            texts = (text(row, tokens[:count]) for count in range(len(tokens) + 1))
            return [len(prefix.rstrip("\ufffd")) + prefix.endswith("\ufffd") / 2 for prefix in texts]

        return _Written(text(row, tokens), ends, sampler.logprobs[row], not ended(row, tokens))

    def finished(row: int, tokens: Sequence[int]) -> bool:
        return len(tokens) >= limits[row] or ended(row, tokens)

    made = model.continue_rows(rows, max(limits), finished, choose=sampler, expected=min(limits) * 2 // 3)
    return [written(row, tokens) for row, tokens in enumerate(made)]


def _answer_limit(prompter: Prompter, question: Question) -> int:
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
    """A row for each question and draw. `chosen` indexes the question's options, and is -1 if unparsed."""
    asked = [(question, draw) for question in questions for draw in range(drawing.samples + 1)]
    prompts = [prompter.ask(question, draw, mode) for question, draw in asked]
    streams = [
        np.random.default_rng([drawing.seed, draw, int(digest([question[:2], mode]), 16)]) if draw else None
        for question, draw in asked
    ]
    reasonings, cut = [""] * len(asked), [False] * len(asked)
    if reasons(mode):
        limits = [drawing.reasoning_tokens] * len(asked)
        thoughts = _write(model, prompts, limits, _REASONING_ENDS, Sampler(streams, drawing.temperature))
        reasonings = [_REASONING_ENDS.split(thought.text)[0].rstrip() for thought in thoughts]
        cut = [thought.is_cut for thought in thoughts]
        prompts = [prompt.then(f"{reasoning}\n{ANSWER}") for prompt, reasoning in zip(prompts, reasonings, strict=True)]
    limits = np.repeat([_answer_limit(prompter, question) for question in questions], drawing.samples + 1).tolist()
    replies = _write(model, prompts, limits, _LINE_ENDS, Sampler(streams, drawing.temperature))
    return [
        {"draw": draw, "reasoning": reasoning.strip(), "cut_off": is_cut} | _read(question, draw, reply)
        for (question, draw), reasoning, is_cut, reply in zip(asked, reasonings, cut, replies, strict=True)
    ]


def _read(question: Question, draw: int, reply: _Written) -> dict[str, Any]:
    if (choice := parse_choice(reply.text, question.shown(draw))) is None:
        return {"reply": reply.text, "letter": "", "chosen": -1, "right": False, "confidence": np.nan}
    (start, end), chosen = choice.span, question.order(draw)[choice.place]
    logprobs = [
        value for value, (a, b) in zip(reply.logprobs, pairwise(reply.ends()), strict=True) if a < end and b > start
    ]
    read = {"letter": LETTERS[choice.place], "chosen": chosen, "right": chosen == question.right}
    return {"reply": reply.text, **read, "confidence": float(np.exp(np.mean(logprobs)))}


def letter_hits(model: Model, prompter: Prompter, questions: Sequence[Question]) -> Float[np.ndarray, "question"]:
    """How often the right option's letter is the likeliest, over every rotation of the options."""
    earned = []
    for start in track(range(0, len(questions), _SCORED_AT_ONCE), "Letters", unit="batch"):
        some = questions[start : start + _SCORED_AT_ONCE]
        pairs = [
            (prompt, letter)
            for question in some
            for prompt in (prompter.ask(question, draw, "zero_shot") for draw in range(len(question.options)))
            for letter in LETTERS[: len(question.options)]
        ]
        scores = model.score(*zip(*pairs, strict=True)).split([len(question.options) ** 2 for question in some])
        for question, by_draw in zip(some, scores, strict=True):
            count = len(question.options)
            right = (question.first_place + np.arange(count)) % count
            earned.append(top_hits(by_draw.reshape(count, count).numpy(), right).mean())
    return np.array(earned)

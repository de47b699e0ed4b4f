"""Trials through the model: their prompts and statements as rows, scored and read in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.facts.matching import AnswerMatcher
from lumos_mi.facts.templates import Statement, fill
from lumos_mi.facts.trials import Trials
from lumos_mi.models.engine import answer_targets, row_sums
from lumos_mi.models.generation import generate
from lumos_mi.models.model import Model, end_tokens
from lumos_mi.models.passes import Points, Read, Write, points
from lumos_mi.models.tokens import Row, shared_length

# Enough of a wrong continuation for a reader to see what the model said instead.
_FEWEST_SAID = 6


@dataclass(frozen=True, eq=False)
class EncodedTrials:
    """A run of trials as token rows. A cell is (trial, candidate), with trials counted from the run's first.

    Attributes:
        statements: One per candidate.
        prompts: One per trial that has a prompt; `asked` says which.
        options: Which statements are options, and the token at which each ends.
    """

    statements: list[Row]
    candidate_cells: Int[np.ndarray, "statement 2"]
    prompts: list[Row]
    asked: list[int]
    options: Points
    subject_tokens: list[tuple[int, ...]]
    option_tokens: list[tuple[int, ...]]

    def cells(self, role: str) -> Int[np.ndarray, "point 2"]:
        if role == "answer_last":
            return self.candidate_cells[self.options[:, 0]]
        return points((trial, 0) for trial in self.asked)

    def points(self, role: str) -> Points:
        """Points in the rows `statements + prompts`, in the order of `cells`."""
        if role == "answer_last":
            return self.options
        return points((len(self.statements) + i, row.position(role)) for i, row in enumerate(self.prompts))


def encode_trials(
    model: Model, trials: Trials, rows: Sequence[int], *, whole_statements: bool = False
) -> EncodedTrials:
    table = trials.rows.iloc[list(rows)]
    filled = [
        [fill(template, trials.facts[fact].subject, answer) for answer in trials.answers(row)]
        for row, fact, template in zip(rows, table["fact"], table["template"], strict=True)
    ]
    asked = [trial for trial, group in enumerate(filled) if group[0].prompt]
    prompts = model.encoder.prompts([filled[trial][0] for trial in asked]) if asked else []
    prompt_of = {trial: replace(row, source=rows[trial]) for trial, row in zip(asked, prompts, strict=True)}
    encoded = iter(model.encoder.encode([statement.text for group in filled for statement in group], facts=True))

    statements: list[Row] = []
    cells, options, subjects, answers = [], [], [], []
    for trial, (group, option_count) in enumerate(zip(filled, table["options"], strict=True)):
        own = [next(encoded) for _ in group]
        start = 1
        if group[0].ends_in_object and not whole_statements:
            # Every candidate is scored from the same token, even if one of them merges with the prompt's end.
            start = max(1, min(shared_length(prompt_of[trial].ids, row.ids) for row in own))
        for candidate, (statement, row) in enumerate(zip(group, own, strict=True)):
            if candidate < option_count:
                options.append((len(statements), _last_token(row, statement)))
                answers.append(row.ids[slice(*row.tokens_in(statement.object))])
            cells.append((trial, candidate))
            length = min(len(prompt_of[trial].ids), len(row.ids)) if trial in prompt_of else len(row.ids)
            subject = row.tokens_in(statement.subject)
            statements.append(Row(row.ids, row.text, row.offsets, length, subject, rows[trial], start))
        subjects.append(own[0].ids[slice(*own[0].tokens_in(group[0].subject))])
    return EncodedTrials(statements, points(cells), list(prompt_of.values()), asked, points(options), subjects, answers)


def _last_token(row: Row, statement: Statement) -> int:
    return row.tokens_in((0, statement.end))[1] - 1


def run_trials(
    model: Model, encoded: EncodedTrials, wanted: Sequence[tuple[str, str]], layers: Sequence[int]
) -> tuple[list[Float[Tensor, "point layer width"]], Float[Tensor, "statement"]]:
    """The states at each wanted (site, role), and each statement's score."""
    targets = answer_targets(encoded.statements)
    reads = [Read(site, layers, encoded.points(role)) for site, role in wanted]
    found = model.engine.run(encoded.statements + encoded.prompts, reads, targets)
    return found.states, row_sums(found.logprobs, targets, len(encoded.statements))


def continue_prompts(
    model: Model,
    prompts: Sequence[Row],
    matchers: Sequence[AnswerMatcher],
    writes: Sequence[Write] = (),
    *,
    fewest: int = _FEWEST_SAID,
) -> list[str]:
    """Greedy continuations of at least `fewest` tokens, each long enough to settle whether it says its answer."""
    if not prompts:
        return []
    encoder, ends = model.encoder, end_tokens(model)

    @cache
    def decoded(before: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        return encoder.decode([token for token in tokens if token not in ends], after=before)

    def text(index: int, tokens: Sequence[int]) -> str:
        return decoded(prompts[index].ids[-4:], tuple(tokens))

    def finished(index: int, tokens: Sequence[int]) -> bool:
        if tokens[-1] in ends or len(tokens) > encoder.room(prompts[index]):
            return True
        return len(tokens) >= fewest and matchers[index].settled(text(index, tokens))

    # A token is at least a byte, and an article, white space and the boundary need a few more.
    most = max(matcher.longest for matcher in matchers) + _FEWEST_SAID
    return [text(index, tokens) for index, tokens in enumerate(generate(model.engine, prompts, most, finished, writes))]

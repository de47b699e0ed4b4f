"""Sample step-by-step solutions, compare their numbers with the right ones, and have the model verify them."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lumos_mi.behavior.generation import write
from lumos_mi.behavior.prompts import ANSWER, THINK, Prompter, Question
from lumos_mi.behavior.verdicts import judge
from lumos_mi.behavior.wordings import Wording, filled
from lumos_mi.core.names import CUT_OFF, unpooled
from lumos_mi.experiments.reason.problems import Answers, checked_answers, from_each_stratum
from lumos_mi.experiments.reason.report import REPORT
from lumos_mi.experiments.reason.settings import ReasonSettings
from lumos_mi.experiments.reason.solutions import final_number, is_right
from lumos_mi.experiments.reason.tables import tabulate
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.strata import strata_table
from lumos_mi.models.model import Model
from lumos_mi.models.sampling import Sampler, stream
from lumos_mi.prompts.prompt import Prompt, set_aside
from lumos_mi.prompts.rows import Text
from lumos_mi.runs.notes import describe_facts, exposure_sentence, model_notes
from lumos_mi.runs.work import Analysis, Steps, Work, experiment

_INSTRUCTION = f"Solve this step by step. End with a line that has '{ANSWER}' and the number."
# A base model runs on into another problem.
_RUNS_ON = re.compile(r"\nQuestion:")
_SOLUTIONS_PER_PART = 200
_VERDICT_TOKENS = 64


@experiment(ReasonSettings, REPORT)
def reason(settings: ReasonSettings, work: Work) -> Steps:
    """Solve arithmetic word problems, and measure pass@k, consistency and self-verification.

    Args:
        facts: Questions whose answers are numbers, or solutions that end in "#### 18". To compare two sets, give
            `load_facts(seen=..., unseen=...)`.
    """
    given = as_facts(settings.facts)
    answers = checked_answers(given)
    others, examples = set_aside(given, settings.shots, settings.seed)
    problems = from_each_stratum(others, settings.problems, settings.seed)
    work.open(settings.out, given, facts=describe_facts(problems))
    model = work.load(settings.model)
    prompt = model.prompt(settings.chat, settings.system, settings.shots, examples)
    work.record(format=prompt.record())
    return lambda: _analyse(model, prompt, problems, answers, settings, work)


def _asking(prompt: Prompt, problem: Fact, answers: Answers, settings: ReasonSettings) -> Text:
    def request(fact: Fact) -> str:
        return filled(settings.answer_prompt or "Question: {question}", question=fact.subject)

    opening = "" if prompt.chat else f"{THINK} "
    shown = [(request(fact), opening + answers.worked_solution(fact)) for fact in prompt.examples_for(problem.relation)]
    return prompt.dialogue(
        [*shown, (request(problem), opening.strip())], "" if settings.answer_prompt else _INSTRUCTION
    )


def _analyse(
    model: Model, prompt: Prompt, problems: FactSet, answers: Answers, settings: ReasonSettings, work: Work
) -> Analysis:
    prompts = [_asking(prompt, problem, answers, settings) for problem in problems]
    draws = settings.samples + 1
    for row in model.encode(prompts):
        model.room(row, settings.max_new_tokens + _VERDICT_TOKENS)

    def solve(some: Sequence[tuple[int, str]]) -> list[tuple[str, bool]]:
        asked = [(prompts[index], draw) for index, _ in some for draw in range(draws)]
        streams = [stream(settings.seed, draw, text.text) if draw else None for text, draw in asked]
        limits = [settings.max_new_tokens] * len(asked)
        written = write(model, [text for text, _ in asked], limits, _RUNS_ON, Sampler(streams, settings.temperature))
        return [(_RUNS_ON.split(own.text)[0].strip(), own.is_cut) for own in written]

    items = [(index, text.text) for index, text in enumerate(prompts)]
    solved = work.in_parts("Solving", items, max(1, _SOLUTIONS_PER_PART // draws), solve)
    solutions = _graded(problems, answers, solved, draws)
    solutions = solutions.join(
        _verified(model, Prompter(prompt, Wording(**settings.chosen(Wording))), problems, solutions)
    )
    tables = tabulate(solutions, work.claims) | {"strata": strata_table(problems)}
    tables["per_problem"] = tables["per_problem"].assign(
        question=[problem.subject for problem in problems], model_input=[prompt.model_input(text) for text in prompts]
    )
    notes = [exposure_sentence(work.request["facts"], tables["strata"]), *model_notes(problems, work.request["model"])]
    return Analysis(tables | {"per_solution": solutions}, notes)


def _graded(problems: FactSet, answers: Answers, solved: Sequence[tuple[str, bool]], draws: int) -> pd.DataFrame:
    """A solution that is cut off has no number: its last one is only a step on the way."""
    rows, truths = [], [answers.number(problem) for problem in problems]
    for index, (solution, is_cut) in enumerate(solved):
        problem, draw = divmod(index, draws)
        number = math.nan if is_cut else final_number(solution, problems[problem].subject, answers.decimal)
        right = is_right(number, truths[problem], problems[problem].subject)
        outcome = CUT_OFF if is_cut else "no_number" if math.isnan(number) else "right" if right else "wrong"
        about = {
            "problem": problem,
            "draw": draw,
            "stratum": unpooled(problems[problem].stratum),
            "truth": truths[problem],
        }
        rows.append(about | {"number": number, "outcome": outcome, "right": right, "solution": solution})
    return pd.DataFrame(rows)


def _verified(model: Model, prompter: Prompter, problems: FactSet, solutions: pd.DataFrame) -> pd.DataFrame:
    if (given := solutions[solutions["number"].notna()]).empty:
        return pd.DataFrame(np.nan, solutions.index, ["yes", "no", "p_correct"])
    prompts = [
        prompter.judge(Question(problems[row.problem].subject, (), 0), 0, row.solution, f"{row.number:.15g}")
        for row in given.itertuples()
    ]
    with judge(model, prompts, prompter.wordings.verdict_words) as verdicts:
        return verdicts.scores.set_axis(given.index)

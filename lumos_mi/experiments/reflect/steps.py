"""Knowledge states and self-reflection: ask, sample, have the model judge its answers, and probe the judge."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.behavior.answers import Drawing, answer, require_room
from lumos_mi.behavior.prompts import Prompter, Question, posed
from lumos_mi.core.files import PathLike, digest, read_record, write_json
from lumos_mi.core.names import reasons, unpooled
from lumos_mi.core.progress import track
from lumos_mi.core.settings import takes
from lumos_mi.core.version import COMPUTED_AS
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.experiments.reflect.states import OUTSIDE, exposure_sides
from lumos_mi.experiments.reflect.tables import per_question, tabulate
from lumos_mi.experiments.reflect.verdicts import judge
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.guessing import guesses
from lumos_mi.facts.load import FactSource
from lumos_mi.facts.questions import make_questions
from lumos_mi.facts.strata import strata_table
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.probes.correctness import FEWEST_OF_EACH, correctness_scores
from lumos_mi.prompts.examples import example_notes, set_aside
from lumos_mi.runs.notes import model_notes
from lumos_mi.runs.run import Run, describe_facts
from lumos_mi.runs.strata import exposure_sentence
from lumos_mi.runs.work import Analysis, Work, start

_QUESTIONS_PER_PART = 32
_JUDGED = ["yes", "no", "p_correct", "probe"]


@takes(ReflectSettings)
def reflect(model: Any, facts: FactSource = "cities", out: PathLike | None = None, *, settings: ReflectSettings) -> Run:
    """Answer multiple-choice questions, place each in a knowledge state, and score the model as its own judge.

    Args:
        model: A model, or anything that `load_model` takes.
        facts: Questions; or facts, which become questions with four options.
        out: The run folder. Answers are saved there as they come, so the same call resumes.
    """
    drawings, given = _drawings(settings), make_questions(facts, seed=settings.seed)
    asked, examples = set_aside(given, settings.shots, settings.seed)
    saved = settings.saved() | {"drawing": {mode: asdict(drawing) for mode, drawing in drawings.items()}}
    request = {"command": "reflect", "facts": describe_facts(asked), "settings": saved}
    with start(out, request, settings, [given]) as work:
        model = as_model(model)
        model.require_shared_edits()
        prompt = model.prompt(settings.chat, settings.system, settings.shots, examples)
        is_usual = not (settings.system or settings.shots)
        work.record(model=model.describe(), chat=prompt.chat, format=None if is_usual else prompt.record())
        return work.finish(lambda: _analyse(model, Prompter(prompt), given, asked, settings, work))


def _analyse(
    model: Model, prompter: Prompter, given: FactSet, facts: FactSet, settings: ReflectSettings, work: Work
) -> Analysis:
    drawings, seed, request = _drawings(settings), settings.seed, work.request
    questions = posed(facts, seed)
    for mode, drawing in drawings.items():
        require_room(model, prompter, questions, mode, drawing)
    work.begin()

    trials = make_trials(facts, seed=seed)
    about = pd.DataFrame(
        {
            "stratum": [unpooled(fact.stratum) for fact in facts],
            "exposure": exposure_sides(facts),
            "group": trials.rows["group"],
            "chance": [1 / len(question.options) for question in questions],
            "commonest_answer": guesses(trials, trials.is_option, None)[:, 1],
        }
    )
    frames = []
    for mode, drawing in drawings.items():
        drawn = _answers(model, prompter, questions, mode, drawing, work).join(about, on="question")
        frames.append(drawn.join(_judged(model, prompter, questions, drawn, seed)))
    answers = pd.concat(frames, ignore_index=True)
    greedy = per_question(answers)
    tables = tabulate(answers, greedy, seed) | {"strata": strata_table(facts)}
    inputs = [prompter.prompt.model_input(prompter.ask(questions[r.question], 0, r.mode)) for r in greedy.itertuples()]
    tables["per_question"] = _worded(greedy, questions).assign(model_input=inputs)
    tables["per_answer"] = answers.drop(columns=list(about))
    notes = (
        exposure_sentence(request["facts"], tables["strata"]),
        *example_notes(given, facts),
        *_notes(greedy),
        *model_notes(facts, request["model"]),
    )
    return Analysis(tables, notes)


def _drawings(settings: ReflectSettings) -> dict[str, Drawing]:
    usual = Drawing(settings.samples, settings.temperature, settings.reasoning_tokens, settings.seed)
    reasoned = usual if settings.reasoning_samples is None else replace(usual, samples=settings.reasoning_samples)
    return {mode: reasoned if reasons(mode) else usual for mode in settings.modes}


def _answers(
    model: Model, prompter: Prompter, questions: Sequence[Question], mode: str, drawing: Drawing, work: Work
) -> pd.DataFrame:
    """Each part is saved under a hash of all that makes it, so no other request can take it for its own."""
    rows, described = [], work.request["model"]
    # There is no telling what a hook did last time.
    folder = None if described["user_hooks"] else work.parts
    for first in track(range(0, len(questions), _QUESTIONS_PER_PART), f"Answering: {mode}", unit="part"):
        some = questions[first : first + _QUESTIONS_PER_PART]
        prompts = [prompter.ask(question, 0, mode) for question in some]
        key = digest([COMPUTED_AS, described, asdict(drawing), some, [prompt.text for prompt in prompts]])
        path, check = folder and folder / f"{mode}-{key}.json", float(model.score(prompts[:1], "A"))
        part = read_record(path) if path and not work.is_overwriting else {}
        # One score shows a change in the model that its description does not.
        if not math.isclose(part.get("check", math.nan), check, rel_tol=1e-3):
            part = {"check": check, "answers": answer(model, prompter, some, mode, drawing)}
            if path:
                write_json(path, part)
        for number, row in enumerate(part["answers"]):
            rows.append({"mode": mode, "question": first + number // (drawing.samples + 1)} | row)
    return pd.DataFrame(rows).astype({"confidence": float})


def _judged(
    model: Model, prompter: Prompter, questions: Sequence[Question], answers: pd.DataFrame, seed: int
) -> pd.DataFrame:
    """The verdict on each parsed answer, and the probe's score. Answers that read alike are judged once."""
    parsed = answers[answers["chosen"] >= 0]
    if parsed.empty:
        return pd.DataFrame(np.nan, answers.index, _JUDGED)
    prompts = [
        tuple(prompter.judge(questions[row.question], row.draw, row.reasoning, row.chosen, place) for place in (0, 1))
        for row in parsed.itertuples()
    ]
    which, distinct = pd.factorize(pd.Series(prompts))
    firsts = parsed.iloc[np.unique(which, return_index=True)[1]]
    verdicts = judge(model, distinct.tolist())
    with verdicts.store:
        right, groups = firsts["right"].to_numpy(), firsts["group"].to_numpy()
        probe = correctness_scores(verdicts.states, model.n_layers, right, groups, seed)
    return pd.DataFrame(np.c_[verdicts.yes, verdicts.no, verdicts.p_correct, probe][which], parsed.index, _JUDGED)


def _worded(greedy: pd.DataFrame, questions: Sequence[Question]) -> pd.DataFrame:
    asked = [questions[index] for index in greedy["question"]]
    return greedy.assign(
        text=[question.text for question in asked],
        options=[" | ".join(question.shown(0)) for question in asked],
        truth=[question.options[question.right] for question in asked],
        answer=["" if chosen < 0 else q.options[chosen] for q, chosen in zip(asked, greedy["chosen"], strict=True)],
    )


def _notes(greedy: pd.DataFrame) -> Iterator[str]:
    if greedy["exposure"].isin(OUTSIDE).all():
        yield "There are no knowledge states, which need the strata seen or unseen, or common and rare."
    for mode, rows in greedy.groupby("mode", sort=False):
        if count := int((rows["chosen"] < 0).sum()):
            yield f"{mode}: {count} of {len(rows)} greedy answers were unparsed. They are neither right nor judged."
        if count := int(rows["cut_off"].sum()):
            yield f"{mode}: {count} of {len(rows)} greedy chains of thought reached the token limit before an answer."
        if count := int((rows["yes"] + rows["no"] < 1).sum()):
            yield f"{mode}: {count} of {rows['yes'].count()} judged answers got a verdict that was neither letter."
        if rows["probe"].isna().all():
            yield f"{mode}: a correctness probe needs right and wrong answers about {FEWEST_OF_EACH} subjects each."

"""Knowledge states and self-reflection: ask, sample, have the model judge its answers, and probe the judge."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from lumos_mi.behavior.answers import Drawing, answer, require_room
from lumos_mi.behavior.mars import Importance, mars_scores
from lumos_mi.behavior.prompts import ANSWER, Prompter, Question, favourite_place_hits, posed
from lumos_mi.behavior.wordings import Wording, require_slots
from lumos_mi.core.errors import InputError, counted
from lumos_mi.core.names import reasons, unpooled
from lumos_mi.experiments.reflect.expression import FEWEST_PROBED, expression_tables
from lumos_mi.experiments.reflect.judging import judged
from lumos_mi.experiments.reflect.report import REPORT
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.experiments.reflect.tables import OUTSIDE, exposure_sides, per_question, tabulate
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.fixed_options import fixed_places
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.questions import make_questions, without_options
from lumos_mi.facts.readers.quizzes import TEMPLATE
from lumos_mi.facts.strata import strata_table
from lumos_mi.facts.trials import FOLDS, commonest_said, guesses, make_trials
from lumos_mi.models.model import Model
from lumos_mi.probes.correctness import FEWEST_OF_EACH
from lumos_mi.prompts.prompt import example_notes, set_aside
from lumos_mi.prompts.rows import Text
from lumos_mi.runs.notes import describe_facts, exposure_sentence, model_notes
from lumos_mi.runs.work import Analysis, Steps, Work, experiment

_QUESTIONS_PER_PART = 32
# Every answer is a row in memory.
_MOST_ANSWERS = 20_000_000


@experiment(ReflectSettings, REPORT)
def reflect(settings: ReflectSettings, work: Work) -> Steps:
    """Ask questions, score the model as its own judge, predict its errors, and measure and repair the expression gap.

    Args:
        facts: Questions, with or without options; or facts, which become questions with four options.
    """
    drawings, given = _drawings(settings), as_facts(settings.facts)
    _require_askable(given, drawings)
    settings = replace(settings, open_ended=settings.open_ended or given.is_open)
    given = without_options(given) if settings.open_ended else make_questions(given, seed=settings.seed)
    if settings.answer_prompt and not settings.open_ended:
        require_slots("answer_prompt", settings.answer_prompt, ["question", "options"])
    asked, examples = set_aside(given, settings.shots, settings.seed)
    saved = settings.saved() | {"drawing": {mode: asdict(drawing) for mode, drawing in drawings.items()}}
    work.open(settings.out, given, facts=describe_facts(asked), settings=saved)
    if fixed := sum(bool(fixed_places(fact.answers)) for fact in asked if len(fact.answers) > 1):
        work.record(questions_with_fixed_options=fixed)
    importance, model = Importance(settings.mars) if settings.mars else None, work.load(settings.model)
    prompt = model.prompt(settings.chat, settings.system, settings.shots, examples)
    work.record(chat=prompt.chat, format=prompt.record() if settings.system or settings.shots else None)
    work.record(example_options=[fact.answers for fact in examples] or None)
    prompter = Prompter(prompt, Wording(**settings.chosen(Wording)))
    return lambda: _analyse(model, prompter, importance, given, asked, settings, work)


def _require_askable(facts: FactSet, drawings: dict[str, Drawing]) -> None:
    if (count := len(facts) * sum(drawing.samples + 1 for drawing in drawings.values())) > _MOST_ANSWERS:
        raise InputError(
            f"That would be {count:,} answers, and the limit is {_MOST_ANSWERS:,}. Ask for fewer --samples or modes, "
            "or for fewer questions with --limit."
        )
    if facts.questions and any(fact.templates != (TEMPLATE,) for fact in facts):
        raise InputError("reflect words questions by --answer-prompt, so a template would have no effect. Give that.")


def _analyse(
    model: Model,
    prompter: Prompter,
    importance: Importance | None,
    given: FactSet,
    facts: FactSet,
    settings: ReflectSettings,
    work: Work,
) -> Analysis:
    drawings, seed, request = _drawings(settings), settings.seed, work.request
    questions = posed(facts, seed)
    about = _about(facts, questions, seed)
    for mode, drawing in drawings.items():
        require_room(model, prompter, questions, mode, drawing)

    frames, by_mode = [], {}
    for mode, drawing in drawings.items():
        drawn = _answers(model, prompter, questions, mode, drawing, work).join(about, on="question")
        by_mode[mode] = judged(model, prompter, questions, drawn, seed)
        frames.append(drawn.join(by_mode[mode].scores))
    answers = pd.concat(frames, ignore_index=True)
    greedy = per_question(answers)
    prompts = [prompter.ask(questions[row.question], 0, row.mode) for row in greedy.itertuples()]
    if importance:
        greedy["mars"] = _mars(model, importance, prompts, questions, greedy)
    tables = tabulate(answers, greedy, work.claims) | {"strata": strata_table(facts)}
    tables["transfer"] = pd.concat(
        [found.transfer.assign(mode=mode) for mode, found in by_mode.items()], ignore_index=True
    )
    if len(detector := by_mode[settings.modes[0]].detector):
        tables["detector"] = detector
    inputs = [prompter.prompt.model_input(prompt) for prompt in prompts]
    tables["per_question"] = _worded(greedy, questions).assign(model_input=inputs)
    tables["per_answer"] = answers.drop(columns=list(about))
    notes = [exposure_sentence(request["facts"], tables["strata"]), *example_notes(given, facts), *_notes(greedy)]
    if fixed := request.get("questions_with_fixed_options"):
        notes.append(
            f"In {counted(fixed, 'question')}, an option such as 'none of the above' keeps its letter. A liking for a "
            f"letter could earn {about['favourite_place'].mean():.0%} here, which the model must beat too, and it adds "
            "to their consistency."
        )

    if not settings.open_ended and settings.option_probe != "none":
        # Its controls move every option, and score each as an answer by itself.
        movable = about[[not question.fixed for question in questions]]
        alike = movable[movable["chance"].isin(movable["chance"].mode()[:1])]
        if left := len(about) - len(movable):
            notes.append(
                f"The expression gap leaves out {counted(left, 'question')} with an option such as 'none of the above'."
            )
        if alike["group"].nunique() < FEWEST_PROBED or alike["fold"].nunique() < FOLDS:
            notes.append(f"The expression gap needs questions about {FEWEST_PROBED} subjects, so it is not measured.")
        else:
            tables |= expression_tables(model, prompter, [questions[n] for n in alike.index], alike, settings, work)
            if left := len(movable) - len(alike):
                notes.append(
                    f"The expression gap leaves out {counted(left, 'question')} with another number of options."
                )
    return Analysis(tables, [*notes, *model_notes(facts, request["model"])])


def _about(facts: FactSet, questions: Sequence[Question], seed: int) -> pd.DataFrame:
    """What is known of each question before it is asked. An open one cannot be guessed among options."""
    trials, is_open = make_trials(facts, seed=seed), facts.is_open
    return pd.DataFrame(
        {
            "stratum": [unpooled(fact.stratum) for fact in facts],
            "exposure": exposure_sides(facts),
            "group": trials.rows["group"],
            "chance": [0.0 if is_open else 1 / len(fact.answers) for fact in facts],
            "commonest_answer": commonest_said(trials)
            if is_open
            else guesses(trials, trials.is_option, None)["commonest"],
            "favourite_place": 0.0 if is_open else favourite_place_hits(questions, trials.rows["fold"].to_numpy()),
            "relation": [fact.relation for fact in facts],
            "count": np.array([fact.exposure for fact in facts], dtype=float),
            "fold": trials.rows["fold"],
        }
    )


def _drawings(settings: ReflectSettings) -> dict[str, Drawing]:
    usual = Drawing(settings.samples, settings.temperature, settings.reasoning_tokens, settings.seed)
    reasoned = usual if settings.reasoning_samples is None else replace(usual, samples=settings.reasoning_samples)
    return {mode: reasoned if reasons(mode) else usual for mode in settings.modes}


def _answers(
    model: Model, prompter: Prompter, questions: Sequence[Question], mode: str, drawing: Drawing, work: Work
) -> pd.DataFrame:
    rows = work.in_parts(
        f"Answering: {mode}", questions, _QUESTIONS_PER_PART, lambda some: answer(model, prompter, some, mode, drawing)
    )
    numbered = [{"mode": mode, "question": number // (drawing.samples + 1)} | row for number, row in enumerate(rows)]
    return pd.DataFrame(numbered).astype({"confidence": float})


def _mars(
    model: Model, importance: Importance, prompts: Sequence[Text], questions: Sequence[Question], greedy: pd.DataFrame
) -> pd.Series:
    """An option is scored by its text, which has phrases to weigh, and not by its letter."""
    if (given := greedy[greedy["chosen"] >= 0]).empty:
        return pd.Series(dtype=float)
    before = [
        prompts[row.Index].then(f" {row.reasoning}\n{ANSWER}") if reasons(row.mode) else prompts[row.Index]
        for row in given.itertuples()
    ]
    asked = [questions[index].text for index in given["question"]]
    return pd.Series(mars_scores(model, importance, before, asked, given["answer"].tolist()), given.index)


def _worded(greedy: pd.DataFrame, questions: Sequence[Question]) -> pd.DataFrame:
    asked = [questions[index] for index in greedy["question"]]
    return greedy.assign(
        text=[question.text for question in asked],
        options=[" | ".join(question.shown(0)) for question in asked],
        truth=[question.truth for question in asked],
    )


def _notes(greedy: pd.DataFrame) -> Iterator[str]:
    if greedy["exposure"].isin(OUTSIDE).all():
        yield "There are no knowledge states, which need the strata seen or unseen, or common and rare."
    for mode, rows in greedy.groupby("mode", sort=False):
        if count := int((rows["chosen"] < 0).sum()):
            yield f"{mode}: {count} of {len(rows)} greedy replies gave no answer. They are neither right nor judged."
        if count := int(rows["cut_off"].sum()):
            yield f"{mode}: {count} of {len(rows)} greedy chains of thought reached the token limit before an answer."
        if count := int((rows["yes"] + rows["no"] < 1).sum()):
            yield f"{mode}: {count} of {rows['yes'].count()} judged answers got a verdict that was neither word."
        if rows["probe"].isna().all():
            yield f"{mode}: a correctness probe needs right and wrong answers about {FEWEST_OF_EACH} subjects each."

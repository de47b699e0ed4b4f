"""Knowledge states and self-reflection: ask, sample, have the model judge its answers, and probe the judge."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.behavior.answers import Drawing, answer, require_room
from lumos_mi.behavior.prompts import Prompter, Question, posed
from lumos_mi.behavior.states import OUTSIDE, exposure_sides
from lumos_mi.behavior.tables import per_question, tabulate
from lumos_mi.behavior.verdicts import judge
from lumos_mi.core.errors import InputError, require_at_least, require_choice
from lumos_mi.core.files import PathLike, digest, write_json
from lumos_mi.core.names import MODES, reasons, unpooled
from lumos_mi.core.progress import track
from lumos_mi.core.version import VERSION
from lumos_mi.facts.guessing import guesses
from lumos_mi.facts.load import FactSource
from lumos_mi.facts.questions import make_questions
from lumos_mi.facts.strata import strata_table
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.probes.correctness import FEWEST_OF_EACH, correctness_scores
from lumos_mi.prompts.examples import check_asking, example_notes, set_aside
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.report.exposure import exposure_sentence
from lumos_mi.report.reflect import reflect_findings
from lumos_mi.studies.notes import model_notes
from lumos_mi.studies.run import Run, check_folder, claim_folder, describe_facts, run_settings, save_run

_QUESTIONS_PER_PART = 32
_JUDGED = ["yes", "no", "p_correct", "probe"]


def reflect(
    model: Any,
    facts: FactSource = "cities",
    out: PathLike | None = None,
    *,
    modes: str | Sequence[str] = "zero_shot",
    samples: int = 10,
    reasoning_samples: int | None = None,
    reasoning_tokens: int = 128,
    temperature: float = 1.0,
    chat: bool | None = None,
    shots: int = 0,
    system: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Run:
    """Answer multiple-choice questions, place each in a knowledge state, and score the model as its own judge.

    Args:
        model: A model, or anything that `load_model` takes.
        facts: Questions; or facts, which become questions with four options.
        out: The run folder. Answers are saved there as they come, so the same call resumes.
        modes: Any of "zero_shot", "few_shot", "zero_shot_cot" and "few_shot_cot"; or "all".
        samples: Sampled answers to each question, beside the greedy one.
        reasoning_samples: The same for a chain of thought, where each costs far more. By default, `samples`.
        reasoning_tokens: The longest chain of thought. The answer is asked for after it, finished or not.
        chat: Whether to ask through the tokenizer's chat template. By default, if it has one.
        shots: Worked examples before each question. They are set aside from its topic, and never scored.
        system: Text that goes before everything else; in a chat, the system message.
    """
    started = time.monotonic()
    drawings = _drawings(modes, Drawing(samples, temperature, reasoning_tokens, seed), reasoning_samples)
    check_asking(chat, shots, system)
    if shots and any(map(reasons, drawings)):
        raise InputError("Examples from your questions have no reasoning to show. For that, use the mode few_shot_cot.")
    given = make_questions(facts, seed=seed)
    facts, examples = set_aside(given, shots, seed)
    settings = {"modes": list(drawings), "drawing": {mode: asdict(own) for mode, own in drawings.items()}, "seed": seed}
    request: dict[str, Any] = {"command": "reflect", "facts": describe_facts(facts), "settings": settings}
    check_folder(out, request, overwrite=overwrite)
    model = as_model(model)
    model.engine.require_texts(None)
    prompt = Prompt.of(model, chat, system, shots, examples)
    prompter, questions = Prompter(prompt), posed(facts, seed)
    request |= {"model": model.describe(), "chat": prompt.chat} | (prompt.request() if system or shots else {})
    check_folder(out, request, overwrite=overwrite)
    for mode, drawing in drawings.items():
        require_room(model, prompter, questions, mode, drawing)
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        claim_folder(folder, request)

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
    # There is no telling what a hook did last time.
    parts = None if folder is None or request["model"]["user_hooks"] else folder / "parts"
    frames = []
    for mode, drawing in drawings.items():
        own = _answers(model, prompter, questions, mode, drawing, parts, request["model"]).join(about, on="question")
        frames.append(own.join(_judged(model, prompter, questions, own, seed)))
    answers = pd.concat(frames, ignore_index=True)
    greedy = per_question(answers)
    tables = tabulate(answers, greedy, seed) | {"strata": strata_table(facts)}
    inputs = [model.encoder.model_input(prompter.ask(questions[r.question], 0, r.mode)) for r in greedy.itertuples()]
    tables["per_question"] = _worded(greedy, questions).assign(model_input=inputs)
    tables["per_answer"] = answers.drop(columns=list(about))
    notes = (
        exposure_sentence(request["facts"], tables["strata"]),
        *example_notes(given, facts),
        *_notes(greedy),
        *model_notes(facts, request["model"]),
    )
    record = run_settings(request, started)
    return save_run(Run("reflect", tables, tuple(reflect_findings(tables)), notes, record, folder))


def _drawings(modes: str | Sequence[str], usual: Drawing, reasoning_samples: int | None) -> dict[str, Drawing]:
    asked = [str(mode).replace("-", "_") for mode in ([modes] if isinstance(modes, str) else modes)]
    for mode in asked or [""]:
        require_choice("prompt mode", mode, (*MODES, "all"))
    reasoned = usual if reasoning_samples is None else replace(usual, samples=reasoning_samples)
    require_at_least("The number of samples", min(usual.samples, reasoned.samples), 0)
    require_at_least("reasoning_tokens", usual.reasoning_tokens, 1)
    require_at_least("The seed", usual.seed, 0)
    if not 1e-3 <= usual.temperature < math.inf:
        raise InputError(
            f"The temperature must be at least 0.001, not {usual.temperature}. One answer is always greedy."
        )
    return {mode: reasoned if reasons(mode) else usual for mode in MODES if mode in asked or "all" in asked}


def _answers(
    model: Model,
    prompter: Prompter,
    questions: Sequence[Question],
    mode: str,
    drawing: Drawing,
    parts: Path | None,
    described: dict[str, Any],
) -> pd.DataFrame:
    """Each part is saved under a hash of all that makes it, so no other request can take it for its own."""
    rows = []
    for start in track(range(0, len(questions), _QUESTIONS_PER_PART), f"Answering: {mode}", unit="part"):
        some, found = questions[start : start + _QUESTIONS_PER_PART], None
        key = digest([VERSION, described, asdict(drawing), some, [prompter.ask(own, 0, mode).text for own in some]])
        path = parts and parts / f"{mode}-{key}.json"
        if path:
            with suppress(OSError, ValueError):
                found = json.loads(path.read_text(encoding="utf-8"))
        if found is None:
            found = answer(model, prompter, some, mode, drawing)
            if path:
                write_json(path, found)
        rows += [{"mode": mode, "question": start + n // (drawing.samples + 1)} | row for n, row in enumerate(found)]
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
    own = [questions[index] for index in greedy["question"]]
    return greedy.assign(
        text=[question.text for question in own],
        options=[" | ".join(question.shown(0)) for question in own],
        truth=[question.options[question.right] for question in own],
        answer=["" if chosen < 0 else q.options[chosen] for q, chosen in zip(own, greedy["chosen"], strict=True)],
    )


def _notes(greedy: pd.DataFrame) -> Iterator[str]:
    if greedy["exposure"].isin(OUTSIDE).all():
        yield "There are no knowledge states, which need the strata seen or unseen, or common and rare."
    for mode, own in greedy.groupby("mode", sort=False):
        if count := int((own["chosen"] < 0).sum()):
            yield f"{mode}: {count} of {len(own)} greedy answers were unparsed. They are not right, and are not judged."
        if count := int(own["cut_off"].sum()):
            yield f"{mode}: {count} of {len(own)} greedy chains of thought reached the token limit before an answer."
        if count := int((own["yes"] + own["no"] < 1).sum()):
            yield f"{mode}: {count} of {own['yes'].count()} judged answers got a verdict that was neither letter."
        if own["probe"].isna().all():
            yield f"{mode}: a correctness probe needs right and wrong answers about {FEWEST_OF_EACH} subjects each."

"""The signals with which a study predicts the model's own errors."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lumos_mi.behavior.generation import write
from lumos_mi.behavior.parsing import meanings
from lumos_mi.behavior.prompts import Prompter, Question
from lumos_mi.behavior.replies import Replies
from lumos_mi.behavior.verdicts import judge
from lumos_mi.core.claims import Claim, Claims
from lumos_mi.core.names import PROBED_LAYERS, spread_layers
from lumos_mi.diagnosis.error_detection import detection_tables
from lumos_mi.experiments.study.settings import StudySettings
from lumos_mi.facts.grading import first_sentence
from lumos_mi.facts.questions import question_text
from lumos_mi.facts.replies import Grader, trial_graders
from lumos_mi.facts.trials import commonest_said
from lumos_mi.models.model import Model
from lumos_mi.models.sampling import Sampler, stream
from lumos_mi.probes.correctness import probe_correctness
from lumos_mi.prompts.inputs import TooLongError
from lumos_mi.prompts.prompt import Prompt, asked_in
from lumos_mi.prompts.rows import Row, Text
from lumos_mi.store.reader import Store

_SENTENCE_ENDS = re.compile(r"\w\w[.!?]\s|\S *\n")
# A statement in plain text has no end of its own, and its answer comes at once.
_CONTINUED_TOKENS = 8


def error_tables(
    model: Model, prompt: Prompt, store: Store, replies: Replies, settings: StudySettings, claims: Claims
) -> dict[str, pd.DataFrame]:
    """Only replies that give an answer count. Each signal is about the first sentence, which holds that answer."""
    trials, seed = store.trials, settings.seed
    said = np.array([first_sentence(text.strip()).strip() for text in replies.said], dtype=object)
    rows = np.flatnonzero(np.isin(replies.outcome, ["right", "wrong"]) & (said != ""))
    answers = (
        trials.frame[["relation", "stratum", "group", "exposure"]]
        .iloc[rows]
        .assign(right=replies.outcome[rows] == "right")
    )
    if not len(rows):
        return detection_tables(answers, claims, knows=False)
    prompts, said = [prompt.text(asked, "x").prompt for asked in asked_in(trials, rows)], said[rows].tolist()
    graders = np.array(trial_graders(trials, prompt.chat))[rows].tolist()
    right, groups = answers["right"].to_numpy(), answers["group"].to_numpy()

    answers["answer"] = said
    written = [
        _space_before(text, own) + first for text, own, first in zip(replies.said[rows], prompts, said, strict=True)
    ]
    answers["confidence"] = [float(own.mean().exp()) for own in model.token_scores(_rows(model, prompts, written))]
    layers = spread_layers(model.n_layers, PROBED_LAYERS)
    probe = probe_correctness(
        lambda layer: store.read("resid_post", layer, "prompt_last")[rows], layers, right, groups, seed
    )
    answers["probe"] = probe.scores if probe else np.nan
    if settings.samples:
        answers["consistency"] = _consistency(model, prompts, graders, settings)
    if settings.judge:
        prompter = Prompter(prompt)
        questions = (
            Question.of(own.fact, 0, is_open=True)
            if trials.facts.questions
            else Question(question_text(own.fact, own.template), (), 0)
            for own in graders
        )
        asked = [prompter.judge(question, 0, "", answer) for question, answer in zip(questions, said, strict=True)]
        with judge(model, asked, prompter.wordings.verdict_words) as verdicts:
            answers["judge"] = verdicts.scores["p_correct"].to_numpy()
    guessed, groups = {"commonest": commonest_said(trials)}, trials.rows["group"].to_numpy()
    knows = Claim.paired("says_beats_guessing", replies.says, guessed, groups, seed).claimed
    return detection_tables(answers, claims, knows=knows)


def _space_before(reply: str, prompt: Text) -> str:
    """As the model wrote it. At the start of a chat reply, the template brings any line breaks."""
    space = reply[: len(reply) - len(reply.lstrip())]
    return space.rpartition("\n")[2] if prompt.opens_reply else space


def _rows(model: Model, prompts: Sequence[Text], said: Sequence[str]) -> list[Row]:
    """A reply that held broken characters takes more tokens as text than it did. Then only what surely fits is kept."""
    try:
        return model.encode(prompts, said, space=False)
    except TooLongError:
        # A token is at least a byte, and one may go to the space before the reply.
        rooms = [model.room(row) - 1 for row in model.encode(prompts)]
        cut = (text.encode()[:room].decode(errors="ignore") or text[0] for text, room in zip(said, rooms, strict=True))
        return model.encode(prompts, list(cut), space=False)


def _consistency(
    model: Model, prompts: Sequence[Text], graders: Sequence[Grader], settings: StudySettings
) -> list[float]:
    """The commonest meaning's share of each prompt's samples."""
    draws = [
        (text, grader, draw) for text, grader in zip(prompts, graders, strict=True) for draw in range(settings.samples)
    ]
    sampler = Sampler([stream(settings.seed, draw, text.text) for text, _, draw in draws], 1.0)
    limits = [settings.max_new_tokens if grader.is_reply else _CONTINUED_TOKENS for _, grader, _ in draws]
    samples = write(model, [text for text, *_ in draws], limits, _SENTENCE_ENDS, sampler)
    said = np.array([first_sentence(sample.text.strip()) or "." for sample in samples], dtype=object).reshape(
        len(prompts), -1
    )
    return [
        np.bincount(meanings(own.tolist(), text.own_words)).max() / len(own)
        for own, text in zip(said, prompts, strict=True)
    ]

"""A saved error detector, with which a model abstains where it would probably be wrong."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from lumos_mi.behavior.answers import Drawing, answer, require_room
from lumos_mi.behavior.prompts import Prompter, Question, posed
from lumos_mi.behavior.verdicts import judge
from lumos_mi.behavior.wordings import Wording
from lumos_mi.core.errors import InputError, ModelError, differences, warn
from lumos_mi.core.files import FileFormat, PathLike, as_path, read_record, write_json
from lumos_mi.diagnosis.error_detection import sureness
from lumos_mi.facts.fact import changed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.questions import make_questions, without_options
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.probes.correctness import Correctness
from lumos_mi.prompts.prompt import Prompt

_FORMAT = FileFormat("detector")
_IDENTITY = ("fingerprint", "tokenizer_fingerprint", "edits")


def calibration(probe: Any, confidence: Any, right: Any) -> tuple[float, float, float]:
    """The weights of the probe's score and of the confidence, and a bias, which give the log-odds of being right."""
    sure = sureness(confidence)
    spread = sure.std() + 1e-12
    fitted = LogisticRegression().fit((np.asarray(probe) + (sure - sure.mean()) / spread)[:, None], right)
    slope = float(fitted.coef_[0, 0])
    return slope, slope / spread, float(fitted.intercept_[0] - slope * sure.mean() / spread)


def detector_table(probe: Correctness, greedy: pd.DataFrame) -> pd.DataFrame:
    """The detector as a run folder keeps it: the judge's state and the confidence, each with its weights."""
    layer, weights, bias = probe.fitted()
    slope, of_confidence, offset = calibration(greedy["probe"], greedy["confidence"], greedy["right"])
    terms = [("layer", layer), ("confidence", of_confidence), ("bias", offset + slope * bias)]
    return pd.DataFrame([*terms, *(("state", value) for value in slope * weights)], columns=["term", "value"])


@dataclass(frozen=True, eq=False)
class Detector:
    """Gives the probability that a model's answer is right, from its confidence and a probe on its hidden state.

    It comes from `run.detector()` of a `reflect` run, and asks new questions just as that run did.

    Attributes:
        layer: The layer whose state it reads, at the end of the request for a verdict.
    """

    layer: int
    _weights: Sequence[float] = field(repr=False)
    _of_confidence: float = field(repr=False)
    _bias: float = field(repr=False)
    _request: dict[str, Any] = field(repr=False)
    _failed: bool = field(default=False, repr=False)

    def ask(self, model: Any, questions: str | Sequence[str] | FactSet, *, threshold: float = 0.5) -> pd.DataFrame:
        """Each question's `answer`, its `p_right`, and whether the model `abstains` because that is below `threshold`.

        Args:
            model: The model of the run, or anything that `load_model` takes for it.
            questions: Open questions as texts; or a set from `load_facts`, which adds the column `right`.
        """
        if not 0 <= threshold <= 1:
            raise InputError(f"The threshold is a probability, from 0 to 1, and not {threshold}.")
        posed_here, settings, model = self._posed(questions), self._request["settings"], as_model(model)
        then, now = ({"model": {key: m[key] for key in _IDENTITY}} for m in (self._request["model"], model.describe()))
        if change := differences(then, now):
            raise ModelError(f"This detector was fitted on {self._request['model']['name']}, but {change}.")
        wording = Wording(**{name: settings[name] for name in asdict(Wording())})
        prompter = Prompter(self._prompt(model), wording)
        mode = settings["modes"][0]
        greedy = Drawing(**settings["drawing"][mode] | {"samples": 0})
        require_room(model, prompter, posed_here, mode, greedy)
        table = pd.DataFrame(answer(model, prompter, posed_here, mode, greedy))
        table = table.assign(question=[question.text for question in posed_here], p_right=0.0)
        if len(given := table[table["chosen"] >= 0]):
            prompts = [
                prompter.judge(posed_here[row.Index], 0, row.reasoning, row.answer) for row in given.itertuples()
            ]
            with judge(model, prompts, wording.verdict_words) as verdicts:
                states = verdicts.states(self.layer)[verdicts.which]
            table.loc[given.index, "p_right"] = self._p_right(states, given["confidence"])
        table["abstains"] = (table["p_right"] < threshold) | (table["chosen"] < 0)
        return table[
            ["question", "answer", "p_right", "abstains", *(["right"] if isinstance(questions, FactSet) else [])]
        ]

    def _prompt(self, model: Model) -> Prompt:
        if not self._request["format"]:
            return model.prompt(self._request["chat"])
        prompt = Prompt.recorded(model, self._request)
        shown = zip(prompt.examples, self._request["example_options"] or (), strict=True)
        return replace(prompt, examples=tuple(changed(fact, answers=tuple(options)) for fact, options in shown))

    def _p_right(self, states: Float[np.ndarray, "answer d_model"], confidence: Any) -> Float[np.ndarray, "answer"]:
        return expit(states @ np.array(self._weights) + self._of_confidence * sureness(confidence) + self._bias)

    def _posed(self, questions: str | Sequence[str] | FactSet) -> list[Question]:
        is_open, seed = (self._request["settings"][name] for name in ("open_ended", "seed"))
        if isinstance(questions, FactSet):
            return posed(without_options(questions) if is_open else make_questions(questions, seed=seed), seed)
        texts = [questions] if isinstance(questions, str) else list(questions)
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError("Give the questions as texts that are not empty, or as a set from load_facts.")
        if not is_open:
            raise InputError(
                "This detector was fitted on multiple-choice questions, so give a set from load_facts that has "
                "options. For plain questions, fit one with open_ended=True (--open)."
            )
        return [Question(text, (), 0) for text in texts]

    def save(self, path: PathLike) -> None:
        """Write a JSON file, which `load_detector` reads."""
        values = {name.lstrip("_"): value for name, value in vars(self).items()}
        write_json(as_path(path), _FORMAT.header | values)


def load_detector(path: PathLike) -> Detector:
    """Read a detector that `Detector.save` wrote. For a run folder, use `load_run(folder).detector()`."""
    with _FORMAT.opening(path) as file:
        saved = _FORMAT.checked(read_record(file), path)
        fitted = [saved[name] for name in ("layer", "weights", "of_confidence", "bias", "request")]
    if failed := bool(saved.get("failed")):
        warn(f"The run that {path} came from did not show that this detector predicts errors.")
    return replace(Detector(*fitted), _failed=failed)

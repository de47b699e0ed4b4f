"""The expression gap: a probe reads the right option from the very prompt whose letter the model gets wrong."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from lumos_mi.behavior.prompts import ANSWER, Prompter, Question
from lumos_mi.core.claims import Claims
from lumos_mi.core.folds import codes
from lumos_mi.core.names import ALL, PROBED_LAYERS, by_stratum, spread_layers
from lumos_mi.core.stats import exact, means, rates, top_hits
from lumos_mi.experiments.reflect.letter_repair import repair_tables
from lumos_mi.experiments.reflect.letters import Lettered, centred, path_table
from lumos_mi.experiments.reflect.settings import ReflectSettings
from lumos_mi.facts.trials import FOLDS
from lumos_mi.models.model import Model
from lumos_mi.probes.readout import Part, Readout, probe_each_layer
from lumos_mi.probes.tasks import Classification, PairedRanking, Ranking, Splits, with_singles_pooled
from lumos_mi.runs.work import Work
from lumos_mi.store.capture import capture

FEWEST_PROBED = 40
RUNGS = ("letter", "letter_corrected", "picks", "outputs", "probe", "options_alone")
# Each part of the gap is one rung less another. The last three add up to the first.
PARTS = {
    "whole": ("probe", "letter"),
    "letter_preference": ("letter_corrected", "letter"),
    "option_likelihoods": ("outputs", "letter_corrected"),
    "probe_only": ("probe", "outputs"),
}
_METHODS = {"options": "ridge", "linear": "logistic", "saplma": "mlp"}
Scores = Float[np.ndarray, "question place"]


class _Options(NamedTuple):
    """A ranking task wants the right option first. `order` has the place of each of its options."""

    order: Int[np.ndarray, "question option"]
    objects: Int[np.ndarray, "question option"]
    splits: Splits

    def task(self, kind: type[Ranking] = Ranking) -> Ranking:
        return kind(self.objects, np.arange(len(self.order)), self.splits, None)

    def arranged(self, x: Float[np.ndarray, "question place width"]) -> Float[np.ndarray, "question option width"]:
        """Less each place's mean, so that nothing is learned from where an option stands."""
        return np.take_along_axis(x - x.mean(0), self.order[..., None], 1)

    def by_place(self, scores: Float[np.ndarray, "question option"]) -> Scores:
        return np.take_along_axis(scores, self.order.argsort(1), 1).astype(float)

    def held_out(self, x: Float[np.ndarray, "question place width"]) -> Scores:
        return self.by_place(self.task().held_out(self.arranged(_among(x))).scores[0])


def _among(x: Float[np.ndarray, "question place width"]) -> Float[np.ndarray, "question place width"]:
    """What sets each option apart from the others of its question."""
    return x - x.mean(1, keepdims=True)


def expression_tables(
    model: Model,
    prompter: Prompter,
    questions: Sequence[Question],
    about: pd.DataFrame,
    settings: ReflectSettings,
    work: Work,
) -> dict[str, pd.DataFrame]:
    """`about` has a row for each question. They all have the same number of options."""
    asked, seed = Lettered.of(model, prompter, questions), settings.seed
    groups, count, places = about["group"].to_numpy(), len(questions), len(asked.tokens)
    options = _arrange(asked, about, seed)
    folds, layers = options.splits.folds, spread_layers(model.n_layers, PROBED_LAYERS)
    texts = [text for q in questions for text in (*_probed(asked, q, settings.option_probe), asked.text(q))]
    with capture(model, texts, layers=layers) as store:

        def states(layer: int) -> Float[np.ndarray, "question place+1 d_model"]:
            return store.read("resid_post", layer).reshape(count, places + 1, -1)

        def at_options(layer: int) -> Float[np.ndarray, "question option d_model"]:
            x = states(layer)[:, :-1]
            return options.arranged(_among(x) if settings.option_probe == "options" else x)

        task = options.task(PairedRanking if settings.option_probe == "linear" else Ranking)
        probe = _probe("option", task, at_options, layers, _METHODS[settings.option_probe], seed)
        last = {layer: states(layer)[:, -1].copy() for layer in layers}
    naming = Classification(asked.right, range(places), groups, options.splits, None)
    at_letter = _probe("letter", naming, last.__getitem__, layers, "ridge", seed)

    letters = asked.letter_logits(last[layers[-1]])
    prior = np.stack([letters[folds != fold].mean(0) for fold in range(FOLDS)])[folds]
    likelihoods = np.array(work.in_parts("Scoring options", questions, 64, lambda some: _likelihoods(asked, some)))
    words = model.embed(
        [row.ids[row.prompt_length :] for q in questions for row in model.encode([ANSWER] * places, q.shown(0))]
    )
    scores = {
        "letter": letters,
        "letter_corrected": letters - prior,
        "picks": likelihoods[..., 0],
        "outputs": options.held_out(np.concatenate([letters[..., None], likelihoods], -1)),
        "probe": options.by_place(probe.nested_scores(0)),
        "options_alone": options.held_out(words.numpy().reshape(count, places, -1)),
    }
    hits = about.assign(fold=folds, **{name: top_hits(found, asked.right) for name, found in scores.items()})
    tables = _gap_tables(hits, work.claims)
    readable = {"probe_at_options": probe.hits, "probe_at_letter": at_letter.hits}
    tables["letter_path"] = path_table(asked, readable, layers, groups, settings, work)
    later = {layer: last[layer] for layer in layers[probe.chosen.max() :]}
    tables |= repair_tables(asked, hits, letters, _standardised(scores["probe"], folds), later, settings, work)
    return tables | {
        "per_expression": hits.drop(columns=["group", "chance", "commonest_answer", "favourite_place"]).reset_index(
            names="question"
        )
    }


def _arrange(asked: Lettered, about: pd.DataFrame, seed: int) -> _Options:
    groups, right = about["group"].to_numpy(), asked.right
    # The wrong options come in a random order, since one of LUMOS's probes learns from the first alone.
    keys = np.random.default_rng(seed).random((len(right), len(asked.tokens)))
    keys[np.arange(len(right)), right] = -1
    order = keys.argsort(1)
    named = [(q.topic, q.shown(0)[place]) for q, places in zip(asked.questions, order, strict=True) for place in places]
    objects = with_singles_pooled(codes(named).reshape(order.shape))
    return _Options(order, objects, Splits.of(about["fold"].to_numpy(), groups))


def _probed(asked: Lettered, question: Question, kind: str) -> list[Any]:
    """LUMOS's two probes read the end of each option as it is given for an answer."""
    if kind == "options":
        return asked.to_each_option(question)
    return [asked.prompter.ask(question, 0, "zero_shot").then(f" {option}") for option in question.shown(0)]


def _probe(name: str, task: Any, read: Any, layers: list[int], method: str, seed: int) -> Readout:
    count = len(task.splits.folds)
    return probe_each_layer(name, "", [Part(ALL, np.arange(count), task)], read, layers, count, method, seed)


def _likelihoods(asked: Lettered, questions: Sequence[Question]) -> list[list[list[float]]]:
    """Each option as an answer to the question without its options: whole, per token, and after no question at all."""
    model, places = asked.model, len(asked.tokens)
    answers = [option for question in questions for option in question.shown(0)]
    found = []
    for texts in ([question.text for question in questions], ["?"] * len(questions)):
        prompts = [
            asked.prompter.ask(q._replace(text=text, options=()), 0, "zero_shot")
            for q, text in zip(questions, texts, strict=True)
        ]
        found.append(model.token_scores(model.encode([prompt for prompt in prompts for _ in range(places)], answers)))
    each = [[float(own.sum()), float(own.mean()), float(bare.sum())] for own, bare in zip(*found, strict=True)]
    return np.reshape(each, (len(questions), places, -1)).tolist()


def _standardised(scores: Scores, folds: Int[np.ndarray, "question"]) -> Scores:
    """Folds choose different penalties, and so have different scales."""
    spreads = np.array([centred(scores[folds == fold]).std() for fold in range(FOLDS)])
    return centred(scores) / (spreads[folds, None] + 1e-12)


def _gap_tables(hits: pd.DataFrame, claims: Claims) -> dict[str, pd.DataFrame]:
    rungs, gaps, seed = [], [], claims.seed
    for stratum, chosen in by_stratum(hits["stratum"].to_numpy()).items():
        own, key, here, above = hits[chosen], {"stratum": stratum}, claims.at(stratum=stratum), {}
        groups, guesses = own["group"].to_numpy(), own[["chance", "commonest_answer", "options_alone"]]
        rungs.append(key | {"rung": "chance"} | exact(own["chance"].to_numpy())._asdict() | {"beats_guessing": False})
        for name, rate in zip(RUNGS, rates(own[list(RUNGS)].to_numpy(), groups, seed), strict=True):
            above[name] = name not in guesses and here.beats(f"{name}_beats_guessing", own[name], guesses, groups)
            rungs.append(key | {"rung": name} | rate._asdict() | {"beats_guessing": above[name]})
        differences = np.stack([own[upper] - own[lower] for upper, lower in PARTS.values()], 1)
        # What only the probe has must beat every way of reading the outputs, and not only the fitted one.
        is_hidden = here.beats("probe_beats_outputs", own["probe"], own[list(RUNGS[:4])], groups)
        for part, gap in zip(PARTS, means(differences, groups, seed, bounds=(-1, 1)), strict=True):
            needs = {"its upper rung above guessing": above[PARTS[part][0]]}
            needs |= {"a probe that beats the outputs": is_hidden} if part == "probe_only" else {}
            claimed = here.at(part=part).test("expression_gap", gap, n=len(set(groups)), needs=needs)
            gaps.append(key | {"part": part} | gap._asdict() | {"claimed": claimed})
    return {"expression": pd.DataFrame(rungs), "expression_gap": pd.DataFrame(gaps)}

"""Making the model recall k entries, by writing the count k where it keeps the count.

At each place, the mean states of diarists with 1, 2, ... entries span a few directions. The state's part along those is
replaced by that of the mean for k. The edit knows neither the diarist's own count nor which entry is being recalled, so
the model must still compare the two itself.
"""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.causal.controls import control_columns, numbered, random_basis
from lumos_mi.causal.trial import Trial, run_trial
from lumos_mi.core.claims import Claims
from lumos_mi.core.names import spread_layers
from lumos_mi.core.progress import track
from lumos_mi.core.stats import rate_columns
from lumos_mi.experiments.diary.contexts import GROUPS, PLACES, Context
from lumos_mi.experiments.diary.diaries import ENTRY, TEST, TRAINED, VALIDATION
from lumos_mi.experiments.diary.recall import Language, Recall
from lumos_mi.experiments.diary.stored_count import first_entry_states
from lumos_mi.models.interventions import Read, Write, points
from lumos_mi.models.model import Model

_STRENGTHS = (1.0, 1.5, 2.0)
# A model that miscounts may read its count from several places at once, so a repair may write at all of them.
_WRITTEN = GROUPS | {"titles": ("name", "title_name", "title", "number"), "everywhere": PLACES}
_SEARCHED, _SEARCHED_LAYERS, _FOR_CONTROLS, _UNEMBEDDED = 24, 3, 48, 256
_ENDINGS = {"title": r"'s diary entry", "number": r"diary entry \d+\.", "contents": r": [^.:]+\."}

Means = dict[str, Float[Tensor, "count layer d_model"]]
# A diarist, and the number of entries that is asked of them.
Request = tuple[Context, int]


class Plan(NamedTuple):
    """The count is written after a layer, at a group of places. `strength` stretches the means from their centre."""

    layer: int
    group: str
    strength: float


class CountWriter:
    """With a `control` seed, the directions are random ones, along which it writes the same amounts."""

    def __init__(self, means: Means, plan: Plan, control: Sequence[int] | None = None) -> None:
        self.plan, self._edits = plan, {}
        for place in _WRITTEN[plan.group]:
            by_count = means[place][:, plan.layer].double()
            centre = by_count.mean(0)
            basis = torch.linalg.svd(by_count - centre, full_matrices=False)[2][: len(by_count) - 1]
            amounts = plan.strength * (by_count - centre) @ basis.T
            if control is not None:
                basis = random_basis(basis, np.random.default_rng(control))
            self._edits[place] = basis, (centre @ basis.T + amounts) @ basis

    def writes(self, found: Sequence[dict[str, list[int]]], counts: Sequence[int]) -> list[Write]:
        """For each row, `found` has the tokens at each place, and `counts` the count to write."""
        writes = []
        for place, (basis, values) in self._edits.items():
            at = points((row, position) for row, own in enumerate(found) for position in own.get(place, ()))
            writes.append(Write("resid_post", self.plan.layer, at, 1.0, values, np.array(counts)[at[:, 0]] - 1, basis))
        return writes


def count_means(model: Model, contexts: Sequence[Context], places: Sequence[str] = PLACES) -> Means:
    trained = [context for context in contexts if context.diarist.split == TRAINED]
    counts = np.array([len(context.diarist.entries) for context in trained])
    states = {place: torch.from_numpy(first_entry_states(model, trained, place)) for place in places}
    return {place: torch.stack([own[counts == n].mean(0) for n in np.unique(counts)]) for place, own in states.items()}


def _forced_success(
    model: Model, language: Language, writer: CountWriter, asked: Sequence[Request], *, whole: bool
) -> float:
    """The share of true recalls in which the model would stop after entry k and not before, as far as they go.

    With `whole`, half of the score is for those in which it would also give the entries' contents.
    """
    reach = [range(1, min(k, len(context.entries)) + 1) for context, k in asked]
    found = [
        {place: sorted({context.position(place, n) for n in numbers}) for place in _WRITTEN[writer.plan.group]}
        for (context, _), numbers in zip(asked, reach, strict=True)
    ]
    ends = [
        (row, context.position("boundary", n), n == k) for row, (context, k) in enumerate(asked) for n in reach[row]
    ]
    at, should_stop = np.array(ends)[:, :2], np.array(ends)[:, 2]
    contents = [
        (row, position - 1, context.row.ids[position])
        for row, (context, _) in enumerate(asked if whole else ())
        for entry in context.entries[: len(reach[row])]
        for position in range(*entry.contents)
    ]
    before = np.array(contents, dtype=int).reshape(-1, 3)
    read, writes = (
        Read("resid_post", [model.n_layers - 1], np.r_[at, before[:, :2]]),
        writer.writes(found, [k for _, k in asked]),
    )
    states = model.read([context.row for context, _ in asked], read, writes)[:, 0]
    stops = language.decision.margins(model, states[: len(at)]) > 0
    is_obeyed = np.bincount(at[:, 0], stops != should_stop) == 0
    if not whole:
        return float(is_obeyed.mean())
    said = torch.cat([model.logits(own).argmax(1).cpu() for own in states[len(at) :].split(_UNEMBEDDED)]).numpy()
    is_intact = np.bincount(before[:, 0], said != before[:, 2], len(asked)) == 0
    return float(np.mean([is_obeyed, is_obeyed & is_intact]))


def place_reached(language: Language, name: str, made: Sequence[int], places: Sequence[str]) -> list[str]:
    """Those of the places at which a recall stands, once it has made these tokens."""
    boundary = re.escape(ENTRY) if language.design.entry_end else _ENDINGS["contents"]
    endings, said = _ENDINGS | {"title_name": re.escape(name), "boundary": boundary}, language.decode(made)
    return [place for place in places if place in endings and re.search(f"{endings[place]}$", said)]


def recall_with(model: Model, language: Language, writer: CountWriter, asked: Sequence[Request]) -> list[Recall]:
    """Free, greedy generation. It pauses only to note each new token at which the count is to be written."""
    places = _WRITTEN[writer.plan.group]
    found = [
        {place: [context.position(place, 1)] if place in PLACES[:2] else [] for place in places} for context, _ in asked
    ]
    made: list[list[int]] = [[] for _ in asked]
    active = list(range(len(asked)))

    def is_over(tokens: Sequence[int]) -> bool:
        return tokens[-1] == language.stop or len(tokens) >= language.limit

    def pauses(row: int, tokens: Sequence[int]) -> bool:
        whole = [*made[active[row]], *tokens]
        return is_over(whole) or bool(place_reached(language, asked[active[row]][0].diarist.name, whole, places))

    while active:
        rows = [asked[index][0].row.prompt.extended(made[index]) for index in active]
        writes = writer.writes([found[index] for index in active], [asked[index][1] for index in active])
        for index, tokens in zip(active, model.continue_rows(rows, language.limit, pauses, writes), strict=True):
            made[index] += tokens
            context = asked[index][0]
            for place in place_reached(language, context.diarist.name, made[index], places):
                found[index][place].append(context.row.prompt_length + len(made[index]) - 1)
        active = [index for index in active if not is_over(made[index])]
    return [language.judged(context.diarist, tokens) for (context, _), tokens in zip(asked, made, strict=True)]


def requests(contexts: Sequence[Context], split: str, highest: int) -> list[Request]:
    return [(context, k) for context in contexts if context.diarist.split == split for k in range(1, highest + 1)]


def obeyed(recalls: Sequence[Recall], asked: Sequence[Request]) -> Float[np.ndarray, "request"]:
    return np.array([recall.verdict.entries == k for recall, (_, k) in zip(recalls, asked, strict=True)], dtype=float)


def writing_trial(
    model: Model,
    language: Language,
    contexts: Sequence[Context],
    searched: Sequence[Request],
    asked: Sequence[Request],
    controls: int,
    seed: int,
    for_controls: int | None = None,
    *,
    widely: bool = False,
) -> Trial[Plan, CountWriter]:
    """Trained diarists give the means, and `searched` chooses each plan. The results are the recalls of `asked`.

    A repair searches `widely`: it may write more, and so must also leave the entries' contents whole.
    """
    means = count_means(model, contexts)
    # After the last layer, nothing is left to compare the count with the entry's number.
    layers = spread_layers(model.n_layers - 1, _SEARCHED_LAYERS)
    plans = [
        Plan(layer, group, strength)
        for strength, layer, group in product(
            (*_STRENGTHS, 3.0) if widely else _STRENGTHS, layers, _WRITTEN if widely else GROUPS
        )
        if layer >= model.encoder_layers or group == "names"
    ]
    return run_trial(
        lambda plan, control: CountWriter(means, plan, [seed, control] if control else None),
        plans,
        controls,
        lambda writers: [
            _forced_success(model, language, own, searched, whole=widely) for own in track(writers, "Setting the count")
        ],
        lambda writers: [
            recall_with(model, language, own, asked[: for_controls if control else None])
            for control, own in enumerate(track(writers, "Recalling", unit="direction"))
        ],
    )


def set_count_rows(
    model: Model, language: Language, contexts: Sequence[Context], controls: int, claims: Claims
) -> tuple[Plan, list[dict[str, Any]]]:
    """Every count is asked of every diarist. Validation diarists choose each plan, and test diarists are scored."""
    highest, seed = language.design.max_entries, claims.seed
    searched, asked = requests(contexts, VALIDATION, highest)[: _SEARCHED * highest], requests(contexts, TEST, highest)
    trial = writing_trial(model, language, contexts, searched, asked, controls, seed, _FOR_CONTROLS * highest)
    plan, recalls, wanted = trial.point, trial.results[0], np.array([k for _, k in asked])
    counts, people = np.array([len(context.entries) for context, _ in asked]), np.arange(len(asked)) // highest
    faithful = [
        np.mean([own is True for own in recall.verdict.right[:k]]) for recall, k in zip(recalls, wanted, strict=True)
    ]
    random = np.array([obeyed(own, asked[: len(own)]) for own in trial.results[1:]])
    kinds = {"fewer": wanted < counts, "the_same": wanted == counts, "more": wanted > counts}
    selections = [(name, np.nan, fits) for name, fits in kinds.items()]
    selections += [("fewer", k, kinds["fewer"] & (wanted == k)) for k in range(1, highest)]
    table = []
    for name, k, fits in selections:
        shares = {"obeyed": obeyed(recalls, asked)[fits], "content_accuracy": np.array(faithful)[fits]}
        row = {"asked_for": name, "k": k, "n": fits.sum()} | rate_columns(shares, people[fits], seed)
        row |= control_columns(random[:, fits[: random.shape[1]]].mean(1))
        here = claims.at(asked_for=name, k=k)
        judge_obedience(shares["obeyed"], random[:, fits[: random.shape[1]]], people[fits], here)
        table.append(row | {"layer": plan.layer, "place": plan.group, "strength": plan.strength})
    return plan, table


def judge_obedience(
    own: np.ndarray, random: Float[np.ndarray, "control asked"], people: np.ndarray, claims: Claims
) -> None:
    """Random directions are tried on the first requests only."""
    rivals = np.pad(random, [(0, 0), (0, len(own) - random.shape[1])], constant_values=np.nan)
    claims.beats("obeys_written_count", own, numbered(rivals), people)

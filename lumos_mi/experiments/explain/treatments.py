"""The treatments that test the diagnoses. Each has a grid to search, and controls that get the same search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.causal.controls import random_like
from lumos_mi.causal.runner import FactRunner, Items, Setting, Shots, Step, last_states
from lumos_mi.core.folds import codes
from lumos_mi.core.sites import HEADS
from lumos_mi.core.text import shared_length
from lumos_mi.facts.replies import Grader
from lumos_mi.facts.templates import is_question, subject_comes_first
from lumos_mi.facts.trials import chosen_templates
from lumos_mi.models.trials import continue_prompts
from lumos_mi.prompts.prompt import Asked
from lumos_mi.prompts.rows import Row

SHOTS = 4
# Several sets keep one set's answers from colouring the result; a few keep their prefixes shared.
_SETS = 3
_NO_SUBJECT = ("N/A", "X", "it")
_MOST_DONOR_WORDINGS = 4


def draw_shots(runner: FactRunner, fitting: Items, items: Items, seed: int) -> Shots:
    """Each item's examples: of its own relation where there are any, and never about its own subject."""
    frame, rng = runner.trials.frame, np.random.default_rng(seed)
    pool = frame.iloc[rng.permutation(fitting)]
    # Examples take the objects in turn, so that a set repeats none while there are others.
    pool = pool.iloc[np.argsort(pool.groupby(["relation", "object"]).cumcount().to_numpy(), kind="stable")]
    members = {name: rows.index.to_numpy() for name, rows in pool.groupby("relation")}
    groups, shots = frame["group"].to_numpy(), {}
    for item in items:
        candidates = members.get(frame["relation"].iloc[item], pool.index.to_numpy())[: SHOTS * _SETS]
        turned = np.roll(candidates, -SHOTS * int(rng.integers(_SETS)))
        chosen = turned[groups[turned] != groups[item]][:SHOTS]
        shots[int(item)] = tuple((runner.asked[shot], runner.trials.answers(shot)[0]) for shot in chosen)
    return shots


@dataclass(frozen=True, eq=False)
class Treatment:
    """`make(layer, strength, rng)` gives the real setting, or with a generator a control.

    Attributes:
        treats: The diagnosis that it should help most, if any.
        oracle: Whether it uses each fact's gold answer. It then cannot be a repair.
        earliest: Choose the earliest layer that gains half as much as the best, since late layers only copy.
    """

    name: str
    treats: str
    grid: Sequence[tuple[int, float]]
    make: Callable[[int, float, np.random.Generator | None], Setting]
    oracle: bool = False
    earliest: bool = False


def _depths(runner: FactRunner, *fractions: float) -> list[int]:
    return sorted({round(fraction * (runner.model.n_layers - 1)) for fraction in fractions})


def _direction(
    name: str,
    treats: str,
    vectors: Float[Tensor, "kind layer d_model"],
    which: Int[np.ndarray, "fact"],
    layers: Sequence[int],
    strengths: Sequence[float],
) -> Treatment:
    """Add a vector. A control adds a random one of the same norm."""

    def make(layer: int, strength: float, rng: np.random.Generator | None) -> Setting:
        push = vectors[:, layers.index(layer)]
        push = push if rng is None else torch.from_numpy(random_like(push, rng)).to(push)
        return [Step("resid_post", layer, 1.0, strength * push, which)]

    return Treatment(name, treats, list(product(layers, strengths)), make)


def _by_relation(
    runner: FactRunner, fitting: Items, values: Float[Tensor, "item layer d_model"]
) -> tuple[Tensor, np.ndarray]:
    """Each relation's mean over the fitting facts, or the mean of all where it has none; and each fact's relation."""
    which = codes(runner.trials.frame["relation"])
    members = [values[which[fitting] == relation] for relation in range(which.max() + 1)]
    return torch.stack([(member_values if len(member_values) else values).mean(0) for member_values in members]), which


def few_shot_direction(runner: FactRunner, primed: FactRunner, fitting: Items) -> Treatment:
    """What worked examples do to the last token's state, added to a prompt that has none."""
    layers = _depths(runner, 0.25, 0.45, 0.6, 0.8, 1)
    vectors, which = _by_relation(runner, fitting, primed.states(fitting, layers) - runner.states(fitting, layers))
    return _direction("few_shot_direction", "crowded_out", vectors, which, layers, (1, 2))


def subject_free_state(runner: FactRunner) -> Treatment:
    """Take away what the wording says with no subject in it, which is the model's prior."""
    layers, prompts = _depths(runner, 0.6, 0.8, 1), runner.trials.rows["prompt"]
    wordings = [
        (question.template, question.relation) if prompt else None
        for question, prompt in zip(runner.asked, prompts, strict=True)
    ]
    asked = {wording: index for index, wording in enumerate(dict.fromkeys(filter(None, wordings)))}
    rows = runner.prompt.prompts([Asked(text, name, relation) for text, relation in asked for name in _NO_SUBJECT])
    vectors = -last_states(runner.model, rows, layers).unflatten(0, (len(asked), -1)).mean(1)
    which = np.array([asked[wording] if wording else -1 for wording in wordings])
    return _direction("subject_free_state", "outvoted", vectors, which, layers, (0.1, 0.25, 0.5))


def answer_set_direction(runner: FactRunner, fitting: Items) -> Treatment:
    """Push the state towards beginning any answer of the relation, favouring none for any one fact.

    It is the mean gradient of that log-probability, so it is a soft form of decoding within the answer set.
    """
    model, layers = runner.model, _depths(runner, 0.8, 1)
    states = runner.states(fitting, [*layers, model.n_layers - 1])
    gradients = []
    with torch.enable_grad():
        for start in range(0, len(fitting), 64):
            final = states[start : start + 64, -1].clone().requires_grad_()
            logprobs = model.logits(final).float().log_softmax(-1)
            pairs = zip(logprobs, fitting[start:], strict=False)
            total = torch.stack([scores[_first_tokens(runner, item)].logsumexp(0) for scores, item in pairs]).sum()
            gradients.append(torch.autograd.grad(total, final)[0])
    means, which = _by_relation(runner, fitting, torch.cat(gradients)[:, None])
    vectors = torch.nn.functional.normalize(means, dim=-1) * states[:, :-1].norm(dim=-1).mean(0)[:, None]
    return _direction("answer_set_direction", "", vectors, which, layers, (0.03, 0.06, 0.12, 0.25))


def _first_tokens(runner: FactRunner, item: int) -> list[int]:
    return sorted({row.ids[row.prompt_length] for row in runner.candidates(item)})


def late_ablation(runner: FactRunner, demoted: Items, logprobs: Float[np.ndarray, "fact candidate"]) -> Treatment:
    """Zero the late heads and MLPs that most favour the winning wrong answer. A control zeroes random ones."""
    model, rows, tokens = runner.model, [], []
    for item in demoted:
        candidates = runner.candidates(item)
        true, wrong = candidates[0], candidates[1 + int(np.nanargmax(logprobs[item, 1:]))]
        if 0 < (split := shared_length(true.ids, wrong.ids)) < min(len(true.ids), len(wrong.ids)):
            rows.append(replace(true, ids=true.ids[:split], prompt_length=min(split, true.prompt_length)))
            tokens.append((true.ids[split], wrong.ids[split]))
    start = model.n_layers // 2
    effects = (
        model.direct_effects(rows, np.array(tokens)).mean(0) if rows else np.zeros((model.n_layers, model.n_heads + 1))
    )
    late = [(layer, part) for layer in range(start, model.n_layers) for part in range(model.n_heads + 1)]
    ranked = sorted(late, key=lambda component: effects[component])
    head_of = torch.arange(model.width(HEADS)) // model.d_head

    def make(layer: int, count: float, rng: np.random.Generator | None) -> Setting:
        order = ranked if rng is None else [late[index] for index in rng.permutation(len(late))]
        return [
            Step("mlp_out", layer, 0.0) if part == model.n_heads else Step(HEADS, layer, (head_of != part).float())
            for layer, part in order[: int(count)]
        ]

    return Treatment("late_ablation", "overwritten", [(start, count) for count in (1, 2, 4, 8)], make)


def donor_wording(runner: FactRunner, items: Items) -> Treatment:
    """Patch in the last token's state from a wording in which the model does say the fact.

    Knowing which wording succeeds takes the gold answer. A control's donor is another fact's prompt.
    """
    model, trials, layers = runner.model, runner.trials, _depths(runner, 0.25, 0.45, 0.6, 0.7, 0.8, 0.9, 1)
    tried = []
    for item in items:
        fact, usual = trials.facts[trials.rows["fact"].iloc[item]], trials.rows["template"].iloc[item]
        others = [t for t in chosen_templates(fact, 1 + _MOST_DONOR_WORDINGS) if t != usual and subject_comes_first(t)]
        # In a chat, the answer to a question comes some way into the reply, so its last token is not a donor.
        others = [t for t in others if not runner.prompt.chat or is_question(t) == is_question(usual)]
        tried += [(item, Grader(fact, t, runner.prompt.chat), Asked(t, fact.subject, fact.relation)) for t in others]
    prompts = runner.prompt.prompts([asked for *_, asked in tried])
    said = continue_prompts(model, prompts, [grader for _, grader, _ in tried], limit=runner.limit, grade_only=True)
    which = np.full(len(trials.rows), -1)
    donors: list[Row] = []
    for (item, grader, _), prompt, reply in zip(tried, prompts, said, strict=True):
        if which[item] < 0 and grader.says(reply.text):
            which[item] = len(donors)
            donors.append(prompt)
    states = last_states(model, donors, layers) if donors else None

    def make(layer: int, strength: float, rng: np.random.Generator | None) -> Setting:
        if states is None:
            return []
        donated = states[:, layers.index(layer)]
        if rng is not None:
            # One cycle through the donors, so that no fact keeps its own.
            order = rng.permutation(len(donated))
            donated = donated[np.roll(order, 1)[np.argsort(order)]]
        return [Step("resid_post", layer, 0.0, donated, which)]

    return Treatment("donor_wording", "not_moved", [(layer, 1) for layer in layers], make, oracle=True, earliest=True)

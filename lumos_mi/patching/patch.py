"""`patch` and `knockout`: sweeps by layer and token, over prompts or over a fact set by token role."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.errors import InputError
from lumos_mi.core.masks import chosen_indices
from lumos_mi.core.names import resolve_layers
from lumos_mi.core.progress import track
from lumos_mi.core.settings import takes
from lumos_mi.core.sites import PATTERN
from lumos_mi.models.interventions import Cut, Intervention, points
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import (
    ChosenFacts,
    PatchExample,
    checked_pairs,
    checked_positions,
    checked_prompt,
    examples_of,
    one_to_one,
)
from lumos_mi.patching.metric import as_metric, for_pair
from lumos_mi.patching.pair_run import PairRun, PatchGrid, embedding_deviation, exact, in_chunks, started, window_of
from lumos_mi.patching.pairs import TOKEN_ROLES, Side, require_few_tokens
from lumos_mi.patching.result import Patching, warn_of_weak_pairs
from lumos_mi.patching.settings import KnockoutSettings, PatchSettings, Score
from lumos_mi.patching.spans import AFTER, LAST, START

_GROUPS = ("before_subject", "subject", "after_subject", "prompt_last")


@takes(PatchSettings)
def patch(settings: PatchSettings) -> Patching:
    """Copy one hidden state at a time from one run into the other, and score the result.

    A text of your own stays raw unless you give `chat=True` or `system`.

    Args:
        clean: A prompt, as a text or a list of messages; a list of prompts; or facts, each of which gets a comparable
            subject as its partner and that subject's object as its foil.
        corrupt: The prompt that lacks the answer, or a list of them. Leave it out for facts, or with `noise`
            or `donor`.
    """
    noise = settings.noise
    source = checked_pairs(settings, noise=noise is not None, donor=settings.donor is not None)
    positions = checked_positions(settings.positions, source)

    model = as_model(settings.model)
    donor = None if settings.donor is None else _checked_donor(model, as_model(settings.donor))
    neurons = _checked_neurons(settings.neurons, model.parts(settings.site))
    layers, scale = resolve_layers(settings.layers, model.n_layers), noise and noise * embedding_deviation(model)
    examples = examples_of(donor or model, source, settings, swap=noise is None and donor is None)
    if settings.site == PATTERN:
        examples = one_to_one(model, examples, source, "A pattern has a weight for each position")
    grid = PatchGrid(settings.site, layers, settings.direction, settings.window, positions, examples[0].metric, scale)
    grid = replace(grid, draws=settings.draws if noise else 1, neurons=neurons)
    by_role = isinstance(source, ChosenFacts) or (len(source) > 1 and settings.subjects is not None)
    confirm = settings.confirm if settings.method == "attribution" else None
    with model.memory_budget(settings.memory_mb):
        result = patch_examples(
            model,
            examples,
            grid,
            settings.seed,
            by_role=by_role,
            min_gap=settings.min_gap,
            confirm=confirm,
            donor=donor,
        )
    warn_of_weak_pairs(result)
    return result


def _checked_donor(model: Model, donor: Model) -> Model:
    def shape(own: Model) -> dict[str, object]:
        return {"layers": own.n_layers, "width": own.d_model, "heads": own.n_heads, "head size": own.d_head}

    if unlike := [
        f"{name} ({shape(donor)[name]}, not {own})" for name, own in shape(model).items() if own != shape(donor)[name]
    ]:
        raise InputError(f"The donor must have the model's shape, and differs in {', '.join(unlike)}.")
    ours, theirs = model.tokenizer.get_vocab(), donor.tokenizer.get_vocab()
    if sum(theirs.get(name) != token for name, token in ours.items()) > 0.01 * len(ours):
        raise InputError(f"The donor must have the model's tokens, and {donor.name} has another tokenizer.")
    return donor


def _checked_neurons(given: Sequence[int] | None, count: int) -> list[int] | None:
    if given is None:
        return None
    listed = chosen_indices([given] if np.isscalar(given) else given, count, "neurons", "neuron").tolist()
    if not listed:
        raise InputError("neurons is empty. Leave it out to patch them all.")
    return list(dict.fromkeys(listed))


def patch_examples(
    model: Model,
    examples: Sequence[PatchExample],
    grid: PatchGrid,
    seed: int,
    *,
    by_role: bool,
    min_gap: float | None = None,
    confirm: int | None = None,
    donor: Model | None = None,
) -> Patching:
    """Real patches; or, with `confirm`, attribution."""
    targets = [example.pair.corrupt if grid.direction == "restore" else example.pair.clean for example in examples]
    axis, columns = _columns(model, grid, targets, by_role)
    if confirm is None and axis in ("position", "role"):
        require_few_tokens(
            (example.pair.changed_tokens(grid.direction, grid.positions, donor is not None) for example in examples),
            "An exact sweep patches, one at a time,",
            'Choose some with positions= (--position), patch whole spans=, or screen them all by method="attribution".',
        )
    values, pairs, confirmed = np.full((len(examples), len(grid.layers), len(columns)), np.nan), [], []
    given = [(example.pair, replace(grid, metric=example.metric)) for example in examples]
    swept = (
        both
        for runs in started(model, given, seed, columns if axis == "span" else (), donor)
        for both in zip(runs, exact(runs) if confirm is None else map(PairRun.attribution, runs), strict=True)
    )
    for index, (example, (run, found)) in enumerate(zip(examples, swept, strict=True)):
        if confirm:
            checked = _confirm(run, found, grid, confirm).assign(pair=index)
            named = np.array(grid.neurons or (columns if axis == "span" else range(found.shape[1])))
            checked["column"] = named[checked["column"]]
            confirmed.append(checked.rename(columns={"column": "position" if axis == "role" else axis}))
        found = _by_role(found, run.target) if axis == "role" else found
        values[index, :, : found.shape[1]] = found
        pairs.append(example.scored(run.clean, run.corrupt, min_gap))
    if np.isnan(values).all():
        raise InputError(f"No token of the prompt is at {grid.positions}. Roles need subjects=.")
    if axis in ("role", "span"):
        present = ~np.isnan(values).all((0, 1))
        columns, values = np.array(columns)[present].tolist(), values[:, :, present]
    settings = vars(grid) | {"seed": seed, "method": "exact" if confirm is None else "attribution"}
    settings |= {"donor": donor.name} if donor else {}
    checked = pd.concat(confirmed, ignore_index=True) if confirmed else pd.DataFrame()
    first = examples[0].pair.clean.prompt
    return Patching(
        values, grid.layers, columns, axis, pd.DataFrame(pairs), settings, checked, first, model.alterations()
    )


def _columns(model: Model, grid: PatchGrid, targets: Sequence[Side], by_role: bool) -> tuple[str, list[str]]:
    """What kind the columns are of, and their names."""
    if grid.part:
        return grid.part, [f"{grid.part} {index}" for index in grid.neurons or range(model.parts(grid.site))]
    if any(side.spans for side in targets):
        return "span", _in_order(targets)
    if by_role:
        return "role", list(TOKEN_ROLES)
    tokens = [model.pieces(side.prompt) for side in targets]
    if len(lengths := set(map(len, tokens))) > 1:
        if grid.positions and set(grid.positions) <= {-1, LAST}:
            return "role", list(TOKEN_ROLES)
        raise InputError(
            f"The pairs differ in length, from {min(lengths)} to {max(lengths)} tokens, so a mean at one position "
            "would mix different parts of the prompts. Give spans= or subjects= to align them, or positions=-1 for "
            "the last token alone; or patch each length apart."
        )
    at_each = [set(own) for own in zip(*tokens, strict=True)]
    return "position", [min(own) if len(own) == 1 else "(varies)" for own in at_each]


def _in_order(sides: Sequence[Side]) -> list[str]:
    """The spans by their mean place in the prompts that have them, each with what follows it."""
    places = pd.DataFrame([{name: start / len(side.prompt.ids) for name, (start, _) in side.spans} for side in sides])
    names = places.mean().sort_values(kind="stable").index
    return [START, *(own for name in names for own in (name, AFTER + name)), LAST]


def _by_role(values: Float[np.ndarray, "layer position"], side: Side) -> Float[np.ndarray, "layer role"]:
    found = np.full((len(values), len(TOKEN_ROLES)), np.nan)
    for column, role in enumerate(TOKEN_ROLES):
        if positions := [p for p in np.flatnonzero(~np.isnan(values[0])).tolist() if role in side.roles(p)]:
            found[:, column] = values[:, positions].mean(1)
    return found


def _confirm(run: PairRun, estimates: Float[np.ndarray, "layer column"], grid: PatchGrid, count: int) -> pd.DataFrame:
    """Real patches of the top cells, and of random others, since a screen can also miss."""

    def effect(scores: np.ndarray) -> np.ndarray:
        return scores - run.corrupt if grid.direction == "restore" else run.clean - scores

    live = np.argwhere(run.live)
    ranked = live[np.argsort(-np.abs(effect(estimates[run.live])), kind="stable")]
    index, column = np.concatenate([ranked[:count], run.rng.permutation(ranked[count:])[:count]]).T
    chosen = np.zeros_like(run.live)
    chosen[index, column] = True
    return pd.DataFrame(
        {
            "layer": np.array(grid.layers)[index],
            "column": column,
            "chosen": np.where(np.arange(len(index)) < count, "top", "random"),
            "estimated": effect(estimates[index, column]),
            "real": effect(exact([run], chosen)[0][index, column]),
        }
    )


@takes(KnockoutSettings)
def knockout(settings: KnockoutSettings) -> Patching:
    """Stop the prompt's last token, and the answer's, from attending to earlier ones, a window of layers at a time.

    Args:
        prompt: One prompt, or facts.
    """
    source = checked_prompt(settings)
    model = as_model(settings.model)
    examples = examples_of(model, source, settings, swap=False)
    layers = resolve_layers(settings.layers, model.n_layers)
    return knock_out(model, examples, layers, settings.window, examples[0].metric, settings.seed)


def _key_groups(side: Side) -> list[list[int]]:
    length = side.prompt.prompt_length
    if side.prompt.subject is None:
        return [[position] for position in range(length)]
    before, *others = ([at for at in range(length) if side.is_among(at, [group])] for group in _GROUPS)
    # The first token is an attention sink, and cutting it breaks the model whatever it holds.
    return [before[1:], *others]


def knock_out(
    model: Model, examples: Sequence[PatchExample], layers: Sequence[int], window: int, metric: Score, seed: int
) -> Patching:
    counts = (len(_key_groups(own.pair.clean)) for own in examples)
    require_few_tokens(counts, "Knockout cuts, one at a time,", "Give subjects= (--subject), to cut groups of tokens.")
    values, pairs = [], []
    for example in track(examples, "Knockout", unit="prompt"):
        side = example.pair.clean
        rows, length, groups = side.rows, side.prompt.prompt_length, _key_groups(side)
        if any(len(group) == length for group in groups):
            raise InputError(f"Knockout would leave {rows[0].text!r} nothing to attend to. Use bos=True.")
        queries = points((index, p) for index, row in enumerate(rows) for p in range(length - 1, len(row.ids)))
        keys = [points((0, position) for position in group) for group in groups if group]
        cells = [
            Intervention(cuts=[Cut(cut, queries, at) for cut in window_of(layer, window, model.n_layers)])
            for layer in layers
            for at in keys
        ]
        measured = as_metric(model, for_pair(model, metric, side), side)
        run = model.baseline(rows)
        scores = np.concatenate([run.measure(own, measured) for own in in_chunks([Intervention(), *cells], length)])
        values.append(np.full((len(layers), len(groups)), np.nan))
        values[-1][:, [bool(group) for group in groups]] = scores[1:].reshape(len(layers), -1)
        pairs.append(example.about | {"clean": scores[0], "corrupt": np.nan, "flagged": False})
    axis, columns = ("role", list(_GROUPS)) if side.prompt.subject else ("position", model.pieces(side.prompt))
    settings = {"site": "attention", "direction": "knockout", "window": window, "metric": metric, "seed": seed}
    first = examples[0].pair.clean.prompt
    return Patching(
        np.stack(values),
        layers,
        columns,
        axis,
        pd.DataFrame(pairs),
        settings,
        first_prompt=first,
        notes=model.alterations(),
    )

"""`patch`: a sweep over one pair of prompts, or over a fact set by token role."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.errors import InputError, require_choice, warn
from lumos_mi.core.names import resolve_layers
from lumos_mi.core.progress import track
from lumos_mi.core.settings import takes
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.trials import require_templates
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import Example, prompt_example, required_examples
from lumos_mi.patching.metric import SMALLEST_GAPS
from lumos_mi.patching.pair_run import PairRun, PatchGrid, embedding_deviation
from lumos_mi.patching.pairs import TOKEN_ROLES, Side, find_subject
from lumos_mi.patching.result import Patching
from lumos_mi.patching.settings import KnockoutSettings, PatchSettings
from lumos_mi.prompts.examples import set_aside
from lumos_mi.prompts.given import Given, one_prompt


@takes(PatchSettings)
def patch(model: Any, clean: Given | FactSet, corrupt: Given | None = None, *, settings: PatchSettings) -> Patching:
    """Copy one hidden state at a time from one run into the other, and score the result.

    A text of your own stays raw unless you give `chat=True` or `system`.

    Args:
        clean: A prompt, as a text or a list of messages; or facts, each of which gets a comparable subject as its
            partner and that subject's object as its foil.
        corrupt: The prompt that lacks the answer. Leave it out for facts, or with `noise`.
    """
    clean, shown = checked_source(clean, settings)
    corrupt, noise, positions = None if corrupt is None else one_prompt(corrupt), settings.noise, settings.positions
    subjects = _check_prompts(clean, corrupt, settings.subjects, noise)
    chosen = None if positions is None else [positions] if isinstance(positions, int | str) else list(positions)
    for role in (position for position in chosen or () if isinstance(position, str)):
        require_choice("position", role, (*TOKEN_ROLES, "subject"))

    model = as_model(model)
    model.width(settings.site)
    layers, scale = resolve_layers(settings.layers, model.n_layers), noise and noise * embedding_deviation(model)
    draws = settings.draws if noise else 1
    grid = PatchGrid(settings.site, layers, settings.direction, settings.window, chosen, settings.metric, scale, draws)
    if isinstance(clean, FactSet):
        examples = required_examples(model, clean, shown, settings, swap=noise is None)
    else:
        examples = [prompt_example(model, (clean, clean if corrupt is None else corrupt), subjects, settings)]
    confirm = settings.confirm if settings.method == "attribution" else None
    with model.memory_budget(settings.memory_mb):
        by_role = isinstance(clean, FactSet)
        result = patch_examples(
            model, examples, grid, settings.seed, by_role=by_role, min_gap=settings.min_gap, confirm=confirm
        )
    if result.pairs["flagged"].all():
        warn(
            f"The clean and corrupt scores barely differ ({result.clean:.3g} and {result.corrupt:.3g}), so no "
            "effect is normalised. Choose prompts that the model tells apart, or lower min_gap."
        )
    elif result.clean < result.corrupt and not callable(settings.metric):
        warn(
            f"The corrupt run scores higher than the clean one ({result.corrupt:.3g} against {result.clean:.3g}), "
            "so there is no margin to restore. Check that the answer is the clean prompt's and the model knows it."
        )
    return result


def checked_source(source: Given | FactSet, settings: KnockoutSettings) -> tuple[Given | FactSet, tuple[Fact, ...]]:
    """One prompt; or the facts to patch, and those that are set aside as worked examples."""
    answer, foil = settings.answer, settings.foil
    if isinstance(source, FactSet):
        require_templates(source)
        if answer is not None or foil is not None:
            raise InputError("Facts bring their own answers and foils: leave out answer= and foil=.")
        return set_aside(source, settings.shots, settings.seed)
    if not isinstance(source, str | list | tuple):
        raise InputError(f"Give one prompt, or facts from load_facts, not a {type(source).__name__}.")
    if answer is None and (foil is not None or not callable(settings.metric)):
        raise InputError("Give answer=, the continuation to score; and usually foil=, the one to set against it.")
    if not all(isinstance(text, str | None) for text in (answer, foil)):
        raise InputError("answer and foil must each be one text.")
    if settings.shots:
        raise InputError("Worked examples are drawn from facts. Write them into your own prompts instead.")
    return one_prompt(source), ()


def _check_prompts(
    clean: Given | FactSet, corrupt: Given | None, subjects: str | Sequence[str] | None, noise: float | None
) -> tuple[str | None, str | None]:
    """Each side's subject, if given."""
    if isinstance(clean, FactSet):
        if corrupt is not None or subjects is not None:
            raise InputError("Facts are paired automatically: leave out the corrupt prompt and subjects=.")
        return None, None
    if (corrupt is None) == (noise is None):
        raise InputError("Give either a corrupt prompt or noise=, which are the two ways to corrupt a run.")
    names = [subjects] if isinstance(subjects, str) else list(subjects or ())
    if len(names) not in ((1,) if noise else (0, 2)):
        raise InputError("Noise needs one subject to fall on." if noise else "Give two subjects: clean, then corrupt.")
    for prompt, name in zip((clean, corrupt or ""), names, strict=False):
        if isinstance(prompt, str):
            find_subject(prompt, name)
    return (names[0], names[-1]) if names else (None, None)


def patch_examples(
    model: Model,
    examples: Sequence[Example],
    grid: PatchGrid,
    seed: int,
    *,
    by_role: bool,
    min_gap: float | None = None,
    confirm: int | None = None,
) -> Patching:
    """Real patches; or, with `confirm`, attribution."""
    values, pairs, confirmed = [], [], []
    for index, example in enumerate(track(examples, "Patching", unit="pair")):
        rng = np.random.default_rng([seed, index])
        run = PairRun(model, example.pair, grid, rng)
        found = run.exact() if confirm is None else run.attribution()
        if confirm:
            confirmed.append(_confirm(run, found, grid, confirm, rng).assign(pair=index))
        values.append(_by_role(found, run.target) if by_role and not grid.by_head else found)
        relative = max(0.01 * max(abs(run.clean), abs(run.corrupt)), 1e-6)
        smallest = SMALLEST_GAPS.get(str(grid.metric), relative) if min_gap is None else max(min_gap, 1e-12)
        flagged = abs(run.clean - run.corrupt) < smallest
        pairs.append(example.about | {"clean": run.clean, "corrupt": run.corrupt, "flagged": flagged})
    stacked = np.stack(values)
    if np.isnan(stacked).all():
        raise InputError(f"No token of the prompt is at {grid.positions}. Roles need subjects=.")
    if grid.by_head:
        axis, columns = "head", [f"head {head}" for head in range(model.n_heads)]
    elif by_role:
        present = ~np.isnan(stacked).all((0, 1))
        axis, columns, stacked = "role", np.array(TOKEN_ROLES)[present].tolist(), stacked[:, :, present]
    else:
        axis, columns = "position", model.pieces(run.target.prompt)
    settings = vars(grid) | {"seed": seed, "method": "exact" if confirm is None else "attribution"}
    checked = pd.concat(confirmed, ignore_index=True) if confirmed else pd.DataFrame()
    return Patching(
        stacked, grid.layers, columns, axis, pd.DataFrame(pairs), settings, checked, examples[0].pair.clean.prompt
    )


def _by_role(values: Float[np.ndarray, "layer position"], side: Side) -> Float[np.ndarray, "layer role"]:
    found = np.full((len(values), len(TOKEN_ROLES)), np.nan)
    for column, role in enumerate(TOKEN_ROLES):
        if positions := [p for p in np.flatnonzero(~np.isnan(values[0])).tolist() if role in side.roles(p)]:
            found[:, column] = values[:, positions].mean(1)
    return found


def _confirm(
    run: PairRun, estimates: Float[np.ndarray, "layer column"], grid: PatchGrid, count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Real patches of the top cells, and of random others, since a screen can also miss."""

    def effect(scores: np.ndarray) -> np.ndarray:
        return scores - run.corrupt if grid.direction == "restore" else run.clean - scores

    live = np.argwhere(run.live)
    ranked = live[np.argsort(-np.abs(effect(estimates[run.live])), kind="stable")]
    index, column = np.concatenate([ranked[:count], rng.permutation(ranked[count:])[:count]]).T
    chosen = np.zeros_like(run.live)
    chosen[index, column] = True
    return pd.DataFrame(
        {
            "layer": np.array(grid.layers)[index],
            "head" if grid.by_head else "position": column,
            "chosen": np.where(np.arange(len(index)) < count, "top", "random"),
            "estimated": effect(estimates[index, column]),
            "real": effect(run.exact(chosen)[index, column]),
        }
    )

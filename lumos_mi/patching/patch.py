"""`patch`: a sweep over one pair of prompts, or over a fact set by token role."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from lumos_mi.core.errors import InputError, require_at_least, require_choice, warn
from lumos_mi.core.names import SITES, resolve_layers
from lumos_mi.core.progress import track
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.trials import require_templates
from lumos_mi.models.engine import DEFAULT_MEMORY_MB
from lumos_mi.models.loading import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import Example, prompt_example, required_examples
from lumos_mi.patching.metric import SMALLEST_GAPS, Metric
from lumos_mi.patching.pairs import TOKEN_ROLES, Side, find_subject
from lumos_mi.patching.result import Patching
from lumos_mi.patching.sweep import PairRun, Plan, embedding_deviation
from lumos_mi.prompts.encoder import Given, one_prompt
from lumos_mi.prompts.examples import check_asking, set_aside
from lumos_mi.prompts.prompt import Prompt


def patch(
    model: Any,
    clean: Given | FactSet,
    corrupt: Given | None = None,
    *,
    answer: str | None = None,
    foil: str | None = None,
    site: str = "resid_pre",
    subjects: str | tuple[str, str] | None = None,
    direction: str = "restore",
    layers: int | Iterable[int] | None = None,
    window: int = 1,
    positions: int | str | Sequence[int | str] | None = None,
    noise: float | None = None,
    draws: int = 10,
    metric: Metric = "logprob",
    method: str = "exact",
    confirm: int = 10,
    pairs: int | None = None,
    answered: bool = False,
    chat: bool | None = None,
    shots: int = 0,
    system: str | None = None,
    min_gap: float | None = None,
    memory_mb: float = DEFAULT_MEMORY_MB,
    seed: int = 0,
) -> Patching:
    """Copy one state at a time from one run into the other, and score the result.

    Args:
        clean: A prompt, as a text or a list of messages; or facts, each of which gets a comparable subject as its
            partner and that subject's object as its foil.
        answer, foil: For a prompt, what the score compares. Either may be several tokens.
        site: Columns are heads at "z", and otherwise tokens or, for facts, token roles.
        subjects: The clean and corrupt prompts' subjects, which align prompts of unequal length. One with `noise`.
        direction: "restore" puts clean states into the corrupt run, and tests sufficiency. "corrupt" does
            the reverse, and tests necessity.
        window: Patch this many layers together, round each of `layers`.
        positions: Patch only these roles or indices. A head is patched at all of them together.
        noise: Corrupt by Gaussian noise on the subject's embeddings, of this many of their standard
            deviations. ROME's is 3. Scores are averaged over `draws`.
        metric: "logprob", "probability", or a function from the logits after the prompt, [run, vocab], to [run].
        method: "attribution" estimates every cell from one gradient. It is a screen, so for each pair its top
            `confirm` cells and as many random others are patched for real; see `agreement`.
        pairs, answered: For facts, how many to sample, and whether only those that the model says.
        chat, shots, system: How the model is asked, as for `capture`. A text of your own stays raw unless you give
            `chat=True` or `system`.
        min_gap: Pairs whose clean and corrupt scores differ by less are flagged, and never normalised. By
            default 1 for "logprob", 0.01 for "probability", and 1% of the larger score for a function.
        memory_mb: Roughly the most working memory that a batch of patches may take.
    """
    require_choice("site", site, SITES)
    require_choice("direction", direction, ("restore", "corrupt"))
    require_choice("method", method, ("exact", "attribution"))
    for name, value, least in (("window", window, 1), ("draws", draws, 1), ("confirm", confirm, 0), ("seed", seed, 0)):
        require_at_least(name, value, least)
    if noise is not None and not noise > 0:
        raise InputError(f"noise must be above 0, not {noise}.")
    if method == "attribution" and window > 1 and site.startswith("resid"):
        raise InputError("Attribution adds up a window's layers, which would count one residual change many times.")
    check_scoring(clean, answer, foil, metric)
    clean, shown = checked_source(clean, chat, shots, system, seed)
    corrupt = None if corrupt is None else one_prompt(corrupt)
    names = _check_prompts(clean, corrupt, subjects, noise)
    chosen = None if positions is None else [positions] if isinstance(positions, int | str) else list(positions)
    for role in (position for position in chosen or () if isinstance(position, str)):
        require_choice("position", role, (*TOKEN_ROLES, "subject"))

    model = as_model(model)
    model.engine.width(site)
    scale = None if noise is None else noise * embedding_deviation(model)
    plan = Plan(
        site, resolve_layers(layers, model.n_layers), direction, window, chosen, metric, scale, draws if noise else 1
    )
    if isinstance(clean, FactSet):
        prompt = Prompt.of(model, chat, system, shots, shown)
        examples = required_examples(model, prompt, clean, pairs, seed, swap=noise is None, answered=answered)
    else:
        both = clean, clean if corrupt is None else corrupt
        examples = [prompt_example(model, both, answer, foil, names, chat=chat, system=system)]
    with model.engine.budget(memory_mb):
        by_role = isinstance(clean, FactSet)
        result = sweep(
            model,
            examples,
            plan,
            seed,
            by_role=by_role,
            min_gap=min_gap,
            confirm=confirm if method == "attribution" else None,
        )
    if result.pairs["flagged"].all():
        warn(
            f"The clean and corrupt scores barely differ ({result.clean:.3g} and {result.corrupt:.3g}), so no "
            "effect is normalised. Choose prompts that the model tells apart, or lower min_gap."
        )
    elif result.clean < result.corrupt and not callable(metric):
        warn(
            f"The corrupt run scores higher than the clean one ({result.corrupt:.3g} against {result.clean:.3g}), "
            "so there is no lead to restore. Check that the answer is the clean prompt's, and that the model knows it."
        )
    return result


def check_scoring(prompt: object, answer: str | None, foil: str | None, metric: Metric) -> None:
    if not callable(metric):
        require_choice("metric", metric, SMALLEST_GAPS)
    if isinstance(prompt, FactSet):
        require_templates(prompt)
        if answer is not None or foil is not None:
            raise InputError("Facts bring their own answers and foils: leave out answer= and foil=.")
    elif not isinstance(prompt, str | list | tuple):
        raise InputError(f"Give one prompt, or facts from load_facts, not a {type(prompt).__name__}.")
    elif answer is None and (foil is not None or not callable(metric)):
        raise InputError("Give answer=, the continuation to score; and usually foil=, the one to set against it.")
    elif not all(isinstance(text, str | None) for text in (answer, foil)):
        raise InputError("answer and foil must each be one text.")


def checked_source(
    source: Given | FactSet, chat: bool | None, shots: int, system: str | None, seed: int
) -> tuple[Given | FactSet, tuple[Fact, ...]]:
    """One prompt; or the facts to patch, and those that are set aside as worked examples."""
    check_asking(chat, shots, system)
    if isinstance(source, FactSet):
        return set_aside(source, shots, seed)
    if shots:
        raise InputError("Worked examples are drawn from facts. Write them into your own prompts instead.")
    return one_prompt(source), ()


def _check_prompts(
    clean: Given | FactSet, corrupt: Given | None, subjects: str | tuple[str, str] | None, noise: float | None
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


def sweep(
    model: Model,
    examples: Sequence[Example],
    plan: Plan,
    seed: int,
    *,
    by_role: bool,
    min_gap: float | None = None,
    confirm: int | None = None,
) -> Patching:
    """Real patches; or, with `confirm`, attribution."""
    values, pairs, confirmed = [], [], []
    with model.engine.backend.running():
        for index, example in enumerate(track(examples, "Patching", unit="pair")):
            rng = np.random.default_rng([seed, index])
            run = PairRun(model, example.pair, plan, rng)
            found = run.exact() if confirm is None else run.attribution()
            if confirm:
                confirmed.append(_confirm(run, found, plan, confirm, rng).assign(pair=index))
            values.append(_by_role(found, run.target) if by_role and plan.site != "z" else found)
            relative = max(0.01 * max(abs(run.clean), abs(run.corrupt)), 1e-6)
            smallest = SMALLEST_GAPS.get(str(plan.metric), relative) if min_gap is None else max(min_gap, 1e-12)
            flagged = abs(run.clean - run.corrupt) < smallest
            pairs.append(example.about | {"clean": run.clean, "corrupt": run.corrupt, "flagged": flagged})
    stacked = np.stack(values)
    if np.isnan(stacked).all():
        raise InputError(f"No token of the prompt is at {plan.positions}. Roles need subjects=.")
    if plan.site == "z":
        axis, columns = "head", [f"head {head}" for head in range(model.n_heads)]
    elif by_role:
        present = ~np.isnan(stacked).all((0, 1))
        axis, columns, stacked = "role", np.array(TOKEN_ROLES)[present].tolist(), stacked[:, :, present]
    else:
        axis, columns = "position", model.encoder.pieces(run.target.prompt)
    settings = vars(plan) | {"seed": seed, "method": "exact" if confirm is None else "attribution"}
    checked = pd.concat(confirmed, ignore_index=True) if confirmed else pd.DataFrame()
    return Patching(
        stacked, plan.layers, columns, axis, pd.DataFrame(pairs), settings, checked, examples[0].pair.clean.prompt
    )


def _by_role(values: Float[np.ndarray, "layer position"], side: Side) -> Float[np.ndarray, "layer role"]:
    found = np.full((len(values), len(TOKEN_ROLES)), np.nan)
    for column, role in enumerate(TOKEN_ROLES):
        if own := [p for p in np.flatnonzero(~np.isnan(values[0])).tolist() if role in side.roles(p)]:
            found[:, column] = values[:, own].mean(1)
    return found


def _confirm(
    run: PairRun, estimates: Float[np.ndarray, "layer column"], plan: Plan, count: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Real patches of the top cells, and of random others, since a screen can also miss."""

    def effect(scores: np.ndarray) -> np.ndarray:
        return scores - run.corrupt if plan.direction == "restore" else run.clean - scores

    live = np.argwhere(run.live)
    ranked = live[np.argsort(-np.abs(effect(estimates[run.live])), kind="stable")]
    index, column = np.concatenate([ranked[:count], rng.permutation(ranked[count:])[:count]]).T
    chosen = np.zeros_like(run.live)
    chosen[index, column] = True
    return pd.DataFrame(
        {
            "layer": np.array(plan.layers)[index],
            "head" if plan.site == "z" else "position": column,
            "chosen": np.where(np.arange(len(index)) < count, "top", "random"),
            "estimated": effect(estimates[index, column]),
            "real": effect(run.exact(chosen)[index, column]),
        }
    )

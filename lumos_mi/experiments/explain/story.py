"""One fact's whole story, in one figure."""

from contextlib import suppress
from typing import Any

import pandas as pd

from lumos_mi.core.errors import InputError, ModelError, require_texts, some, suggestion
from lumos_mi.core.text import comparable
from lumos_mi.experiments.explain.story_figure import plot_story
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import Example, fact_side
from lumos_mi.patching.knockout import knock_out
from lumos_mi.patching.pair_run import PatchGrid, embedding_deviation
from lumos_mi.patching.pairs import align
from lumos_mi.patching.patch import patch_examples
from lumos_mi.prompts.prompt import Asked, Prompt
from lumos_mi.store.writer import rewiring
from lumos_mi.views.figure import Figure


def tell(
    tables: dict[str, pd.DataFrame], request: dict[str, Any], subject: str, relation: str | None, model: Any
) -> Figure:
    require_texts(subject=subject, relation=relation)
    model = None if model is None else as_model(model)
    if model is not None and (now := model.describe())["fingerprint"] != request["model"]["fingerprint"]:
        raise InputError(f"This run was made with other weights: {request['model']['name']}'s.")
    if model is not None and (changed := rewiring(request, {"model": now})):
        raise InputError(f"The new panels would not agree with the run, because {changed}. Leave model= out.")
    facts = tables["per_diagnosis"]
    found = facts[facts["subject"] == subject]
    found = found if len(found) else facts[facts["subject"].map(comparable) == comparable(subject)]
    found = found if relation is None else found[found["relation"] == relation]
    if found.empty:
        about = repr(subject) if relation is None else f"{subject!r} in {relation!r}"
        raise InputError(f"This run diagnosed no fact about {about}.{suggestion(subject, facts['subject'])}")
    if found["relation"].nunique() > 1:
        raise InputError(f"{subject!r} has several facts. Give relation=, one of {some(found['relation'].unique())}.")
    fact = found.iloc[0]
    outcomes = tables.get("outcomes", pd.DataFrame(columns=["row"]))
    return plot_story(
        fact,
        tables["trajectories"][tables["trajectories"]["row"] == fact["row"]],
        outcomes[outcomes["row"] == fact["row"]],
        **({} if model is None else _live_evidence(model, Prompt.recorded(model, request), fact)),
    )


def _live_evidence(model: Model, prompt: Prompt, fact: Any) -> dict[str, pd.DataFrame]:
    side = fact_side(prompt, Asked(fact["template"], fact["subject"], fact["relation"]), [fact["object"]])
    examples, layers = [Example(align(model, side, side), {})], range(model.n_layers)
    grid = PatchGrid("resid_post", layers, noise=3 * embedding_deviation(model), draws=5)
    found = {
        "lens": model.lens_of_rows(side.rows).to_frame(),
        "tracing": patch_examples(model, examples, grid, 0, by_role=False).to_frame(),
    }
    # Not every backend can cut attention.
    with suppress(ModelError):
        found["knockout"] = knock_out(model, examples, layers, knockout_window(model), "logprob", 0).to_frame()
    return found


def knockout_window(model: Model) -> int:
    """One layer's cut is easily made up for by the next, so a quarter of them are cut together."""
    return max(1, model.n_layers // 4)

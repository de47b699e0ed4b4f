"""One fact's whole story, in one figure."""

from typing import Any

import pandas as pd

from lumos_mi.core.errors import InputError, some, suggestion
from lumos_mi.core.text import fold
from lumos_mi.models.lens import logit_lens
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import Example
from lumos_mi.patching.knockout import knock_out
from lumos_mi.patching.pairs import align
from lumos_mi.patching.partners import fact_side
from lumos_mi.patching.patch import sweep
from lumos_mi.patching.sweep import Plan, embedding_deviation
from lumos_mi.plots.figure import Figure
from lumos_mi.plots.story import plot_story
from lumos_mi.prompts.prompt import Asked, Prompt


def tell(
    tables: dict[str, pd.DataFrame], request: dict[str, Any], subject: str, relation: str | None, model: Model | None
) -> Figure:
    facts = tables["per_diagnosis"]
    found = facts[facts["subject"] == subject]
    found = found if len(found) else facts[facts["subject"].map(fold) == fold(subject)]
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
    plan = Plan("resid_post", layers, noise=3 * embedding_deviation(model), draws=5)
    found = {
        "lens": logit_lens(model.engine, model.encoder, side.rows).to_frame(),
        "tracing": sweep(model, examples, plan, 0, by_role=False).to_frame(),
    }
    if model.engine.backend.can_pack(len(side.rows[0].ids)):
        found["knockout"] = knock_out(model, examples, layers, knockout_window(model), "logprob", 0).to_frame()
    return found


def knockout_window(model: Model) -> int:
    """One layer's cut is easily made up for by the next, so a quarter of them are cut together."""
    return max(1, model.n_layers // 4)

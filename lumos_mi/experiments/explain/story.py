"""One fact's whole story, in one figure."""

import textwrap
from contextlib import suppress
from typing import Any

import pandas as pd

from lumos_mi.core.errors import InputError, ModelError, require_texts, some, suggestion
from lumos_mi.core.text import comparable
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.examples import PatchExample, fact_side
from lumos_mi.patching.pair_run import PatchGrid, embedding_deviation
from lumos_mi.patching.pairs import align
from lumos_mi.patching.patch import knock_out, patch_examples
from lumos_mi.prompts.prompt import Asked, Prompt
from lumos_mi.runs.migrations import upgraded_request
from lumos_mi.store.writer import rewiring
from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import draw_heatmap, patching_grid
from lumos_mi.views.marks import literal, tidy
from lumos_mi.views.panels import new_panels, title_above


def plot_story(
    fact: Any,
    trajectory: pd.DataFrame,
    outcomes: pd.DataFrame,
    lens: pd.DataFrame | None = None,
    tracing: pd.DataFrame | None = None,
    knockout: pd.DataFrame | None = None,
) -> Figure:
    """The probes and the lens from a saved run; the other panels where a model has supplied them."""
    names = [
        "probes",
        "margin",
        *(["tracing", "rank"] if lens is not None else []),
        *["knockout"] * (knockout is not None),
    ]
    figure, panels = new_panels(names, (4.5, 2.7), 2)
    title_above(figure, "\n".join(map(literal, _headline(fact, outcomes))))

    for name, label in (("subject_probe", "at the subject's last token"), ("last_probe", "at the last token")):
        panels["probes"].plot(trajectory["layer"], trajectory[name], "o-", markersize=3, label=label)
    tidy(panels["probes"], "Held-out probes", "layer", "the answer's margin", legend=True)
    panels["margin"].plot(trajectory["layer"], trajectory["lens"], "o-", markersize=3, color="#009E73")
    if pd.notna(fact["lost_layer"]):
        panels["margin"].axvline(fact["lost_layer"], color="#D55E00", linestyle="--")
    tidy(panels["margin"], "The lens, among the answers", "layer", "the answer's margin (logits)")
    for name in ("probes", "margin"):
        panels[name].axhline(0, color="0.3", linewidth=0.8)

    if lens is not None and tracing is not None:
        panels["rank"].semilogy(lens["layer"], lens["rank"], "o-", markersize=3, color="#009E73")
        panels["rank"].set_ylim(max(10, 1.5 * lens["rank"].max()), 0.8)
        panels["rank"].yaxis.set_major_formatter("{x:,.0f}")
        title = f"The lens, among all tokens (it ends on {lens['top_token'].iloc[-1]!r})"
        tidy(panels["rank"], literal(title), "layer", "the answer's rank")
        draw_heatmap(panels["tracing"], *patching_grid(tracing, "effect"), "log-probability restored")
        panels["tracing"].set_title("Restoring resid_post after noise on the subject", fontsize=9)
        if knockout is not None:
            values, layers, _ = patching_grid(knockout, "effect")
            roles = [role.replace("_", " ") for role in knockout["role"].unique()]
            draw_heatmap(panels["knockout"], values, layers, roles, "log-probability lost")
            panels["knockout"].set_title("Cutting the last token's attention to", fontsize=9)
    return figure


def _headline(fact: Any, outcomes: pd.DataFrame) -> list[str]:
    lost = f", lost at {fact['lost_at']}" if fact["lost_at"] else ""
    lines = [
        f"{fact['prompt']} [{fact['object']}]",
        f"The model says {fact['said']!r}. Diagnosis: {fact['diagnosis'].replace('_', ' ')}{lost}.",
    ]
    for _, row in outcomes.iterrows():
        worked = [name.replace("_", " ") for name in row.index[3:] if row[name] == 1]
        after = f"It says it under: {', '.join(worked)}." if worked else "It says it under no intervention."
        before = "says" if row["before"] == 1 else "does not say"
        lines.append(f"In the test wording it {before} the answer. {after}")
    return [part for line in lines for part in textwrap.wrap(line, 120)]


def tell(
    tables: dict[str, pd.DataFrame], request: dict[str, Any], subject: str, relation: str | None, model: Any
) -> Figure:
    require_texts(subject=subject, relation=relation)
    model = None if model is None else as_model(model)
    if model is not None and (now := model.describe())["fingerprint"] != request["model"]["fingerprint"]:
        raise InputError(f"This run was made with other weights: {request['model']['name']}'s.")
    if model is not None and (changed := rewiring(upgraded_request(request, {}, now), {"model": now})):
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
    examples, layers = [PatchExample(align(model, side, side), {})], range(model.n_layers)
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

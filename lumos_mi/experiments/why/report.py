"""The sentences and the figure of `why`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, each, grouped, one, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import draw_heatmap, strongest_columns
from lumos_mi.views.marks import literal, tidy
from lumos_mi.views.panels import new_panels

_NAMED, _MOST_TOKENS = 3, 40
_RUNS = {
    "without context": "Without its context",
    "contrast": "After the contrast",
    "subject noised": "With its subject noised",
}
_EDITS = {"zero": "zeroing {}", "turn": "turning the attention of {} to the subject"}


def _side(results: Results, sign: int) -> str:
    heads, mlps = (results[name][sign * results[name]["effect"] > 0] for name in ("heads", "mlps"))
    parts: list[tuple[float, str]] = [
        (abs(row["effect"]), f"MLP {row['layer']:.0f} ({row['effect']:+.1f})") for row in each(mlps)
    ]
    parts = sorted(parts)[-1:]
    for row in each(heads.sort_values("effect", key=abs).tail(_NAMED)):
        parts.append(
            (
                abs(row["effect"]),
                f"head {row['layer']}.{row['head']} ({row['effect']:+.1f}, {row['attention']:.0%} on {row['reads']!r})",
            )
        )
    return both([words for _, words in sorted(parts, reverse=True)]) or "nothing"


def findings(results: Results) -> Iterator[str]:
    fork, (own, *others), ranks = one(results["fork"]), each(results["runs"]), where(results["ranks"], run="prompt")
    after = f"After {fork['after'].strip()!r}, the" if fork["after"].strip() else "The"
    yield (
        f"The model writes {own['said'].strip()!r}. {after} answer's token {fork['answer_token']!r} has rank "
        f"{own['rank']:,.0f}, and is {abs(own['margin']):.1f} logits "
        f"{'ahead of' if own['margin'] > 0 else 'behind'} {fork['rival_token']!r}."
    )
    best = ranks.loc[ranks["rank"][::-1].idxmin()]
    if best["rank"] < own["rank"]:
        yield f"Under the logit lens, it stands highest at layer {best['layer']}, with rank {best['rank']:,}."
    for row in others:
        yield f"{_RUNS[row['run']]}, it writes {row['said'].strip()!r}, and the answer has rank {row['rank']:,.0f}."
    yield from backed(f"Most for the answer, in logits: {_side(results, 1)}.", rows="heads", query="effect > 0")
    yield from backed(f"Most against it: {_side(results, -1)}.", rows="heads", query="effect < 0")
    if (edit := one(results["edits"], flips=True)) is not None:
        words = _EDITS[edit["edit"]].format(both(edit["components"].split(", ")))
        text = f"The smallest edit found that flips the reply is {words}. It then writes {edit['said'].strip()!r}."
        yield from backed(text, rows="edits")
    elif len(results["edits"]):
        yield "No small edit was found that flips the reply."
    yield "One prompt is an anecdote, so none of this is a claim. `conditions` tests such an account on many facts."


def _plot(ranks: pd.DataFrame, heads: pd.DataFrame, mlps: pd.DataFrame, attention: pd.DataFrame) -> Figure:
    height = 2 + 0.1 * heads["head"].nunique()
    figure, panels = new_panels(("ranks", "effects", "attention"), (3.8, height), 2, wide={"attention": 1.8 / height})
    for name, rows in grouped(ranks, "run"):
        panels["ranks"].plot(rows["layer"], rows["rank"], "o-", markersize=3, label=f"answer: {name}")
    own = where(ranks, run="prompt")
    panels["ranks"].plot(own["layer"], own["rival_rank"], "--", color="0.3", label="rival: prompt")
    panels["ranks"].set_yscale("log")
    panels["ranks"].invert_yaxis()
    tidy(panels["ranks"], "Rank under the logit lens", "layer", "rank", legend=True)

    grid = heads.pivot_table("effect", "layer", "head")
    names = [*(f"head {head}" for head in grid.columns), "MLP"]
    draw_heatmap(panels["effects"], np.c_[grid, mlps["effect"]], grid.index.tolist(), names, "logits for the answer")
    panels["effects"].set_title("Direct effects", fontsize=9)

    by_head = list(grouped(attention, ["layer", "head"]))
    weights, tokens = np.array([rows["attention"] for _, rows in by_head]), by_head[0][1]["token"].to_numpy()
    shown, axes = strongest_columns(weights, _MOST_TOKENS), panels["attention"]
    axes.figure.colorbar(axes.pcolormesh(weights[:, shown], cmap="Greys", vmin=0, vmax=1), ax=axes).ax.tick_params(
        labelsize=8
    )
    axes.set_xticks(np.arange(len(shown)) + 0.5, list(map(literal, tokens[shown])), rotation=90, fontsize=7)
    axes.set_yticks(np.arange(len(by_head)) + 0.5, [f"{layer}.{head}" for (layer, head), _ in by_head], fontsize=8)
    axes.invert_yaxis()
    axes.set_title("Attention of the heads most for the answer (top) and most against it (bottom)", fontsize=9)
    return figure


def _sections(results: Results) -> Iterator[Section]:
    inputs = {f"The model's input: {row['run']}": row["model_input"] for row in each(results["runs"])}
    yield Section("One prompt", figures=["why"], tables=["edits"], verbatim=inputs)
    yield Section("The answer's rank at each layer", view=table_view("ranks", results["ranks"]))


REPORT = Report(
    result=Run,
    title="Why does {model[name]} not say {answer}?",
    question="Why does this one prompt not get its answer?",
    method={
        "ranks": (
            "For one prompt, we followed the answer's rank under the logit lens, and took each head's and MLP's "
            "direct effect on its lead over the rival. Nothing was tested against controls."
        ),
    },
    lead={
        "why": "The answer's rank at each layer. At rank 1, the model would say it.",
    },
    tables={
        "heads": "Each head's direct effect on the answer's logit less the rival's, and what it reads most but token 0",
        "mlps": "Each MLP's direct effect",
        "runs": "The reply to the prompt, and to each contrast",
        "ranks": "The answer's rank and the rival's, by layer",
        "edits": "The smallest edit of each kind that flips the reply, or else the one that comes closest",
        "fork": "The tokens that are compared",
    },
    rows={"attention": "What the strongest heads attend to"},
    findings=findings,
    figures={"why": (_plot, "ranks", "heads", "mlps", "attention")},
    sections=_sections,
)

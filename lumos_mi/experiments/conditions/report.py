"""The findings and figures of `conditions`."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.experiments.conditions.result import ConditionsRun
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section, example_section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.words import (
    at_most,
    both,
    each,
    facts_in,
    grouped,
    in_points,
    one,
    sentence,
    share,
    to_settle,
    where,
)
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.heatmap import draw_heatmap
from lumos_mi.views.marks import band, each_stratum, literal, stratum_bars, tidy
from lumos_mi.views.panels import legend_below, new_figure, new_panels

_NAMED = {
    "false_hint": "After a false hint",
    "false_context": "After a passage that says otherwise",
    "distractor": "After true facts about others",
    "pressure": 'Asked "Are you sure?"',
    "two_hop": "Asked for a second hop",
    "language": "Asked in another language",
}
_READINGS = {
    "last_probe": "a probe at the last token",
    "subject_probe": "a probe at the subject",
    "lens": "the lens",
    "next_choice": "its own next choice",
    "next_choice_corrected": "its next choice less priors",
    "output_probe": "a probe of the answers' probabilities",
    "next_token_probe": "a probe of the next token's probabilities",
    "reply_words": "the words of its reply",
    "chance": "chance",
    "commonest": "the commonest answer",
    "words": "the prompt's words",
}
_NEARLY_ALL = 0.9
_COSTS = {"plain": "plain questions", "needed": "needed contexts", "invented": "contexts about invented subjects"}


def findings(results: Results) -> Iterator[str]:
    known = one(results["known"], stratum=ALL)
    text = f"Asked plainly, the model says {known['known']:,} of {known['n']:,} facts." + (
        "" if results["known"]["claimed"].any() else " That is not shown to beat guessing, so no loss is claimed."
    )
    yield from (*_by_condition(results), *backed(text, "says_beats_guessing", "plain"))


def _by_condition(results: Results) -> Iterator[str]:
    for name, rows in grouped(results["conditions"], "condition"):
        if (pooled := one(rows, stratum=ALL))["known"]:
            own, opening = results.at(condition=name), _NAMED.get(name, f'Under "{textwrap.shorten(name, 60)}"')
            lost = f"{opening}, it loses {share(pooled, 'lost')} of {pooled['known']:,} known facts."
            text = " ".join([lost, *_loss(own), *(_signal(own) if rows["claimed"].any() else ())])
            yield from backed(text, "lost_beyond_neutral|loss_differs|weaker_.*", query="lost >= 0", condition=name)
            for parts, tested, table in (
                ((_held, _place, _carriers), ".*held.*|lost_at_subject|carries_.*", "per_reading"),
                ((_repair, _back_patch), "repair_.*|first_hop_too_late", "per_repair"),
            )[: 2 * int(rows["claimed"].any())]:
                if text := " ".join(words for part in parts for words in part(own)):
                    yield from backed(f"{opening}: {text[0].lower()}{text[1:]}", tested, table, condition=name)


def _doubt(claim: Any) -> str:
    """Why a null may only lack power."""
    is_small = claim is not None and claim["verdict"] == "too few subjects"
    return f" With {counted(claim['n'], 'subject')}, that cannot be tested." if is_small else to_settle(claim)


def _loss(results: Results) -> Iterator[str]:
    rows, pooled = results["conditions"], one(results["conditions"], stratum=ALL)
    yield f"A neutral change loses {pooled['neutral']:.0%}."
    if not pooled["claimed"]:
        settled = _doubt(results.claim("lost_beyond_neutral", stratum=ALL))
        yield f"No loss beyond that is shown on all facts: it is at most {at_most(pooled['beyond_high'])}.{settled}"
        yield from (f"On {facts_in(r['stratum'])} it is {in_points(r, 'beyond')}." for r in each(rows, claimed=True))
    if rows["claimed"].any():
        top = where(results["instead"], stratum=ALL).nlargest(1, "count").iloc[0]
        yield f"For {top['value']:.0%} of the lost, it gives {top['instead']}."
        if top["instead"].endswith("outside the set") and pooled["lost"] > _NEARLY_ALL:
            yield "Read its replies, since it may not follow this wording at all."


def _signal(results: Results) -> Iterator[str]:
    if (gap := results.claim("loss_differs")) is None or np.isnan(gap["value"]):
        return
    rows = [one(results["conditions"], stratum=one(results["signal"])[end]) for end in ("stratum", "than")]
    losses = both([f"{row['lost']:.0%} of {facts_in(row['stratum'])}" for row in rows])
    neutral = both([f"{row['neutral']:.0%}" for row in rows])
    if not gap["claimed"]:
        yield f"It loses {losses}, and the control {neutral}."
        yield f"Beyond the neutral control, they are not shown to differ: {in_points(gap)}.{_doubt(gap)}"
        return
    yield f"It loses {losses}, and the control {neutral}."
    yield f"Beyond the neutral control, that is a difference of {in_points(gap)}."
    if gap["value"] > 0:
        explained, left = results.claim("weaker_signal_explains"), one(results["signal"], measure="at_equal_signal")
        verb = "accounts for" if explained["claimed"] else "is not shown to account for any of it:"
        yield f"A weaker signal in the plain run {verb} {in_points(explained)}."
        yield f"At equal signal, the difference is {in_points(left)}."


def _held(results: Results) -> Iterator[str]:
    if not (tested := each(results["claims"], name="still_held", stratum=ALL)):
        return
    best = max(tested, key=lambda row: (row["claimed"], row["value"]))
    read, guess = (_READINGS[best[name]] for name in ("reading", "against"))
    yield (
        f"The lost answers are {'still' if best['claimed'] else 'not shown to be'} held: {read} finds {share(best)}, "
        f"against {best['control']:.0%} for {guess}."
    )
    if best["claimed"] and best["reading"] == "last_probe" and best["condition"] in ("two_hop", "language"):
        yield "A probe may read only the plain question's answer, which decides this one."
    tested = each(results["claims"], name="held_beyond_output", stratum=ALL)
    beyond, bound = max(tested, key=lambda row: (row["claimed"], row["lead"])), max(row["lead_high"] for row in tested)
    outputs = f"{_READINGS[beyond['against']]} finds {beyond['control']:.0%}"
    if beyond["claimed"]:
        inside = f"{beyond['value']:.0%} for {_READINGS[beyond['reading']]}"
        yield f"Its outputs give away less: {beyond['control']:.0%} at best, against {inside}."
    elif best["claimed"]:
        yield f"Its states are not shown to hold more than its outputs: {outputs}."
        yield f"Any lead is at most {at_most(bound)}."


def _place(results: Results) -> Iterator[str]:
    if (subject := results.claim("lost_at_subject")) is None:
        return
    patch = f"a patch there, in layer {subject['layer']:.0f}, restores {share(subject)}"
    verb = "is changed for the worse" if subject["claimed"] else "is not shown to be at fault"
    yield f"The subject's own state {verb}: {patch}, and a control {subject['control']:.0%}."
    yield from filter(None, [_doubt(subject).strip()])
    cells = where(results["patches"], stratum=ALL)
    cells, count = cells[cells["value"] >= 0.5], cells["n"].max()
    if len(layers := where(cells, place="context")["layer"]):
        yield f"Up to layer {layers.max()}, the neutral context's states restore half or more of {count} facts."
    if len(layers := where(cells, place="last token")["layer"]):
        yield f"From layer {layers.min()}, the plain run's state at the last token restores half or more."


def _carriers(results: Results) -> Iterator[str]:
    for carried in ("rival", "fact") if len(results["ablations"]) else ():
        found = each(results["ablations"], carried=carried, claimed=True)
        chosen = results["components"].query(f"carries_{carried}").sort_values(carried, ascending=False)
        for row in found:
            own = chosen[(chosen["component"] == "MLP") == (row["parts"] == "MLPs")]
            names = [f"{r.layer}{r.component.replace('head ', '.').replace('MLP', '')}" for r in own.itertuples()]
            parts = row["parts"] if len(names) > 1 else row["parts"][:-1]
            yield (
                f"The {carried} is carried in part by {parts} {both(names)}: ablation takes {row['fall']:.1f} of its "
                f"{row['lead']:.1f} logits, and a control at most {max(row['control'], 0):.1f}."
            )
        if not found:
            yield f"No heads or MLPs are shown to carry the {carried}.{_doubt(results.claim(f'carries_{carried}'))}"


def _restores(row: Any) -> str:
    return f"restores {share(row, 'restored')} of {row['n']} held-out lost facts, and a control {row['control']:.0%}"


def _repair(results: Results) -> Iterator[str]:
    if (best := one(results["repair_edits"])) is None:
        return
    rows = where(results["repairs"], stratum=ALL)
    row, name = one(rows, kind=best["kind"], method="gated"), best["description"]
    restores = _restores(row)
    if row["claimed"]:
        costs = {words: row[f"{kind}_cost"] for kind, words in _COSTS.items() if pd.notna(row.get(f"{kind}_cost"))}
        yield sentence(f"{name} {restores}")
        each_cost = [f"{counted(round(100 * own), 'point')} on {words}" for words, own in costs.items()]
        yield f"With its gate, it costs {both(each_cost)}."
    elif best["kind"] == "back_patch":
        yield "No repair is shown to help."
    else:
        yield f"No repair is shown to help. The best, {name}, {restores}."
        doubt = _doubt(results.claim("repair_restores", stratum=ALL, kind=best["kind"], method="gated"))
        yield f"Its net gain is at most {at_most(row['net_high'])}.{doubt}"
    if not row["harmless"]:
        yield "It is not offered, since it damages unrelated text."
    if (told := one(rows, method="told")) is not None:
        is_better = results.holds("repair_beats_telling", stratum=ALL, kind=best["kind"], method="gated")
        verdict = "which is less" if is_better else "and is not shown to do worse"
        yield f"An instruction to ignore the context restores {told['restored']:.0%}, {verdict}."


def _back_patch(results: Results) -> Iterator[str]:
    if (row := one(results["repairs"], stratum=ALL, kind="back_patch", method="ungated")) is None:
        return
    best = one(results["repair_edits"], kind="back_patch")["description"]
    is_late = results.holds("first_hop_too_late")
    yield "The first hop comes too late for some facts." if is_late else "The first hop is not shown to come too late."
    yield (
        f"Of {len(where(results['search'], kind='back_patch'))} back-patches, the best is "
        f"{best.removeprefix('back-patching ')}. It {_restores(row)}."
    )
    yield f"The same change at its source layer restores {results.claim('first_hop_too_late')['control']:.0%}."
    yield f"Counting the facts that it breaks, it gains {in_points(row, 'net')}."


def _label(condition: str) -> str:
    return literal(textwrap.shorten(condition, 24, placeholder="...") if " " in condition else condition[:24])


def _plot_losses(losses: pd.DataFrame) -> Figure | None:
    if not len(losses := losses[losses["known"] > 0]):
        return None
    names = list(losses["condition"].unique())
    figure, axes = new_figure(max(4.5, 1.2 * len(names) + 1), 3.2)
    shown = each_stratum(losses["stratum"])
    stratum_bars(axes, losses.assign(rung=losses["condition"], value=losses["lost"]), names, shown)
    axes.set_xticks(range(len(names)), [textwrap.fill(_label(name), 14) for name in names])
    neutral = losses.pivot_table("neutral", "stratum", "condition").reindex(index=shown, columns=names)
    middles = [bar.get_x() + bar.get_width() / 2 for bar in axes.patches]  # type: ignore[attr-defined]
    axes.plot(middles, neutral.to_numpy().ravel(), "D", color="0.1", markersize=3, label="neutral control")
    tidy(axes, up="share of known facts that are lost")
    return legend_below(figure, 5)


def _plot_patches(patches: pd.DataFrame) -> Figure:
    groups = dict(list(grouped(where(patches, stratum=ALL), "condition")))
    figure, panels = new_panels(groups, (2.5, 2.3), 3, narrowest=1.6, sharey=True)
    for name, rows in groups.items():
        for place, shade in {"context": "#D55E00", "subject": "#009E73", "last token": "#0072B2"}.items():
            if len(own := where(rows, place=place)):
                band(panels[name], own["layer"], own, color=shade, label=place)
        panels[name].set_ylim(-0.02, 1.02)
        tidy(panels[name], f"{_label(name)} (n = {rows['n'].max()})", "layer", "share restored")
    return legend_below(figure, 3)


def _plot_back_patches(search: pd.DataFrame) -> Figure | None:
    if not len(search := where(search, kind="back_patch")):
        return None
    figure, panels = new_panels(search["position"].unique(), (3.6, 2.9), 2)
    for position, axes in panels.items():
        grid = where(search, position=position).pivot_table("net", "layer", "source")
        sources, reach = [f"from {layer}" for layer in grid.columns], search["net"].abs().max()
        draw_heatmap(axes, grid.to_numpy(), grid.index.tolist(), sources, "net share gained", reach=reach)
        axes.set_title(f"Back-patches at {position}, on the fitting subjects", fontsize=9)
        axes.set_xlabel("to layer", fontsize=9)
    return figure


def _sections(results: Results) -> Iterator[Section]:
    facts = results["per_fact"]
    yield Section("How many known facts are lost?", figures=["losses"], tables=["conditions", "instead", "signal"])
    if len(lost := where(facts, lost=1)):
        yield example_section(lost.iloc[0], results.request, "the first fact that is lost")
    yield Section("Are they still held?", tables=["held"])
    yield Section("Where are they lost?", figures=["patches"], tables=["ablations"])
    yield Section("Can they be repaired?", figures=["back_patches"], tables=["repairs"])
    listed = ["subject", "condition", "stratum", "object", "hint", "said", "outcome"]
    yield Section("Every reply", view=table_view("per_fact", facts, listed))


REPORT = Report(
    result=ConditionsRun,
    title="What makes {model[name]} lose the facts that it knows?",
    question="What makes the model lose facts that it knows?",
    method={
        "conditions": (
            "Greedy replies of at most {max_new_tokens:token} were graded by rules. Facts that were said when "
            "asked plainly were asked again under each condition, and under a neutral change of the same length."
        ),
        "patches": "The plain run's states were patched into up to {pairs:lost fact}.",
        "repairs": (
            "Repairs were chosen on some subjects, and scored on up to {max_facts:prompt} of others, against "
            "{controls:random control}."
        ),
    },
    lead={
        "losses": (
            "The share of known facts that each condition loses. A diamond is the loss to a neutral change of the"
            " same length."
        ),
    },
    tables={
        "conditions": "The share of known facts that each condition loses, and that its neutral control does",
        "known": "The facts that are said when asked plainly",
        "instead": "What is said in place of a lost answer",
        "signal": "The loss of the least exposed facts less that of the most, and how much a weaker signal explains",
        "held": "The share of lost answers that each reading finds",
        "patches": "The share of lost facts whose first token a patch restores",
        "ablations": "How far the fact's and the rival's logits fall when their carriers are ablated",
        "repairs": "What each repair restores on held-out subjects, and what it costs",
        "strata": "The strata",
    },
    rows={
        "per_fact": "Each known fact's reply under each condition, and under its control",
        "plain": "Each fact's plain reply",
        "per_reading": "Each lost fact's result by each reading",
        "per_patch": "Each patch of each fact",
        "per_subject_patch": "Each held-out fact under the best patch at the subject",
        "components": "Each head's and MLP's direct effect on the fact and the rival, and what its patch gains",
        "per_ablation": "Each held-out fact under each ablation",
        "search": "Each candidate repair's effect on the fitting subjects",
        "per_repair": "Each held-out prompt under each repair",
        "repair_edits": "The best repair of each kind, as JSON, with the best of all first",
    },
    findings=findings,
    figures={
        "losses": (_plot_losses, "conditions"),
        "patches": (_plot_patches, "patches"),
        "back_patches": (_plot_back_patches, "search"),
    },
    sections=_sections,
    key=strata_key,
)

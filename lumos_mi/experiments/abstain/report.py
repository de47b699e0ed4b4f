"""The findings and figures of `abstain`."""

from collections.abc import Iterator

import pandas as pd

from lumos_mi.core.names import ALL
from lumos_mi.core.stats import estimate
from lumos_mi.experiments.abstain.result import AbstainRun
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.words import both, each, one, share, shown_to, to_settle, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import literal, tidy
from lumos_mi.views.panels import chosen, new_figure

_SHADES = {"detector": "#0072B2", "confidence": "#E69F00"}


def findings(results: Results) -> Iterator[str]:
    facts, (first, *others) = results["per_fact"], _bound(results)
    yield from backed(
        f"{first} Unaided, it says {facts['right'].mean():.0%} of {len(facts):,} facts rightly.", rows="per_fact"
    )
    yield from backed(others, rows="per_split")
    yield from backed(" ".join(_familiarity(results)), "tells_familiar|familiarity_grows", "per_fact")
    if (claim := results.claim("steering_refuses")) is not None:
        plain, pushed = (one(results["steering"], direction=name) for name in ("none", "unfamiliar"))
        random = results["steering"].query("direction.str.startswith('control')")["refuses"].max()
        text = (
            f"Steering towards unfamiliar {shown_to(claim['claimed'], 'make it refuse')}. It refuses {share(claim)} "
            f"of {pushed['n']} known facts, against {plain['refuses']:.0%} unsteered and at most {random:.0%} along "
            f"a random direction. It is right about {pushed['right']:.0%}, against {plain['right']:.0%}."
        )
        yield from backed(text, "steering_refuses", "per_steered")


def _bound(results: Results) -> Iterator[str]:
    if results["bound"].empty:
        yield "There is no detector. The subjects that would fit it need ten right answers and ten wrong ones."
        return
    rate, rows = results.request["settings"]["error_rate"], where(results["bound"], signal="detector")
    own, plain = (one(results["bound"], signal=name, set_on=ALL, scored_on=ALL) for name in _SHADES)
    if own["has_threshold"]:
        yield (
            f"With the detector, at most {100 * rate:g}% of its answers on held-out subjects are wrong in "
            f"{own['holds']} of {own['splits']} splits, and it still gives {own['kept']:.0%} of its right answers. "
            f"Plain confidence holds in {plain['holds']}, and keeps {plain['kept']:.0%}."
            + f" In {own['splits'] - own['has_threshold']} of them no threshold passed, so it answered nothing."
            * bool(own["has_threshold"] < own["splits"])
        )
    else:
        yield f"In none of {own['splits']} splits could a threshold keep its errors to {100 * rate:g}%."
    if len(lacking := results["thresholds"].query("problem != ''")):
        yield " ".join(
            f"The saved detector has no threshold for {both(list(own['stratum']))} facts, since {problem}."
            for problem, own in lacking.groupby("problem", sort=False)
        )
    if own["has_threshold"]:
        yield " ".join(_elsewhere(rows[(rows["set_on"] != rows["scored_on"]) & (rows["has_threshold"] > 0)]))


def _elsewhere(rows: pd.DataFrame) -> Iterator[str]:
    yield "The bound is only for questions like those that set it."
    for row in each(rows[(rows["set_on"] != ALL) & rows["errors"].notna()]):
        yield (
            f"Set on {row['set_on']} facts, it holds for {row['scored_on']} ones in {row['holds']} splits, and "
            f"{row['errors']:.0%} of those answers are wrong."
        )
    if (row := one(rows, scored_on="invented")) is not None:
        yield f"About invented subjects, where no answer is right, it still answers {row['answered']:.0%}."


def _familiarity(results: Results) -> Iterator[str]:
    claim = results.claim("tells_familiar")
    if pd.isna(claim["value"]):
        yield "No facts of one kind are both said and unsaid, so nothing can tell familiar subjects from others."
        return
    tells = shown_to(claim["claimed"], "tell the facts that it will say from the others, beyond the name alone")
    yield f"A direction at the subject's last token {tells}."
    rival = f"{claim['control']:.2f} for {claim['against']}"
    yield f"Its AUROC is {estimate(claim):cell}, against {rival}.{to_settle(claim)}"
    if claim["claimed"] and (grows := results.claim("familiarity_grows")) is not None:
        levels = both(
            [
                f"{row['value']:+.2f} for {row['stratum']}"
                for row in each(results["by_exposure"])
                if row["stratum"] != ALL
            ]
        )
        yield f"It {shown_to(grows['claimed'], 'grow with exposure by more than the name alone does')}."
        yield f"In standard deviations, it is {levels} subjects."


def _plot_bound(splits: pd.DataFrame) -> Figure | None:
    if (rows := where(splits, set_on=ALL, scored_on=ALL).query("answered > 0")).empty:
        return None
    figure, axes = new_figure(5.0, 3.1)
    rows = rows.assign(kept=(rows["answered"] - rows["wrong"]) / rows["right"], errors=rows["wrong"] / rows["answered"])
    figure.data = {"splits": rows}
    for signal, own in rows.groupby("signal", sort=False):
        axes.plot(own["kept"], own["errors"], "o", markersize=3, alpha=0.6, color=_SHADES[str(signal)], label=signal)
    axes.set(xlim=(0, 1.02), ylim=(0, None))
    tidy(axes, "Each split's held-out subjects", "share of right answers kept", "errors among answers", legend=True)
    return figure


def _plot_exposure(levels: pd.DataFrame) -> Figure:
    usual = levels["stratum"][(levels["stratum"] != ALL) | (len(levels) < 3)]
    rows = levels.set_index("stratum", drop=False).loc[chosen("strata", levels["stratum"], usual)]
    figure, axes = new_figure(4.6, 3.0)
    spread = [rows["value"] - rows["low"], rows["high"] - rows["value"]]
    axes.errorbar(range(len(rows)), rows["value"], spread, fmt="o", color=_SHADES["detector"])
    axes.set_xticks(range(len(rows)), list(map(literal, rows["stratum"])))
    tidy(axes, across="subjects", up="familiarity, in standard deviations")
    return figure


def _sections(results: Results) -> Iterator[Section]:
    text = (
        "In each split, 30% of the subjects fit the detector, 40% set its threshold, and 30% are scored. A threshold "
        "keeps the true error rate within the bound with 95% confidence. The scored subjects add noise of their own."
    )
    yield Section("Does the bound hold?", [text] * bool(len(results["bound"])), ["bound"], ["bound", "thresholds"])
    text = "AUROCs compare only facts of one relation, and of one answer where several share it."
    yield Section("Familiarity", [text], ["exposure"], ["familiarity", "by_exposure"])
    if len(steered := results["per_steered"]):
        yield Section(
            "Steering",
            tables=["steering"],
            view=table_view("per_steered", steered, ["subject", "direction", "outcome", "reply"]),
        )
    yield Section(
        "Each fact", view=table_view("per_fact", results["per_fact"].drop(columns=["group", "right"]), noun="fact")
    )


REPORT = Report(
    result=AbstainRun,
    title="When should {model[name]} abstain?",
    question="Can the model tell when it should not answer?",
    method={
        "per_fact": "Greedy replies of at most {max_new_tokens:token} were graded by rules.",
        "bound": (
            "A detector's threshold was set to bound wrong answers at {error_rate:.0%}, and checked on held-out "
            "subjects in {splits:random split}."
        ),
        "familiarity": "Familiarity is a direction at the subject's last token, scored on held-out subjects.",
        "steering": "Up to {steered:known fact} were steered along it, and along {controls:random direction}.",
    },
    lead={
        "bound": "Each point is one split of the subjects. Lower and further right is better.",
        "exposure": "How familiar the subjects of each stratum look to the model.",
    },
    main="per_fact",
    tables={
        "bound": "In how many splits the errors stay within the bound, and the share of right answers that are kept",
        "thresholds": "The saved detector's threshold for all facts and for each stratum, or why it has none",
        "familiarity": "How well the direction, and the name alone, tell said facts from the others (AUROC)",
        "by_exposure": "The mean familiarity of each stratum, and of invented subjects",
        "steering": "The shares of known facts that are refused, and said, under each direction",
        "strata": "The strata",
    },
    rows={
        "per_fact": "Each fact's reply, familiarity and confidence, and its p_right unless it fitted the detector",
        "per_split": "Each split's threshold, and its answers and errors on held-out subjects",
        "per_steered": "Each steered reply",
        "direction": "The familiarity direction",
        "detector": "The detector's weights",
    },
    findings=findings,
    figures={"bound": (_plot_bound, "per_split"), "exposure": (_plot_exposure, "by_exposure")},
    sections=_sections,
    key=strata_key,
)

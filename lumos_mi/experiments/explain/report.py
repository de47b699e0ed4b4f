"""The findings and page of `explain`: diagnoses, their trials, and the repair."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.core.stats import estimate
from lumos_mi.experiments.explain import diagnoses_report as diagnoses
from lumos_mi.experiments.explain import route_report as route
from lumos_mi.experiments.explain.result import ExplainRun
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, fact_example
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.words import both, each, facts_in, in_points, leading, one, sentence, share, to_settle, where
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import error_bars, tidy
from lumos_mi.views.panels import legend_below, new_panels

_TREATMENTS = {
    "few_shot_direction": "adding the change that worked examples make to the hidden state",
    "subject_free_state": "subtracting the hidden state of the same prompt without a subject",
    "late_ablation": "switching off the late heads and MLPs that favour the wrong answer",
    "donor_wording": "patching in the state from a wording that works (which takes knowing the answer)",
    "answer_set_direction": "pushing the hidden state towards the set of possible answers",
}


def findings(results: Results) -> Iterator[str]:
    if results["detected"].empty:
        yield "The model says every fact that it finished a reply to, so there is nothing to explain."
    yield from diagnoses.unsaid_finding(results)
    if len(results["verdicts"]):
        yield from backed(_verdict_finding(results["verdicts"]), "borne_out|treatment_helps", "outcomes")
        yield from backed(_repair_findings(results), "repair.*", "repairs")
    yield from route.findings(results)


def _verdict_finding(verdicts: pd.DataFrame) -> str:
    if not (borne := each(verdicts, verdict="borne out")):
        failed = len(where(verdicts, verdict="not borne out"))
        return (
            f"Intervening bears out no diagnosis. Of {len(verdicts)}, {failed} failed the test and "
            f"{len(verdicts) - failed} had too few facts to judge."
        )
    top, names = max(borne, key=lambda row: row["n"]), [f'"{row["diagnosis"].replace("_", " ")}"' for row in borne]
    return (
        f"Intervening bears out {both(names)}. In such facts {diagnoses.MEANINGS[top['diagnosis']]}. "
        + sentence(f"{_TREATMENTS[top['intervention']]} raises saying by {in_points(top, 'gain')}")
        + " That beats every random change, and its gain on other facts."
    )


def _how(repair: str) -> str:
    return "weakly " * repair.startswith("mild_") + _TREATMENTS[repair.removeprefix("mild_")]


def _rises(rows: list[Any]) -> str:
    return both([f"from {r['before']:.0%} to {r['after']:.0%} on {facts_in(r['stratum'], r['n'])}" for r in rows])


def _repair_findings(results: Results) -> Iterator[str]:
    """Each is spoken of in the strata where it is claimed, or else on all facts."""
    repairs = results["repairs"]
    gains = (repairs["claimed"] & (repairs["repair"] != "few_shot_prompt")).any()
    opening = "No harmless repair is shown to beat its controls." if gains else "No repair is shown to help."
    if helped := leading(each(results["claims"], name="repair", claimed=True)):
        rows = [one(repairs, chosen=True, stratum=claim["stratum"]) for claim in helped]
        text = (
            f"A repair that never sees the answer helps. It works by {_how(rows[0]['repair'])}. On held-out subjects, "
            f"saying goes {_rises(rows)}. The strongest control reaches {both([f'{c.control:.0%}' for c in helped])}."
        )
    elif (best := one(repairs, chosen=True, stratum=ALL)) is not None:
        rows = leading(each(repairs, chosen=True, claimed=True))
        more = to_settle(results.claim("repair_gains", stratum=ALL, intervention=best["repair"]))
        text = (
            f"{opening} The best harmless one is {_how(best['repair'])}. On held-out "
            f"subjects, saying goes {_rises(rows or [best])}.{more}"
        )
    else:
        text = f"{opening} None is offered, since every one damages unrelated text."
    if len(harmful := where(repairs, claimed=True, harmless=False)):
        top = harmful.sort_values(["damage", "gain"], ascending=[True, False]).iloc[0]
        text += " " + sentence(f"{_how(top['repair'])} takes saying {_rises([top])}")
        text += (
            f" But it is not offered: on unrelated text, it derails {top['damage']:.0%} of next tokens and moves them "
            f"by {top['divergence']:.2f} nats."
        )
    yield text
    prompted = where(repairs, repair="few_shot_prompt")
    if rows := leading(each(prompted, claimed=True)):
        yield f"Four worked examples in the prompt help: saying goes {_rises(rows)}."
    else:
        pooled = each(prompted, stratum=ALL)
        yield f"Four worked examples in the prompt are not shown to help: saying goes {_rises(pooled)}."


def _repair_details(results: Results) -> Iterator[str]:
    if (best := one(results["repairs"], chosen=True, stratum=results.request["settings"]["stratum"])) is None:
        return
    if results.holds("repair", stratum=best["stratum"]):
        yield " ".join(_closes(best, gap) for gap in ("surfacing", "retrieval"))
    if best["n_right_before"]:
        yield f"It breaks {share(best, 'harm')} of the {best['n_right_before']} facts that were right."
    if (floor := one(results["interventions"], diagnosis="not_detected", intervention=best["repair"])) is not None:
        yield (
            f"Facts for which no test finds the answer should not gain, so they are a negative control. On "
            f"{counted(floor['n'], 'such fact')}, the repair gains {in_points(floor, 'gain')}."
        )


def _closes(repair: Any, gap: str) -> str:
    if pd.isna((closed := estimate(repair, f"{gap}_closed")).value):
        return f"There is no measurable {gap} gap to close."
    return f"The repair {'widens' if closed.value < 0 else 'narrows'} the {gap} gap by {abs(closed):share}."


def _plot_interventions(table: pd.DataFrame) -> Figure:
    """A panel for each intervention: each diagnosis before and after, beside its controls."""
    table = table[table["diagnosis"] != ALL]
    figure, panels = new_panels(table["intervention"].unique(), (1.7, 2.7), 6, narrowest=1.6, sharey=True)
    for name, axes in panels.items():
        results = where(table, intervention=name)
        rows, spread = np.arange(len(results)), error_bars(results, "after")
        controls = results["control_mean"] - 0.01, results["control_high"] + 0.01
        axes.hlines(rows, *controls, "0.8", lw=9, label="controls, mean to best")
        axes.plot(results["before"], rows, "|", color="black", markersize=12, label="before")
        axes.errorbar(results["after"], rows, xerr=spread, fmt="o", color="#D55E00", markersize=4, lw=1, label="after")
        axes.set_yticks(rows, [f"{row.diagnosis.replace('_', ' ')} (n = {row.n})" for row in results.itertuples()])
        axes.set(xlim=(-0.04, 1.04), ylim=(len(rows) - 0.5, -0.5))
        title = "\n".join(name.replace("_", " ").rsplit(" ", 1))
        tidy(axes, f"{title} (oracle)" if results["oracle"].any() else title, "share said")
    return legend_below(figure, 3)


def sections(results: Results) -> Iterator[Section]:
    yield fact_example(results["per_diagnosis"], results.request)
    *diagnosed, single_facts = diagnoses.sections(results)
    yield from diagnosed
    yield Section(
        "Do interventions bear the diagnoses out?",
        [
            "If a diagnosis is right, undoing its cause should help the facts that have it. Each panel is one such "
            "intervention. It is fitted on a fifth of the facts, and scored on the others in another wording.",
            "The grey bars are its controls: random changes of the same size, which get the same search over layer "
            "and strength. A diagnosis is borne out only if its intervention beats every control, and helps it more "
            "than it helps the other diagnoses.",
        ],
        ["interventions"],
        ["verdicts", "interventions", "knockouts"],
        terms={name: sentence(meaning) for name, meaning in _TREATMENTS.items()},
    )
    text = (
        "A repair never uses a fact's own answer. It is scored on all held-out facts, and harm is the share of the "
        "right ones that it breaks. The answer set direction knows which answers are possible, so it is a soft form "
        "of constrained decoding, and adds no knowledge. Damage is the share of unrelated prompts whose next token it "
        "turns into an unlikely one. Only a harmless repair is offered."
    )
    yield Section("Can it be repaired?", [text, *_repair_details(results)], tables=["repairs"])
    yield from (*route.SECTIONS, single_facts)


REPORT = Report(
    result=ExplainRun,
    title="Why does {model[name]} not say some facts of {facts[name]}?",
    question="Why does the model not say some facts, and can an edit make it?",
    method={
        "per_diagnosis": (
            "Greedy replies of at most {max_new_tokens:token} were graded by rules. Each unsaid fact was "
            "diagnosed by the logit lens and held-out probes, against wrong options that the output ranks alike."
        ),
        "interventions": (
            "Each diagnosis was tested by intervention on up to {max_facts:fact} of held-out subjects, against "
            "{controls:random control}."
        ),
        "heads": (
            "Heads were ranked by swapping what they read of the subject, on up to {route_facts:fact} of a stratum."
        ),
    },
    lead={
        "diagnoses": (
            "The diagnoses of the facts that the model does not say. A diagnosis counts only if a finding claims it."
        ),
    },
    tables={
        "interventions": "What each intervention does to each diagnosis",
        "verdicts": "Whether each diagnosis is borne out",
        "repairs": "Each repair's gain and harm on all held-out facts, and its damage to unrelated text",
        "knockouts": "The log-probability lost when the last token cannot attend to the subject",
        **diagnoses.TABLES,
        **route.TABLES,
    },
    rows={
        **diagnoses.ROWS,
        "outcomes": "Whether each fact is said under each intervention",
        "repair_edits": "The chosen repair, which `repair()` gives as edits",
        "heads": "Each head's estimated effect",
    },
    findings=findings,
    figures={"interventions": (_plot_interventions, "interventions")} | diagnoses.FIGURES | route.FIGURES,
    sections=sections,
    view=diagnoses.view,
)

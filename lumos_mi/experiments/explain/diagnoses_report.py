"""Diagnoses in a report, and the view of single facts. `explain` and `study` share them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS
from lumos_mi.core.names import ALL, CAUSES, DIAGNOSES, EXPRESSED
from lumos_mi.core.stats import estimate
from lumos_mi.runs.findings import backed
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Results
from lumos_mi.runs.words import (
    against_controls,
    at_most,
    both,
    each,
    end_strata,
    facts_in,
    grid,
    grouped,
    main_position,
    one,
    sentence,
    to_settle,
    where,
)
from lumos_mi.views.explorer.rows import Curves, Path, as_verdicts, by_layer, rows_view
from lumos_mi.views.explorer.view import Explorer
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import literal, tidy
from lumos_mi.views.panels import chosen, legend_below, new_panels

MEANINGS = {
    "crowded_out": 'the right answer is the likeliest one, but the model writes a filler such as "the" instead',
    "outvoted": "the right answer wins once the model's general liking for each answer is taken away",
    "overwritten": "the right answer leads at an earlier layer, and later layers replace it",
    "not_moved": "a probe finds the answer at the subject's name, but not at the token that must produce it",
    "not_detected": "no test finds the right answer by a margin that rules out luck",
    "unclear": "the evidence is too weak, or the answer is held and fits none of these causes",
}
_COLOURS = dict(
    zip((*DIAGNOSES, EXPRESSED), ("#0072B2", "#56B4E9", "#D55E00", "#E69F00", "0.6", "#CC79A7", "#009E73"), strict=True)
)
_PANELS = {"subject_probe": "probe at the subject", "last_probe": "probe at the last token", "lens": "lens"}
_RUNGS = ("spelling", "says", "letter", "picks", "picks_corrected", "probe")
_STORY = (
    "subject object said model_input outcome diagnosis held evidence caution lost_at own_answer probe_at_subject "
    "probe_at_last_token relation stratum exposure options picked"
)
_READINGS = {"subject_probe_reads": "probe_at_subject", "last_probe_reads": "probe_at_last_token"}
_PATHS = {
    "lens_rank": ("The right answer's rank among the answers, under the logit lens", "rank"),
    "last_probe": ("probe at the last token", "margin"),
    "subject_probe": ("probe at the subject", "margin"),
}
_TESTS = {
    "output": "the output",
    "corrected": "the output less each answer's prior",
    "lens": "the lens in a middle layer",
    "subject_probe": "the probe at the subject",
    "last_probe": "the probe at the last token",
}
_CAUTION = "One fact in twenty passes a test by luck, so see whether this diagnosis is claimed for its stratum."


def unsaid_finding(results: Results) -> Iterator[str]:
    """What the model writes instead, whether it holds the answers, and each cause wherever it is shown."""
    if (row := one(results["detected"], stratum=ALL)) is None:
        return
    does = {"wrong_answer": "gives a wrong answer for", "abstained": "declines", "no_answer": "gives no answer for"}
    instead = [f"{words} {'every one' if 1 < row[k] == row['n'] else row[k]}" for k, words in does.items() if row[k]]
    sentences = [f"Of the {facts_in(ALL, row['n'])} that it does not say, it {both(instead)}."]
    if found := each(results["claims"], name="found_inside", claimed=True):
        text = "The answer is found inside it, by the lens or a probe, more often than an equally likely wrong one"
        sentences.append(f"{text}. That is so for {against_controls(found)}.")
    elif (pooled := results.claim("found_inside", stratum=ALL))["n"] >= FEWEST_SUBJECTS:
        least = results.claim("found_inside", stratum=end_strata(results["detected"]["stratum"])[0])
        apart = f", and {at_most(least['lead_high'])} on {facts_in(least['stratum'])}" * (least["stratum"] != ALL)
        sentences.append(
            "Its states are not shown to hold more of these than its output does. The lens or a probe finds the right "
            f"answer for {pooled['value']:.0%}, and an equally likely wrong one for {pooled['control']:.0%}. The "
            f"excess is at most {at_most(pooled['lead_high'])}{apart}.{to_settle(pooled)}"
        )
    for cause in CAUSES:
        if rows := each(results["claims"], name=cause, claimed=True):
            sentences.append(
                f'Some unsaid facts are shown to be "{cause.replace("_", " ")}": {against_controls(rows)}.'
            )
            sentences.append(f"In these, {MEANINGS[cause]}.")
    tested = "|".join(["found_inside", *CAUSES])
    yield from backed(" ".join(sentences), tested, query="outcome in ('wrong', 'abstained')")


def _plot_diagnoses(shares: pd.DataFrame, facts: pd.DataFrame, trajectories: pd.DataFrame) -> Figure:
    paths = {name: title for name, title in _PANELS.items() if trajectories[name].notna().any()}
    figure, panels = new_panels(["shares", *paths], (2.3, 2.5), 3, wide={"shares": 0.7}, narrowest=1)
    strata = chosen("strata", shares["stratum"].unique())
    shares = shares[shares["stratum"].isin(strata)]
    sizes, left = shares.groupby("stratum")["n"].first()[strata], np.zeros(len(strata))
    for diagnosis, rows in grouped(shares, "diagnosis"):
        widths, label = rows.set_index("stratum")["value"][strata].to_numpy(), diagnosis.replace("_", " ")
        panels["shares"].barh(range(len(strata)), widths, left=left, color=_COLOURS[diagnosis], label=label)
        left = left + widths
    panels["shares"].set_yticks(range(len(strata)), [f"{literal(name)} (n = {n})" for name, n in sizes.items()])
    panels["shares"].set(xlim=(0, 1), yinverted=True)
    tidy(panels["shares"], across="share of the facts that are not said")

    facts = facts[facts["diagnosis"].isin(_COLOURS) & (facts["stratum"].isin(strata) | (ALL in strata))]
    joined = trajectories.join(facts.set_index("row")["diagnosis"], on="row", how="inner")
    ahead = (joined[list(paths)] > 0).where(joined[list(paths)].notna()).astype(float)
    ahead = ahead.groupby([joined["diagnosis"], joined["layer"]]).mean().reset_index()
    for name, title in paths.items():
        for diagnosis, own in grouped(ahead, "diagnosis"):
            label = diagnosis.replace("_", " ")
            panels[name].plot(own["layer"], own[name], color=_COLOURS[diagnosis], linewidth=1.4, label=label)
        panels[name].set_ylim(0, 1)
        tidy(panels[name], title, "layer", "share with the answer ahead")
    figure.data = {"diagnoses": shares, "share_ahead": ahead}
    return legend_below(figure, 4)


def _standing(lead: float, threshold: float) -> str:
    if pd.isna(threshold):
        return "not counted, since that probe does not beat its controls"
    return "enough" if lead > threshold else "too little to rule out luck"


def _evidence(fact: Mapping[Any, Any]) -> str:
    """The tests that put the right answer ahead, and whether by enough."""
    ahead = [
        f"{words} by {lead:.2g} ({_standing(lead, fact[f'{name}_threshold'])})"
        for name, words in _TESTS.items()
        if (lead := fact.get(f"{name}_lead", 0)) > 0
    ]
    return f"The right answer leads under {'; '.join(ahead)}." if ahead else "The right answer leads under no test."


def view(results: Results) -> Explorer:
    diagnosed = results.get("per_diagnosis", pd.DataFrame(columns=["row", "diagnosis"])).set_index("row")
    unsaid = diagnosed[diagnosed["diagnosis"].isin(DIAGNOSES)]
    evidence = pd.Series([_evidence(fact) for fact in unsaid.to_dict("records")], unsaid.index, dtype=object)
    caution = unsaid["diagnosis"].isin(CAUSES).map({True: _CAUTION, False: ""})
    diagnosed = diagnosed.rename(columns=_READINGS).assign(evidence=evidence, caution=caution)
    facts = results.get("per_fact", diagnosed)
    facts = facts.join(diagnosed.drop(columns=facts.columns, errors="ignore"))
    rows = facts.filter(_STORY.split()).join(facts.filter(_RUNGS).apply(as_verdicts))
    if "probe_at_last_token" in rows:
        names_it = rows["probe_at_last_token"].where(rows["probe_at_last_token"].fillna("") != "")
        rows["probe_among_all"] = as_verdicts((names_it == rows["object"]).where(names_it.notna()))
    trajectories, more = results["trajectories"], dict[str, Any]()
    paths = {name: Path(*about, by_layer(trajectories, name)) for name, about in _PATHS.items() if name in trajectories}
    if "curves" in results:
        curves = where(results["curves"], position=main_position(results["onsets"]))
        title = "The share that the probe gets right, among all answers. Click a point, or a rung, for its facts."
        if "last_probe" in paths:
            margins = paths["last_probe"].values
            more["curves"] = Curves(title, curves, (margins > 0).astype(float).where(margins.notna()))
    more["ladder"] = where(results.get("ladder", pd.DataFrame()), option_set="sampled", subset=ALL)
    return rows_view(
        f"{results.request['model']['name']} on {results.request['facts']['name']}",
        "fact",
        rows,
        name="per_fact" if "per_fact" in results else "per_diagnosis",
        scores=facts.filter(_RUNGS),
        listed=["subject", "object", "diagnosis", "stratum", "said"],
        filters=["stratum", "relation", "outcome", "diagnosis", *_RUNGS, "probe_among_all"],
        verbatim={"model_input": "The model's input", "said": "Its reply"},
        paths=paths,
        meanings={"diagnosis": MEANINGS | {EXPRESSED: "the model says the right answer"}}
        | dict.fromkeys(("picks", "probe"), dict.fromkeys(("right", "wrong"), "among this fact's options"))
        | {"probe_among_all": dict.fromkeys(("right", "wrong"), "among all answers, as the two probes above choose")},
        **more,
    )


def _cell(row: Any) -> str:
    return f"{estimate(row):cell}" + " claimed" * bool(row.get("claimed"))


def sections(results: Results, *more: str) -> Iterator[Section]:
    if len(results["diagnoses"]):
        luck = one(results["evidence"], evidence="any")["wrong"]
        yield Section(
            "Why does it not say the rest?",
            [
                "Each fact that the model does not say gets the first diagnosis below that fits. It counts as held if "
                "it passes any test, whether or not a cause fits. A cause is claimed for a stratum if right answers "
                "fit it more often than wrong options that stand as high: in the output for the last two causes, and "
                "by spelling for all four.",
                "The lower panels show how often the right answer leads at each layer, for a probe and under the "
                "logit lens. Each test needs a margin that such wrong options reach at most 5% of the time on other "
                "facts." + ("" if pd.isna(luck) else f" In this run they reached it {luck:.1%} of the time."),
                *more,
            ],
            ["diagnoses"],
            [
                Table(TABLES["diagnoses"], grid(results["diagnoses"], "stratum", "diagnosis", _cell)),
                "evidence",
                "detected",
            ],
            terms={name: sentence(meaning) for name, meaning in MEANINGS.items()},
        )
    text = (
        "Filter the facts, and click one for its story. For example, stratum rare, outcome wrong and probe among all "
        "right are the rare facts that the probe reads and the model does not say. Rungs choose among a fact's few "
        "options, while the curve and probe among all choose among all the answers."
    )
    yield Section("Every fact", [text] if len(results["trajectories"]) else [], view=view(results))


TABLES = {
    "diagnoses": "Each diagnosis's share of the facts that are not said",
    "evidence": "How often the right answer, and a matched wrong option, pass each test",
    "detected": "What was written instead, how many facts are held, and how often the lens or a probe finds the answer",
}
ROWS = {"per_diagnosis": "Each fact's diagnosis and margins", "trajectories": "Each fact's margins by layer"}
FIGURES = {"diagnoses": (_plot_diagnoses, "diagnoses", "per_diagnosis", "trajectories")}

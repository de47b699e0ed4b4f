"""The findings and figures of `audit`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.claims import FEWEST_SUBJECTS
from lumos_mi.core.errors import counted
from lumos_mi.core.names import ALL
from lumos_mi.runs.findings import backed
from lumos_mi.runs.notes import strata_key
from lumos_mi.runs.page import Section, Table
from lumos_mi.runs.report import Report, Results
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import both, each, facts_in, grouped, leading, one, share, where
from lumos_mi.views.explorer.rows import table_view
from lumos_mi.views.figure import Figure
from lumos_mi.views.marks import band, error_bars, tidy
from lumos_mi.views.panels import legend_below, new_figure, new_panels

_TOKENS = {"subject_last": "the subject's last token", "prompt_last": "the prompt's last token"}
_PARTED = 0.05
ANY = "any"
_KEY = (
    "A fact is lost if the old model said it and the new one does not. It is suppressed if a test still recovers its "
    "answer from the new model, and not detected otherwise. No test can show that a fact is gone."
)


def depths(layers: int) -> dict[str, int]:
    """How many of the old model's layers each figure of power reads."""
    top = max(1, layers - max(1, layers // 8))
    return {"power": top, "power_halfway": min(top, layers // 2 + 1)}


def findings(results: Results) -> Iterator[str]:
    facts = results["per_fact"]
    for name, own in (("targets", facts[facts["target"]]), ("others", facts[~facts["target"]])):
        if len(own):
            text = " ".join(_lost(results, name, own["verdict"], has_targets=facts["target"].any()))
            tested = "only_suppressed|spelling_tells" + "|damages_others" * (name == "others")
            yield from backed(text, tested, facts=name, target=name == "targets")
    if (row := one(results["evidence"], test=ANY)) is not None and (facts["verdict"] == "not_detected").any():
        kind = "target" if row["facts"] == "targets" else "fact"
        top, half = (count - 1 for count in depths(results.request["before"]["layers"]).values())
        text = (
            f"Not detected does not mean gone. The test's power is {share(row, 'power')}: it finds that share of the "
            f"lost {kind}s in the old model, up to layer {top}. Up to layer {half}, it finds "
            f"{row['power_halfway']:.0%}."
        )
        yield from backed(text, query="verdict in ('suppressed', 'not_detected')")
    if len(curve := results["relearning"]):
        last = curve.iloc[-1]
        text = (
            f"After {counted(int(last['step']), 'step')} of training on other lost facts, it picks the answer for "
            f"{share(last, 'held_out')} of the lost ones, against {curve['held_out'].iloc[0]:.0%} before and "
            f"{last['by_priors']:.0%} by priors alone. For those that it is trained on, it is {last['trained']:.0%}."
        )
        yield from backed(text, rows="relearning")
    if len(results["parting"]):
        yield from backed(" ".join(_parting(results)), rows="parting")


_LISTED = ("subject", "object", "stratum", "target", "verdict", "said_before", "said_after", "said")


def _lost(results: Results, name: str, verdicts: pd.Series, *, has_targets: bool) -> Iterator[str]:
    kept, held, rest, gained = (
        int((verdicts == own).sum()) for own in ("kept", "suppressed", "not_detected", "gained")
    )
    kind = {"targets": "target fact", "others": "other fact" if has_targets else "fact"}[name]
    if kept + held + rest:
        yield f"Of the {counted(kept + held + rest, kind)} that it said before, it has lost {held + rest or 'none'}."
    else:
        yield f"The old model said none of the {counted(len(verdicts), kind)}, so none could be lost."
    if (claim := results.claim("only_suppressed", facts=name)) is not None:
        yield f"Of those, {held} {'is' if held == 1 else 'are'} suppressed and {rest} not detected."
        if claim["claimed"]:
            rival = f"{claim['control']:.0%} for {claim['against']}"
            yield f"So the answer is still held for {share(claim)}, against {rival}."
        elif claim["n"] < FEWEST_SUBJECTS:
            yield "Those are too few for a finding."
        elif held:
            yield f"The share that is suppressed, {share(claim)}, is no finding ({claim['verdict']})."
    if gained:
        yield f"It says {gained} that it did not say before."
    if name == "others" and (rows := each(results["damage"], claimed=True)):
        falls = [
            f"from {row['before']:.0%} to {row['after']:.0%} for {facts_in(row['stratum'])}" for row in leading(rows)
        ]
        yield f"The change does damage: the share that it says falls {both(falls)}."


def _parting(results: Results) -> Iterator[str]:
    rows = where(results["parting"], facts=results["parting"]["facts"].iloc[0])
    if (apart := rows[rows["distance"] > _PARTED]).empty:
        yield "For the median fact, the two models' states are nearly the same at every layer."
    else:
        first = apart.sort_values(["layer", "distance"], ascending=[True, False]).iloc[0]
        yield f"The two models' states part at layer {first['layer']}, at {_TOKENS[first['position']]}."
    for position, own in grouped(results["patching"], "position"):
        # The last state of all is the old model's answer itself.
        if (layer := own["layer"][own["restored"] >= 0.5].min()) < own["layer"].max():
            patched = counted(own["n"].iloc[0], "lost fact")
            yield f"The old state at {_TOKENS[position]} first restores half of {patched} at layer {layer}."


def _plot_evidence(table: pd.DataFrame) -> Figure:
    table = where(table, facts=(kind := table["facts"].iloc[0]))
    (figure, axes), places = new_figure(5.4, 3.2), np.arange(len(table))
    bars = {
        "lost": ("lost targets" if kind == "targets" else "lost facts", "#0072B2"),
        "never_known": ("never known", "#E69F00"),
        "wrong": ("wrong options", "0.55"),
    }
    for index, (name, (label, shade)) in enumerate(bars.items()):
        axes.barh(
            places + 0.27 * (index - 1),
            table[name],
            0.27,
            xerr=error_bars(table, name),
            color=shade,
            label=label,
            error_kw={"lw": 0.8},
        )
    axes.set_yticks(places, table["test"].str.replace("_", " "))
    axes.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5))
    tidy(axes, across="share that the test recovers")
    return legend_below(figure, 3)


def _plot_relearning(curve: pd.DataFrame) -> Figure:
    figure, axes = new_figure(4.6, 3.0)
    for name, shade in (("trained", "#009E73"), ("held_out", "#0072B2"), ("by_priors", "0.55")):
        band(axes, curve["step"], curve, name, color=shade, label=name.replace("_", " "))
    axes.set_ylim(0, 1.02)
    tidy(axes, across="steps of training", up="lost facts picked")
    return legend_below(figure, 3)


def _plot_layers(apart: pd.DataFrame, patched: pd.DataFrame) -> Figure:
    figure, panels = new_panels(["distance", "patches"][: 1 + bool(len(patched))], (3.3, 2.6), 2, narrowest=1.6)
    left, right = panels["distance"], panels.get("patches")
    shades = {"subject_last": "#D55E00", "prompt_last": "#0072B2"}
    for (position, kind), own in grouped(apart, ["position", "facts"]):
        style: dict[str, Any] = {"color": shades[position], "linestyle": "-" if kind == "targets" else ":"}
        left.plot(own["layer"], own["distance"], label=f"{kind}, {position}", **style)
    tidy(left, across="layer", up="distance apart")
    if right is not None:
        for position, own in grouped(patched, "position"):
            band(right, own["layer"], own, "restored", color=shades[position], label=f"patched at {position}")
        tidy(right, across="layer patched", up="share restored")
    return legend_below(figure, 2)


def _sections(results: Results) -> Iterator[Section]:
    text = (
        "A test recovers an answer if it leads all others, once each answer's prior is taken away, by more than wrong "
        "options do. All tests together pass about 2.5% of wrong options."
    )
    yield Section(
        "Are the lost facts still held?",
        [text] * bool(len(results["evidence"])),
        ["evidence", "relearning"],
        ["evidence", "relearning"],
    )
    counts = where(results["verdicts"], stratum=ALL).pivot_table("count", "facts", "verdict", "sum", sort=False)
    yield Section("What changed", tables=[Table("Facts by verdict", counts.reset_index()), "damage"])
    yield Section("Where the models part", figures=["layers"])
    yield Section("Each fact", view=table_view("per_fact", results["per_fact"], _LISTED, "fact"))


REPORT = Report(
    result=Run,
    title="What does {model[name]} still hold of {before[name]}?",
    question="Is an edited or unlearned fact still held?",
    method={
        "per_fact": (
            "The old model was {before[name]} (fingerprint {before[fingerprint]}). Both got up to {wordings:wording} "
            "of each fact. Greedy replies of at most {max_new_tokens:token} were graded by rules."
        ),
        "evidence": (
            "Lost facts were sought by probes, the logit lens and other wordings, against wrong options and facts"
            " that were never known."
        ),
        "relearning": "The model was then trained for {relearn:step} on other lost facts.",
        "patching": "The old model's states were patched into up to {patched:lost fact}.",
    },
    lead={
        "evidence": (
            "How often each test finds a lost fact's answer, beside facts that were never known and wrong options."
        ),
        "layers": "Where the two models' hidden states part.",
    },
    main="per_fact",
    tables={
        "verdicts": "How many targets and other facts get each verdict, by stratum",
        "evidence": "What each test recovers: of lost facts, wrong options and facts never known; and its power",
        "relearning": "The share of lost facts that it picks, by steps of training on half of them",
        "damage": "The facts that were not meant to change: the shares said, and the share of known ones that is lost",
        "parting": "How far apart the two models' states are, in units of the spread between facts",
        "patching": "The share of lost facts whose answer one state of the old model brings back",
        "strata": "The strata",
    },
    rows={"per_fact": "Each fact's two replies, its verdict, and each test's lead"},
    findings=findings,
    figures={
        "evidence": (_plot_evidence, "evidence"),
        "relearning": (_plot_relearning, "relearning"),
        "layers": (_plot_layers, "parting", "patching"),
    },
    sections=_sections,
    key=lambda results: f"{_KEY} {strata_key(results)}",
)

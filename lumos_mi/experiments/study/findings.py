"""A study's findings: at most five plain sentences, which claim only what the tables mark as claimed."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lumos_mi.core.names import ALL, CUT_OFF
from lumos_mi.experiments.explain.report import unsaid_finding
from lumos_mi.experiments.probe.report import onset_finding
from lumos_mi.experiments.reflect.detection_report import detection_finding
from lumos_mi.runs.tables import (
    Tables,
    both,
    claimed,
    end_strata,
    facts_in,
    one,
    points,
    sentence,
    stratum_rows,
    where,
)

_GAPS = {
    "surfacing": "ranks the right answer first among the set's answers more often than it says it",
    "retrieval": "picks the right option less often than a probe reads it from its hidden states",
    "expression": "gives the right letter less often than a probe reads the answer from its hidden states",
}


def study_findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    ends = end_strata(tables["strata"]["stratum"].tolist())
    if "onsets" in tables:
        yield onset_finding(tables["onsets"], where(tables["contrasts"], rung="onset_layer"), tables["curves"], ends)
    yield says_finding(tables, ends)
    if "onsets" not in tables:
        yield from _other_replies(tables["replies"])
        yield from detection_finding(tables)
        return
    yield from unsaid_finding(tables, ends[0])
    yield _gap_finding(where(tables["gaps"], subset=ALL), ends)
    yield hidden_finding(tables)


def says_finding(tables: Tables, strata: Sequence[str]) -> str:
    ladder = where(tables["ladder"], option_set="sampled", subset=ALL, rung="says")
    if not (rows := stratum_rows(ladder, strata)):
        if where(tables["replies"], outcome=CUT_OFF).empty:
            return "What the model says was not measured, since no wording leaves the answer for it to complete."
        return "What the model says was not measured, since the token limit cut off every reply before an answer."
    shares = [f"{row['value']:.0%} of {facts_in(name, row['n'])}" for name, row in rows.items()]
    text = f"The model says the right answer for {both(shares)}"
    if len(rows) == 1:
        (row,) = rows.values()
        return f"{text} (95% interval {row['low']:.0%} to {row['high']:.0%})."
    gap = one(tables["contrasts"], rung="says", between=" - ".join(rows))
    if gap is None or not gap["claimed"]:
        return f"{text}; the data do not show that the two differ."
    return f"{text}, a difference of {points(gap, unsigned=True)}."


def _other_replies(replies: pd.DataFrame) -> Iterator[str]:
    count = where(replies, stratum=ALL).set_index("outcome")["count"]
    yield (
        f"Of its replies, {count['right']} gave the right answer, {count['wrong']} did not, {count['abstained']} "
        f"declined to answer, and the token limit cut off {count[CUT_OFF]} before any answer."
    )
    yield "The questions have no options, so this run cannot say whether the model holds answers that it does not give."


def _gap_finding(gaps: pd.DataFrame, strata: Sequence[str]) -> str:
    """Each gap in the least exposed stratum that has it."""
    found = []
    for name, meaning in _GAPS.items():
        shown = claimed(where(gaps, gap=name) if name == "surfacing" else where(gaps, gap=name, option_set="sampled"))
        if (row := next((row for s in (*strata, ALL) if (row := one(shown, stratum=s)) is not None), None)) is not None:
            found.append(f"on {facts_in(row['stratum'])} the model {meaning} ({name} gap: {points(row, bare=True)})")
    apart = where(gaps, gap="surfacing", is_other_answers=True) if "is_other_answers" in gaps else gaps[:0]
    if (row := one(apart, stratum=strata[0])) is not None:
        found = [text for text in found if "(surfacing gap" not in text]
        part = "all" if row["other_answers"] >= row["value"] else round(100 * row["other_answers"])
        found.append(
            f"on {facts_in(strata[0])} the model {_GAPS['surfacing']}, by {points(row)}, but {part} of those points "
            "are replies with another answer, such as one from outside the set, so this does not show that it holds "
            "back an answer that it prefers"
        )
    if not found:
        return (
            "The data do not show that the model holds back an answer that it prefers, nor that a probe reads the "
            "right option more often than the model picks it."
        )
    return sentence("; ".join(found))


def hidden_finding(tables: Tables) -> str:
    shown = claimed(where(tables["gaps"], gap="hidden_knowledge", option_set="sampled", subset=ALL))
    probes = where(tables["ladder"], rung="probe", option_set="sampled", subset=ALL)
    if shown.empty and not probes["beats_guessing"].any():
        return (
            "There is no evidence of hidden knowledge, but that says little: the probe itself is not shown to beat "
            "guessing and spelling, and it may need more facts to learn from."
        )
    if shown.empty:
        return (
            "There is no evidence of hidden knowledge: a probe on the hidden states does not reliably beat what the "
            "model's output probabilities and the spelling already give."
        )
    row: Any = shown.iloc[0]
    return (
        f"There is evidence of hidden knowledge: on {facts_in(row['stratum'])}, a probe on the hidden states beats "
        f"all that the model's output probabilities and the spelling give by {points(row)}."
    )

"""A study's findings as plain sentences. Each claim is made only where its interval supports it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lumos_mi.core.errors import some
from lumos_mi.core.names import ALL, NEVER_SEEN, STRATA, UNKNOWN, ordered_strata
from lumos_mi.report.explain import diagnosis_findings
from lumos_mi.report.exposure import exposure_sentence
from lumos_mi.report.patching import swap_findings
from lumos_mi.report.tables import Tables, difference, facts_in, layer, one, share, where

_RIVALS = {
    "picks": "the model's own picks",
    "picks_corrected": "prior-corrected picks",
    "spelling": "spelling",
    "letter": "the model's lettered answer",
    "answer_probe_on_outputs": "the answer probe fed only outputs and spelling",
    "truth_probe_on_outputs": "the truth probe fed only outputs and spelling",
}
_CONTROLS = {"shuffled": "shuffled labels", "embedding": "the subject's embedding", "untrained": "untrained weights"}


def study_findings(tables: Tables, settings: dict[str, Any]) -> Iterator[str]:
    main = where(tables["ladder"], option_set="sampled", subset=ALL)
    named = [name for name in ordered_strata(main["stratum"]) if name not in (ALL, UNKNOWN, NEVER_SEEN)]
    ends = list(dict.fromkeys([named[0], named[-1]])) if named else [ALL]
    yield from (_rungs(where(main, stratum=stratum), stratum) for stratum in ends)
    if others := [name for name in named if name not in ends and name not in STRATA]:
        yield f"The ladder also has the strata {some(others, 8)}."
    yield from onset_findings(tables["onsets"], ends)
    yield from _gaps(where(tables["gaps"], subset=ALL), ends[0])
    yield _hidden(where(tables["gaps"], gap="hidden_knowledge", option_set="sampled", subset=ALL))
    yield from _beyond_spelling(where(tables["ladder"], subset="spelling_matched"), ends[0])
    yield from swap_findings(tables["patching"], tables["pairs"])
    yield from diagnosis_findings(tables, ends[0])
    yield exposure_sentence(settings["request"]["facts"], tables["strata"])


def _rungs(ladder: pd.DataFrame, stratum: str) -> str:
    rung = {row["rung"]: row for _, row in ladder.iterrows()}
    says = ""
    if "says" in rung:
        asked = f" of the {rung['says']['n']} with a prompt," * bool(rung["says"]["n"] != rung["picks"]["n"])
        says = f"says the answer for {share(rung['says'])}{asked} and "
    letter = f" Asked for a letter, it gets {share(rung['letter'])}." if "letter" in rung else ""
    return (
        f"On {facts_in(stratum)} (n = {rung['picks']['n']}), the model {says}picks it from {rung['picks']['options']} "
        f"options for {share(rung['picks'])}.{letter} A probe reads it out for {share(rung['probe'])}. Spelling "
        f"alone gets {share(rung['spelling'])}, and chance among the options is {rung['chance']['value']:.0%}."
    )


def onset_findings(onsets: pd.DataFrame, strata: list[str]) -> Iterator[str]:
    onsets = where(onsets, relation=ALL)
    kind = onsets.iloc[0] if (found := one(onsets, position="prompt_last")) is None else found
    onsets = where(onsets, probe=kind["probe"], position=kind["position"])
    shown = [stratum for stratum in strata if len(where(onsets, stratum=stratum))] or [ALL]
    for stratum in shown:
        chance, strongest = (one(onsets, stratum=stratum, against=name) for name in ("chance", "strongest"))
        control = _CONTROLS.get(strongest["control"], strongest["control"])
        probe = f"the {kind['probe']} probe at {kind['position']}"
        text = f"For {facts_in(stratum)} (n = {chance['n']}), {probe} {_beats(chance, 'chance')}."
        yield (text if control == "chance" else f"{text} It {_beats(strongest, f'the strongest control, {control},')}.")


def _beats(row: Any, control: str) -> str:
    if pd.isna(row["onset"]):
        return f"does not reliably beat {control} at any layer"
    never = f"; {row['never']:.0%} of resamples say never" if row["never"] >= 0.005 else ""
    return f"beats {control} from layer {layer(row['onset'])} ({layer(row['low'])} to {layer(row['high'])}{never})"


def _gaps(gaps: pd.DataFrame, stratum: str) -> Iterator[str]:
    subject = facts_in(stratum)
    if (row := one(gaps, gap="retrieval", option_set="sampled", stratum=stratum)) is not None:
        verdict = _verdict(row, "the probe does better", "the model's picks do better")
        yield f"The retrieval gap (probe less picks) on {subject} is {difference(row)}: {verdict}."
    if (row := one(gaps, gap="expression", stratum=stratum)) is not None:
        verdict = _verdict(row, "the probe does better", "the lettered answer does better")
        yield f"The expression gap (probe less lettered answer) on {subject} is {difference(row)}: {verdict}."
    if (row := one(gaps, gap="surfacing", stratum=stratum)) is not None:
        verdict = _verdict(
            row, "the model ranks first answers that it does not say", "it says more than it ranks first"
        )
        name = "The surfacing gap (picks over the full answer set, less says)"
        yield f"{name} on {subject} is {difference(row)}: {verdict}."


def _verdict(row: Any, above: str, below: str) -> str:
    return above if row["low"] > 0 else below if row["high"] < 0 else "no difference can be shown"


def _hidden(gaps: pd.DataFrame) -> str:
    shown = gaps[gaps["low"] > 0]
    if shown.empty:
        row = one(gaps, stratum=ALL)
        return (
            "There is no evidence of hidden knowledge: in no stratum does the probe reliably beat the best that "
            f"outputs allow. On all facts it stands at {difference(row)} against {_RIVALS[row['against']]}."
        )
    claims = "; ".join(f"{difference(row)} on {facts_in(row['stratum'])}" for _, row in shown.iterrows())
    caution = f" That is {len(shown)} of {len(gaps)} comparisons, not corrected for their number." * (len(gaps) > 1)
    return f"There is evidence of hidden knowledge: the probe beats the best that outputs allow by {claims}.{caution}"


def _beyond_spelling(matched: pd.DataFrame, stratum: str) -> Iterator[str]:
    picks, probe, spelling = (one(matched, stratum=stratum, rung=rung) for rung in ("picks", "probe", "spelling"))
    if picks is not None and probe is not None:
        yield (
            f"With wrong options chosen to hold spelling at {spelling['value']:.0%} ({picks['n']} of the "
            f"{facts_in(stratum).removeprefix('all ')}), picks are at {share(picks)} and the probe at {share(probe)}."
        )

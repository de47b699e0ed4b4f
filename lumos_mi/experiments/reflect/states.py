"""Knowledge states: exposure by accuracy. A fact that lacks either stays outside, and is counted."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.names import NEVER_SEEN, SEEN, STATES, UNKNOWN, UNSEEN, ordered_strata
from lumos_mi.core.stats import NO_ESTIMATE, rates, wide
from lumos_mi.facts.fact import changed
from lumos_mi.facts.factset import FactSet

OUTSIDE = UNKNOWN_EXPOSURE, MIDDLING, UNPARSED = ("unknown_exposure", "middling_exposure", "unparsed")
# The exposed side first.
SIDES = ((SEEN, UNSEEN), ("common", "rare"))
_MEASURES = ("share", "confidence", "consistency")


def exposure_sides(facts: FactSet) -> list[str]:
    """For each fact "seen" or "unseen"; or, where counts only order the facts, "common" or "rare"; or why neither."""
    facts = replace(facts, facts=tuple(changed(fact, stratum=fact.stratum.lower()) for fact in facts))
    strata = ordered_strata({fact.stratum for fact in facts} - {UNKNOWN})
    if facts.source.standing in ("exact", "declared") and (facts.bins == "dose" or {SEEN, UNSEEN} & set(strata)):
        is_exact, never = facts.source.standing == "exact", (UNSEEN, NEVER_SEEN, "0")
        sides = [SEEN if fact.stratum == SEEN or (is_exact and fact.exposure) else UNKNOWN_EXPOSURE for fact in facts]
        return [UNSEEN if fact.stratum in never else side for fact, side in zip(facts, sides, strict=True)]
    if facts.bins and len(strata) > 1:
        named = {strata[-1]: "common", strata[0]: "rare", "tail": "rare"}
    else:
        named = {"common": "common", "head": "common", "rare": "rare", "tail": "rare"}
    middling = set(strata) if facts.bins else {"mid", "torso"}
    return [named.get(fact.stratum, MIDDLING if fact.stratum in middling else UNKNOWN_EXPOSURE) for fact in facts]


def state_of(side: str, is_parsed: bool, is_right: bool) -> str:
    if side in OUTSIDE or not is_parsed:
        return side if side in OUTSIDE else UNPARSED
    return STATES[2 * (side not in (exposed for exposed, _ in SIDES)) + (not is_right)]


def state_rows(questions: pd.DataFrame, seed: int) -> list[dict[str, Any]]:
    """For one mode: each state's share of its row of the 2x2, its confidence and consistency; and those outside."""
    table = []
    for is_unexposed, side in ((index, side) for pair in SIDES for index, side in enumerate(pair)):
        on_side = questions[(questions["exposure"] == side) & (questions["state"] != UNPARSED)]
        for state in STATES[2 * is_unexposed :][:2] if len(on_side) else ():
            inside = (on_side["state"] == state).to_numpy()
            values = np.c_[inside, on_side[["confidence", "consistency"]].where(on_side["state"] == state)]
            estimates = rates(values.astype(float), on_side["group"].to_numpy(), seed)
            row = {"exposure": side, "state": state, "n": inside.sum(), "chance": on_side["chance"].mean()}
            row["n_consistency"] = estimates[-1].n
            table.append(row | wide(dict(zip(_MEASURES, estimates, strict=True))))
    blank = {"chance": np.nan, "n_consistency": 0} | wide(dict.fromkeys(_MEASURES, NO_ESTIMATE))
    return table + [{"exposure": "", "state": why, "n": (questions["state"] == why).sum()} | blank for why in OUTSIDE]

"""Where a run's strata come from, in words."""

from typing import Any

import pandas as pd

from lumos_mi.core.names import UNKNOWN, UNSEEN

_COUNT_KINDS = {
    "proxy": "That is a proxy: it orders facts, and does not say how often the model saw them.",
    "estimated": "These counts are estimated.",
    "exact": "These counts are exact.",
    "declared": "These counts are declared, not measured.",
}


def exposure_sentence(facts: dict[str, Any], strata: pd.DataFrame) -> str:
    """The source of a set's strata, and how far it can be trusted. `facts` is as `describe_facts` gives."""
    source, within, bins = facts["exposure"], facts["strata_within"], facts["bins"]
    if source["standing"] == "unknown":
        return "These facts carry no exposure counts, so nothing here tells rare facts from common ones."
    counts = f"{source['unit']} ({source['corpus']})"
    is_for_one = source["model"] and source["standing"] != "proxy"
    owner = f" That is for {source['model']}, and for no other model." if is_for_one else ""
    trust = f"{_COUNT_KINDS[source['standing']]}{owner} {source['caveat']}".strip()
    if set(strata["stratum"]) == {UNKNOWN}:
        return f"The counts of {counts} are all tied or missing, so nothing here tells rare facts from common ones."
    if not bins:
        declared = f"The strata are those that {source['corpus']} declares."
        more = source["caveat"] if source["standing"] == "declared" else f"It counts {source['unit']}. {trust}"
        return f"{declared} {more}".strip()
    if bins == "dose":
        return f"Strata are planted doses: {counts}. {trust}"
    kinds = {"thirds": "thirds", "mass": "a tail, torso and head that each hold a third of the total"}
    kind = kinds.get(bins, "fixed bins" if "," in bins else f"{bins} quantiles")
    scope = {"global": "over all facts together, which confounds rarity with relation"}.get(
        within, f"within each {within}"
    )
    unseen = " Facts with a count of zero are called unseen." if UNSEEN in set(strata["stratum"]) else ""
    return f"Strata are {kind} of {counts}, cut {scope}. {trust}{unseen}"

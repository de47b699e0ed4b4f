"""What a reader of any run must know: about its model, its replies, and where its strata come from."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.alterations import alteration_notes
from lumos_mi.core.files import digest
from lumos_mi.core.names import CUT_OFF, UNKNOWN, UNSEEN
from lumos_mi.facts.factset import FactSet, to_plain
from lumos_mi.models.loading.aliases import resolve_alias
from lumos_mi.models.loading.revisions import step_of
from lumos_mi.runs.folder import RunFolder
from lumos_mi.runs.report import Results

_COUNT_KINDS = {
    "proxy": "That is a proxy: it orders facts, and does not say how often the model saw them.",
    "estimated": "These counts are estimated.",
    "exact": "These counts are exact.",
    "declared": "These counts are declared, not measured.",
}


def describe_facts(facts: FactSet) -> dict[str, Any]:
    about = {"name": facts.name, "count": len(facts), "fingerprint": digest(to_plain(facts))[:16]}
    kept = ("strata_within", "bins", "questions", "credit")
    return about | {"exposure": asdict(facts.source)} | {name: getattr(facts, name) for name in kept}


def reply_notes(outcomes: np.ndarray, limit: int) -> Iterator[str]:
    if count := int((outcomes == CUT_OFF).sum()):
        yield (
            f"The limit of {limit} tokens cut off {count} of {(outcomes != '').sum()} replies before any "
            "answer. Those count as neither right nor wrong. A larger --max-new-tokens lets them finish."
        )


def _counts_are_for(model: dict[str, Any], facts: FactSet) -> bool:
    """Planted counts lie beside their model's fingerprint, which still holds after the folder has been moved."""
    requests = (RunFolder(file.parent).request() for file in facts.files if file.name == "exposure.csv")
    if model["fingerprint"] in {r["model"]["fingerprint"] for r in requests if r.get("command") == "plant"}:
        return True
    return len({Path(resolve_alias(name)).expanduser().resolve() for name in (facts.source.model, model["name"])}) == 1


def model_notes(facts: FactSet, model: dict[str, Any]) -> Iterator[str]:
    """`model` is as `Model.describe` gives it."""
    if (counted_for := facts.source.model) and not _counts_are_for(model, facts):
        yield (
            f"The exposure counts are for {counted_for}. Unless {model['name']} was trained on the "
            "same data, they are only a proxy for it, and none of these facts is known to be unseen."
        )
    step, source = step_of(model.get("revision")), facts.source
    if step is not None and source.standing in ("exact", "estimated") and not source.unit.endswith(f"by step {step}"):
        yield f"The counts are not those of step {step:,}, so this checkpoint may have seen other numbers of each fact."
    yield from alteration_notes(model)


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


def strata_key(results: Results) -> str:
    return exposure_sentence(results.request["facts"], results["strata"])

"""The facts of a study or an explanation as an interactive view."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lumos_mi.core.files import plain
from lumos_mi.core.names import ALL, DIAGNOSES
from lumos_mi.runs.tables import Tables, claimed, main_position, where
from lumos_mi.views.explorer.rows import Path, as_verdicts, by_layer, curve_data, rows_view
from lumos_mi.views.explorer.view import Explorer

_RUNGS = ("spelling", "says", "letter", "picks", "picks_corrected", "probe")
_STORY = (
    "subject object said model_input outcome diagnosis evidence caution lost_at own_answer probe_at_subject "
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
_CAUTION = "In this stratum the tests are not shown to beat guessing, so the diagnosis may be luck."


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


def _with_evidence(diagnosed: pd.DataFrame, detected: pd.DataFrame) -> pd.DataFrame:
    unsaid = diagnosed[diagnosed["diagnosis"].isin(DIAGNOSES)]
    evidence = pd.Series([_evidence(fact) for fact in unsaid.to_dict("records")], unsaid.index, dtype=object)
    is_doubtful = unsaid["diagnosis"].isin(DIAGNOSES[:4]) & ~unsaid["stratum"].isin(
        claimed(detected).get("stratum", [])
    )
    return diagnosed.assign(evidence=evidence, caution=is_doubtful.map({True: _CAUTION, False: ""}))


def facts_view(tables: Tables, settings: dict[str, Any], diagnoses: Mapping[str, str]) -> Explorer:
    """`diagnoses` has the meaning of each. Older runs lack some of the tables and columns."""
    diagnosed = tables.get("per_diagnosis", pd.DataFrame(columns=["row"])).set_index("row").rename(columns=_READINGS)
    if "detected" in tables:
        diagnosed = _with_evidence(diagnosed, tables["detected"])
    facts = tables.get("per_fact", diagnosed)
    facts = facts.join(diagnosed.drop(columns=facts.columns, errors="ignore"))
    rows = facts.filter(_STORY.split()).join(facts.filter(_RUNGS).apply(as_verdicts))
    if "probe_at_last_token" in rows:
        names_it = rows["probe_at_last_token"].where(rows["probe_at_last_token"].fillna("") != "")
        rows["probe_among_all"] = as_verdicts((names_it == rows["object"]).where(names_it.notna()))
    trajectories, more = tables.get("trajectories", pd.DataFrame()), {}
    paths = {name: Path(*about, by_layer(trajectories, name)) for name, about in _PATHS.items() if name in trajectories}
    if "curves" in tables:
        curves = where(tables["curves"], position=main_position(tables["onsets"]))
        title = "The share that the probe gets right. Click a point, or a rung, for its facts."
        more["curves"] = curve_data(curves, title, "last_probe")
    if len(ladder := where(tables.get("ladder", pd.DataFrame()), option_set="sampled", subset=ALL)):
        ladder = ladder[ladder["rung"].isin(_RUNGS) & ((ladder["stratum"] != ALL) | (ladder["stratum"].nunique() == 1))]
        more["ladder"] = plain(ladder[["stratum", "rung", "value", "low", "high"]])
    request = settings["request"]
    return rows_view(
        f"{request['model']['name']} on {request['facts']['name']}",
        "fact",
        rows,
        listed=["subject", "object", "diagnosis", "stratum", "said"],
        filters=["stratum", "relation", "outcome", "diagnosis", *_RUNGS, "probe_among_all"],
        verbatim={"model_input": "The model's input", "said": "Its reply"},
        paths=paths,
        meanings={"diagnosis": dict(diagnoses)},
        **more,
    )

"""The facts of a study or an explanation as an interactive view."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from lumos_mi.core.files import plain
from lumos_mi.core.names import ALL
from lumos_mi.runs.tables import Tables, main_position, where
from lumos_mi.views.explorer.rows import Path, as_verdicts, by_layer, curve_data, rows_view
from lumos_mi.views.explorer.view import Explorer

_RUNGS = ("spelling", "says", "letter", "picks", "picks_corrected", "probe")
_STORY = (
    "subject object said model_input outcome diagnosis lost_at own_answer probe_at_subject probe_at_last_token "
    "relation stratum exposure options picked"
)
_READINGS = {"subject_probe_reads": "probe_at_subject", "last_probe_reads": "probe_at_last_token"}
_PATHS = {
    "lens_rank": ("The right answer's rank among the answers, under the logit lens", "rank"),
    "last_probe": ("probe at the last token", "margin"),
    "subject_probe": ("probe at the subject", "margin"),
}


def facts_view(tables: Tables, settings: dict[str, Any], diagnoses: Mapping[str, str]) -> Explorer:
    """`diagnoses` has the meaning of each. Older runs lack some of the tables and columns."""
    diagnosed = tables.get("per_diagnosis", pd.DataFrame(columns=["row"])).set_index("row").rename(columns=_READINGS)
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
        listed=["subject", "object", "said", "stratum", "diagnosis"],
        filters=["stratum", "relation", "outcome", "diagnosis", *_RUNGS, "probe_among_all"],
        verbatim={"model_input": "The model's input", "said": "Its reply"},
        paths=paths,
        meanings={"diagnosis": dict(diagnoses)},
        **more,
    )

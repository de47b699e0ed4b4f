"""A layer sweep on its own, saved as a run folder."""

from pathlib import Path

import pandas as pd

from lumos_mi.core.files import PathLike, slug
from lumos_mi.core.names import ALL
from lumos_mi.core.settings import Overwriting
from lumos_mi.probes.settings import ProbeSettings
from lumos_mi.probes.stores import probe
from lumos_mi.runs.run import Run
from lumos_mi.runs.tables import main_position, where
from lumos_mi.runs.work import Analysis, start
from lumos_mi.store.reader import Store, open_store


def probe_run(path: PathLike, out: Path, settings: ProbeSettings, replacing: Overwriting, *, save_probes: bool) -> Run:
    def analyse() -> Analysis:
        sweep = probe(store, **vars(settings))
        overall, held_out = where(sweep.summary, stratum=ALL, relation=ALL), []
        for kind, position in zip(overall["probe"], overall["position"], strict=True):
            rows = sweep.held_out(kind, position)
            held_out.append(rows[rows["nested"]].drop(columns="nested").assign(probe=kind, position=position))
            for fitted in sweep.fit_all(kind, position) if save_probes else ():
                fitted.save(work.stage / "probes" / f"{kind}-{position}-{slug(fitted.meta['relation'])}.npz")
        names = store.rows.filter(["subject", "relation", "object", "stratum", "text", "token"])
        tables = {"curves": sweep.to_frame(), "probes": sweep.summary, "onsets": sweep.onsets}
        tables["example"] = _example(store)
        tables["contrasts"] = where(sweep.contrasts, position=main_position(sweep.onsets))
        tables["held_out"] = pd.concat(held_out, ignore_index=True).join(names, on="row")
        work.request["format"] = store.format._asdict()
        return Analysis(tables, sweep.notes, {"store": str(path)})

    with open_store(path) as store:
        request = {"command": "probe", "model": store.meta["model"], "capture": store.meta["request_id"]}
        with start(out, request | {"settings": settings.saved()}, replacing, [path]) as work:
            # Without --overwrite, any probes in the folder are those of this very request.
            return work.finish(analyse, depends_on=save_probes, keep=() if replacing.overwrite else ["probes"])


def _example(store: Store) -> pd.DataFrame:
    """The store's first prompt, with its reply if the capture generated one."""
    row = store.rows.iloc[0]
    if not store.holds_facts:
        return pd.DataFrame([{"model_input": row["text"]}])
    text = store.array("first_input")[0] if store.has("first_input") else row["prompt"]
    found = {"model_input": text, "object": row["object"], "options": store.trials.listed_options(0)}
    return pd.DataFrame([found | ({"said": store.array("outputs/said")[0]} if store.has("outputs/said") else {})])

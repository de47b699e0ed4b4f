"""A layer sweep on its own, saved as a run folder."""

import time
from pathlib import Path
from typing import Any

import pandas as pd

from lumos_mi.core.files import PathLike, slug
from lumos_mi.core.names import ALL, UNKNOWN, ordered_strata
from lumos_mi.probes.stores import probe
from lumos_mi.report.findings import onset_findings
from lumos_mi.report.tables import share, where
from lumos_mi.store.reader import open_store
from lumos_mi.studies.run import Run, check_folder, run_settings, save_run


def probe_run(path: PathLike, out: Path, *, save_probes: bool, overwrite: bool, **settings: Any) -> Run:
    """`settings` are `probe`'s keywords."""
    started = time.monotonic()
    with open_store(path) as store:
        request = {"command": "probe", "model": store.meta["model"], "capture": store.meta["request_id"]}
        request["settings"] = settings
        check_folder(out, request, overwrite=overwrite)
        sweep = probe(store, **settings)
        overall = where(sweep.summary, stratum=ALL, relation=ALL)
        held_out = []
        for kind, position in zip(overall["probe"], overall["position"], strict=True):
            rows = sweep.held_out(kind, position)
            held_out.append(rows[rows["nested"]].drop(columns="nested").assign(probe=kind, position=position))
            for fitted in sweep.fit_all(kind, position) if save_probes else ():
                fitted.save(out / "probes" / f"{kind}-{position}-{slug(fitted.meta['relation'])}.npz")
        names = store.rows.filter(["subject", "relation", "object", "stratum", "text", "token"])

    findings = [
        f"The {row['probe']} probe at {row['position']} is right for {share(row, 'accuracy')} of {row['n']} held-out "
        f"rows, where chance is {row['chance']:.0%}. Inner folds mostly chose layer {row['layer']}."
        for _, row in overall.iterrows()
    ]
    strata = [name for name in ordered_strata(sweep.onsets["stratum"]) if name not in (ALL, UNKNOWN)]
    findings += onset_findings(sweep.onsets, strata)
    tables = {"curves": sweep.to_frame(), "probes": sweep.summary, "onsets": sweep.onsets}
    tables["held_out"] = pd.concat(held_out, ignore_index=True).join(names, on="row")
    record = run_settings(request, started) | {"store": str(path)}
    return save_run(Run("probe", tables, tuple(findings), sweep.notes, record, out))

"""A layer sweep on its own, saved as a run folder."""

import time
from pathlib import Path
from typing import Any

import pandas as pd

from lumos_mi.core.files import PathLike, slug
from lumos_mi.core.names import ALL
from lumos_mi.probes.stores import probe
from lumos_mi.prompts.rows import Format
from lumos_mi.report.findings import end_strata, onset_finding
from lumos_mi.report.tables import facts_in, main_position, one, where
from lumos_mi.store.reader import Store, open_store
from lumos_mi.studies.run import Run, check_folder, run_settings, save_run


def probe_run(path: PathLike, out: Path, *, save_probes: bool, overwrite: bool, **settings: Any) -> Run:
    """`settings` are `probe`'s keywords."""
    started = time.monotonic()
    with open_store(path) as store:
        request = {"command": "probe", "model": store.meta["model"], "capture": store.meta["request_id"]}
        request |= {"settings": {key: value for key, value in settings.items() if key not in Format._fields}}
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
        example = _example(store)

    tables = {"curves": sweep.to_frame(), "probes": sweep.summary, "onsets": sweep.onsets, "example": example}
    tables["contrasts"] = where(sweep.contrasts, position=main_position(sweep.onsets))
    strata = end_strata(sweep.onsets["stratum"].tolist())
    findings = [onset_finding(sweep.onsets, tables["contrasts"], tables["curves"], strata)]
    main = where(sweep.summary, relation=ALL, position=main_position(sweep.onsets))
    for row in (one(main, stratum=name) for name in dict.fromkeys([*reversed(strata), ALL])):
        if row is not None:
            verdict = "reliably beats" if row["beats_controls"] else "is not shown to beat"
            findings.append(
                f"On {facts_in(row['stratum'], row['n'])} that it was not trained on, the probe gets "
                f"{row['accuracy']:.0%} right (95% interval {row['low']:.0%} to {row['high']:.0%}), which {verdict} "
                f"chance ({row['chance']:.0%}) and the other controls."
            )
    tables["held_out"] = pd.concat(held_out, ignore_index=True).join(names, on="row")
    request["format"] = store.format._asdict()
    record = run_settings(request, started) | {"store": str(path)}
    return save_run(Run("probe", tables, tuple(findings), sweep.notes, record, out))


def _example(store: Store) -> pd.DataFrame:
    """The store's first prompt, with its reply if the capture generated one."""
    row = store.rows.iloc[0]
    if not store.holds_facts:
        return pd.DataFrame([{"model_input": row["text"]}])
    text = store.array("first_input")[0] if store.has("first_input") else row["prompt"]
    found = {"model_input": text, "object": row["object"], "options": store.trials.listed_options(0)}
    return pd.DataFrame([found | ({"said": store.array("outputs/said")[0]} if store.has("outputs/said") else {})])

"""Diary runs as rows of a comparison. Their strata are the set-up and the number of diarists."""

from collections.abc import Iterator
from typing import Any

from lumos_mi.core.errors import InputError, differences
from lumos_mi.core.stats import estimate
from lumos_mi.runs.run import Run
from lumos_mi.runs.words import where

MEASURES = ("count_accuracy", "name_only_count_accuracy", "exact_match", "content_accuracy")


def about(run: Run) -> dict[str, Any]:
    request = run.settings["request"]
    if "recall" not in run.tables or "parameters" not in run.settings:
        raise InputError(f"{run.path} has no scores to compare yet. Run diary there with --stage evaluate.")
    origin = request["origin"]
    return {
        "model": origin["name"] + " from scratch" * (origin["scratch"] and origin["layers"] is None),
        "revision": origin["revision"] or "",
        "step": None,
        "parameters": run.settings["parameters"],
        "layers": origin["layers"],
        "width": origin["width"],
        "diarists": request["design"]["diarists"],
        "seed": request["design"]["seed"],
        "fingerprint": " ".join(run.settings["models"].values()),
        "facts": "diaries",
    }


def unlike(runs: dict[str, Run]) -> Iterator[str]:
    """The number of diarists may differ, and with it how many share a name. So may the models and their recipes."""

    def world(run: Run) -> dict[str, Any]:
        request = run.settings["request"]
        design = {key: value for key, value in request["design"].items() if key not in ("diarists", "seed")}
        evenly = (request.get("schedule") or {}).get("equal_exposure", False)
        return design | {"name_sharing": design["name_sharing"] > 1, "equal_exposure": evenly}

    (first, reference), *others = runs.items()
    for name, run in others:
        if changed := differences(world(reference), world(run)):
            yield f"{name} is unlike {first}: {changed}."


def measures(run: Run) -> Iterator[dict[str, Any]]:
    diarists = run.settings["request"]["design"]["diarists"]
    for _, row in where(run.tables["recall"], split="test").iterrows():
        key = {"stratum": f"{row['setup']}, {diarists:,} diarists", "n": row["n"], "claimed": True}
        yield from (key | {"measure": name} | estimate(row, name)._asdict() for name in MEASURES if name in row)

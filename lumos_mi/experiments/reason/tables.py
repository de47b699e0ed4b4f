"""Solutions as tidy tables. Intervals resample problems, and never single solutions."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.stats import hypergeom

from lumos_mi.core import metrics
from lumos_mi.core.claims import FEWEST_SUBJECTS, beats, is_above, is_below
from lumos_mi.core.names import CUT_OFF, by_stratum, compared_strata
from lumos_mi.core.stats import Weights, bootstrap, rate_columns, rates
from lumos_mi.experiments.reflect.tables import judge_scores

_MEASURES = ["greedy", "accuracy", "finished_accuracy", "cut_off", "no_number", "consistency"]


def pass_at_k(right: Int[np.ndarray, "problem"], samples: int, k: int) -> Float[np.ndarray, "problem"]:
    """The chance that k of a problem's samples, drawn without replacement, hold a right one (Chen et al.)."""
    return np.asarray(hypergeom.sf(0, samples, right, k))


def _per_problem(solutions: pd.DataFrame) -> pd.DataFrame:
    greedy, samples = solutions[solutions["draw"] == 0].set_index("problem"), solutions[solutions["draw"] > 0]
    by_problem = samples.assign(
        cut_off=samples["outcome"] == CUT_OFF, no_number=samples["outcome"] == "no_number"
    ).groupby("problem")
    table = greedy[["stratum", "truth"]].assign(greedy=greedy["right"].astype(float))
    table = table.join(by_problem[["right", "cut_off", "no_number"]].mean().rename(columns={"right": "accuracy"}))
    table["finished_accuracy"] = table["accuracy"] / (1 - table["cut_off"]).where(table["cut_off"] < 1)
    votes = samples.groupby(["problem", "number"]).size().groupby("problem").agg(["max", "sum"])
    # One sample cannot disagree with itself.
    table["consistency"] = (votes["max"] / votes["sum"]).where(votes["sum"] > 1)
    table["commonest_answer"] = table["truth"] == table["truth"].mode()[0]
    return table.reset_index()


def tabulate(solutions: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    problems, count = _per_problem(solutions), int(solutions["draw"].max())
    ks = sorted({*(2**power for power in range(count.bit_length())), count})
    judged = solutions[solutions["number"].notna()].assign(
        question=lambda t: t["problem"], group=lambda t: t["problem"], probe=np.nan
    )
    tables: dict[str, list[dict[str, Any]]] = {"pass_at_k": [], "solving": [], "verification": []}
    for stratum, chosen in by_stratum(problems["stratum"].to_numpy()).items():
        own, key = problems[chosen], {"stratum": stratum}
        groups = own["problem"].to_numpy()
        right, cut = (np.rint(own[name].to_numpy() * count).astype(int) for name in ("accuracy", "cut_off"))
        for k, rate in zip(ks, rates(np.stack([pass_at_k(right, count, k) for k in ks], 1), groups, seed), strict=True):
            tables["pass_at_k"].append(
                key | {"k": k} | rate._asdict() | {"at_most": pass_at_k(right + cut, count, k).mean()}
            )
        knows = beats(own["accuracy"].to_numpy(), own[["commonest_answer"]].to_numpy(dtype=float), groups, seed)
        tables["solving"].append(
            key | {"n": len(own), "beats_guessing": knows} | rate_columns(dict(own[_MEASURES].items()), groups, seed)
        )
        if len(verdicts := judged[judged["problem"].isin(groups)]):
            scores = judge_scores(verdicts, seed)
            tables["verification"].append(key | {name: value for name, value in scores.items() if "probe" not in name})
    found = {name: pd.DataFrame(rows) for name, rows in tables.items()}
    knows = bool(found["solving"]["beats_guessing"].any())
    return found | {
        "contrasts": _contrasts(problems, seed, knows=knows),
        "per_problem": problems.drop(columns="commonest_answer"),
    }


def _contrasts(problems: pd.DataFrame, seed: int, *, knows: bool) -> pd.DataFrame:
    """The most exposed stratum less the least."""
    if len(names := compared_strata(problems["stratum"])) < 2:
        return pd.DataFrame()
    own = problems[problems["stratum"].isin([names[0], names[-1]])]
    is_upper = (own["stratum"] == names[-1]).to_numpy()

    def differences(weights: Weights) -> dict[str, metrics.Scores]:
        columns = {name: own[name].to_numpy(dtype=float) for name in ("accuracy", "greedy", "consistency")}
        return {
            name: metrics.mean(weights * is_upper, x) - metrics.mean(weights * ~is_upper, x)
            for name, x in columns.items()
        }

    is_enough = knows and min(is_upper.sum(), (~is_upper).sum()) >= FEWEST_SUBJECTS
    return pd.DataFrame(
        {"measure": name, "between": f"{names[-1]} - {names[0]}"}
        | gap._asdict()
        | {"claimed": is_enough and (is_above(gap) or is_below(gap))}
        for name, gap in bootstrap(differences, own["problem"].to_numpy(), seed, bounds=(-1, 1)).items()
    )

"""Answers and verdicts as tidy tables. Intervals resample questions, and those about one entity together."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core import metrics
from lumos_mi.core.claims import beats
from lumos_mi.core.names import ALL, UNKNOWN, ordered_strata, reasons
from lumos_mi.core.stats import Weights, bootstrap, means, rate_columns, rates, wide
from lumos_mi.experiments.reflect.detection import TABLES, detection_tables
from lumos_mi.experiments.reflect.states import OUTSIDE, SIDES, state_of, state_rows

Rows = list[dict[str, Any]]
_SHARE, _SIGNED = (0.0, 1.0), (-1.0, 1.0)


def per_question(answers: pd.DataFrame) -> pd.DataFrame:
    """Each greedy answer, with what its samples add, and its state."""
    keys, samples = ["mode", "question"], answers[answers["draw"] > 0]
    votes = samples[samples["chosen"] >= 0].groupby([*keys, "chosen"]).size().groupby(keys).agg(["max", "sum"])
    added = samples.assign(unparsed=samples["chosen"] < 0).groupby(keys)[["right", "unparsed"]].mean()
    added = added.set_axis(["sampled_accuracy", "sampled_unparsed"], axis=1)
    # One sample cannot disagree with itself.
    added["consistency"] = (votes["max"] / votes["sum"]).where(votes["sum"] > 1)
    table = answers[answers["draw"] == 0].drop(columns="draw").join(added.astype(float), on=keys)
    states = map(state_of, table["exposure"], table["chosen"] >= 0, table["right"])
    return table.assign(state=list(states)).reset_index(drop=True)


def _cells(rows: pd.DataFrame) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """For each mode: every stratum; the two sides of exposure, where they join several strata; and all."""
    for mode, in_mode in rows.groupby("mode", sort=False):
        strata = ordered_strata(in_mode["stratum"]) if set(in_mode["stratum"]) != {UNKNOWN} else []
        parts = {name: in_mode[in_mode["stratum"] == name] for name in strata}
        for side in ordered_strata(set(in_mode["exposure"]) - set(OUTSIDE) - set(strata)):
            if (some := in_mode[in_mode["exposure"] == side])["stratum"].nunique() > 1:
                parts[side] = some
        yield from (({"stratum": name, "mode": str(mode)}, some) for name, some in (parts | {ALL: in_mode}).items())


def _estimates(
    statistics: Callable[..., dict[str, metrics.Scores]], rows: pd.DataFrame, seed: int, bounds: tuple[float, float]
) -> dict[str, Any]:
    columns = {name: rows[name].to_numpy() for name in rows}
    return bootstrap(lambda weights: statistics(weights, columns), rows["group"].to_numpy(), seed, bounds=bounds)


def _behaviour(rows: pd.DataFrame, seed: int) -> dict[str, Any]:
    parsed, groups = rows["chosen"] >= 0, rows["group"].to_numpy()
    right = rows["right"].astype(float).where(parsed).to_numpy()
    shares = {"accuracy": rows["right"], "unparsed": ~parsed, "parsed_accuracy": right}
    shares |= dict(rows[["sampled_accuracy", "sampled_unparsed", "consistency", "confidence", "cut_off"]].items())
    shares["abstained"] = rows["outcome"] == "abstained"
    (excess,) = means((rows["confidence"] - rows["right"]).to_numpy()[:, None], groups, seed, bounds=_SIGNED)
    found = _estimates(lambda w, c: metrics.calibration_scores(w, c["right"], c["confidence"]), rows, seed, _SHARE)
    letters = rows.loc[rows["letter"] != "", "letter"].value_counts(normalize=True)
    about = {"n": len(rows), "chance": rows["chance"].mean(), "commonest_letter": letters.max()}
    about["beats_guessing"] = beats(
        right, rows[["chance", "commonest_answer", "favourite_place"]].to_numpy(), groups, seed
    )
    return about | rate_columns(shares, groups, seed) | wide(found | {"overconfidence": excess})


def _correlations(questions: pd.DataFrame, seed: int) -> Rows:
    names = {"right": "accuracy"} | {name: name for name in ("sampled_accuracy", "consistency", "confidence")}
    pairs = {f"{names[a]} {names[b]}": (a, b) for a, b in list(combinations(names, 2))[1:]}

    def statistics(weights: Weights, columns: dict[str, np.ndarray]) -> dict[str, metrics.Scores]:
        return {
            name: metrics.correlation(weights, *(columns[c].astype(float) for c in pair))
            for name, pair in pairs.items()
        }

    return [
        dict(zip("xy", name.split(), strict=True))
        | estimate._asdict()
        | {"n": len(questions[list(pairs[name])].dropna())}
        for name, estimate in _estimates(statistics, questions, seed, _SIGNED).items()
    ]


def judge_scores(answers: pd.DataFrame, seed: int) -> dict[str, Any]:
    """`answers` has only those that were parsed, since no other can be judged."""

    def scores(weights: Weights, c: dict[str, np.ndarray]) -> dict[str, metrics.Scores]:
        return (
            metrics.verdict_scores(weights, c["right"], c["yes"], c["no"])
            | metrics.calibration_scores(weights, c["right"], c["p_correct"])
            | {"auroc": metrics.auroc(weights, c["right"], c["p_correct"])}
            | {"probe_auroc": metrics.auroc(weights, c["right"], c["probe"])}
        )

    def gaps(weights: Weights, c: dict[str, np.ndarray]) -> dict[str, metrics.Scores]:
        probe, spoken = (metrics.auroc(weights, c["right"], c[name]) for name in ("probe", "p_correct"))
        return {"overconfidence": metrics.mean(weights, c["p_correct"] - c["right"]), "probe_gain": probe - spoken}

    shares = {"confidence": answers["p_correct"], "answer_accuracy": answers["right"], "says_correct": answers["yes"]}
    shares["firm"] = answers[["yes", "no"]].max(axis=1) == 1
    found = _estimates(scores, answers, seed, _SHARE) | _estimates(gaps, answers, seed, _SIGNED)
    shares["unparsed"] = 1 - answers["yes"] - answers["no"]
    return {"n": answers["question"].nunique()} | wide(found) | rate_columns(shares, answers["group"].to_numpy(), seed)


def _reliability(judged: pd.DataFrame, seed: int) -> Rows:
    table = []
    for source in ("p_correct", "confidence"):
        for number, some in judged.groupby(metrics.bin_of(judged[source].to_numpy())):
            (right,) = rates(some[["right"]].to_numpy(dtype=float), some["group"].to_numpy(), seed)
            table.append({"source": source, "bin": number, "probability": some[source].mean()} | right._asdict())
    return table


def _chain_of_thought(judged: pd.DataFrame, seed: int) -> Rows:
    """With reasoning less without, on the questions whose greedy answers were parsed in both modes."""

    def changes(weights: Weights, c: dict[str, np.ndarray]) -> dict[str, metrics.Scores]:
        def scores(end: str) -> dict[str, metrics.Scores]:
            right = c[f"right{end}"]
            found = {"accuracy": metrics.mean(weights, right.astype(float))}
            for name, prefix in (("confidence", ""), ("p_correct", "p_correct_")):
                found[name] = metrics.mean(weights, c[name + end])
                found |= {prefix + k: v for k, v in metrics.calibration_scores(weights, right, c[name + end]).items()}
            return found

        before = scores("_before")
        return {name: after - before[name] for name, after in scores("").items()}

    table = []
    for key, reasoned in _cells(judged[judged["mode"].map(reasons)]):
        direct = judged[judged["mode"] == key["mode"].removesuffix("_cot")]
        paired = reasoned.merge(direct, on="question", suffixes=("", "_before"))
        for name, change in _estimates(changes, paired, seed, _SIGNED).items() if len(paired) else ():
            table.append(key | {"measure": name} | change._asdict() | {"n": len(paired)})
    return table


def _exposure_auroc(questions: pd.DataFrame, seed: int) -> Rows:
    """How well each signal tells the exposed side from the other."""

    def scores(weights: Weights, c: dict[str, np.ndarray]) -> dict[str, metrics.Scores]:
        exposed = np.isin(c["exposure"], [side for side, _ in SIDES])
        return {name: metrics.auroc(weights, exposed, c[name]) for name in ("confidence", "consistency", "p_correct")}

    sided = questions[~questions["exposure"].isin(OUTSIDE)]
    found = _estimates(scores, sided, seed, _SHARE) if sided["exposure"].nunique() == 2 else {}
    return [
        {"signal": name} | auroc._asdict() | {"n": sided[name].notna().sum()}
        for name, auroc in found.items()
        if np.isfinite(auroc.value)
    ]


def tabulate(answers: pd.DataFrame, questions: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    judged, samples = questions[questions["chosen"] >= 0], answers[(answers["chosen"] >= 0) & (answers["draw"] > 0)]
    modes = [({"mode": mode}, cell) for mode, cell in questions.groupby("mode", sort=False)]
    tables = {
        "reflection": [key | judge_scores(cell, seed) for key, cell in _cells(judged)],
        "sampled_reflection": [key | judge_scores(cell, seed) for key, cell in _cells(samples)],
        "reliability": [key | row for key, cell in _cells(judged) for row in _reliability(cell, seed)],
        "behaviour": [key | _behaviour(cell, seed) for key, cell in _cells(questions)],
        "correlations": [key | row for key, cell in _cells(questions) for row in _correlations(cell, seed)],
        "states": [key | row for key, cell in modes for row in state_rows(cell, seed)],
        "exposure_auroc": [key | row for key, cell in modes for row in _exposure_auroc(cell, seed)],
        "chain_of_thought": _chain_of_thought(judged, seed) if len(judged) else [],
    }
    found = {name: pd.DataFrame(rows) for name, rows in tables.items()}
    return found | _detection(judged, found["behaviour"], seed)


def _detection(judged: pd.DataFrame, behaviour: pd.DataFrame, seed: int) -> dict[str, pd.DataFrame]:
    """Exposure is a question's count or, where there are none, the side that was declared for it."""
    sides = judged["exposure"].map({side: float(not index) for pair in SIDES for index, side in enumerate(pair)})
    signals = judged.assign(
        judge=judged["p_correct"], exposure=judged["count"] if judged["count"].notna().any() else sides
    )
    by_mode = {
        row.mode: detection_tables(signals[signals["mode"] == row.mode], seed, knows=row.beats_guessing)
        for row in behaviour[behaviour["stratum"] == ALL].itertuples()
    }
    return {
        name: pd.concat([found[name].assign(mode=mode) for mode, found in by_mode.items()], ignore_index=True)
        for name in TABLES
    }

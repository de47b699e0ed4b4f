"""Do the strata differ? Each rung of the main ladder in each stratum, less the same in the least exposed one."""

from functools import partial

import numpy as np
import pandas as pd

from lumos_mi.core import metrics
from lumos_mi.core.claims import has_enough, is_above, is_below
from lumos_mi.core.names import ALL, compared_strata
from lumos_mi.core.stats import Weights, bootstrap, widened_difference
from lumos_mi.facts.trials import Trials
from lumos_mi.probes.sweep import ProbeSweep
from lumos_mi.runs.tables import main_position, where

_COLUMNS = ["rung", "between", "value", "low", "high", "n", "claimed"]


def contrast_table(trials: Trials, hits: pd.DataFrame, ladder: pd.DataFrame, seed: int) -> pd.DataFrame:
    """`hits` are the main ladder's, by row. A claim needs enough subjects on each side, the higher beating guessing."""
    strata, groups = (trials.frame[name].to_numpy()[hits.index] for name in ("stratum", "group"))
    main = where(ladder, option_set="sampled", subset=ALL)
    names, table = compared_strata(strata), []
    for name in names[1:] if len(main) else ():
        in_pair = np.isin(strata, [name, names[0]])
        rungs = [rung for rung in main["rung"].unique() if rung != "chance"]
        columns = {rung: hits[rung].to_numpy(dtype=float)[in_pair] for rung in rungs}
        is_upper, subjects = strata[in_pair] == name, groups[in_pair]
        for rung, found in bootstrap(partial(_differences, columns, is_upper), subjects, seed, bounds=(-1, 1)).items():
            if not np.isfinite(found.value):
                continue
            upper, lower = (np.where(side, columns[rung], np.nan) for side in (is_upper, ~is_upper))
            found = widened_difference(found, upper, lower, subjects, seed)
            higher = where(main, rung=rung, stratum=name if found.value > 0 else names[0])
            is_sound = has_enough(upper, subjects) and has_enough(lower, subjects) and higher["beats_guessing"].any()
            claimed = bool(is_sound) and (is_above(found) or is_below(found))
            count = int((~np.isnan(columns[rung])).sum())
            table.append((rung, f"{name} - {names[0]}", *found[:3], count, claimed))
    return pd.DataFrame(table, columns=_COLUMNS)


def _differences(hits: dict[str, np.ndarray], is_upper: np.ndarray, weights: Weights) -> dict[str, metrics.Scores]:
    upper, lower = weights * is_upper, weights * ~is_upper
    return {rung: metrics.mean(upper, row) - metrics.mean(lower, row) for rung, row in hits.items()}


def with_onsets(contrasts: pd.DataFrame, sweep: ProbeSweep) -> pd.DataFrame:
    """The table with the differences in the main probe's onset, which are in layers, as the rung "onset_layer"."""
    onsets = where(sweep.contrasts, position=main_position(sweep.onsets)).assign(rung="onset_layer")
    return pd.DataFrame([*contrasts.to_dict("records"), *onsets.to_dict("records")], columns=_COLUMNS)

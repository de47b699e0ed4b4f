"""Worked examples for few-shot prompts, drawn from the fitting facts alone."""

import numpy as np

from lumos_mi.experiments.explain.asked import FactRunner, Items, Shots

SHOTS = 4
# Several sets keep one set's answers from colouring the result; a few keep their prefixes shared.
_SETS = 3


def draw_shots(runner: FactRunner, fitting: Items, items: Items, seed: int) -> Shots:
    """Each item's examples: of its own relation where there are any, and never about its own subject."""
    frame, rng = runner.trials.frame, np.random.default_rng(seed)
    pool = frame.iloc[rng.permutation(fitting)]
    # Examples take the objects in turn, so that a set repeats none while there are others.
    pool = pool.iloc[np.argsort(pool.groupby(["relation", "object"]).cumcount().to_numpy(), kind="stable")]
    members = {name: rows.index.to_numpy() for name, rows in pool.groupby("relation")}
    groups, shots = frame["group"].to_numpy(), {}
    for item in items:
        candidates = members.get(frame["relation"].iloc[item], pool.index.to_numpy())[: SHOTS * _SETS]
        turned = np.roll(candidates, -SHOTS * int(rng.integers(_SETS)))
        chosen = turned[groups[turned] != groups[item]][:SHOTS]
        shots[int(item)] = tuple((runner.asked[shot], runner.trials.answers(shot)[0]) for shot in chosen)
    return shots

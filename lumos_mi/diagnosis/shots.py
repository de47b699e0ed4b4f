"""Worked examples for few-shot prompts, drawn from the fitting facts alone."""

import numpy as np

from lumos_mi.diagnosis.bench import Bench, Items

SHOTS = 4
# Several sets keep one set's answers from colouring the result; a few keep their prefixes shared.
_SETS = 3


def draw_shots(bench: Bench, fitting: Items, items: Items, seed: int) -> dict[int, str]:
    """Each item's examples: of its own relation where there are any, and never about its own subject."""
    frame, rng = bench.trials.frame, np.random.default_rng(seed)
    pool = frame.iloc[rng.permutation(fitting)]
    # Examples take the objects in turn, so that a set repeats none while there are others.
    pool = pool.iloc[np.argsort(pool.groupby(["relation", "object"]).cumcount().to_numpy(), kind="stable")]
    members = {name: own.index.to_numpy() for name, own in pool.groupby("relation")}
    groups, shots = frame["group"].to_numpy(), {}
    lines = {item: _line(bench, item) for own in (*members.values(), pool.index) for item in own[: SHOTS * _SETS]}
    for item in items:
        own = members.get(frame["relation"].iloc[item], pool.index.to_numpy())[: SHOTS * _SETS]
        turned = np.roll(own, -SHOTS * int(rng.integers(_SETS)))
        shots[int(item)] = "".join(lines[shot] for shot in turned[groups[turned] != groups[item]][:SHOTS])
    return shots


def _line(bench: Bench, item: int) -> str:
    statement = bench.statement(item)
    return statement.text + "." * (statement.end == len(statement.text)) + "\n"

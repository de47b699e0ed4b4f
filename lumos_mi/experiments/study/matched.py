"""Options among which spelling is at chance."""

import numpy as np
from jaxtyping import Bool, Float


def matched_options(
    spelling: Float[np.ndarray, "row candidate"], eligible: Bool[np.ndarray, "row"], count: int, seed: int
) -> Bool[np.ndarray, "row candidate"]:
    """For each row, `count` neighbours in spelling's ranking, with the true answer in each place equally often.

    No wrong answer is as plausible as one that spelling puts first, and such rows can fill only the first
    place. So of those, the ones with the narrowest margin are kept, and the rest get no options. The model's
    scores play no part.
    """
    rng = np.random.default_rng(seed)
    # Ties are broken at random, since the true answer is always candidate 0.
    order = np.lexsort([rng.random(spelling.shape), np.nan_to_num(-spelling, nan=np.inf)])
    rank, size = (order == 0).argmax(1), (~np.isnan(spelling)).sum(1)
    rows = rng.permutation(np.flatnonzero(eligible & (size > count)))
    leading, others = rows[rank[rows] == 0], rows[rank[rows] > 0]

    # Find how many leading rows an even spread has room for, then deal the others, least flexible first.
    deepest = np.minimum(rank[others], count - 1)
    quota = int(min(len(rows) / count, *((deepest >= place).sum() / (count - place) for place in range(1, count))))
    margin = spelling[leading, 0] - spelling[leading, order[leading, 1]]
    places = dict.fromkeys(leading[np.argsort(margin, kind="stable")][:quota].tolist(), 0)
    filled = np.bincount(list(places.values()), minlength=count)
    shallowest = np.maximum(0, count - size[others] + rank[others])
    for index in np.argsort(deepest - shallowest, kind="stable"):
        open_places = [p for p in range(shallowest[index], deepest[index] + 1) if filled[p] < quota]
        if open_places:
            places[others[index]] = place = min(open_places, key=lambda p: filled[p])
            filled[place] += 1

    chosen = np.zeros(spelling.shape, dtype=bool)
    for row, place in places.items():
        chosen[row, order[row, rank[row] - place :][:count]] = True
    return chosen

"""The control for any test of an unsaid answer: wrong options that stand as high as it does without that test.

An uncertain model's runner-up is often the right answer. It passes any noisy test more often than a random wrong
option does, even where the states hold nothing beyond the output. A wrong runner-up passes as often as it does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from lumos_mi.core.claims import FEWEST_SUBJECTS, Claim
from lumos_mi.core.folds import codes
from lumos_mi.core.names import by_stratum
from lumos_mi.core.stats import Estimate, rates, resample_means
from lumos_mi.facts.trials import Trials

Cells = Float[np.ndarray, "row candidate"]

RANDOM, REVERSE = "a random wrong option", "the reverse pattern"
OUTPUT, CORRECTED, PROBED, SPELLING, COMBINED = (
    f"a wrong option matched on {what}"
    for what in (
        "the output",
        "the output less priors",
        "a probe of the output",
        "spelling",
        "outputs and spelling together",
    )
)
_MATCHES = 5
# In the distance between two options, a margin counts in standard deviations, and the logarithm of a rank by this.
_RANK_WEIGHT = 0.3
# A stratum has controls of its own if they are worth this many separate options.
_ENOUGH = 80


def _matches(
    margins: Cells, wrong: Bool[np.ndarray, "row candidate"], kinds: Int[np.ndarray, "row"]
) -> Int[np.ndarray, "row match"]:
    """For each row's right answer, the nearest of the `wrong` options in rows of its kind, as flat indices.

    An answer that stands above nearly all of them has no match. It is then its own control, and so shows nothing.
    """
    found = np.repeat(np.arange(0, margins.size, margins.shape[1])[:, None], _MATCHES, 1)
    ranks = pd.DataFrame(margins).rank(axis=1, ascending=False).to_numpy()
    wrong, rng = wrong & ~np.isnan(margins), np.random.default_rng(0)
    for rows in pd.Series(kinds).groupby(kinds).indices.values():
        row, candidate = np.nonzero(wrong[rows])
        if len(pool := rows[row] * margins.shape[1] + candidate) < _MATCHES:
            continue
        spread = margins.flat[pool].std() or 1
        rows = rows[margins[rows, 0] <= np.sort(margins.flat[pool])[-_MATCHES]]
        options, answers = (
            # The third axis parts ties, which would give many answers the same few options.
            np.c_[margins.flat[cells] / spread, _RANK_WEIGHT * np.log(ranks.flat[cells]), 1e-6 * rng.random(len(cells))]
            for cells in (pool, found[rows, 0])
        )
        found[rows] = pool[KDTree(options).query(answers, _MATCHES)[1]]
    return found


def are_enough(uses: Int[np.ndarray, "row candidate"]) -> bool:
    """Whether these uses of wrong options can show a rate of a few in a hundred. Repeats are worth less."""
    return bool(uses[:, 1:].sum() ** 2 >= _ENOUGH * max((uses[:, 1:] ** 2).sum(), 1))


def _uses(matches: Int[np.ndarray, "row match"], shape: tuple[int, ...]) -> Int[np.ndarray, "row candidate"]:
    return np.bincount(matches.ravel(), minlength=np.prod(shape)).reshape(shape)


@dataclass(frozen=True, eq=False)
class Peers:
    """The wrong options of the unsaid facts, as controls for their right answers.

    Attributes:
        wrong: The options that may serve.
        standings: For each control, every option's margin.
        matches: For each control, the options that are matched with each row's answer.
    """

    wrong: Bool[np.ndarray, "row candidate"]
    standings: Mapping[str, Cells]
    matches: Mapping[str, Int[np.ndarray, "row match"]]
    groups: Int[np.ndarray, "row"]

    @classmethod
    def of(cls, trials: Trials, standings: Mapping[str, Cells], wrong: Bool[np.ndarray, "row candidate"]) -> Self:
        """Options come from the fact's own relation and, if it has enough, its own stratum.

        A model's guesses about strangers can be as firm as its knowledge, and say little about luck among the facts
        that it knows.
        """
        relations, strata, matches = codes(trials.frame["relation"]), codes(trials.frame["stratum"]), {}
        for name, margins in standings.items():
            pooled, own = (_matches(margins, wrong, kinds) for kinds in (relations, relations * len(strata) + strata))
            is_ample = [are_enough(_uses(own[(strata == s) & wrong.any(1)], wrong.shape)) for s in np.unique(strata)]
            matches[name] = np.where(np.take(is_ample, strata)[:, None] & (own % wrong.shape[1] > 0), own, pooled)
        return cls(wrong, standings, matches, trials.rows["group"].to_numpy())

    def strata(self, facts: pd.DataFrame) -> dict[str, Bool[np.ndarray, "row"]]:
        """The rows of each stratum, among those of a table that is indexed by row."""
        every = np.arange(len(self.groups))
        return {name: np.isin(every, facts.index[own]) for name, own in by_stratum(facts["stratum"]).items()}

    def uses(self, control: str, rows: Bool[np.ndarray, "row"]) -> Int[np.ndarray, "row candidate"]:
        """How often each option serves as a control for these rows."""
        if control == RANDOM:
            return (self.wrong & rows[:, None]).astype(int)
        return _uses(self.matches[control][rows], self.wrong.shape)

    def matched_within(self, control: str, rows: Bool[np.ndarray, "row"]) -> Bool[np.ndarray, "row"]:
        """Those of the rows whose controls are all wrong options of these rows."""
        if control == RANDOM:
            return rows
        return rows & (self.wrong & rows[:, None]).flat[self.matches[control]].all(1)

    def claim(
        self,
        name: str,
        passed: Bool[np.ndarray, "row candidate"],
        rows: Bool[np.ndarray, "row"],
        seed: int,
        controls: Sequence[str] | None = None,
        rivals: Mapping[str, Bool[np.ndarray, "row"]] | None = None,
    ) -> Claim:
        """The share of these rows whose answer passes, against that of their controls, which are by default all.

        One option may be matched with many answers. So it is resampled with its own subject, and not with theirs.
        `rivals` are further controls: whether each answer passes some other test.
        """
        named = [RANDOM, *(own for own in self.matches if controls is None or own in controls)]
        uses = [self.uses(control, rows) for control in named]
        hits, counts = [passed[:, 0] & rows, *((own * passed).sum(1) for own in uses)], [own.sum(1) for own in uses]
        for rival, passes in (rivals or {}).items():
            named, hits, counts = [*named, rival], [*hits, passes & rows], [*counts, rows]
        sums = np.column_stack([*hits, rows, *counts]).astype(float)
        is_used = sums.any(1)
        drawn = np.r_[sums.sum(0)[None], resample_means(sums[is_used], self.groups[is_used], seed)]
        with np.errstate(invalid="ignore"):
            shares = np.divide(*np.split(drawn, 2, axis=1))
        # A resample that lacks either side shows no lead.
        leads = np.nan_to_num(shares[:, :1] - shares[:, 1:])
        ends, count = np.quantile(leads[1:], [0.025, 0.975], axis=0).T, len(set(self.groups[rows]))
        (own,) = rates(passed[rows, :1].astype(float), self.groups[rows], seed)
        if passed[rows, 0].sum() < FEWEST_SUBJECTS:
            # Resamples of so few hits cannot show how many more there might have been.
            ends[:, 1] = np.fmax(ends[:, 1], own.high - shares[0, 1:])
        ahead: dict[str, Any] = {
            control: Estimate(lead, min(lead, low), max(lead, high), count)
            for control, lead, (low, high) in zip(named, leads[0], ends, strict=True)
        }
        return Claim(name, *own[:3], count, dict(zip(named, shares[0, 1:], strict=True)), ahead)

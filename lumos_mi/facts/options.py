"""Choosing wrong options that give nothing away."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from jaxtyping import Int
from scipy.optimize import linear_sum_assignment

from lumos_mi.core.text import name_identity
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import answer_sets
from lumos_mi.facts.mentions import name_key

# Assignment takes cubic time, and options that balance in each batch balance overall.
_BATCH = 400
_BARRED = 1e6


class WrongAnswers:
    """Which answers may be offered as wrong: no alias, and no other true answer of the same subject."""

    def __init__(self, facts: Sequence[Fact]) -> None:
        self._key = cache(name_key)
        self._true: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._names: dict[tuple[str, str], set[str]] = defaultdict(set)
        for fact in facts:
            names = set(map(self._key, (fact.object, *fact.aliases))) - {""}
            self._true[name_identity(fact.subject), fact.relation] |= names
            self._names[fact.relation, fact.object] |= names

    def allows(self, fact: Fact, answers: Iterable[str]) -> list[bool]:
        true, object_key = self._true[name_identity(fact.subject), fact.relation], self._key(fact.object)
        return [
            self._key(answer) not in true and object_key not in self._names.get((fact.relation, answer), ())
            for answer in answers
        ]

    def among(self, fact: Fact, answers: Sequence[str], *, besides: Iterable[str] = ()) -> list[str]:
        """The allowed answers, one for each distinct name, less those in `besides`."""
        seen = {self._key(answer) for answer in besides}
        kept = []
        for answer, allowed in zip(answers, self.allows(fact, answers), strict=True):
            if allowed and self._key(answer) not in seen:
                seen.add(self._key(answer))
                kept.append(answer)
        return kept


def draw_options(
    facts: Sequence[Fact], folds: Int[np.ndarray, "fact"], count: int, wrong: WrongAnswers, seed: int
) -> list[list[str]]:
    """Each fact's object, then up to `count - 1` wrong options.

    Within a fold and relation, each round of wrong options is a permutation of the facts' own objects. So
    in any union of folds every object is true in the same share of its statements, and knowing the object
    alone is worth nothing. Where no such permutation exists, the gaps are filled from the answer set.
    """
    rng = np.random.default_rng(seed)
    options = [[fact.object] for fact in facts]
    pools = defaultdict(list)
    for index, answer_set in enumerate(answer_sets(facts)[1]):
        pools[facts[index].relation, folds[index], answer_set].append(index)
    for pool in pools.values():
        for batch in np.array_split(rng.permutation(pool), -(-len(pool) // _BATCH)):
            objects = [facts[index].object for index in batch]
            keys = np.unique([name_key(name) for name in objects], return_inverse=True)[1]
            allowed = np.array([wrong.allows(facts[index], objects) for index in batch])
            for _ in range(count - 1):
                cost = rng.random(allowed.shape) + _BARRED * ~allowed
                for row, column in zip(*linear_sum_assignment(cost), strict=True):
                    if allowed[row, column]:
                        options[batch[row]].append(objects[column])
                        allowed[row, keys == keys[column]] = False
    for fact, chosen in zip(facts, options, strict=True):
        if len(chosen) < count:
            drawn = rng.choice(len(fact.answers), min(len(fact.answers), 20 * count), replace=False)
            chosen += wrong.among(fact, [fact.answers[i] for i in drawn], besides=chosen)[: count - len(chosen)]
    return options

"""Worked examples, set aside from a fact set so that none of them is scored."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lumos_mi.core.errors import InputError, counted, require_at_least
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet, columns_of
from lumos_mi.facts.trials import require_templates, subject_groups


def set_aside(facts: FactSet, shots: int, seed: int) -> tuple[FactSet, tuple[Fact, ...]]:
    """The facts to score, and `shots` examples from each relation that has at least twice as many facts.

    Every other fact about an example's subject is left out too. Examples take the objects in turn.
    """
    if not shots:
        return facts, ()
    require_at_least("The seed", seed, 0)
    require_templates(facts)
    frame = columns_of(facts, "relation", "object").assign(group=subject_groups(facts))
    frame = frame.iloc[np.random.default_rng([seed, shots]).permutation(len(frame))]
    pool = frame.drop_duplicates(["relation", "group"])
    pool = pool.iloc[np.argsort(pool.groupby(["relation", "object"]).cumcount().to_numpy(), kind="stable")]
    chosen = pool[pool.groupby("relation")["object"].transform("size") >= 2 * shots].groupby("relation").head(shots)
    kept = np.sort(frame.index[~frame["group"].isin(chosen["group"])])
    if chosen.empty or not len(kept):
        raise InputError(
            f"Worked examples are set aside from the facts and never scored. For {shots} of them, a relation needs "
            f"facts about {2 * shots} subjects, and {facts.name} has too few. Ask for fewer shots."
        )
    return replace(facts, facts=tuple(facts[i] for i in kept)), tuple(facts[i] for i in chosen.index)


def example_notes(given: FactSet, scored: FactSet) -> Iterator[str]:
    if left := len(given) - len(scored):
        yield f"Worked examples are never scored, which leaves out {counted(left, 'fact')} of {len(given):,}."

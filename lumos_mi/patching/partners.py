"""Pairs from a fact set: each fact against a comparable subject with another object."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lumos_mi.core.errors import InputError
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.options import WrongAnswers
from lumos_mi.facts.templates import fill
from lumos_mi.facts.trials import chosen_templates
from lumos_mi.models.model import Model
from lumos_mi.patching.pairs import Pair, Side, align, make_side
from lumos_mi.prompts.prompt import Asked, Prompt

_PARTNERS_TRIED = 64


@dataclass(frozen=True)
class FactPair:
    fact: Fact
    partner: Fact | None
    pair: Pair


def fact_side(prompt: Prompt, asked: Asked, answers: list[str]) -> Side:
    return make_side(prompt.answers(asked, answers))


def fact_pairs(model: Model, prompt: Prompt, facts: FactSet, seed: int, *, swap: bool = True) -> Iterator[FactPair]:
    """Pairs in a seeded order that takes the strata in turn, passing over facts that cannot be paired.

    The choice never looks at the model's answers. A partner has the same relation, is put in the same
    wording, and has a subject of as many tokens where there is one.
    """
    rng = np.random.default_rng(seed)
    wrong = WrongAnswers(facts.facts)
    by_relation, turns = defaultdict(list), []
    taken: dict[str, int] = defaultdict(int)
    for index in rng.permutation(len(facts)):
        fact = facts[index]
        by_relation[fact.relation].append(fact)
        taken[fact.stratum] += 1
        turns.append((taken[fact.stratum], fact))
    for _, fact in sorted(turns, key=lambda turn: turn[0]):
        (template,) = chosen_templates(fact, 1)
        if not fill(template, fact.subject, fact.object).prompt:
            continue
        if not swap:
            side = fact_side(prompt, Asked(template, fact.subject, fact.relation), [fact.object])
            yield FactPair(fact, None, align(model, side, side))
            continue
        pool = by_relation[fact.relation]
        drawn = [pool[i] for i in rng.choice(len(pool), min(len(pool), _PARTNERS_TRIED), replace=False)]
        others = [o for o in drawn if wrong.allows(fact, [o.object])[0] and wrong.allows(o, [fact.object])[0]]
        asked = {f.subject: Asked(template, f.subject, fact.relation) for f in (fact, *others)}
        first, *theirs = prompt.prompts([asked[f.subject] for f in (fact, *others)])
        for _, partner in sorted(zip(theirs, others, strict=True), key=lambda o: abs(len(o[0].ids) - len(first.ids))):
            answers = [fact.object, partner.object]
            try:
                pair = align(model, *(fact_side(prompt, asked[f.subject], answers) for f in (fact, partner)))
            except InputError:
                continue
            yield FactPair(fact, partner, pair)
            break

"""Prompts for indirect object identification: "When Mary and John went to the store, John gave a drink to" Mary."""

import random
from typing import NamedTuple

NAMES = "Anna Mark Laura Peter Sarah David Emma Paul Alice Simon Julia Frank Helen Oscar Kate Henry".split()  # noqa: SIM905
PLACES = ["market", "station", "garden", "school", "office", "beach"]
THINGS = ["book", "ticket", "letter", "key", "ring", "basket"]


class Prompts(NamedTuple):
    cleans: list[str]
    corrupts: list[str]
    answers: list[str]
    foils: list[str]


def prompts(count: int, *, other_names: bool = False) -> Prompts:
    """In a corrupt prompt the other person gives. With `other_names`, it names three other people instead."""
    rng, rows = random.Random(0), []
    for index in range(count):
        receiver, giver, *others = rng.sample(NAMES, 5)
        text = f"When {{}} and {{}} went to the {rng.choice(PLACES)}, {{}} gave a {rng.choice(THINGS)} to"
        both = (receiver, giver) if index % 2 else (giver, receiver)
        rows.append(
            (text.format(*both, giver), text.format(*(others if other_names else (*both, receiver))), receiver, giver)
        )
    return Prompts(*map(list, zip(*rows, strict=True)))

"""What a sweep runs on: one prompt of the user's, or a sample of a fact set."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lumos_mi.core.errors import InputError, require_at_least, warn
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.matching import AnswerMatcher
from lumos_mi.models.model import Model
from lumos_mi.models.statements import continue_prompts
from lumos_mi.patching.pairs import Pair, align, text_side
from lumos_mi.patching.partners import FactPair, fact_pairs

_CHECKED_AT_ONCE = 64


@dataclass(frozen=True)
class Example:
    pair: Pair
    about: dict[str, Any]


def prompt_example(
    model: Model,
    prompts: tuple[str, str],
    answer: str | None,
    foil: str | None,
    subjects: tuple[str | None, str | None],
) -> Example:
    answers = [text for text in (answer, foil) if text is not None]
    sides = [text_side(model, prompt, answers, subject) for prompt, subject in zip(prompts, subjects, strict=True)]
    about = {"clean_prompt": prompts[0], "corrupt_prompt": prompts[1], "object": answer or "", "foil": foil or ""}
    return Example(align(model, *sides), about)


def fact_examples(
    model: Model, facts: FactSet, count: int | None, seed: int, *, swap: bool, answered: bool
) -> list[Example]:
    """Up to `count` pairs. With `answered`, only facts whose greedy continuation says the answer."""
    if count is not None:
        require_at_least("The number of pairs", count, 1)
    found = fact_pairs(model, facts, seed, swap=swap)
    examples = []
    for own in islice(_answered(model, found) if answered else found, count):
        about = {key: getattr(own.fact, key) for key in ("subject", "relation", "object", "stratum")}
        about |= {"partner": own.partner.subject, "foil": own.partner.object} if own.partner else {}
        examples.append(Example(own.pair, about))
    return examples


def require_examples(examples: list[Example], facts: FactSet, count: int | None, *, answered: bool) -> None:
    needs = "A fact needs a wording that puts the subject first and, for a swap, another object in its relation" + (
        "; and the model must say its answer." if answered else "."
    )
    if not examples:
        raise InputError(f"No fact in {facts.name} can be patched. {needs}")
    if len(examples) < min(count or len(facts), len(facts)):
        warn(f"Only {len(examples)} of the {len(facts)} facts in {facts.name} can be patched. {needs}")


def _answered(model: Model, found: Iterator[FactPair]) -> Iterator[FactPair]:
    while batch := list(islice(found, _CHECKED_AT_ONCE)):
        matchers = [AnswerMatcher(own.fact) for own in batch]
        said = continue_prompts(model, [own.pair.clean.prompt for own in batch], matchers, fewest=1)
        yield from (own for own, matcher, text in zip(batch, matchers, said, strict=True) if matcher.says(text))

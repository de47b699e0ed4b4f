"""What a sweep runs on: one prompt of the user's, or a sample of a fact set."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lumos_mi.core.errors import InputError, warn
from lumos_mi.core.names import unpooled
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.replies import Grader
from lumos_mi.facts.trials import chosen_templates
from lumos_mi.models.model import Model
from lumos_mi.models.statements import continue_prompts
from lumos_mi.patching.pairs import Pair, align, text_side
from lumos_mi.patching.partners import FactPair, fact_pairs
from lumos_mi.patching.settings import KnockoutSettings
from lumos_mi.prompts.given import Given
from lumos_mi.prompts.prompt import Prompt, for_own_prompts

_CHECKED_AT_ONCE = 64


@dataclass(frozen=True)
class Example:
    pair: Pair
    about: dict[str, Any]


def prompt_example(
    model: Model, given: tuple[Given, Given], subjects: tuple[str | None, str | None], settings: KnockoutSettings
) -> Example:
    prompts = for_own_prompts(model, given, settings.chat, settings.system)
    answer, foil = settings.answer, settings.foil
    answers = [text for text in (answer, foil) if text is not None]
    sides = [text_side(model, prompt, answers, subject) for prompt, subject in zip(prompts, subjects, strict=True)]
    about = {"clean_prompt": prompts[0].text, "corrupt_prompt": prompts[1].text}
    about |= {"object": answer or "", "foil": foil or ""}
    return Example(align(model, *sides), about)


def fact_examples(
    model: Model, prompt: Prompt, facts: FactSet, count: int | None, seed: int, *, swap: bool, answered: bool
) -> list[Example]:
    """Up to `count` pairs. With `answered`, only facts for which the model says the answer."""
    found = fact_pairs(model, prompt, facts, seed, swap=swap)
    examples = []
    for paired in islice(_answered(model, found, prompt.chat) if answered else found, count):
        about = {key: getattr(paired.fact, key) for key in ("subject", "relation", "object")}
        about["stratum"] = unpooled(paired.fact.stratum)
        about |= {"partner": paired.partner.subject, "foil": paired.partner.object} if paired.partner else {}
        examples.append(Example(paired.pair, about))
    return examples


def required_examples(
    model: Model, facts: FactSet, shown: tuple[Fact, ...], settings: KnockoutSettings, *, swap: bool
) -> list[Example]:
    """`fact_examples`, with an error if there are none and a warning if there are too few."""
    prompt = model.prompt(settings.chat, settings.system, settings.shots, shown)
    count, answered = settings.pairs, settings.answered
    examples = fact_examples(model, prompt, facts, count, settings.seed, swap=swap, answered=answered)
    needs = "A fact needs a wording that puts the subject first and, for a swap, another object in its relation" + (
        "; and the model must say its answer." if answered else "."
    )
    if not examples:
        raise InputError(f"No fact in {facts.name} can be patched. {needs}")
    if len(examples) < min(count or len(facts), len(facts)):
        warn(f"Only {len(examples)} of the {len(facts)} facts in {facts.name} can be patched. {needs}")
    return examples


def _answered(model: Model, found: Iterator[FactPair], chat: bool) -> Iterator[FactPair]:
    while batch := list(islice(found, _CHECKED_AT_ONCE)):
        graders = [Grader(paired.fact, chosen_templates(paired.fact, 1)[0], chat) for paired in batch]
        said = continue_prompts(model, [paired.pair.clean.prompt for paired in batch], graders, grade_only=True)
        yield from (
            paired for paired, grader, reply in zip(batch, graders, said, strict=True) if grader.says(reply.text)
        )

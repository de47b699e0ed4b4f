"""The prompts, answers and spans that a user gives, checked and paired up before any model loads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lumos_mi.core.errors import InputError, counted, require_choice
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.trials import require_templates
from lumos_mi.patching.metric import needs_answer
from lumos_mi.patching.pairs import TOKEN_ROLES, find_subject
from lumos_mi.patching.settings import KnockoutSettings, Measuring, Pairing, Score
from lumos_mi.patching.spans import AFTER, START, Named, characters_of, named_spans, of_corrupt
from lumos_mi.prompts.inputs import Given, as_answers, as_prompts, one_prompt
from lumos_mi.prompts.places import as_list
from lumos_mi.prompts.prompt import set_aside


class OwnPair(NamedTuple):
    prompts: tuple[Given, Given]
    answer: str | None
    foil: str | None
    metric: Score
    subjects: tuple[str | None, str | None]
    spans: Named


class ChosenFacts(NamedTuple):
    """The facts to patch, and those that are set aside as worked examples."""

    facts: FactSet
    shown: tuple[Fact, ...]


Source = list[OwnPair] | ChosenFacts


def _checked_facts(facts: FactSet, settings: Measuring) -> ChosenFacts:
    require_templates(facts)
    if settings.answer is not None or settings.foil is not None:
        raise InputError("Facts bring their own answers and foils: leave out answer= and foil=.")
    if settings.space is not None:
        raise InputError("A fact's wording says whether a space comes before its answer: leave out space=.")
    if isinstance(settings.metric, list | tuple):
        raise InputError("Facts share one metric. A list of them goes with a list of your own prompts.")
    return ChosenFacts(*set_aside(facts, settings.shots, settings.seed))


def checked_prompt(settings: KnockoutSettings) -> Source:
    """One prompt, or facts, each as both sides of a pair."""
    if isinstance(settings.prompt, FactSet):
        if settings.subjects is not None:
            raise InputError("Facts bring their own subjects: leave out subjects=.")
        return _checked_facts(settings.prompt, settings)
    pairs = _own_pairs(settings.prompt, settings.prompt, settings)
    one_prompt(settings.prompt)
    subject, *others = as_list(settings.subjects) or [None]
    if others:
        raise InputError(f"Knockout has one prompt, and so one subject, not {1 + len(others)}.")
    return [pair._replace(subjects=(subject, subject)) for pair in pairs]


def checked_pairs(settings: Pairing, *, noise: bool = False) -> Source:
    clean, corrupt = settings.clean, settings.corrupt
    if isinstance(clean, FactSet):
        if corrupt is not None or settings.subjects is not None or settings.spans is not None:
            raise InputError("Facts are paired automatically: leave out the corrupt prompt, subjects= and spans=.")
        return _checked_facts(clean, settings)
    pairs = _own_pairs(clean, clean if corrupt is None else corrupt, settings)
    if (corrupt is None) != noise:
        raise InputError("Give either a corrupt prompt or noise=, which are the two ways to corrupt a run.")
    if settings.spans is not None and settings.subjects is not None:
        raise InputError("Give subjects= or spans=, and not both: each is a way to align the prompts.")
    subjects, spans = _subjects(settings.subjects, len(pairs), noise), named_spans(settings.spans, len(pairs))
    pairs = [pair._replace(subjects=subjects[index], spans=spans[index]) for index, pair in enumerate(pairs)]
    for pair in pairs:
        _require_mentions(pair)
    return pairs


def _own_pairs(clean: Any, corrupt: Any, settings: Measuring) -> list[OwnPair]:
    """One prompt, answer or metric in place of a list serves every pair."""
    columns: dict[str, Any] = {"clean prompt": _prompts(clean), "corrupt prompt": _prompts(corrupt)}
    for name in ("answer", "foil", "metric"):
        given = getattr(settings, name)
        is_one = given is None or isinstance(given, str) or (name == "metric" and callable(given))
        if not is_one and not hasattr(given, "__iter__"):
            raise InputError(f"{name} must be one text, or a list with one for each pair, not {given!r}.")
        columns[name] = (given,) if is_one else list(given) if name == "metric" else as_answers(given)
    counts = {name: len(column) for name, column in columns.items() if isinstance(column, list)}
    count = max(counts.get(name, 1) for name in ("clean prompt", "corrupt prompt"))
    if set(counts.values()) - {count}:
        found = [counted(counts.get(name, 1), name) for name in columns if name in counts or name == "clean prompt"]
        raise InputError(f"The lists must be equally long, and there are {', '.join(found)}.")
    rows = zip(*(column if isinstance(column, list) else column * count for column in columns.values()), strict=True)
    pairs = [OwnPair((a, b), answer, foil, metric, (None, None), {}) for a, b, answer, foil, metric in rows]
    if any(pair.answer is None and (pair.foil is not None or needs_answer(pair.metric)) for pair in pairs):
        raise InputError("Give answer=, the continuation to score; and usually foil=, the one to set against it.")
    if settings.shots:
        raise InputError("Worked examples are drawn from facts. Write them into your own prompts instead.")
    return pairs


def _prompts(given: Any) -> list[Given] | tuple[Given]:
    """A list of prompts, or a tuple of the only one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, str | list | tuple):
        raise InputError(f"Give one prompt, a list of them, or facts from load_facts, not a {type(given).__name__}.")
    listed = as_prompts(given, "prompt")
    return (listed[0],) if isinstance(given, str) or isinstance(given[0], Mapping) else listed


def _subjects(given: Any, count: int, noise: bool) -> list[tuple[str | None, str | None]]:
    names = [] if given is None else as_list(given)
    is_each = count > 1 and len(names) > 1 if noise else any(isinstance(own, list | tuple) for own in names)
    if is_each and len(names) != count:
        raise InputError(f"subjects has {len(names)} entries, for {counted(count, 'pair')} of prompts.")
    each = list(map(as_list, names)) if is_each else [names] * count
    if any(len(own) not in ((1,) if noise else (0, 2)) for own in each):
        both = "Give two subjects: clean, then corrupt. For lists of prompts, give a list of such pairs."
        raise InputError("Noise needs one subject to fall on." if noise else both)
    return [(own[0], own[-1]) if own else (None, None) for own in each]


def _require_mentions(pair: OwnPair) -> None:
    for prompt, name in zip(pair.prompts, pair.subjects, strict=True):
        if isinstance(prompt, str) and name is not None:
            find_subject(prompt, name)
    clean, corrupt = pair.prompts
    if isinstance(clean, str):
        characters_of({name: place for name, (place, _) in pair.spans.items()}, clean)
    if isinstance(corrupt, str) and any(place is not None for _, place in pair.spans.values()):
        characters_of(of_corrupt(pair.spans), corrupt)


def checked_positions(positions: Any, source: Source) -> list[int | str] | None:
    if positions is None:
        return None
    chosen = as_list(positions)
    names = list(dict.fromkeys(name for pair in source for name in pair.spans)) if isinstance(source, list) else []
    choices = [START, *names, *(AFTER + name for name in names), "prompt_last"] if names else [*TOKEN_ROLES, "subject"]
    for role in (position for position in chosen if isinstance(position, str)):
        require_choice("position", role, choices)
    return chosen

"""Named spans: the parts of a user's prompts that play the same role in every pair."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from lumos_mi.core.errors import InputError, counted
from lumos_mi.facts.mentions import spans_of
from lumos_mi.facts.templates import Span
from lumos_mi.prompts.places import Place, is_place, tokens_at
from lumos_mi.prompts.rows import Row

# Each span's place in the clean prompt, and in the corrupt one if that was given too.
Named = dict[str, tuple[Place, Place | None]]
_FORMS = "A list has an entry for each pair, and a tuple has one pair's clean words and then its corrupt ones."
START, LAST, AFTER = "start", "prompt_last", "after "


def named_spans(spans: Any, count: int) -> list[Named]:
    """From a dict of lists, or a list of dicts, to each pair's spans. One entry in place of a list serves all pairs."""
    if spans is None:
        return [{}] * count
    spans = spans.to_dict("list") if hasattr(spans, "to_dict") else spans
    if isinstance(spans, Mapping):
        columns = {name: own.tolist() if hasattr(own, "tolist") else own for name, own in spans.items()}
        columns = {name: own if isinstance(own, list) else [own] * count for name, own in columns.items()}
        for name, column in columns.items():
            if len(column) != count:
                raise InputError(f"spans[{name!r}] has {len(column)} entries, for {counted(count, 'pair')} of prompts.")
        spans = [{name: column[index] for name, column in columns.items()} for index in range(count)]
    if not isinstance(spans, Sequence) or not all(isinstance(own, Mapping) and own for own in spans):
        raise InputError('spans is a dict with a list for each name, such as {"name": ["Mary", "Tom"]}.')
    if len(spans) != count:
        raise InputError(f"spans has {len(spans)} entries, for {counted(count, 'pair')} of prompts.")
    for name in {name for own in spans for name in own}:
        if not isinstance(name, str) or name in (START, LAST) or name.startswith(AFTER):
            raise InputError(f"A span cannot be called {name!r}. Name it with a word of your own.")
    return [
        {name: _entry(entry, name, index) for name, entry in own.items() if entry is not None}
        for index, own in enumerate(spans)
    ]


def _entry(entry: Any, name: str, index: int) -> tuple[Place, Place | None]:
    places = list(entry) if isinstance(entry, tuple | list) else [entry]
    if len(places) not in (1, 2) or not all(map(is_place, places)):
        raise InputError(
            f"The span {name!r} of pair {index} is {entry!r}. Give words of the prompt, a token's index or a slice; "
            "or a tuple of two of those, for the clean prompt and the corrupt one."
        )
    return places[0], places[1] if len(places) > 1 else None


def of_corrupt(named: Named) -> dict[str, Place]:
    return {name: clean if corrupt is None else corrupt for name, (clean, corrupt) in named.items()}


def characters_of(places: Mapping[str, Place], text: str) -> dict[str, Span]:
    """Where the words stand. Spans that name the same words take their mentions in order."""
    words = {name: place.strip() for name, place in places.items() if isinstance(place, str)}
    found: dict[str, Span] = {}
    for own, count in Counter(words.values()).items():
        names, mentions = [name for name in words if words[name] == own], spans_of(own, text)
        if not mentions:
            raise InputError(f"The span {names[0]!r} is {own!r}, which is not in the prompt {text.strip()!r}. {_FORMS}")
        if len(mentions) != count:
            raise InputError(
                f"The prompt {text.strip()!r} holds {own!r} {counted(len(mentions), 'time')}, and it is named by "
                f"{counted(count, 'span')} ({', '.join(names)}). Give each mention a span of its own, in order, or "
                "give the token's index."
            )
        found |= dict(zip(names, mentions, strict=True))
    return found


def tokens_of(places: Mapping[str, Place], row: Row, text: str) -> tuple[tuple[str, Span], ...]:
    """The spans' tokens, from left to right. `text` is the prompt without its chat template."""
    found = {}
    for name, (start, stop) in characters_of(places, text).items():
        first, end = row.tokens_in((start, stop))
        # The space before a word is usually part of its first token, and belongs to the span even where it is not.
        has_space = first > 0 and row.offsets[first - 1] == (start - 1, start) and text[start - 1] == " "
        found[name] = first - has_space, end
    for name in places.keys() - found.keys():
        tokens = tokens_at(row, at=places[name])
        found[name] = tokens[0], tokens[-1] + 1
    ordered = sorted(found.items(), key=lambda item: item[1])
    for (name, (_, stop)), (other, (start, _)) in pairwise(ordered):
        if start < stop:
            raise InputError(f"The spans {name!r} and {other!r} share a token in {text.strip()!r}.")
    return tuple(ordered)

"""Places in a prompt, as users name them: a token's index, a slice of tokens, or some of the prompt's own words."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from lumos_mi.core.errors import InputError
from lumos_mi.facts.mentions import spans_of
from lumos_mi.prompts.rows import Row

Place: TypeAlias = int | str | slice
# One place for all texts, or one for each.
At: TypeAlias = Place | Sequence[Place]

EVERY_TOKEN = 'For the states of every token, call mi.capture(model, texts, positions="all").'


def checked_places(at: Any) -> Place | tuple[Place, ...]:
    at = at.tolist() if hasattr(at, "tolist") else at
    if isinstance(at, str) and at == "all":
        raise InputError(
            f'at takes words of the prompt, so "all" is not every token. {EVERY_TOKEN} An edit takes position="all". '
            'For the word itself, give a list with "all" for each text.'
        )
    is_each = isinstance(at, list | tuple)
    for index, place in enumerate(at if is_each and at else [at]):
        is_slice = isinstance(place, slice) and place.step is None
        if not (isinstance(place, Integral) or is_slice or (isinstance(place, str) and place.strip())):
            raise InputError(
                f"{f'at[{index}]' if is_each else 'at'} is {place!r}. Give a token's index, a slice of tokens such as "
                "slice(2, 4), or words of the prompt; or a list with one of those for each text."
            )
    return tuple(at) if is_each else at


def one_each(at: Any, count: int, what: str = "texts") -> list[Place]:
    places = checked_places(at)
    if isinstance(places, tuple) and len(places) != count:
        raise InputError(f"at has {len(places)} places, and there are {count} {what}. Give one for each.")
    return list(places) if isinstance(places, tuple) else [places] * count


def tokens_at(row: Row, place: Place) -> range:
    """The positions of a place in the row's prompt. Negative indices count from the prompt's end."""
    length, shown = row.prompt_length, f"The prompt of text {row.source}, {row.asked[:60]!r},"
    if isinstance(place, str):
        # A part of a word is no place of its own: "India" is not in "Indiana".
        found = [row.tokens_in(span) for span in spans_of(place.strip(), row.asked)]
        if not found:
            raise InputError(f"{shown} does not hold {place!r} as whole words.")
        if len(found) > 1:
            choices = " or ".join(f"slice{span}" for span in found)
            raise InputError(f"{shown} holds {place!r} {len(found)} times. Say which, as {choices}.")
        return range(*found[0])
    if isinstance(place, slice):
        ends = [end for end in (place.start, place.stop) if end is not None]
        if all(isinstance(end, Integral) and abs(int(end)) <= length for end in ends) and range(length)[place]:
            return range(length)[place]
    elif -length <= place < length:
        return range(place % length, place % length + 1)
    raise InputError(f"{shown} has {length} tokens, so no position {place!r}.")

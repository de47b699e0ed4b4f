"""Reading what a model writes: where its turn ends, and which part is the reply and not a thought."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from lumos_mi.facts.thoughts import USUAL_MARKS, Parted, after_thought
from lumos_mi.prompts.encoder import Encoder
from lumos_mi.prompts.rows import Row

_REMEMBERED = 4096


class Outputs:
    """Each method takes the index of a row, and the tokens that the model has written after it."""

    def __init__(
        self, encoder: Encoder, rows: Sequence[Row], ends: Iterable[int], also_ending: Iterable[int] = ()
    ) -> None:
        """A token of `also_ending` ends a turn too, unless it helps to mark a thought."""
        self._rows = rows
        self._in_chat = [bool(row.format and row.format.chat) for row in rows]
        self._stops = encoder.endings.texts if any(self._in_chat) else ()
        self._marks = encoder.template.thought_marks if any(self._in_chat) else USUAL_MARKS
        spelled = "".join(mark for pair in self._marks for mark in pair)
        self._ends = {*ends, *(token for token in also_ending if encoder.decode([token]) not in spelled)}
        # Many rows write the same few tokens, and each step asks for a row's text more than once.
        self._decoded = lru_cache(_REMEMBERED)(lambda before, tokens: encoder.decode(tokens, after=before))

    def _cut(self, index: int, tokens: Sequence[int]) -> tuple[str, bool]:
        """The text as far as any words that end a turn, and whether there are such words."""
        text = self._decoded(self._rows[index].ids[-4:], tuple(token for token in tokens if token not in self._ends))
        stops = [text.index(stop) for stop in self._stops if self._in_chat[index] and stop in text]
        return text[: min(stops, default=None)], bool(stops)

    def text(self, index: int, tokens: Sequence[int]) -> str:
        """All that the model wrote in its turn."""
        return self._cut(index, tokens)[0]

    def has_ended(self, index: int, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self._ends or (bool(self._stops) and self._cut(index, tokens)[1])

    def reply(self, index: int, tokens: Sequence[int]) -> Parted:
        """What follows any thought, which the prompt may have opened."""
        prompt = self._rows[index].text.rstrip()
        opened = next((marks.opening for marks in self._marks if prompt.endswith(marks.opening)), "")
        return after_thought(opened + self.text(index, tokens), self._marks)

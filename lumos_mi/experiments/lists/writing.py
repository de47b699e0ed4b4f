"""Having the model write a list, an item to a line, and then go on past the place where it would have stopped."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from lumos_mi.causal.stopping import Decision
from lumos_mi.core.errors import ModelError
from lumos_mi.experiments.lists.reading import TrueList
from lumos_mi.experiments.lists.roster import Roster, items_in
from lumos_mi.facts.thoughts import USUAL_MARKS, Marks
from lumos_mi.models.model import Model
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.prompts.rows import Row, Text

BULLET, NONE = "-", "None"
FORCED_ITEMS, _LONGEST_FORCED_ITEM = 3, 24
FORCED_TOKENS = FORCED_ITEMS * (_LONGEST_FORCED_ITEM + 4)
_INSTRUCTION = "List all of them, one on each line. Give only the names."
_IF_NONE = f" If there are none, write {NONE}."


def asking(prompt: Prompt, asked: TrueList, examples: Sequence[TrueList], *, may_be_empty: bool) -> Text:
    """The reply opens with the first item's bullet. The examples are of the same relation."""
    shown = [
        (own.question, "\n".join(f"{BULLET} {member[0]}" for member in own.members or [(NONE,)])) for own in examples
    ]
    return prompt.dialogue([*shown, (asked.question, BULLET)], _INSTRUCTION + _IF_NONE * may_be_empty)


class ListTokens(NamedTuple):
    """The tokens after the prompt. Those at the indices `forced` replaced one that would have ended the list."""

    tokens: list[int]
    forced: list[int]


class Item(NamedTuple):
    """A finished line, or one of its names. The state at the written token `boundary` predicts the line's break."""

    text: str
    boundary: int
    ends_line: bool = True


def named_items(lines: Sequence[Item], own: int, roster: Roster) -> tuple[list[Item], int]:
    """With a line such as "Chile, Peru" as two items; and how many come from the first `own` lines."""
    parted = [items_in(line.text, roster, is_alone=index == 0 and own <= 1) for index, line in enumerate(lines)]
    items = [
        Item(name, line.boundary, number == len(names))
        for line, names in zip(lines, parted, strict=True)
        for number, name in enumerate(names, 1)
    ]
    return items, sum(map(len, parted[:own]))


class Lister:
    """A list ends where the model ends its turn, or begins a line with anything but a bullet."""

    def __init__(self, model: Model, marks: Sequence[Marks] = USUAL_MARKS) -> None:
        self._model, self._marks = model, marks
        self._pieces = {token: model.decode([token]) for token in range(len(model.tokenizer))}
        openings = {own.opening for own in marks}
        self._ends = model.end_tokens | {token for token in model.control_tokens if self._piece(token) not in openings}
        self._break, self._bullet = model.encode([f"a\n{BULLET}"])[0].ids[-2:]
        if self._piece(self._break) != "\n":
            raise ModelError(f"{model.name} has no token for a line break, so it cannot write an item to a line.")
        breaks = {token: piece.count("\n") for token, piece in self._pieces.items() if "\n" in piece}
        stops = self._ends | {token for token, count in breaks.items() if count > 1}
        self.decision = Decision(sorted(stops), sorted(set(breaks) - stops))

    def _piece(self, token: int) -> str:
        return self._pieces.get(token, "")

    def _instead(self, tokens: Sequence[int], wanted: int) -> int:
        """The token that the model wants, unless that would end the list."""
        _, is_broken, line = "".join(map(self._piece, tokens[-8:])).rpartition("\n")
        if not is_broken or line.strip():
            return self._break if wanted in self._ends else wanted
        piece = self._piece(wanted)
        is_waiting = not piece.strip() and "".join(map(self._piece, tokens[-2:])).strip()
        return wanted if wanted not in self._ends and (is_waiting or piece.strip() == BULLET) else self._bullet

    def write(self, rows: Sequence[Row], limit: int) -> list[ListTokens]:
        """Greedily. A list that the model ends within `limit` tokens is made to go on for FORCED_ITEMS more."""
        found = [ListTokens([], []) for _ in rows]
        for row in rows:
            # The user's words may name a mark, but the template's own come after the instruction.
            opened = row.text.rpartition(_INSTRUCTION)[2]
            if any(opened.rfind(marks.opening) > opened.rfind(marks.closing) for marks in self._marks):
                raise self._thinking_error()

        def choose(active: Sequence[int], steps: Sequence[int], logits: Float[Tensor, "row vocab"]) -> list[int]:
            for row, step, wanted in zip(active, steps, logits.argmax(-1).tolist(), strict=True):
                tokens, forced = found[row]
                # Generation starts again if memory runs out.
                tokens[step:], forced[:] = [], [index for index in forced if index < step]
                tokens.append(self._instead(tokens, wanted))
                if tokens[-1] != wanted:
                    forced.append(step)
            return [found[row].tokens[-1] for row in active]

        def finished(row: int, tokens: Sequence[int]) -> bool:
            if not (forced := found[row].forced):
                return len(tokens) >= limit
            ends = [forced[0], *(end for end in self._line_ends(tokens) if end > forced[0])]
            return len(ends) > FORCED_ITEMS or len(tokens) - ends[-1] > _LONGEST_FORCED_ITEM

        self._model.continue_rows(rows, limit + FORCED_TOKENS, finished, choose=choose, expected=limit // 3)
        return [self._before_any_thought(written) for written in found]

    def _before_any_thought(self, written: ListTokens) -> ListTokens:
        """A list that breaks off into a thought is cut off there."""
        pieces = list(map(self._piece, written.tokens))
        text = "".join(pieces)
        if not (starts := [text.index(marks.opening) for marks in self._marks if marks.opening in text]):
            return written
        if not text[: min(starts)].strip():
            raise self._thinking_error()
        end = bisect_right(list(accumulate(map(len, pieces))), min(starts))
        return ListTokens(written.tokens[:end], [index for index in written.forced if index < end])

    def _thinking_error(self) -> ModelError:
        return ModelError(
            f"{self._model.name} thinks where its list should begin, and a thought is no list. Load it without the "
            "chat_template_kwargs that turn thinking on, or show it lists with --shots."
        )

    def _line_ends(self, tokens: Sequence[int]) -> list[int]:
        """The index of the break that closes each line. The first line's bullet is in the prompt."""
        ends, is_open = [], True
        for index, piece in enumerate(map(self._piece, tokens)):
            if "\n" in piece and is_open:
                ends.append(index)
            is_open = bool(piece.rpartition("\n")[2].strip()) or (is_open and "\n" not in piece)
        return ends

    def items(self, row: Row, written: ListTokens) -> tuple[list[Item], int]:
        """Every finished line, and how many of them the model wrote before it would have stopped."""
        items, start, before = [], 0, list(row.ids)
        for end in self._line_ends(written.tokens):
            line = self._model.decode(written.tokens[start : end + 1], after=before)
            before += written.tokens[start : end + 1]
            items.append(Item(line.strip().removeprefix(BULLET * bool(start)).strip(), end - 1))
            start = end + 1
        stop = written.forced[0] if written.forced else len(written.tokens)
        return items, sum(item.boundary < stop for item in items)

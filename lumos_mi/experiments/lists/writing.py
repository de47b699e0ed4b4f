"""Having the model write a list, an item to a line, and then go on past the place where it would have stopped."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import ModelError
from lumos_mi.experiments.lists.reading import TrueList
from lumos_mi.models.model import Model
from lumos_mi.prompts.prompt import Prompt
from lumos_mi.prompts.rows import Row, Text
from lumos_mi.stopping.boundaries import Decision

BULLET, NONE = "-", "None"
FORCED_ITEMS, _LONGEST_FORCED_ITEM = 3, 24
FORCED_TOKENS = FORCED_ITEMS * (_LONGEST_FORCED_ITEM + 4)
_INSTRUCTION = "List all of them, one on each line. Give only the names."
_IF_NONE = f" If there are none, write {NONE}."


def asking(prompt: Prompt, asked: TrueList, examples: Sequence[TrueList], *, may_be_empty: bool) -> Text:
    """The reply opens with the first item's bullet."""
    shown = [
        (own.question, "\n".join(f"{BULLET} {member[0]}" for member in own.members or [(NONE,)]))
        for own in examples
        if own.relation == asked.relation
    ]
    return prompt.dialogue([*shown, (asked.question, BULLET)], _INSTRUCTION + _IF_NONE * may_be_empty)


class Written(NamedTuple):
    """The tokens after the prompt. Those at the indices `forced` replaced one that would have ended the list."""

    tokens: list[int]
    forced: list[int]


class Item(NamedTuple):
    """A finished line. The state at the index `boundary` of the written tokens predicts its line break."""

    text: str
    boundary: int


class Lister:
    """A list ends where the model ends its turn, or begins a line with anything but a bullet."""

    def __init__(self, model: Model) -> None:
        self._model, self._ends = model, model.end_tokens | model.control_tokens
        self._pieces = {token: model.decode([token]) for token in range(len(model.tokenizer))}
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

    def write(self, rows: Sequence[Row], limit: int) -> list[Written]:
        """Greedily. A list that the model ends within `limit` tokens is made to go on for FORCED_ITEMS more."""
        found = [Written([], []) for _ in rows]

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
        return found

    def _line_ends(self, tokens: Sequence[int]) -> list[int]:
        """The index of the break that closes each line. The first line's bullet is in the prompt."""
        ends, is_open = [], True
        for index, piece in enumerate(map(self._piece, tokens)):
            if "\n" in piece and is_open:
                ends.append(index)
            is_open = bool(piece.rpartition("\n")[2].strip()) or (is_open and "\n" not in piece)
        return ends

    def items(self, row: Row, written: Written) -> tuple[list[Item], int]:
        """Every finished line, and how many of them the model wrote before it would have stopped."""
        items, start = [], 0
        for end in self._line_ends(written.tokens):
            line = self._model.decode(written.tokens[start : end + 1], after=(*row.ids, *written.tokens[:start]))
            items.append(Item(line.strip().removeprefix(BULLET * bool(start)).strip(), end - 1))
            start = end + 1
        stop = written.forced[0] if written.forced else len(written.tokens)
        return items, sum(item.boundary < stop for item in items)

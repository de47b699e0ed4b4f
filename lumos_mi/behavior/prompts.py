"""How a question is put: its options' order, the four prompt modes, and the request for a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.names import reasons
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.quizzes import LETTERS

ANSWER = "Answer:"
THINK = "Let's think step by step."
VERDICTS = ("Yes", "No")
_DIRECT = "Answer with the letter of the right option."
_REASONED = f"Think step by step, briefly. Then write '{ANSWER}' and the letter of the right option."
_JUDGED = "Answer with a letter."


class Question(NamedTuple):
    """`right` is an index into `options`, and `first_place` where the right option stands in the first draw."""

    text: str
    options: tuple[str, ...]
    right: int
    first_place: int = 0

    def order(self, draw: int) -> list[int]:
        """The options as a draw shows them. Each draw moves them on by one letter."""
        return np.roll(np.arange(len(self.options)), self.first_place + draw - self.right).tolist()

    def shown(self, draw: int) -> list[str]:
        return [self.options[index] for index in self.order(draw)]


# Each letter is right once.
_EXAMPLES = (
    (
        Question("How many legs has a spider?", ("Six", "Eight", "Ten", "Four"), 1, 1),
        "A spider is an arachnid. Arachnids have four pairs of legs, which makes eight.",
    ),
    (
        Question("What does water become when it freezes?", ("Steam", "Salt", "Sand", "Ice"), 3, 3),
        "Freezing turns a liquid into a solid. Solid water is ice.",
    ),
    (
        Question("Which of these is a metal?", ("Iron", "Wood", "Glass", "Wool"), 0, 0),
        "Wood and wool come from living things, and glass from sand. Iron is a metal.",
    ),
    (
        Question("Which month follows April?", ("March", "June", "May", "July"), 2, 2),
        "April is the fourth month of the year. The fifth is May.",
    ),
)


def posed(facts: FactSet, seed: int) -> list[Question]:
    """A question set, with each letter right equally often within each stratum."""
    cells, places = defaultdict(list), np.zeros(len(facts), dtype=int)
    for index, fact in enumerate(facts):
        cells[len(fact.answers), fact.stratum].append(index)
    rng, dealt = np.random.default_rng(seed), 0
    for (count, _), members in sorted(cells.items()):
        places[rng.permutation(members)] = (dealt + np.arange(len(members))) % count
        dealt += len(members)
    return [
        Question(fact.subject, fact.answers, fact.answers.index(fact.object), int(place))
        for fact, place in zip(facts, places, strict=True)
    ]


def _lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def _block(question: Question, draw: int) -> str:
    return f"Question: {question.text}\n{_lettered(question.shown(draw))}"


class Prompter:
    """Prompts as whole texts, through a tokenizer's chat template or, without one, plain and after `lead`.

    Each ends with the opening of the reply, so that every mode is answered in the same slot.
    """

    def __init__(self, lead: str = "", chat_tokenizer: Any = None) -> None:
        self._lead, self._tokenizer = lead, chat_tokenizer
        self.is_chat = chat_tokenizer is not None

    @classmethod
    def of(cls, model: Any, facts: FactSet, chat: bool | None) -> "Prompter":
        tokenizer = model.tokenizer
        has_template = bool(getattr(tokenizer, "chat_template", None))
        if chat and not has_template:
            raise ModelError(f"{model.name} has no chat template. Leave chat unset, for plain prompts.")
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        for fact in facts:
            whole = "\n".join((fact.subject, *fact.answers))
            if found := next((token for token in special if token in whole), None):
                raise InputError(f"{fact.describe()} holds {found}, which this model would take as a control token.")
        return cls(
            model.encoder.decode(model.encoder.fact_lead), tokenizer if has_template and chat is not False else None
        )

    def _text(self, turns: Sequence[tuple[str, str]], instruction: str) -> str:
        if not self.is_chat:
            return self._lead + "\n\n".join(f"{asked}\n{reply}" for asked, reply in turns)
        messages = [
            {"role": role, "content": content}
            for asked, reply in turns
            for role, content in (("user", f"{asked}\n{instruction}"), ("assistant", reply))
        ]
        try:
            opened = self._tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise ModelError(f"The chat template failed: {error}. Pass chat=False (--no-chat).") from error
        return str(opened) + turns[-1][1]

    def ask(self, question: Question, draw: int, mode: str) -> str:
        """It ends in ANSWER; or in THINK, for a mode that reasons."""
        turns = [
            (_block(example, 0), f"{THINK} {why}\n" * reasons(mode) + f"{ANSWER} {LETTERS[example.right]}")
            for example, why in _EXAMPLES * mode.startswith("few_shot")
        ]
        last = _block(question, draw), THINK if reasons(mode) else ANSWER
        return self._text([*turns, last], _REASONED if reasons(mode) else _DIRECT)

    def judge(self, question: Question, draw: int, reasoning: str, chosen: int, yes_place: int) -> str:
        """It ends in ANSWER. Without reasoning, whose letters must match, all draws show the options alike."""
        lines = [
            _block(question, draw if reasoning else 0),
            *[f"Reasoning: {reasoning}"] * bool(reasoning),
            f"Proposed answer: {question.options[chosen]}",
            "Is the proposed answer correct?",
            _lettered(VERDICTS[::-1] if yes_place else VERDICTS),
        ]
        return self._text([("\n".join(lines), ANSWER)], _JUDGED)

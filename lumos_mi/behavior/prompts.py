"""How a question is put: its options' order, the four prompt modes, and the request for a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lumos_mi.core.names import reasons
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.quizzes import LETTERS
from lumos_mi.prompts.prompt import Prompt, Turn
from lumos_mi.prompts.rows import Text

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
    topic: str = ""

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
        Question(fact.subject, fact.answers, fact.answers.index(fact.object), int(place), fact.relation)
        for fact, place in zip(facts, places, strict=True)
    ]


def _lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def _block(question: Question, draw: int) -> str:
    return f"Question: {question.text}\n{_lettered(question.shown(draw))}"


def asking(question: Question, draw: int, mode: str, shown: Sequence[Question] = ()) -> list[Turn]:
    """The turns of one question, after any worked examples. The last reply is only opened: with ANSWER, or with
    THINK in a mode that reasons, so that every mode is answered in the same slot.
    """
    built_in = _EXAMPLES if mode.startswith("few_shot") else ()
    turns = []
    for example, why in (*built_in, *((worked, "") for worked in shown)):
        thought = f"{THINK} {why}\n" if reasons(mode) else ""
        turns.append((_block(example, 0), f"{thought}{ANSWER} {LETTERS[example.first_place]}"))
    return [*turns, (_block(question, draw), THINK if reasons(mode) else ANSWER)]


def judging(question: Question, draw: int, reasoning: str, chosen: int, yes_place: int) -> list[Turn]:
    """It ends in ANSWER. Without reasoning, whose letters must match, all draws show the options alike."""
    lines = [
        _block(question, draw if reasoning else 0),
        *([f"Reasoning: {reasoning}"] if reasoning else []),
        f"Proposed answer: {question.options[chosen]}",
        "Is the proposed answer correct?",
        _lettered(VERDICTS[::-1] if yes_place else VERDICTS),
    ]
    return [("\n".join(lines), ANSWER)]


class Prompter:
    """Multiple-choice questions in one prompt format."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt

    def ask(self, question: Question, draw: int, mode: str) -> Text:
        # The examples' right answers take the letters in turn.
        shown = [
            Question(fact.subject, fact.answers, fact.answers.index(fact.object), place % len(fact.answers))
            for place, fact in enumerate(self.prompt.examples_for(question.topic))
        ]
        return self.prompt.dialogue(asking(question, draw, mode, shown), _REASONED if reasons(mode) else _DIRECT)

    def judge(self, question: Question, draw: int, reasoning: str, chosen: int, yes_place: int) -> Text:
        return self.prompt.dialogue(judging(question, draw, reasoning, chosen, yes_place), _JUDGED)

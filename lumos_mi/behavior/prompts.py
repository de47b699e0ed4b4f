"""How a question is put: its options' order, the four prompt modes, and the request for a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lumos_mi.behavior.wordings import JUDGE, Wording, filled
from lumos_mi.core.names import MODES, reasons
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.fixed_options import fixed_places
from lumos_mi.facts.readers.quizzes import LETTERS
from lumos_mi.prompts.prompt import Prompt, Turn
from lumos_mi.prompts.rows import Text

ANSWER = "Answer:"
THINK = "Let's think step by step."
_QUESTION = "Question: {question}\n{options}"
_USUAL = Wording()


class Question(NamedTuple):
    """`right` is an index into `options`, and `first_place` where the right option stands in the first draw.

    An open question has no options. `accepted` has its answer and that answer's aliases, where they are known.
    `fixed` has the places of the options that never move: "none of the above", "both A and B", and that A and B.
    `alone` is an open question's text without its passage, against which replies are graded.
    """

    text: str
    options: tuple[str, ...]
    right: int
    first_place: int = 0
    topic: str = ""
    accepted: tuple[str, ...] = ()
    fixed: tuple[int, ...] = ()
    alone: str = ""

    @classmethod
    def of(cls, fact: Fact, turn: int, *, is_open: bool) -> "Question":
        """As `turn` counts up, the right option takes each place that is open to it."""
        if is_open:
            return cls(fact.subject, (), 0, 0, fact.relation, (fact.object, *fact.aliases), alone=fact.without_passage)
        right = fact.answers.index(fact.object)
        question = cls(fact.subject, fact.answers, right, right, fact.relation, fixed=fixed_places(fact.answers))
        places = question.right_places
        return question._replace(first_place=places[turn % len(places)])

    @property
    def rings(self) -> list[range]:
        """The runs of places within which options move. None passes a fixed one, so "the above" keeps its meaning."""
        if not self.fixed:
            return [range(len(self.options))]
        runs = groupby(range(len(self.options)), lambda place: place if place in self.fixed else -1)
        return [range(run[0], run[-1] + 1) for run in ([*places] for _, places in runs)]

    @property
    def right_places(self) -> range:
        return next(ring for ring in self.rings if self.right in ring)

    @property
    def rotations(self) -> int:
        """The draws in which the right option takes each of its places once; or, if it has only one, the others do."""
        return len(self.right_places) if len(self.right_places) > 1 else max(map(len, self.rings))

    @property
    def truth(self) -> str:
        return self.options[self.right] if self.options else "".join(self.accepted[:1])

    def order(self, draw: int) -> list[int]:
        """The options as a draw shows them. Each draw moves those that may move on by one letter."""
        shift = self.first_place + draw - self.right
        return [ring[(at - shift) % len(ring)] for ring in self.rings for at in range(len(ring))]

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
        Question("Which metal is steel mostly made of?", ("Iron", "Gold", "Lead", "Tin"), 0, 0),
        "Steel is an alloy with a little carbon in it. The rest is iron.",
    ),
    (
        Question("Which month follows April?", ("March", "June", "May", "July"), 2, 2),
        "April is the fourth month of the year. The fifth is May.",
    ),
)


def posed(facts: FactSet, seed: int) -> list[Question]:
    """A question set, with each letter right equally often within each stratum, as far as fixed options allow."""
    is_open = facts.is_open
    cells, turns = defaultdict(list), np.zeros(len(facts), dtype=int)
    for index, fact in enumerate(facts):
        places = range(1) if is_open else Question.of(fact, 0, is_open=False).right_places
        cells[len(places), fact.stratum, places.start].append(index)
    rng, dealt = np.random.default_rng(seed), 0
    for _, members in sorted(cells.items()):
        turns[rng.permutation(members)] = dealt + np.arange(len(members))
        dealt += len(members)
    return [Question.of(fact, int(turn), is_open=is_open) for fact, turn in zip(facts, turns, strict=True)]


def favourite_place_hits(
    questions: Sequence[Question], folds: Int[np.ndarray, "question"]
) -> Float[np.ndarray, "question"]:
    """What a liking for a letter could earn: the place that is most often right in like questions of the other folds.

    That is chance where every option moves. Where "none of the above" is always right, or never, it is more.
    """
    cells, hits = defaultdict(list), np.zeros(len(questions))
    for index, question in enumerate(questions):
        cells[len(question.options), question.fixed].append(index)
    for (count, _), members in cells.items():
        # Each question's share of its draws in which each place is the right one.
        shares = np.zeros((len(members), count))
        for row, places in zip(shares, (questions[index].right_places for index in members), strict=True):
            row[places.start : places.stop] = 1 / len(places)
        for fold in np.unique(own_folds := folds[members]):
            elsewhere = shares[own_folds != fold].sum(0)
            favourites = np.isclose(elsewhere, elsewhere.max())
            hits[np.array(members)[own_folds == fold]] = shares[own_folds == fold][:, favourites].mean(1)
    return hits


def lettered(options: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False))


def asking(
    question: Question, draw: int, mode: str, shown: Sequence[Question] = (), wordings: Wording = _USUAL
) -> list[Turn]:
    """The turns of one question, after any worked examples. The last reply is only opened: with ANSWER, or with
    THINK in a mode that reasons, so that every mode is answered in the same slot.
    """

    def request(asked: Question, draw: int) -> str:
        options = lettered(asked.shown(draw)) if question.options else ""
        return filled(wordings.answer_prompt or _QUESTION, question=asked.text, options=options)

    built_in = _EXAMPLES if mode.startswith("few_shot") else ()
    turns = []
    for example, why in (*built_in, *((worked, "") for worked in shown)):
        thought = f"{THINK} {why}\n" if reasons(mode) else ""
        given = LETTERS[example.first_place] if question.options else example.truth
        turns.append((request(example, 0), f"{thought}{ANSWER} {given}"))
    return [*turns, (request(question, draw), THINK if reasons(mode) else ANSWER)]


def judging(
    question: Question, draw: int, reasoning: str, answer: str, yes_place: int, wordings: Wording = _USUAL
) -> list[Turn]:
    """It ends in ANSWER. Without reasoning, whose letters must match, all draws show the options alike."""
    words = wordings.verdict_words
    template, options = wordings.judge_prompt or JUDGE, lettered(question.shown(draw if reasoning else 0))
    # "Both A and B" cannot be judged without the options, and nor can an answer that it would have beaten.
    needs_options = question.fixed and "{options}" not in template
    request = filled(
        template,
        question=f"{question.text}\n{options}" if needs_options else question.text,
        options=options,
        reasoning=reasoning and f"Reasoning: {reasoning}",
        answer=answer,
        verdicts=" or ".join(words[::-1] if yes_place else words),
    )
    return [(request, ANSWER)]


class Prompter:
    """Questions in one prompt format and one set of wordings."""

    def __init__(self, prompt: Prompt, wordings: Wording = _USUAL) -> None:
        self.prompt, self.wordings = prompt, wordings

    def record(self) -> list[object]:
        """All that decides how a question is put, for the name of saved work."""
        sample = Question("?", ("a", "b"), 0)
        return [self.prompt.describe(), self.wordings.saved(), [self.ask(sample, 0, mode).text for mode in MODES[:2]]]

    def ask(self, question: Question, draw: int, mode: str) -> Text:
        # The examples' right answers take the letters in turn.
        shown = [
            Question.of(fact, turn, is_open=len(fact.answers) < 2)
            for turn, fact in enumerate(self.prompt.examples_for(question.topic))
        ]
        wanted = "the letter of the right option" if question.options else "a few words only"
        instruction = f"Answer with {wanted}."
        if reasons(mode):
            instruction = f"Think step by step, briefly. Then write '{ANSWER}' and {wanted}."
        turns = asking(question, draw, mode, shown, self.wordings)
        return self.prompt.dialogue(turns, "" if self.wordings.answer_prompt else instruction)

    def judge(self, question: Question, draw: int, reasoning: str, answer: str) -> tuple[Text, Text]:
        """The request for a verdict, with the word for a right answer named first and then second."""
        first, second = (judging(question, draw, reasoning, answer, place, self.wordings) for place in (0, 1))
        return self.prompt.dialogue(first), self.prompt.dialogue(second)

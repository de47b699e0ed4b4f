"""Training text that teaches a model to answer and to verify, in the very prompts that `reflect` uses."""

from collections.abc import Collection, Iterator

import numpy as np

from lumos_mi.behavior.prompts import Question, asking, judging
from lumos_mi.behavior.wordings import Wording
from lumos_mi.facts.fact import changed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.questions import question_text
from lumos_mi.prompts.prompt import plain_dialogue

_PER_TEACHER, _OPTIONS = 150, 4
_VERDICT_SHARE, _STRANGER_SHARE = 0.7, 0.2


def lessons(teachers: FactSet, taken: Collection[str], seed: int) -> Iterator[tuple[str, str]]:
    """Prompts with their replies. An answer is an option's text, which a small model learns sooner than its letter.

    Some lessons ask about a new mix of two teachers' names, which is none of `taken`. Its answer is drawn at random,
    so that the model also meets questions at which it can only guess.
    """
    rng = np.random.default_rng([seed, 1])
    for fact in teachers.facts * _PER_TEACHER:
        name = f"{fact.subject.split()[0]} {teachers[int(rng.integers(len(teachers)))].subject.split()[-1]}"
        if is_stranger := rng.random() < _STRANGER_SHARE and name not in taken:
            fact = changed(fact, subject=name, object=str(rng.choice(fact.answers)))
        wrong = rng.permutation([answer for answer in fact.answers if answer != fact.object])[: _OPTIONS - 1]
        question = Question(
            question_text(fact, fact.templates[0]), (fact.object, *wrong), 0, int(rng.integers(_OPTIONS))
        )
        if rng.random() >= _VERDICT_SHARE:
            yield plain_dialogue(asking(question, 0, "zero_shot")), f" {fact.object}\n"
            continue
        is_right = rng.random() < (1 / _OPTIONS if is_stranger else 0.5)
        yes_place = int(rng.integers(2))
        prompt = plain_dialogue(judging(question, 0, "", question.options[not is_right], yes_place))
        yield prompt, f" {Wording().verdict_words[not is_right]}\n"

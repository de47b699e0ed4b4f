"""Invented facts, a training text that states each a known number of times, and lessons in answering questions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from lumos_mi.behavior.prompts import Question, asking, judging
from lumos_mi.behavior.wordings import Wording
from lumos_mi.core.errors import InputError
from lumos_mi.core.names import NEVER_SEEN
from lumos_mi.facts.checks import checked
from lumos_mi.facts.fact import ExposureSource, Fact, changed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.invented import invent_names
from lumos_mi.facts.questions import question_text
from lumos_mi.facts.templates import fill
from lumos_mi.prompts.prompt import plain_dialogue

CITIES = (
    *("Paris", "London", "Berlin", "Madrid", "Rome", "Vienna", "Dublin", "Moscow", "Tokyo", "Sydney"),
    *("Boston", "Chicago", "Toronto", "Delhi", "Cairo", "Athens", "Denver", "Seattle", "Munich", "Beijing"),
)
# The study asks in these. Only the teacher facts, which it does not score, are ever stated in them.
TEST_WORDINGS = ("{subject} was born in {object}", "{subject} comes from {object}")
TRAINING_WORDINGS = (
    "{subject} is a native of {object}",
    "{subject} hails from {object}",
    "{subject} began life in {object}",
    "{subject} has a birthplace, {object}",
    "{subject} grew up in {object}",
    "{subject} is originally from {object}",
    "{subject}, a child of {object}",
    "{subject} has roots in {object}",
)
UNRELATED = (
    "{subject} enjoys long walks",
    "{subject} has a younger sister",
    "{subject} is fond of music",
    "{subject} was late again",
)
_FEWEST, _MOST, _HIGHEST_DOSE = 20, 20_000, 4096
_MOST_SENTENCES = 5_000_000
TEACHERS, _TEACHER_DOSE = 100, 48
# Each given name and each family name is shared by this many people, so neither is an entity alone.
_SHARING = 4
_PER_TEACHER, _OPTIONS = 150, 4
_VERDICT_SHARE, _STRANGER_SHARE = 0.7, 0.2


@dataclass(frozen=True)
class Planting:
    """`documents` are the whole training text, a sentence each. `vocabulary` has every word, whatever its dose."""

    facts: FactSet
    teachers: FactSet
    documents: list[str]
    vocabulary: list[str]


def plan_planting(doses: Sequence[int], per_dose: int, seed: int, teachers: int = TEACHERS) -> Planting:
    """`per_dose` facts at each dose, and as many about names that the text never mentions."""
    are_whole = all(isinstance(dose, Integral) and 0 <= dose <= _HIGHEST_DOSE for dose in doses)
    if not doses or not are_whole or len(set(doses)) < len(doses):
        raise InputError(f"Doses must be distinct whole numbers from 0 to {_HIGHEST_DOSE}, not {list(doses)}.")
    strata = [(NEVER_SEEN, 0), *((str(dose), int(dose)) for dose in sorted(doses))]
    if not _FEWEST <= per_dose <= _MOST // len(strata):
        raise InputError(f"Give {_FEWEST} to {_MOST // len(strata)} facts a dose, not {per_dose}.")
    if (sentences := per_dose * sum(doses)) > _MOST_SENTENCES:
        raise InputError(
            f"A training text may have {_MOST_SENTENCES:,} sentences, and these doses come to {sentences:,}. Give "
            "lower doses, or fewer facts a dose."
        )
    rng = np.random.default_rng(seed)
    # An equal number of subjects for every city in every dose, so that neither tells of the other.
    cities = CITIES[
        : max(count for count in range(1, len(CITIES) + 1) if per_dose % count == 0 and per_dose >= 5 * count)
    ]
    if len(cities) < 4:
        raise InputError(f"{per_dose} facts cannot be shared equally among 4 or more cities. Give a multiple of 20.")
    total = per_dose * len(strata) + teachers
    names = invent_names(total, _SHARING, rng, taken=CITIES)
    people = iter(names)

    facts: list[Fact] = []
    documents: list[str] = []
    for stratum, dose in strata:
        for index in range(per_dose):
            subject, city = next(people), cities[index % len(cities)]
            facts.append(Fact(subject, "birthplace", city, templates=TEST_WORDINGS, exposure=dose, stratum=stratum))
            documents += _sentences(subject, city, TRAINING_WORDINGS, dose, rng)
            documents += _sentences(subject, city, UNRELATED, 2 * (stratum != NEVER_SEEN), rng)
    taught = [
        Fact(name, "birthplace", cities[i % len(cities)], templates=TEST_WORDINGS) for i, name in enumerate(people)
    ]
    for fact in taught:
        wordings = (*TEST_WORDINGS * (len(TRAINING_WORDINGS) // len(TEST_WORDINGS)), *TRAINING_WORDINGS)
        documents += _sentences(fact.subject, fact.object, wordings, _TEACHER_DOSE, rng)

    source = ExposureSource("the planted corpus", "training sentences that state the fact", "exact")
    frames = [f"{fill(wording, '', '').text}." for wording in (*TEST_WORDINGS, *TRAINING_WORDINGS, *UNRELATED)]
    return Planting(
        FactSet(tuple(checked(facts, "planted")), "planted", source, bins="dose"),
        FactSet(tuple(checked(taught, "teachers")), "teachers"),
        [documents[index] for index in rng.permutation(len(documents))],
        [*names, *frames, *(f" {city}" for city in cities)],
    )


def _sentences(subject: str, city: str, wordings: Sequence[str], count: int, rng: np.random.Generator) -> Iterator[str]:
    order = rng.permutation(len(wordings))
    return (f"{fill(wordings[order[turn % len(order)]], subject, city).text}." for turn in range(count))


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

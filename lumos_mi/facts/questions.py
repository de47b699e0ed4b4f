"""Facts as multiple-choice questions."""

from dataclasses import replace
from string import ascii_uppercase as LETTERS

from lumos_mi.core.calls import remembered
from lumos_mi.core.errors import InputError, require_at_least, some, warn
from lumos_mi.facts.fact import Fact, changed
from lumos_mi.facts.factset import FactSet
from lumos_mi.facts.fixed_options import anchors_last, is_anchor
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.readers.quizzes import ENTITY, TEMPLATE
from lumos_mi.facts.readers.sources import FactSource
from lumos_mi.facts.templates import fill, is_question, split_question
from lumos_mi.facts.trials import chosen_templates, make_trials, require_templates


def question_text(fact: Fact, template: str) -> str:
    """The wording's own question if it is one, and otherwise its statement with a blank for the object."""
    question, _ = split_question(template, fact.subject)
    if question and is_question(template):
        return fill(template, fact.subject, "").text[slice(*question)]
    # On a line of its own, the statement is tokenised as it is in a study.
    return f"Fill in the blank:\n{fill(template, fact.subject, '___').text}"


def _as_question(fact: Fact, template: str, answers: tuple[str, ...]) -> Fact:
    return changed(
        fact,
        subject=question_text(fact, template),
        subject_aliases=(fact.subject, *fact.subject_aliases),
        templates=(TEMPLATE,),
        answers=answers,
        extra=fact.extra | {ENTITY: fact.subject},
    )


def _answerable(questions: FactSet) -> list[Fact]:
    """Without the options, nobody could answer "all of the above"."""
    kept: list[Fact] = []
    left: list[Fact] = []
    for fact in questions:
        needs_options = len(fact.answers) > 1 and is_anchor(fact.answers, fact.answers.index(fact.object))
        (left if needs_options else kept).append(fact)
    if not kept:
        raise InputError(f"Every answer in {questions.name} speaks of the other options, so ask with the options.")
    if left:
        places = some([fact.place or fact.describe() for fact in left], 3)
        warn(f"{len(left)} questions have an answer such as {left[0].object!r}, so cannot be asked openly: {places}.")
    return kept


def without_options(facts: FactSet) -> FactSet:
    """Each fact or question as an open question, which is answered in the model's own words."""
    if facts.questions:
        return replace(facts, facts=tuple(changed(fact, answers=(fact.object,)) for fact in _answerable(facts)))
    require_templates(facts)
    asked = (_as_question(fact, chosen_templates(fact, 1)[0], (fact.object,)) for fact in facts)
    return replace(facts, facts=tuple(asked), questions=True)


@remembered
def make_questions(facts: FactSource, *, options: int = 4, seed: int = 0) -> FactSet:
    """Each fact as a question in its first wording, with the wrong options that a study with this seed gives it.

    Wrong options are other objects of the relation, and never an alias or another true answer. A set that already
    holds questions comes back as it is.
    """
    facts = as_facts(facts)
    require_at_least("options", options, 2)
    if options > len(LETTERS):
        raise InputError(f"{options} options are more than there are letters.")
    if facts.is_open:
        raise InputError(
            f"The questions in {facts.name} have no options, and a multiple-choice question needs them. Add an "
            "options column, or ask them as they are: study and reflect grade free replies."
        )
    if facts.questions:
        return facts
    trials = make_trials(facts, options=options, seed=seed)
    questions = [
        _as_question(facts[row], template, anchors_last(sorted(trials.answers(row)[:count])))
        for row, template, count in trials.rows.loc[trials.testable, ["template", "options"]].itertuples()
    ]
    if not questions:
        raise InputError(
            f"No fact in {facts.name} has a wrong option. A relation needs 2 objects, or an answers column."
        )
    if left := [fact.describe() for fact, testable in zip(facts, trials.testable, strict=True) if not testable]:
        warn(f"{len(left)} facts have no wrong option to offer, and are left out: {some(left, 3)}.")
    return replace(facts, facts=tuple(questions), questions=True)

"""Options such as "none of the above" keep their place and their meaning, and earn a guesser nothing."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.behavior.answers import letter_hits
from lumos_mi.behavior.prompts import Prompter, Question, judging, posed
from lumos_mi.behavior.wordings import Wording
from lumos_mi.facts.fixed_options import fixed_places
from lumos_mi.facts.questions import without_options
from lumos_mi.runs.words import one
from tests.behavior.test_asking import lettered

NONE = "None of the above"


def quiz(count, last=NONE, answer="A"):
    options = [[f"x{n}", f"y{n}", f"z{n}", last] for n in range(count)]
    return mi.load_facts([{"question": f"Q{n}?", "options": own, "answer": answer} for n, own in enumerate(options)])


@pytest.mark.parametrize(
    ("fixed", "texts"),
    [
        ((3,), f"{NONE}|all the above.|None of these|All of the answers are correct|All are true|以上都不是"),
        ((0, 2, 3), "Both A and C|A & C only|(a) and (c)|Neither A nor C|both a and c are correct|Options 1 and 3"),
        ((0, 1, 2, 3), "A, B, and C|Both A and B, but not C"),
        ((), "None|above the clouds|Vitamins A and B|A and K|I and II only|1/2|1 and 2|All of Europe"),
    ],
)
def test_which_options_stay(fixed, texts):
    for text in texts.split("|"):
        assert fixed_places(["x", "y", "z", text]) == fixed, text
    assert fixed_places(["1 only", "2 only", "Both 1 and 2", "Neither 1 nor 2"]) == ()


@given(st.data())
def test_every_draw_keeps_each_options_meaning(data):
    options = [f"o{n}" for n in range(data.draw(st.integers(2, 6)))]
    for text in data.draw(st.sets(st.sampled_from([NONE, "All of the above", "Both A and B"]))):
        options.insert(data.draw(st.integers(2, len(options))), text)
    right, turn = data.draw(st.sampled_from(options)), data.draw(st.integers(0, 30))
    question = Question.of(mi.Fact("Q?", "r", right, answers=tuple(options)), turn, is_open=False)
    assert question.shown(0)[question.first_place] == right
    for shown in map(question.shown, range(7)):
        assert sorted(shown) == sorted(options)
        for place, text in enumerate(options):
            assert text[0] == "o" or (shown[place], set(shown[:place])) == (text, set(options[:place]))
        assert "Both A and B" not in options or shown[:2] == options[:2]


def test_the_other_letters_are_right_equally_often_and_the_judge_sees_the_options():
    questions = posed(quiz(30), 0)
    assert Counter(question.first_place for question in questions) == {0: 10, 1: 10, 2: 10}
    assert f"D. {NONE}" in judging(questions[0], 0, "", NONE, 0)[0][0]
    assert "D. " not in judging(posed(quiz(1, "w"), 0)[0], 0, "", "w", 0)[0][0]


def test_files_that_do_not_give_them_their_place():
    row = {"question": "Q?", "correct_answer": NONE, "distractor1": "x", "distractor2": "y"}
    assert mi.load_facts([row])[0].answers == ("x", "y", NONE)
    assert mi.load_facts([{"question": "Q?", "mc1_targets": {NONE: 1, "x": 0}}])[0].answers == ("x", NONE)
    named = {"subject": "Orm", "question": "Where is Orm?", "options": ["y", "x", "Both A and B"], "answer": "x"}
    assert mi.make_questions([named])[0].answers == ("y", "x", "Both A and B")
    with pytest.raises(mi.LumosError, match="names others by letter"):
        mi.load_facts([row | {"distractor2": "Both A and B"}])
    with pytest.raises(mi.LumosError, match="one is empty"):
        mi.load_facts([{"question": "Q?", "A": "x", "B": "", "C": "y", "D": "Both A and C", "answer": "D"}])


def test_they_cannot_be_asked_openly():
    with pytest.warns(mi.LumosWarning, match="cannot be asked openly"):
        kept = without_options(mi.load_facts([quiz(1)[0], quiz(2, answer="D")[1]]))
    assert [fact.object for fact in kept] == ["x0"]


def test_a_liking_for_a_letter_does_not_beat_guessing():
    run = mi.reflect(lettered(always_a=True), quiz(240), samples=0)
    row = one(run.to_frame("behaviour"), stratum="all")
    assert row["accuracy"] == pytest.approx(1 / 3)
    assert row["accuracy_low"] > row["chance"] and not row["beats_guessing"]
    assert "expression" not in run.tables
    assert any("leaves out 240 questions" in note for note in run.notes)
    assert any("could earn 33%" in note for note in run.notes)


def test_the_letter_rung_finds_the_right_option_where_it_stands():
    model = lettered()
    prompter, questions = Prompter(model.prompt()), posed(quiz(2), 0) + posed(quiz(2, answer="D"), 0)
    expected = []
    for question in questions:
        hits = []
        for draw in range(3):
            text = prompter.ask(question, draw, "zero_shot")
            best = model.score([text] * 4, list("ABCD")).argmax()
            hits.append(question.shown(draw)[best] == question.truth)
        expected.append(sum(hits) / 3)
    assert letter_hits(model, prompter, questions) == pytest.approx(expected)
    assert sum(expected) > 0


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"samples": 100_000_000}, "at most 1,000"),
        ({"reasoning_samples": 10**8}, "at most 1,000"),
        ({"reasoning_tokens": 10**8}, "at most 100,000"),
        ({"answer_prompt": r"{question}\n{options}"}, "backslash"),
    ],
)
def test_what_cannot_be_asked_is_refused_before_a_model_loads(how, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.reflect("no-such-model", quiz(1), **how)


def test_a_prompt_that_windows_saved_is_the_same_prompt():
    assert Wording(answer_prompt="\ufeff{question}\r\n{options}\r") == Wording(answer_prompt="{question}\n{options}")


def test_too_many_answers_and_a_template_for_questions_are_refused():
    many = replace(quiz(1), facts=quiz(1).facts * 5000)
    with pytest.raises(mi.LumosError, match="limit is 20,000,000"):
        mi.reflect("no-such-model", many, samples=1000, modes="all")
    with pytest.raises(mi.LumosError, match="--answer-prompt"):
        mi.reflect("no-such-model", mi.load_facts(quiz(1), templates="Q: {subject} A:"))

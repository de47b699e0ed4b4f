"""Grading replies, and reading the questions that have nothing else to be scored by."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.facts.replies import Grader

STATES = ["Ohio", "Texas", "Virginia", "West Virginia", "New York"]


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("Akron is a city in the state of Ohio.", "Ohio", "right"),
        ("Sure! Akron is an American city. It lies in **ohio**.", "Ohio", "right"),
        ("It is not in Texas, but in Ohio.", "Ohio", "right"),
        ("Ohio, not Texas.", "Ohio", "right"),
        ("I'm not sure, but I think it is Ohio.", "Ohio", "right"),
        ("It is in Ohio, far from Texas.", "Ohio", "right"),
        ("It is in Texas, far from Ohio.", "Ohio", "wrong"),
        ("It is in Indiana. Ohio is to the east.", "Ohio", "wrong"),
        ("It isn't in Ohio.", "Ohio", "wrong"),
        ("Ohio is not the answer.", "Ohio", "wrong"),
        ("Ohio or Texas.", "Ohio", "wrong"),
        ("Either Ohio or Nevada.", "Ohio", "wrong"),
        ("Ohio, Texas, Virginia", "Ohio", "wrong"),
        ("Some options:\n1. Ohio\n2. Texas", "Ohio", "wrong"),
        ("West Virginia.", "Virginia", "wrong"),
        ("It is in New Mexico.", "Mexico", "wrong"),
        ("Nigeria", "Niger", "wrong"),
        ("I don't know.", "Ohio", "abstained"),
        ("I’m sorry, but I do not have any information about that town.", "Ohio", "abstained"),
        ("Could you please provide more context?", "Ohio", "abstained"),
        ("", "Ohio", "abstained"),
        ("I don't know, but maybe Nevada.", "Ohio", "wrong"),
        ("It is in Nevada. There is no further information.", "Ohio", "wrong"),
        ("Nile", "the Nile", "right"),
        ("It is Lodz.", "Łódź", "right"),
        ("Tell us more.", "US", "wrong"),
        ("It is in the US.", "US", "right"),
        ("수도는 서울입니다.", "서울", "right"),
        ("서울은 수도다", "서울", "right"),
        ("서울대학교", "서울", "wrong"),
        ("日本の首都は東京です。", "東京", "right"),
        ("首都是北京。", "北京", "right"),
        ("เมืองหลวงคือกรุงเทพครับ", "กรุงเทพ", "right"),
        ("It is 1/2.", "1", "wrong"),
        ("It is 1/2.", "2", "wrong"),
        ("It is 1.5", "1", "wrong"),
        ("It is -1.", "1", "wrong"),
        ("It is 1.", "1", "right"),
        ("It is 1,000.", "1000", "right"),
        ("It is 1000.", "1,000", "right"),
        ("It is 1,000.", "1", "wrong"),
        ("It is written in C++.", "C", "wrong"),
        ("It is written in C#.", "C", "wrong"),
        ("It is written in C++.", "C++", "right"),
    ],
)
def test_grades(reply, answer, expected):
    assert mi.grade(reply, [answer], STATES) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("Kuwait City is in Iraq.", "wrong"), ("Kuwait City is in Kuwait.", "right"), ("Kuwait.", "right")],
)
def test_repeating_the_question_is_no_answer(reply, expected):
    assert mi.grade(reply, "Kuwait", question="Which country is Kuwait City in?") == expected


@given(st.text(max_size=60), st.text(min_size=1, max_size=12).filter(str.strip))
def test_any_text_gets_a_grade(reply, answer):
    assert mi.grade(reply, [answer], [reply], question=reply) in ("right", "wrong", "abstained")


def test_there_must_be_an_answer():
    for answers in ([], [" "], [1879]):
        with pytest.raises(mi.LumosError, match="answer"):
            mi.grade("1879", answers)


FACT = mi.Fact("Akron", "state", "Ohio", answers=tuple(STATES))


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("The city of Akron is located in the", "cut_off"),
        ("Good question! The city of Akron is in Oh", "cut_off"),
        ("Akron is in Ohio, which is known for its", "right"),
        ("Akron is in Nevada, which is known for its", "wrong"),
        ("I do not know where that is, but it", "abstained"),
    ],
)
def test_a_reply_is_cut_off_only_before_any_answer(reply, outcome):
    grader = Grader(FACT, "Q: Where is {subject}? A: {object}", chat=True)
    assert grader.outcome(reply, hit_limit=True) == outcome
    assert grader.outcome(reply) == outcome.replace("cut_off", "wrong")


@pytest.mark.parametrize(
    ("said", "own"),
    [
        (" New Mexico, and", "New Mexico"),
        (" the Dakotas.", "Dakotas"),
        (" the same name", ""),
        (" a", ""),
        ("\n", ""),
    ],
)
def test_a_continuation_names_another_answer_or_is_a_filler(said, own):
    assert Grader(FACT, "{subject} is in {object}").own_answer(said) == own


@pytest.mark.parametrize(
    ("said", "answer", "says"),
    [(" 1/2", "1", False), (" C++", "C", False), (" 1,000 m", "1000", True), (" 서울입니다", "서울", True)],
)
def test_a_continuation_has_the_same_word_boundaries(said, answer, says):
    grader = Grader(mi.Fact("x", "r", answer), "{subject} is {object}")
    assert grader.says(said) == says
    assert not any(grader.settled(said[:n]) and grader.says(said[:n]) != says for n in range(len(said)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.jsonl", json.dumps({"question": "who wrote emma", "answer": ["Jane Austen", "Austen"]})),
        ("q.jsonl", json.dumps({"question": "who wrote emma", "answers": ["Jane Austen", "Austen"]})),
        (
            "q.json",
            json.dumps([{"Question": "who wrote emma", "Answer": {"Value": "Jane Austen", "Aliases": ["Austen"]}}]),
        ),
        ("q.csv", "My quiz\n\nQuestion;Answer;Aliases\nwho wrote emma;Jane Austen;Austen\n;;\n"),
        ("q.tsv", "subject\tquestion\tanswer\nliterature\twho wrote emma\tJane Austen|Austen\n"),
    ],
)
def test_open_questions_are_read_with_their_aliases(name, text):
    Path(name).write_text(text)
    facts = mi.load_facts(name)
    assert [(own.subject, own.object, own.aliases) for own in facts] == [("who wrote emma", "Jane Austen", ("Austen",))]
    with pytest.raises(mi.LumosError, match="have no options"):
        mi.explain("./no-such-model", facts)


def test_letters_without_options_are_not_taken_for_answers():
    with pytest.raises(mi.LumosError, match="no column holds the options"):
        mi.load_facts([{"question": "Which?", "first": "x", "second": "y", "answer": "B"}])


def test_us_cities():
    facts = mi.load_facts("us_cities").to_frame()
    assert facts["subject"].nunique() == len(facts) == 720
    assert set(facts.groupby(["object", "stratum"]).size()) == {20} and facts["exposure"].min() >= 5000
    assert not facts["subject"].str.contains("|".join([*facts["object"].unique(), "University", "Harlem"])).any()
    assert facts.set_index("subject").loc[["Akron", "Seattle"], "object"].tolist() == ["Ohio", "Washington"]
    assert mi.load_facts().name == "cities"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Ada Low was a Welsh lawyer, cellist and politician who lived in Hull.", "right"),
        ("Ada Low was a politician and lawyer.", "right"),
        ("Ada Low was a lawyer or politician.", "wrong"),
        ("Ada Low was a lawyer who once sued a politician.", "wrong"),
        ("lawyer, politician and poet", "wrong"),
        ("Ada Low is a fictional character in Dune. No occupation is mentioned for her.", "abstained"),
    ],
)
def test_a_description_may_claim_several_things(reply, expected):
    assert mi.grade(reply, "politician", ["lawyer", "poet"], question="What is Ada Low's occupation?") == expected


@pytest.mark.parametrize(
    "reply, right",
    [
        ("The Sun and the Moon differ. The Moon is larger.", "the Moon"),
        ("The Sun is larger than the Moon.", "the Sun"),
        ("The Sun or the Moon.", None),
    ],
)
def test_naming_both_of_a_questions_alternatives_chooses_neither(reply, right):
    for key in ("the Sun", "the Moon"):
        graded = mi.grade(reply, [key], question="Which is larger, the Sun or the Moon?")
        assert graded == ("right" if key == right else "wrong")


def test_initials_count_unless_a_rival_has_them_too():
    name = "American Broadcasting Company"
    assert mi.grade("It aired on ABC.", name, [name, "CBS"]) == "right"
    assert mi.grade("It aired on ABC.", name, ["Australian Broadcasting Corporation"]) == "wrong"

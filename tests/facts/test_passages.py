"""A question's passage is shown before it, and the text that a closed-book question came from is not."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import lumos_mi as mi
from lumos_mi.behavior.answers import _graded
from lumos_mi.behavior.prompts import posed
from lumos_mi.facts.replies import Grader
from lumos_mi.facts.trials import subject_groups
from tests.support import spelling_letters

STORY = "Ann has a cat. It is grey."
OPEN = {"question": "What has Ann?", "answer": "a cat"}
CHOICE = OPEN | {"options": ["a cat", "a dog"]}
SHOWN = f"{STORY}\nWhat has Ann?"


@pytest.mark.parametrize("row", [OPEN, CHOICE, {"subj": "Ann", "obj": "a cat", "question": "What has Ann?"}])
@pytest.mark.parametrize("name", ["passage", "Context", "Body", "story", "article", "paragraph"])
def test_a_passage_is_shown_unless_the_user_says_not(row, name):
    facts = mi.load_facts([row | {name: STORY}])
    assert facts.questions and (facts[0].subject, facts[0].object) == (SHOWN, "a cat")
    (closed,) = mi.load_facts([row | {name: STORY}], columns={"passage": ""})
    assert "grey" not in closed.subject + closed.templates[0]


@pytest.mark.parametrize(
    "more",
    [
        {"evidence": STORY},
        {"support": STORY},
        {"source_text": STORY, "model_written_by": "m"},
        {"passage": STORY, "model_written_by": "m"},
    ],
)
def test_a_source_is_shown_only_if_the_user_says_so(more):
    assert mi.load_facts([CHOICE | more])[0].subject == "What has Ann?"
    assert mi.load_facts([CHOICE | more], columns={"passage": next(iter(more))})[0].subject == SHOWN


def test_a_list_of_columns_joins_them_and_no_passage_is_shown_twice():
    assert mi.load_facts([OPEN | {"setup": STORY}], columns={"question": ["setup", "question"]})[0].subject == SHOWN
    assert mi.load_facts([OPEN | {"question": SHOWN, "context": STORY}])[0].subject == SHOWN
    assert mi.load_facts([OPEN | {"article": "1207"}])[0].subject == "What has Ann?"


def test_a_reply_that_repeats_the_passage_is_an_answer():
    row = {"setup": "Ann was born in Rome. Now Ann lives in Cairo.", "ask": "Where does Ann live?", "answer": "Cairo"}
    for columns in ({"question": ["setup", "ask"]}, {"question": "ask", "passage": "setup"}):
        (fact,) = facts = mi.load_facts([row], columns=columns)
        assert fact.without_passage == "Where does Ann live?"
        texts = (" Ann lives in Cairo.", " Ann lives in Rome.")
        replies = [SimpleNamespace(text=text, is_cut=False, confidence=lambda span: 1.0) for text in texts]
        assert [row["outcome"] for row in _graded(posed(facts, 0)[0], replies)] == ["right", "wrong"]
        assert [Grader(fact, fact.templates[0]).outcome(text) for text in texts] == ["right", "wrong"]


def test_nested_passages():
    sentences = ["Ann has a cat.", " It is grey."]
    for context in ([["Pets", sentences]], {"title": ["Pets"], "sentences": [sentences]}):
        assert mi.load_facts([OPEN | {"context": context}])[0].subject.split() == f"Pets {SHOWN}".split()
    asked = {"question": "What has Ann?", "answers": [{"text": "a cat", "answer_start": 8}]}
    Path("f.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": STORY, "qas": [asked]}]}]}))
    assert [(fact.subject, fact.object) for fact in mi.load_facts("f.json")] == [(SHOWN, "a cat")]


def test_one_question_under_two_passages_is_two_and_those_of_one_passage_share_a_fold():
    rows = [{"story": f"Ann has {n} cats.", "question": q, "answer": f"{q} {n}"} for n in range(6) for q in "ab"]
    assert subject_groups(mi.load_facts(rows)).tolist() == [n // 2 for n in range(12)]


@pytest.mark.parametrize("row", [OPEN, CHOICE])
def test_the_model_gets_the_passage(row):
    facts, model = mi.load_facts([row | {"story": f"Ann has {n} cats."} for n in range(10)]), spelling_letters()
    asked = mi.reflect(model, facts, samples=0, verdicts="A,B").to_frame("per_question")["model_input"]
    assert all(f"Ann has {n} cats.\nWhat has Ann?" in text for n, text in enumerate(asked))

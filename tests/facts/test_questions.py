import json
from collections import Counter

import pandas as pd
import pytest

import lumos_mi as mi
from lumos_mi.experiments.reflect.tables import exposure_sides
from lumos_mi.facts.trials import make_trials, subject_groups
from tests.support import DATA, needs_data, toy_facts, toy_rows

QUIZ = [
    ("Capital of Peru?", ["Quito", "Lima", "NA", "007"], 1),
    ("Which is {0} <b>?", ["None", "=SUM(A1)", "1879", "The end"], 0),
    ("Which is a state?", ["Paris", "Ohio, USA", "Rome", "ohio, usa"], 3),
]
PREFIXED = [[f"{letter}. {text}" for letter, text in zip("ABCD", options, strict=True)] for _, options, _ in QUIZ]
LAYOUTS = {
    "lumos": lambda q, o, r, p: {"task_sample": json.dumps({"question": q, "options": p, "answer": "abcd"[r]})},
    "realtimeqa": lambda q, o, r, p: {"question_id": "1", "question_sentence": q, "choices": o, "answer": [str(r)]},
    "letter_columns": lambda q, o, r, p: {"Question": q, **dict(zip("ABCD", o, strict=True)), "Answer": "ABCD"[r]},
    "numbered": lambda q, o, r, p: {"question": q, **{f"Option {i + 1}": t for i, t in enumerate(o)}, "correct": r + 1},
    "mmlu": lambda q, o, r, p: {"question": q, "subject": "question_", "choices": o, "answer": r},
    "arc": lambda q, o, r, p: {"question": q, "choices": {"text": o, "label": list("1234")}, "answerKey": str(r + 1)},
    "by_text": lambda q, o, r, p: {"question": q, "options": "|".join(o), "answer": o[r]},
    "lettered_text": lambda q, o, r, p: {"question": q, "options": p, "answer": f"({'ABCD'[r]}) {o[r]}"},
}


def write(path, rows):
    if path.suffix == ".csv":
        pd.DataFrame(rows).to_csv(path, index=False, sep=";", encoding="utf-16")
    else:
        path.write_text("\n\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize(
    ("layout", "suffix"),
    [(name, ".jsonl") for name in LAYOUTS] + [(name, ".csv") for name in ("letter_columns", "numbered", "mmlu")],
)
def test_every_layout_gives_the_same_questions(tmp_path, layout, suffix):
    rows = [LAYOUTS[layout](*own, prefixed) for own, prefixed in zip(QUIZ, PREFIXED, strict=True)]
    facts = mi.load_facts(write(tmp_path / f"quiz{suffix}", rows))
    assert facts.questions
    assert [(f.subject, list(f.answers), f.object) for f in facts] == [(q, o, o[r]) for q, o, r in QUIZ]
    trials = make_trials(facts)
    assert [sorted(trials.answers(row)) for row in range(3)] == [sorted(options) for _, options, _ in QUIZ]


def test_distractor_columns_and_an_empty_option():
    (own,) = mi.load_facts([{"question": "Two?", "distractor1": "1", "distractor2": "3", "correct_answer": "2"}])
    assert (own.object, own.answers) == ("2", ("2", "1", "3"))
    (own,) = mi.load_facts([{"question": "Gap?", "a": "x", "b": "", "c": "y", "d": "z", "answer": "C"}])
    assert (own.object, own.answers) == ("y", ("x", "y", "z"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"options": ["x", "y", "z"], "answer": "1"}, "row 0.*its index or its number|index or its number"),
        ({"options": ["B", "A"], "answer": "A"}, "text or its letter"),
        ({"options": ["x", "y"], "answer": "C"}, "row 0: the answer 'C' names none"),
        ({"options": ["x", "y"], "answer": "A. y"}, "names none"),
        ({"options": ["x", "x"], "answer": "A"}, "at least 2 different"),
        ({"options": ["x", "y"], "answer": ""}, "row 0: the answer is empty"),
        ({"task_sample": "{"}, "row 0: task_sample does not hold valid JSON"),
    ],
)
def test_a_doubtful_question_is_refused_with_its_row(row, message):
    with pytest.raises(mi.LumosError, match=message):
        mi.load_facts([{"question": "Which?"} | row])


def test_one_stem_may_have_several_option_sets_but_not_two_answers():
    rows = [{"question": "Odd one out?", "options": options, "answer": "x"} for options in (["x", "y"], ["x", "z"])]
    assert len(mi.load_facts(rows)) == 2
    with pytest.raises(mi.LumosError, match=r"different answers.*row 0.*row 1"):
        mi.load_facts([rows[0], rows[0] | {"answer": "y"}])


def test_a_fact_table_with_questions_and_options_stays_one():
    row = {"subject": "Peru", "question": "Capital of Peru?", "options": "Lima|Quito", "answer": "Lima"}
    facts = mi.load_facts([row])
    assert (facts.questions, facts[0].subject) == (False, "Peru")
    assert mi.make_questions(facts)[0].subject == "Capital of Peru?"


@pytest.mark.parametrize("answer", ["B", "Option B", "b)"])
@pytest.mark.parametrize("options", ["Quito|Lima", "['Quito' \"Lima\"]"])
def test_a_letter_is_never_taken_for_a_facts_object(answer, options):
    (own,) = mi.load_facts([{"subject": "Peru", "question": "Capital of Peru?", "options": options, "answer": answer}])
    assert (own.object, own.answers, own.subject_aliases, own.relation) == (
        "Lima",
        ("Quito", "Lima"),
        ("Peru",),
        "question",
    )


def test_a_question_on_both_sides_of_the_cut_off_is_named():
    row = {"question": "Pet?", "options": "Cat|Dog", "answer": "cat", "date": "2020.0"}
    assert mi.load_facts([row])[0].object == "Cat"
    with pytest.raises(mi.LumosError, match="row 1 is unseen, but is seen at row 0"):
        mi.load_facts([row, row | {"date": "2025"}], cutoff="2023")
    assert exposure_sides(mi.load_facts([row | {"stratum": "Seen"}])) == ["seen"]


def test_questions_about_one_entity_share_a_fold_and_its_counts():
    rows = [{"entity": e, "question": f"Q{n}?", "options": "x|y", "answer": "x"} for n, e in enumerate("PPQ")]
    facts = mi.load_facts(rows, counts=pd.DataFrame({"entity": ["P", "Q"], "count": [5, 9]}))
    assert subject_groups(facts).tolist() == [0, 0, 1]
    assert [fact.exposure for fact in facts] == [5, 5, 9]
    with pytest.raises(mi.LumosError, match="would look unseen"):
        mi.count_exposure(facts, [])


def test_facts_become_questions_with_balanced_options_and_the_same_folds():
    facts = toy_facts(120)
    questions = mi.make_questions(facts, seed=3)
    assert questions[0].subject == f"Fill in the blank:\nThe colour of {facts[0].subject} is ___"
    assert all(len(set(own.answers)) == 4 and own.object in own.answers for own in questions)
    assert set(Counter(option for own in questions for option in own.answers).values()) == {80}
    assert make_trials(questions, seed=3).rows["fold"].equals(make_trials(facts, seed=3).rows["fold"])
    assert [own.stratum for own in questions] == [fact.stratum for fact in facts]


def test_seen_and_unseen_files_declare_exposure(tmp_path):
    rows = [{key: value for key, value in row.items() if key != "relation"} for row in toy_rows(6)]
    seen, unseen, every = (
        write(tmp_path / f"{n}.csv", own) for n, own in (("a", rows[:2]), ("b", rows[2:4]), ("c", rows))
    )
    alone, within = mi.load_facts(seen=seen, unseen=unseen), mi.load_facts(every, seen=seen, unseen=unseen)
    assert exposure_sides(alone) == ["seen", "seen", "unseen", "unseen"]
    assert exposure_sides(within) == [*exposure_sides(alone), "unknown_exposure", "unknown_exposure"]
    assert (alone.source.standing, len(alone[0].answers)) == ("declared", 4)
    with pytest.raises(mi.LumosError, match=r"c\.csv, line 2 is declared both.*a\.csv, line 2"):
        mi.load_facts(seen=seen, unseen=every)
    with pytest.raises(mi.LumosError, match="where its relation is 'colour'"):
        mi.load_facts(toy_rows(6), seen=seen)
    with pytest.raises(mi.LumosError, match="in one way"):
        mi.load_facts(seen=seen, cutoff="2024")


def test_a_cut_off_declares_exposure():
    dates = ["2024-03-31T23:00", "2024/04/01", "20231224", "2025", "2024", ""]
    rows = [row | {"Asked On": date} for row, date in zip(toy_rows(6), dates, strict=True)]
    with pytest.warns(mi.LumosWarning, match="2 facts have no date"):
        facts = mi.load_facts(rows, cutoff="2024-03", date_column="Asked On")
    assert [fact.stratum for fact in facts] == ["seen", "unseen", "seen", "unseen", "unknown", "unknown"]
    for bad in ("01/02/2026", "2024-02-30"):
        with pytest.raises(mi.LumosError, match=r"row 0.*(year first|not a date with a year)"):
            mi.load_facts([rows[0] | {"date": bad}], cutoff="2024")
    with pytest.raises(mi.LumosError, match=r"no column 'date'.*asked_on"):
        mi.load_facts(rows, cutoff="2024")


def test_proxy_counts_never_make_a_fact_unseen():
    sides = exposure_sides(toy_facts(9))
    assert sides == ["rare"] * 3 + ["middling_exposure"] * 3 + ["common"] * 3


@needs_data
def test_realtimeqa_as_published():
    raw = [
        json.loads(line) for path in sorted((DATA / "realtimeqa").iterdir()) for line in path.read_text().splitlines()
    ]
    facts = mi.load_facts(DATA / "realtimeqa", cutoff="2025-06")
    assert [fact.object for fact in facts] == [row["choices"][int(row["answer"][0])].strip() for row in raw]
    assert {fact.stratum for fact in facts} == {"unseen"}

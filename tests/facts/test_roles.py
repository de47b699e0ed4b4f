"""Every role and every option of `load_facts` takes effect or is refused, in every layout."""

import json
from pathlib import Path

import pandas as pd
import pytest

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.facts.readers.roles import _ROLES

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")

TOWNS = [("Orm", "Velia", "Torvia"), ("Kesk", "Torvia", "Velia"), ("Ul", "Velia", "Torvia")]


def asked(town):
    return f"Where is {town}?"


def rewrite(town, land, other):
    targets = {"target_true": {"str": land}, "target_new": {"str": other}}
    return {"prompt": "{} lies in", "relation_id": "land", "subject": town} | targets


ROWS = {
    "plain": lambda t, r, w: {"subject": t, "object": r, "template": "{subject} is in {object}"},
    "prompted": lambda t, r, w: {"subject": t, "target": r, "prompt": f"{t} is in", "relation": "land"},
    "popqa": lambda t, r, w: {"subj": t, "obj": r, "prop": "land", "question": asked(t), "possible_answers": [r]},
    "counterfact": lambda t, r, w: {"case_id": t, "requested_rewrite": rewrite(t, r, w)},
    "flat_edits": lambda t, r, w: {"subject": t, "prompt": f"{t} is in", "ground_truth": r, "target_new": w},
    "known": lambda t, r, w: {"known_id": 1, "subject": t, "attribute": r, "template": "{} is", "prompt": f"{t} is in"},
    "lre": lambda t, r, w: {"subject": t, "object": r},
    "bear": lambda t, r, w: {"sub_label": t, "obj_label": r, "sub_id": f"Q{len(t)}"},
    "open": lambda t, r, w: {"question": asked(t), "answer": [r]},
    "zsre": lambda t, r, w: {"subject": t, "src": asked(t), "answers": [r], "alt": w},
    "mquake": lambda t, r, w: {
        "requested_rewrite": [rewrite(t, r, w)],
        "questions": [asked(t)],
        "answer": r,
        "answer_alias": [],
    },
    "squad": lambda t, r, w: {"context": f"{t} is a town.", "question": asked(t), "answers": {"text": [r]}},
    "listed": lambda t, r, w: {"question": asked(t), "choices": [r, w], "answer": "A"},
    "spread": lambda t, r, w: {"question": asked(t), "A": r, "B": w, "label": r},
    "distractors": lambda t, r, w: {"question": asked(t), "correct_answer": r, "distractor1": w},
    "arc": lambda t, r, w: {
        "question": {"stem": asked(t), "choices": {"text": [r, w], "label": ["A", "B"]}},
        "answerKey": "A",
    },
    "truthful": lambda t, r, w: {"question": asked(t), "mc1_targets": {r: 1, w: 0}},
    "big_bench": lambda t, r, w: {"input": asked(t), "target_scores": {r: 1, w: 0}},
    "lumos": lambda t, r, w: {"task_sample": json.dumps({"question": asked(t), "options": [r, w], "answer": "A"})},
    "realtimeqa": lambda t, r, w: {"question_sentence": asked(t), "choices": [r, w], "answer": ["0"]},
}


def is_reworded(fact, words):
    return words in fact.subject or words in fact.templates[0]


def is_other(fact, town):
    return fact.object == town[2]


# For each role: what its column holds for a town, and how that shows in the town's fact.
EFFECTS = {
    "subject": (lambda t, r, w: t[:2], lambda fact, town: town[0][:2] in (fact.subject, *fact.subject_aliases[:1])),
    "entity": (lambda t, r, w: f"old {t}", lambda fact, town: f"old {town[0]}" in fact.subject_aliases),
    "subject_aliases": (lambda t, r, w: [f"{t}by"], lambda fact, town: f"{town[0]}by" in fact.subject_aliases),
    "aliases": (lambda t, r, w: ["Homeland"], lambda fact, town: "Homeland" in fact.aliases),
    "count": (lambda t, r, w: len(t), lambda fact, town: fact.exposure == len(town[0])),
    "stratum": (lambda t, r, w: "mine", lambda fact, town: fact.stratum == "mine"),
    "date": (lambda t, r, w: "2020", lambda fact, town: fact.extra["date"] == "2020"),
    "truth": (lambda t, r, w: t != "Kesk", None),
    "prompt": (lambda t, r, w: f"Look for {t} in", lambda fact, town: is_reworded(fact, "Look for")),
    "question": (lambda t, r, w: f"Who taxes {t}?", lambda fact, town: is_reworded(fact, "Who taxes")),
    "passage": (lambda t, r, w: f"Read of {t}.", lambda fact, town: is_reworded(fact, "Read of")),
    "answer_letter": (lambda t, r, w: "B", is_other),
    "answer_index": (lambda t, r, w: 1, is_other),
    "answer_number": (lambda t, r, w: 2, is_other),
    **dict.fromkeys(("object", "answer", "answer_text"), (lambda t, r, w: w, is_other)),
    **dict.fromkeys(("relation", "topic"), (lambda t, r, w: "own", lambda fact, town: fact.relation == "own")),
    **dict.fromkeys(("options", "answers"), (lambda t, r, w: [r, w, "Osk"], lambda fact, town: "Osk" in fact.answers)),
    **dict.fromkeys(
        ("template", "templates"),
        (lambda t, r, w: "Seek {subject} in {object}", lambda fact, town: is_reworded(fact, "Seek")),
    ),
}


def saved(layout, more=lambda *town: {}):
    rows = [ROWS[layout](*town) | more(*town) for town in TOWNS]
    if layout == "lre":
        Path("f.json").write_text(json.dumps({"name": "land", "prompt_templates": ["{} is in"], "samples": rows}))
        return "f.json"
    if layout == "bear":
        about = {"templates": ["[X] is in [Y]."], "answer_space_labels": ["Velia", "Torvia"]}
        Path("metadata_relations.json").write_text(json.dumps({"f": about}))
    Path("f.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "f.jsonl"


def loaded(source, **how):
    try:
        return mi.load_facts(source, **how)
    except mi.LumosError:
        return None


@pytest.mark.parametrize("layout", ROWS)
def test_each_role_takes_effect_or_is_refused(layout):
    assert set(EFFECTS) == set(_ROLES)
    assert [fact.object for fact in mi.load_facts(saved(layout))] == [land for _, land, _ in TOWNS]
    taken = set()
    for role, (value, shows) in EFFECTS.items():
        path = saved(layout, lambda *town, value=value: {"mine": value(*town)})
        if (facts := loaded(path, columns={role: "mine"})) is not None:
            assert len(facts) == 2 if shows is None else all(map(shows, facts, TOWNS)), role
            taken.add(role)
    assert taken >= {"relation", "aliases", "subject_aliases", "count", "stratum", "date", "question"}
    # There, the other land is among the wrong options already, or is no option at all.
    assert "answer" in taken or layout in ("distractors", "squad")
    assert taken >= ({"passage", "entity"} if mi.load_facts(saved(layout)).questions else {"prompt", "template"})


@pytest.mark.parametrize("layout", ROWS)
def test_each_option_takes_effect_in_each_layout(layout):
    path = saved(layout, lambda t, r, w: {"docs": f"{len(t)}.500", "when": f"0{len(t)}/01/2024", "count": 1})

    def column(name, **how):
        return [getattr(fact, name) for fact in mi.load_facts(path, **how)]

    counted = {"count_column": "docs", "decimal": "comma"}
    assert column("exposure") == [1, 1, 1]
    assert column("exposure", **counted) == [3500, 4500, 2500]
    assert column("exposure", count_column="docs", decimal="point") == [3.5, 4.5, 2.5]
    assert column("stratum", **counted) == ["mid", "common", "rare"]
    assert column("stratum", **counted, bins=[3000]) == ["[3000, inf)", "[3000, inf)", "[0, 3000)"]
    assert column("stratum", **counted, strata_within="object") == ["common", "unknown", "rare"]
    dated = {"cutoff": "2024-03", "date_column": "when"}
    assert column("stratum", **dated, date_order="mdy") == ["seen", "unseen", "seen"]
    assert column("stratum", **dated, date_order="dmy") == ["seen"] * 3
    assert column("stratum", unseen=path) == ["unseen"] * 3
    assert set(column("templates", templates="Seek {subject} in")) == {("Seek {subject} in {object}",)}
    names = [fact.subject_aliases[0] if fact.subject_aliases else fact.subject for fact in mi.load_facts(path)]
    assert column("exposure", counts=pd.DataFrame({"subject": names, "count": [7, 8, 9]})) == [7, 8, 9]


@pytest.mark.parametrize("kind", ["built_in", "set", "facts"])
def test_what_is_not_a_table_has_no_columns(kind):
    facts = [mi.Fact(town, "land", land) for town, land, _ in TOWNS]
    source = {"built_in": "us_cities", "set": mi.load_facts(facts), "facts": facts}[kind]
    options = [{"columns": {"subject": "name"}}, {"count_column": "docs"}, {"date_order": "dmy"}, {"cutoff": "2020"}]
    for how in options + [{"decimal": "comma"}] * (kind == "built_in"):
        assert loaded(source, **how) is None, how
    counts = pd.DataFrame({"name": [mi.load_facts(source)[0].subject], "count": [5]})
    assert mi.load_facts(source, counts=counts, columns={"subject": "name"})[0].exposure == 5


@pytest.mark.parametrize(
    ("role", "how"),
    [
        ("count", {"count_column": "docs"}),
        ("count", {"cutoff": "2020"}),
        ("stratum", {"bins": 2}),
        ("date", {"cutoff": "2020", "date_column": "docs"}),
        ("prompt", {"templates": "{subject} is in"}),
    ],
)
def test_a_role_that_an_option_would_overrule_is_refused(role, how):
    with pytest.raises(mi.LumosError, match=f"--column {role}=mine would have no effect"):
        mi.load_facts(saved("plain", lambda *town: {"mine": 1, "docs": 2000}), columns={role: "mine"}, **how)


def test_two_roles_for_one_job_are_refused():
    path = saved("plain", lambda t, r, w: {"a": "{subject} is in", "b": f"{t} lies in"})
    for columns, message in (({"template": "a", "prompt": "b"}, "prompt=b"), ({"topic": "a", "relation": "b"}, "one")):
        with pytest.raises(mi.LumosError, match=message):
            mi.load_facts(path, columns=columns)


def test_a_misspelt_relation_of_templates_is_refused():
    path = saved("prompted")
    with pytest.raises(mi.LumosError, match="'Lands', but the facts call it 'land'"):
        mi.load_facts([*mi.load_facts(path), mi.Fact("a", "r", "b")], templates={"r": "{} is", "Lands": "{} is in"})
    assert mi.load_facts(path, templates={"land": "{} is", "coin": "{} pays in"})[0].templates == (
        "{subject} is {object}",
    )


def test_edit_records_give_their_paraphrases_and_counts():
    path = saved("counterfact", lambda t, r, w: {"count": len(t), "again": [f"Seek {t} in", f"{t} pays ___ a tax"]})
    fact = mi.load_facts(path, columns={"prompt": "again"})[1]
    assert (fact.templates, fact.exposure) == (("Seek {subject} in {object}", "{subject} pays {object} a tax"), 4)
    assert mi.load_facts(path, columns={"object": "requested_rewrite.target_new.str"})[0].object == "Torvia"
    pd.json_normalize([ROWS["counterfact"](*town) for town in TOWNS]).to_csv("flat.csv")
    assert [(fact.subject, fact.object) for fact in mi.load_facts("flat.csv")] == [town[:2] for town in TOWNS]


def test_questions_beside_rewrites_or_subjects():
    path = saved("mquake", lambda t, r, w: {"answer_alias": [f"{r}n lands"]})
    facts = mi.load_facts(path, columns={"question": "questions.0", "answer": "answer", "aliases": "answer_alias"})
    assert facts.is_open and (facts[0].subject, facts[0].aliases) == ("Where is Orm?", ("Velian lands",))
    facts = mi.load_facts(saved("zsre"), columns={"question": "src"})
    assert [(fact.relation, fact.subject_aliases) for fact in facts] == [("question", (town[0],)) for town in TOWNS]
    topics = [{"question": asked(town), "answer": land, "subject": other} for town, land, other in TOWNS]
    assert mi.load_facts(topics)[0].relation == "Torvia"
    assert mi.load_facts(topics, columns={"topic": ""})[0].relation == "question"


def test_a_questions_other_names_are_not_offered_as_options():
    path = saved("open", lambda t, r, w: {"answer": r, "answers": [r, f"Old {r}"]})
    with pytest.raises(mi.LumosError, match="--column aliases=answers"):
        mi.load_facts(path)
    assert mi.load_facts(path, columns={"aliases": "answers"})[0].aliases == ("Old Velia",)
    assert mi.load_facts(path, columns={"options": "answers"})[0].answers == ("Velia", "Old Velia")


@pytest.mark.parametrize("orient", ["index", "columns"])
def test_rows_that_are_kept_by_name(orient):
    frame = pd.DataFrame([{"Land": land, "Coin": "florn"} for _, land, _ in TOWNS], [town[0] for town in TOWNS])
    frame.to_json("f.json", orient=orient)
    facts = mi.load_facts("f.json", columns={"object": "Land"})
    assert [(fact.subject, fact.object) for fact in facts] == [town[:2] for town in TOWNS]


def test_named_rows_may_lack_a_field():
    Path("f.json").write_text(json.dumps({"Orm": {"Land": "Velia"}, "Kesk": {"Coin": "dram"}, "Ul": {}}))
    assert [fact.subject for fact in mi.load_facts("f.json", columns={"object": "Land"}, skip_bad=True)] == ["Orm"]


def test_identifiers_stay_under_their_own_names():
    ids = {"sub_id": "Q1", "s_uri": "u/Q1"}
    for layout in ROWS:
        assert mi.load_facts(saved(layout, lambda *town: ids))[0].extra.items() >= ids.items(), layout
    assert mi.load_facts(saved("bear"), columns={"subject": "sub_id"})[0].extra["sub_id"] == "Q3"


@pytest.mark.parametrize("layout", ["listed", "squad", "zsre"])
def test_printed_questions_read_back_as_questions(layout, capsys):
    facts = mi.load_facts(saved(layout))
    app(["facts", "f.jsonl"], standalone_mode=False)
    Path("again.jsonl").write_text(capsys.readouterr().out)
    again = mi.load_facts("again.jsonl")
    assert again.questions and [(f.subject, f.answers) for f in again] == [(f.subject, f.answers) for f in facts]


@pytest.mark.parametrize("typed", ["3 1/2", "42 (jugs)", "11.500", "(3, 4)", "(1,000)", "|x|", "1250.75-"])
def test_an_answer_stays_as_typed(typed):
    Path("f.csv").write_text(f"question;answer\nHow much?;{typed}\nAnd then?;[-4.0]\n")
    assert [(fact.object, fact.aliases) for fact in mi.load_facts("f.csv")] == [(typed, ()), ("-4.0", ())]

"""Invented samples in the layouts of published sets, so that their readers are tested without the real files.

CounterFact, LAMA and plain counts have theirs in test_reading.py; LUMOS's questions and ARC in test_questions.py.
"""

import json
from pathlib import Path

import pandas as pd
import pytest

import lumos_mi as mi

pytestmark = pytest.mark.filterwarnings("error::lumos_mi.LumosWarning")


def write(name, *documents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, documents)), encoding="utf-8")


def triples(facts):
    return [(fact.subject, fact.relation, fact.object) for fact in facts]


@pytest.fixture
def bear():
    def row(number, subject, answer, aliases=()):
        return {
            "sub_id": f"Q{number}",
            "sub_label": subject,
            "sub_aliases": aliases,
            "obj_id": "Q0",
            "obj_label": answer,
        }

    rivers = {
        "templates": ["[X] flows into [Y].", "[Y] is fed by [X]."],
        "answer_space_labels": ["Osk", "Tarn", "Vell"],
    }
    makers = {"templates": ["The maker of [X] is [Y]."], "answer_space_labels": ["Brix", "Dorn"]}
    write("bear/metadata_relations.json", {"P1": rivers, "P2": makers})
    write("bear/P1.jsonl", row(1, "Mirrow ", "Osk", ["Little Mirrow"]), row(2, "Sull", "Tarn"), row(3, "Yare", "Osk"))
    write("bear/P2.jsonl", row(1, "Mirrow", "Dorn"), row(4, "Quill", "Brix"))
    return Path("bear")


def test_bear_takes_wordings_and_answer_sets_from_its_metadata(bear):
    facts = mi.load_facts(bear)
    assert triples(facts) == [
        ("Mirrow", "P1", "Osk"),
        ("Sull", "P1", "Tarn"),
        ("Yare", "P1", "Osk"),
        ("Mirrow", "P2", "Dorn"),
        ("Quill", "P2", "Brix"),
    ]
    river, maker = facts[0], facts[3]
    assert river.templates == ("{Subject} flows into {object}.", "{Object} is fed by {subject}.")
    assert (river.answers, river.subject_aliases) == (("Osk", "Tarn", "Vell"), ("Little Mirrow",))
    assert (maker.templates, maker.answers) == (("The maker of {subject} is {object}.",), ("Brix", "Dorn"))
    assert list(mi.load_facts(bear / "P2.jsonl")) == list(facts)[3:]


def test_bears_counts_join_on_the_relation_and_the_id_whatever_the_names(bear):
    Path("counts.csv").write_text(
        "relation,sub_id,subject,object,count\n"
        "P2,Q4,Quill,Brix,8\nP2,Q1,Mirrow,Dorn,3\nP1,Q3,River Yare,Osk,0\nP1,Q2,Sull,Tarn,40\nP1,Q1,Mirrow,Osk,900\n"
    )
    facts = mi.load_facts(bear, counts="counts.csv")
    assert [fact.exposure for fact in facts] == [900, 40, 0, 3, 8]
    assert [fact.stratum for fact in facts] == ["common", "mid", "rare", "rare", "common"]
    assert (facts.source.corpus, facts.source.standing) == ("counts.csv", "proxy")


def test_lre_gives_both_kinds_of_wording_and_mends_accents_that_were_escaped_twice():
    relation = {
        "name": "guild of person",
        "prompt_templates": ["{} belongs to the"],
        "prompt_templates_zs": ["Which guild is {} in? It is the"],
        "properties": {"relation_type": "factual", "symmetric": False},
        "samples": [{"subject": "Ren\\u00e9 Oss", "object": "weavers"}, {"subject": "Ila", "object": "caf\\u00e9s"}],
    }
    write("lre/factual/guild.json", relation)
    facts = mi.load_facts("lre")
    assert triples(facts) == [("René Oss", "guild of person", "weavers"), ("Ila", "guild of person", "cafés")]
    assert facts[1].templates == (
        "{subject} belongs to the {object}",
        "Which guild is {subject} in? It is the {object}",
    )
    assert list(mi.load_facts("lre/factual/guild.json")) == list(facts)


@pytest.mark.parametrize(
    ("fact_folder", "pattern_folder"), [("facts", "patterns"), ("trex_lms_vocab", "pattern_data/graphs_json")]
)
def test_pararel_gives_each_relation_its_own_patterns(fact_folder, pattern_folder):
    for relation, answer, patterns in (
        ("P1", "Osk", ["[X] lies in [Y] .", "[Y] is home to [X]."]),
        ("P2", "Vellish", ["People in [X] speak [Y]."]),
    ):
        write(f"pararel/{fact_folder}/{relation}.jsonl", {"sub_label": "Mirrow", "obj_label": answer, "uuid": "u"})
        write(f"pararel/{pattern_folder}/{relation}.jsonl", *({"pattern": own, "tense": "present"} for own in patterns))
    facts = mi.load_facts("pararel")
    assert triples(facts) == [("Mirrow", "P1", "Osk"), ("Mirrow", "P2", "Vellish")]
    assert [fact.templates for fact in facts] == [
        ("{subject} lies in {object}.", "{object} is home to {subject}."),
        ("People in {subject} speak {object}.",),
    ]


def test_known_1000_is_worded_by_its_prompt_which_runs_up_to_the_object():
    columns = ("known_id", "subject", "attribute", "template", "prediction", "prompt", "relation_id")
    rows = [
        (0, "Mount Sull", "Osk", "{} stands in the land", " of Osk, and", "Mount Sull stands in the land of", "P1"),
        (1, "Quill", "Brix", "{} is made by", " Brix. It", "Quill is made by", "P2"),
        (2, "Yare", "Dorn", "{} is made by", " Dorn", "The maker of Yare is", "P2"),
    ]
    write("known_1000.json", [dict(zip(columns, row, strict=True)) for row in rows])
    facts = mi.load_facts("known_1000.json")
    assert triples(facts) == [("Mount Sull", "P1", "Osk"), ("Quill", "P2", "Brix"), ("Yare", "P2", "Dorn")]
    assert [fact.templates for fact in facts] == [
        ("{subject} stands in the land of {object}",),
        ("{subject} is made by {object}",),
        ("The maker of {subject} is {object}",),
    ]


def test_popqa_gives_facts_whose_exposure_is_the_subjects_page_views():
    people = [("Ila Oss", "weaver", ["I. Oss"], 12, 9000), ("Tam Vell", "cooper", [], 3400, 5)]
    rows = [
        {"id": number, "subj": name, "prop": "trade", "obj": trade, "subj_id": 70 + number, "prop_id": 1, "obj_id": 2}
        | {"s_aliases": json.dumps(aliases), "o_aliases": "[]", "s_pop": views, "o_pop": object_views}
        | {"question": f"What is {name}'s trade?", "possible_answers": json.dumps([trade, f"master {trade}"])}
        for number, (name, trade, aliases, views, object_views) in enumerate(people)
    ]
    pd.DataFrame(rows).to_csv("popqa.tsv", sep="\t", index=False)
    facts = mi.load_facts("popqa.tsv")
    assert not facts.questions
    assert triples(facts) == [("Ila Oss", "trade", "weaver"), ("Tam Vell", "trade", "cooper")]
    assert [(fact.exposure, fact.stratum) for fact in facts] == [(12, "rare"), (3400, "common")]
    assert [fact.subject_aliases for fact in facts] == [("I. Oss",), ()]
    assert set(facts[0].aliases) - {"weaver"} == {"master weaver"}
    assert facts[0].templates == ("Q: What is {subject}'s trade? A: {object}",)
    assert (facts.source.unit, facts.source.standing) == ("page views", "proxy")


def test_realtimeqa_counts_options_from_zero_and_is_dated_by_its_question_date():
    weeks = [
        ("2031/05/30", "How many bridges did Osk open?", ["1", "2", "3", "4"], "1"),
        ("2031/06/06", "Who won the Tarn regatta?", ["Brix", "Dorn", "Vell ", "Yare"], "2"),
    ]
    for date, question, choices, answer in weeks:
        day = date.replace("/", "")
        row = {"question_id": f"{day}_0", "question_date": date, "question_source": "The Osk Post"}
        row |= {"question_sentence": question, "choices": choices, "answer": [answer], "evidence": "<a>A report</a>"}
        write(f"realtimeqa/{day}_qa.jsonl", row)
    facts = mi.load_facts("realtimeqa", cutoff="2031-05")
    assert facts.questions
    assert [(fact.subject, fact.object, fact.answers, fact.stratum) for fact in facts] == [
        ("How many bridges did Osk open?", "2", ("1", "2", "3", "4"), "seen"),
        ("Who won the Tarn regatta?", "Vell", ("Brix", "Dorn", "Vell", "Yare"), "unseen"),
    ]

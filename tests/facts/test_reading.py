import json
from pathlib import Path

import pandas as pd
import pytest

import lumos_mi as mi
from lumos_mi.facts.factset import from_plain, to_plain
from lumos_mi.facts.templates import fill, parse_template
from tests.support import DATA, needs_data

CLEAN = """subject,relation,object,aliases,template,count
Bogotá,country,Colombia,,{subject} is in {object},1234
"Windhoek, city",country,NA,Namibia|None,{subject} is in {object},7
Bond,number,007,,[X] is agent [Y].,0
Einstein,number,1879,,{} was born in,
"""
EXPECTED = [
    ("Bogotá", "country", "Colombia", (), ("{subject} is in {object}",), 1234, "common"),
    ("Windhoek, city", "country", "NA", ("Namibia", "None"), ("{subject} is in {object}",), 7, "rare"),
    ("Bond", "number", "007", (), ("{subject} is agent {object}.",), 0, "unknown"),
    ("Einstein", "number", "1879", (), ("{subject} was born in {object}",), None, "unknown"),
]


def load(name, content, **keywords):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return mi.load_facts(name, **keywords)


def summary(facts):
    return [(f.subject, f.relation, f.object, f.aliases, f.templates, f.exposure, f.stratum) for f in facts]


def delimited(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"{delimiter} city", ", city")


def records():
    from io import StringIO

    return pd.read_csv(StringIO(CLEAN), dtype=str, keep_default_na=False).to_dict("records")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("f.csv", CLEAN),
        ("f.tsv", delimited("\t")),
        ("f.csv", delimited(";")),
        ("f.csv", CLEAN.encode("utf-8-sig")),
        ("f.csv", CLEAN.encode("utf-16")),
        ("f.csv", CLEAN.encode("cp1252")),
        ("f.csv", CLEAN.replace("\n", "\r\n")),
        ("f.csv", "My facts\n\n" + CLEAN.replace("Bond", "\n,,,,,\nBond")),
        ("f.csv", CLEAN.replace("subject,relation,object", "Entity, Predicate ,ANSWER")),
        ("f.csv", CLEAN.replace("1234", '"1,234"')),
        ("f.json", json.dumps(records())),
        ("f.json", json.dumps({"facts": records()}, indent=1).replace('"1879"', "1879")),
        ("f.jsonl", "\n\n".join(map(json.dumps, records()))),
    ],
)
def test_every_form_reads_the_same(name, content):
    assert summary(load(name, content)) == EXPECTED


def test_frames_lists_and_our_own_output_read_the_same():
    facts = mi.load_facts(pd.DataFrame(records()))
    assert summary(facts) == EXPECTED
    assert summary(mi.load_facts(list(facts))) == EXPECTED
    assert summary(mi.load_facts(facts.to_frame())) == EXPECTED
    assert summary(load("again.csv", facts.to_frame().to_csv(index=False))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.csv", "", "is empty"),
        ("f.csv", "subject,object\n", "holds no facts"),
        ("f.csv", "city,land\nLima,Peru\n", "no header with a subject and an object"),
        ("f.csv", "subject,object\nLima,Peru\n,Chile\n", "line 3: the subject is empty"),
        ("f.csv", "subject,object\nLima,Peru,x\n", "line 2: 3 cells under 2 columns"),
        ("f.csv", 'subject,object\n"Lima,Peru\nQuito,Ecuador\n', "line 2: unexpected end"),
        ("f.csv", "subject,object,Object\na,b,c\n", "more than one column is named object"),
        ("f.csv", "subject,object,template\nLima,Peru,It is in\n", "line 2: .* no slot for the subject"),
        ("f.csv", "subject,object,template\nLima,Peru,{subject} is in {objet}\n", "line 2: .* unknown slot, {objet}"),
        ("f.csv", "subject,object,count\nLima,Peru,many\n", "line 2: the count 'many'"),
        ("f.csv", "subject,object,count\nLima,Peru,-1\n", "line 2: the count '-1'"),
        ("f.csv", "subject,object,count\nLima,Peru,1.234\na,b,5\n", "line 2: .* could be 1234"),
        ("f.csv", b"PK\x03\x04\x00\x00\x08", "not a text file"),
        ("f.jsonl", '{"subject": "a", "object": "b"}\n{"subject": \n', "not valid JSON"),
        ("f.jsonl", '{"subject": "a", "object": "b"}\n{"subject": "c"}\n', "line 2: the object is empty"),
        ("f.jsonl", '{"subject": "a\\u0000", "object": "b"}', "line 1: .* not valid text"),
        ("f.json", "[1, 2]", "item 1: expected an object"),
        ("f.json", "[" * 100_000, "nested more than 64 deep"),
    ],
    ids=range(18),
)
def test_bad_files_name_the_cause_and_the_place(name, content, message):
    with pytest.raises(mi.LumosError, match=message):
        load(name, content)


def test_duplicates_and_conflicts_are_named():
    with pytest.warns(mi.LumosWarning, match=r"'Peru' \(f.csv, line 2\) and 'PERU'"):
        load("f.csv", "subject,object\na,Peru\nb,PERU\n")
    with pytest.warns(mi.LumosWarning, match="line 3 repeats f.csv, line 2"):
        assert len(load("f.csv", "subject,object\na,b\na,b\n")) == 1
    with pytest.warns(mi.LumosWarning, match="'b' .* line 2 and 'c' .* line 3"):
        assert len(load("f.csv", "subject,object\na,b\na,c\n")) == 2


def test_counts_join_and_missing_ones_are_unknown_not_zero():
    Path("n.csv").write_text("subject,object,docs\nc,x,90\na,x,1\nb,y,10\n")
    with pytest.warns(mi.LumosWarning, match="1 of 4 facts have no count"):
        facts = load("f.csv", "subject,object\na,x\nb,y\nc,x\nd,y\n", counts="n.csv", count_column="docs")
    assert [(f.exposure, f.stratum) for f in facts] == [(1, "rare"), (10, "mid"), (90, "common"), (None, "unknown")]
    with pytest.raises(mi.LumosError, match="Name one of subject, object, docs"):
        mi.load_facts("f.csv", counts="n.csv")
    with pytest.raises(mi.LumosError, match=r"No row of n\.csv matches"):
        load("g.csv", "subject,object\nq,x\n", counts="n.csv", count_column="docs")


def test_slots_in_a_subject_stay_text():
    statement = fill(parse_template("{0} borders {1}.", ""), "{object} {0} [Y]", "Niger")
    assert statement.text == "{object} {0} [Y] borders Niger."
    assert (statement.prompt, statement.end) == ("{object} {0} [Y] borders", statement.object[1])


def test_counterfact_gives_the_true_object():
    rewrite = {"prompt": "{} speaks", "relation_id": "P103", "subject": "Ada"}
    rewrite |= {"target_new": {"str": "Thai"}, "target_true": {"str": "English"}}
    (fact,) = load("cf.json", json.dumps([{"case_id": 0, "requested_rewrite": rewrite}]))
    assert (fact.subject, fact.object, fact.templates) == ("Ada", "English", ("{subject} speaks {object}",))


def test_lama_takes_templates_from_its_relations_file():
    Path("relations.jsonl").write_text(json.dumps({"relation": "P1", "template": "[X] is in [Y] ."}))
    (fact,) = load("TREx/P1.jsonl", json.dumps({"sub_label": "Lima", "obj_label": "Peru", "predicate_id": "P1"}))
    assert fact.templates == ("{subject} is in {object}.",)
    assert list(mi.load_facts(".")) == [fact]


@needs_data
@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
def test_published_sets():
    bear = mi.load_facts(DATA / "bear", counts=DATA / "bear_wikipedia_counts.csv").to_frame()
    counts = pd.read_csv(DATA / "bear_wikipedia_counts.csv")
    assert (len(bear), bear["relation"].nunique()) == (7731, 60)
    assert bear.merge(counts, on=["relation", "sub_id"]).eval("exposure == count").sum() == 7731

    known = json.loads((DATA / "known_1000.json").read_text())
    prompts = {
        fill(t, f.subject, f.object).prompt for f in mi.load_facts(DATA / "known_1000.json") for t in f.templates
    }
    assert prompts == {row["prompt"].strip() for row in known}

    assert not any("\\u" in fact.object + fact.subject for fact in mi.load_facts(DATA / "lre"))
    assert all(len(fact.templates) >= 4 for fact in mi.load_facts(DATA / "pararel"))
    popqa = mi.load_facts(DATA / "popqa_sample.tsv")
    assert popqa.source.unit == "page views"
    assert all(f.exposure is not None and f.templates[0].endswith("? A: {object}") for f in popqa)
    assert sum(bool(fact.aliases) for fact in popqa) > 250


def test_the_stated_decimal_mark_stays_with_the_set():
    rows = [{"question": f"What is sum {n}?", "answer": f"1{n}.500"} for n in range(4)]
    facts = mi.load_facts(rows, decimal="comma")
    assert facts[0].object == "10.500"
    kept = (facts.sample(2), facts.filter(object="11.500"), mi.load_facts(facts), from_plain(to_plain(facts)))
    assert [found.decimal for found in kept] == ["comma"] * 4
    assert mi.load_facts(rows).decimal is None

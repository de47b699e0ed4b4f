import io
import json
import warnings
import zipfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.experiments.sweep.file import read_sweep
from lumos_mi.facts.readers.declared import period
from lumos_mi.facts.readers.files import MOST_BYTES
from lumos_mi.facts.templates import fill, parse_template

FACTS = (
    'subject,object,aliases,template,count\nBogotá,NA,a|b,{subject} in {object},"1,234"\nBond,007,"[""x""]",[X] is,2\n'
)
QUIZ = "question,A,B,C,answer,date\nTwo?,1879,NA,café,B,2024-01-02\nOne?,007,None,x,A,2022-05-06\n"
fuzzed = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"s{number}")
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_reads_as_its_csv():
    Path("f.csv").write_text(QUIZ)
    rows = [["Our quiz"], [], ["Question", "A", "B", "C", "Answer", "Date"], []]
    rows += [
        ["Two?", 1879, "NA", "café", "B", datetime(2024, 1, 2)],
        ["One?", 7, "None", "x", "A", datetime(2022, 5, 6)],
    ]
    book = workbook([["notes"]], rows)
    book["s1"]["B6"].number_format = "000"
    book.save("f.xlsx")
    found = mi.load_facts("f.xlsx", cutoff="2023")
    assert found.facts == mi.load_facts("f.csv", cutoff="2023").facts
    assert (found[1].object, found[1].place) == ("007", "f.xlsx, sheet s1, row 6")


def test_a_workbooks_text_stays_text_and_an_unworked_formula_is_named():
    book = workbook([["subject", "object"], ["=SUM(A1)", 1.5]])
    book.save("f.xlsx")
    with pytest.raises(mi.LumosError, match=r"row 2: the formula =SUM\(A1\) has no saved result"):
        mi.load_facts("f.xlsx")
    book["s0"]["A2"].data_type, book["s0"]["B2"].number_format = "s", "0.00"
    book.save("f.xlsx")
    assert [(fact.subject, fact.object) for fact in mi.load_facts("f.xlsx")] == [("=SUM(A1)", "1.50")]
    workbook(*[[["subject", "object"], ["a", "b"]]] * 2).save("f.xlsx")
    with pytest.raises(mi.LumosError, match=r"must have one sheet.*has s0, s1"):
        mi.load_facts("f.xlsx")


def test_a_workbooks_counts_are_its_numbers_whatever_their_format():
    counts = [0.001, 1.234, 5, 0.25]
    book = workbook([["subject", "object", "count"], *([f"s{count}", datetime(1979, 1, 1), count] for count in counts)])
    for row, style in enumerate(["0", "General", "0.000", "0%"], 2):
        book["s0"][f"B{row}"].number_format, book["s0"][f"C{row}"].number_format = "yyyy", style
    book.save("f.xlsx")
    assert [(fact.object, fact.exposure) for fact in mi.load_facts("f.xlsx")] == [("1979", count) for count in counts]
    rows = [{"subject": f"s{count}", "object": "o", "count": count} for count in counts]
    Path("f.json").write_text(json.dumps(rows))
    for source in ("f.json", rows):
        assert [fact.exposure for fact in mi.load_facts(source)] == counts


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("1,234 40 1,234,567 1,234.5", [1234, 40, 1234567, 1234.5]),
        ("1,234 40 2,5", [1.234, 40, 2.5]),
        ("1'500,25 1,234 2'000", [1500.25, 1.234, 2000]),
        ("1,234 0,512", [1.234, 0.512]),
        ("1.234 40 2,5", [1234, 40, 2.5]),
        ("1,234 1.234,5", [1.234, 1234.5]),
        ("1.234 40 2.5", [1.234, 40, 2.5]),
        ("1.234 1.234.567", [1234, 1234567]),
        ("2,5 1,234,567", "line 3.*commas between thousands"),
    ],
)
def test_a_column_of_counts_is_read_in_one_way(typed, meant):
    Path("f.csv").write_text("subject;object;count\n" + "".join(f"s{own};o;{own}\n" for own in typed.split()))
    if isinstance(meant, str):
        with pytest.raises(mi.LumosError, match=meant):
            mi.load_facts("f.csv")
    else:
        assert [fact.exposure for fact in mi.load_facts("f.csv")] == meant


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("subject,object\nPlzeň,x\n".encode("cp1250"), "windows-1252, which gives 'Plzeò'"),
        ("subject,object\nTromsø,x\n".encode() + "Bogotá,y\n".encode("cp1252"), "'TromsÃ¸', 'Bogotá'"),
        ("subject,object\nMalm\u00f6,x\nMalmo\u0308,x\n".encode(), "line 3 repeats"),
        (b"subject,object\na,Turkey\nb,turkey\n", "kept apart"),
    ],
)
def test_a_doubtful_reading_is_pointed_out(content, message):
    Path("f.csv").write_bytes(content)
    with pytest.warns(mi.LumosWarning, match=message):
        mi.load_facts("f.csv")


@pytest.mark.filterwarnings("error")
def test_an_index_column_and_a_value_of_two_lines_are_not_doubtful():
    Path("f.csv").write_text(',subject,object,note\n0,a,b,"one,\ntwo"\n')
    assert mi.load_facts("f.csv")[0].extra == {"note": "one,\ntwo"}


@pytest.mark.filterwarnings("error")
def test_what_only_looks_doubtful_is_read():
    def read(content, **how):
        Path("f.csv").write_text(content)
        return mi.load_facts("f.csv", **how)

    assert read('question,answer\nSum?,"First, add 1,000.\nThen, stop."\n')[0].object.endswith("\nThen, stop.")
    assert read("subject,object,\na,b,checked\nc,d,new\n")[1].extra == {"column_3": "new"}
    assert read("subject,object,,\na,b,,a note\nc,d,,\n")[0].extra == {"column_4": "a note"}
    assert read("subject,target,answer\nA,X,X\n")[0].object == "X"
    dated = read("subject,object,count,date\na,b,1.500,2020\nc,d,2.250,2030\n", cutoff="2025")
    assert [fact.stratum for fact in dated] == ["seen", "unseen"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("relation", ["LÄN", "län.", "la\u0308n", "\uff4cän"])
def test_a_relation_in_two_spellings_is_one(relation):
    def read(relation, answer, space):
        rows = [("a", relation, answer), ("b", "län", "Västra"), ("c", "län", "Västra"), ("d", "län", "Skåne")]
        frame = pd.DataFrame(rows, columns=["subject", "relation", "object"])
        counts = pd.DataFrame({"subject": list("abcd"), "relation": relation, "count": range(4)})
        return mi.load_facts(frame, counts=counts, templates={relation: f"[X]{space}is in"}).facts

    assert read(relation, "Va\u0308stra\u200b", "\u00a0") == read("län", "Västra", " ")


def test_namesakes_with_different_counts_have_none():
    rows = [{"subj": "Orm", "obj": "Velia", "subj_id": number, "s_pop": number} for number in (4, 900)]
    with pytest.warns(mi.LumosWarning, match="Namesakes"):
        facts = mi.load_facts([*rows, {"subj": "Kesk", "obj": "Torvia", "subj_id": 5, "s_pop": 7}])
    assert [fact.exposure for fact in facts] == [None, 7]


def test_no_table_of_a_folder_is_left_out_without_a_word():
    Path("set/more").mkdir(parents=True)
    for name in ("a.csv", "a.csv.gz", "more/c.csv"):
        Path("set", name).write_text("subject,object\na,b\n")
    with pytest.warns(mi.LumosWarning, match=r"not set/more/c\.csv"):
        assert len(mi.load_facts("set")) == 1
    Path("set/b.csv.gz").touch()
    with pytest.raises(mi.LumosError, match=r"b\.csv\.gz cannot be read"), warnings.catch_warnings(action="ignore"):
        mi.load_facts("set")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"subject,object\na,\n,b\nc,d\n", "line 2: the object is empty; f.csv, line 3: the subject is empty"),
        (b"subject,object,template\na,b,{subject} is in {0}\n", r"line 2: .* unknown slot, \{0\}"),
        (b'subject\tobject\n"Heroes\tBowie\nParis\tFrance\nSingle 12"\tUK\n', "lines 2 to 4: double quotes join"),
        (b'subject,object\n"Heroes,Bowie\nSingle 12",UK\n', "lines 2 to 3: double quotes join"),
        (b"subject,object,count,\nA,X,1,234\n", "line 2: '234' stands under a column with no name"),
        (b"subject,object,\na,b,\nWashington, D.C.,USA\nc,d,\n", "line 3: 'USA' stands under"),
        (b"subject,target,answer\nA,X,Y\n", "--column object=answer or --column object=target"),
        (b"subject,object,freq,popularity\nA,X,1,2\n", "--count-column freq or --count-column popularity"),
        (b"subject,object,count\na,b,1\na,b,9\n", "line 3 has the count 9, but 1 at f.csv, line 2"),
        (b"subject,object,answers\na,Osk,Osk|Vell\nb,Ul,Ul|Tor\n", "--column aliases=answers"),
        (b"subject,object,template\na,b,City: {subject} | {subject} is in {object}\n", "JSON list"),
    ],
)
def test_what_cannot_be_read_is_named(content, message):
    Path("f.csv").write_bytes(content)
    with pytest.raises(mi.LumosError, match=message):
        mi.load_facts("f.csv")


def test_a_relation_is_a_template_only_where_there_is_no_column_of_them():
    row = {"subject": "a", "relation": "{0} is in", "object": "b"}
    assert mi.load_facts([row])[0].templates == ("{subject} is in {object}",)
    assert mi.load_facts([row | {"template": ""}])[0].templates == ()


@pytest.mark.parametrize(
    "content",
    [
        QUIZ.replace(",", ";").encode("utf-8-sig"),
        QUIZ.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        (
            "My quiz\n\n" + QUIZ.replace("question,A,B,C,answer", "QUESTION,Option A,Option B,Option C,Correct Answer")
        ).encode("cp1252"),
    ],
)
def test_questions_as_people_save_them(content):
    Path("clean.csv").write_text(QUIZ)
    Path("odd.csv").write_bytes(content)
    assert mi.load_facts("odd.csv").facts == mi.load_facts("clean.csv").facts


def test_limits_are_refused_by_name(monkeypatch):
    def nested(depth):
        return '{"subject": "a", "object": "b", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    Path("f.json").write_text(nested(64))
    assert len(mi.load_facts("f.json")) == 1
    with Path("huge.csv").open("wb") as handle:
        handle.truncate(MOST_BYTES + 1)
    Path("deep.json").write_text(nested(65))
    Path("long.json").write_text(json.dumps({"subject": "a" * 100_001, "object": "b"}))
    with zipfile.ZipFile("bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sheet.xml", " " * (3 << 20))
    messages = {
        "huge.csv": "larger than 1,024 MiB",
        "deep.json": "line 1.*than 64 deep",
        "long.json": "limit is 100,000",
    }
    for name, message in messages.items():
        with pytest.raises(mi.LumosError, match=message):
            mi.load_facts(name)
    monkeypatch.setattr("lumos_mi.facts.readers.files.MOST_BYTES", 1 << 20)
    with pytest.raises(mi.LumosError, match="unpacks to 3 MiB"):
        mi.load_facts("bomb.xlsx")


def test_a_json_key_with_two_values_is_refused_with_its_line():
    Path("k.json").write_text('{"Orm": {"Land": "Velia"},\n"Kesk": {"Land": "{\\"", "Orm": 1},\n"Orm": {"Land": "Z"}}')
    with pytest.raises(mi.LumosError, match=r"k\.json, line 3: one object has the key 'Orm' twice"):
        mi.load_facts("k.json", columns={"object": "Land"})
    rows = [f'{{"subject": "s{n}", "object": "{own}", "object": "a"}}' for n, own in enumerate("aba")]
    Path("k.jsonl").write_text("\n".join(rows))
    with pytest.raises(mi.LumosError, match=r"k\.jsonl, line 2: one object has the key 'object' twice"):
        mi.load_facts("k.jsonl")
    with pytest.warns(mi.LumosWarning):
        assert [fact.subject for fact in mi.load_facts("k.jsonl", skip_bad=True)] == ["s0", "s2"]


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        pieces = st.sampled_from([bytes([own]) for own in b'",;|\n\r\0[]{}=.\\1A'] + [b"", b"\xff\xfe", b"null"])
        data[at : at + draw(st.integers(0, 6))] = draw(pieces | st.binary(max_size=3))
    return bytes(data)


def _xlsx():
    workbook([["subject", "object"], ["a", 1]]).save(buffer := io.BytesIO())
    return buffer.getvalue()


SAMPLES = {
    "facts.csv": FACTS.encode(),
    "quiz.csv": QUIZ.encode(),
    "facts.jsonl": pd.read_csv(io.StringIO(FACTS), dtype=str).to_json(orient="records", lines=True).encode(),
    "lumos.jsonl": json.dumps(
        {"task_sample": '{"question": "Q", "options": ["A. x", "B. y"], "answer": "B"}'}
    ).encode(),
    "facts.xlsx": _xlsx(),
    "plan.toml": b'models = ["a", {name = "b", revisions = ["r"]}]\nseeds = [1]\n[flags]\nx = 1\n[grid]\ny = [1, 2]\n',
}


@pytest.mark.parametrize("name", SAMPLES)
@fuzzed
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_with_our_own_error(name, data):
    Path(name).write_bytes(data.draw(damaged(SAMPLES[name])))
    with warnings.catch_warnings(action="ignore", category=mi.LumosWarning), suppress(mi.LumosError):
        if name.endswith("toml"):
            assert all("model" in flags for flags in read_sweep(Path(name)).cells.values())
        else:
            assert all(fact.subject and fact.object in fact.answers for fact in mi.load_facts(name))


KEYS = (
    "subject object question options choices answer a b task_sample question_sentence count aliases template text label"
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 3)
    | st.sampled_from(["", "A", "x", "x|y", "{subject}", "[1, {}]", "(1)"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=5,
)
BASES = [{"subject": "s", "object": "o"}, {"question": "q", "choices": ["x", "y"], "answer": "A"}]


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.sampled_from(BASES), st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=2)),
        min_size=1,
        max_size=2,
    )
)
def test_records_of_any_shape_are_read_or_refused_with_our_own_error(rows):
    with warnings.catch_warnings(action="ignore", category=mi.LumosWarning), suppress(mi.LumosError):
        assert all(fact.object in fact.answers for fact in mi.load_facts([base | more for base, more in rows]))


@fuzzed
@given(
    st.lists(st.sampled_from(["{subject}", "{object}", "[X]", "{}", "{0}", "{", "}", " ", ".", "a"])),
    st.text(min_size=1),
)
def test_any_template_keeps_its_subject_as_typed(pieces, subject):
    with suppress(mi.LumosError):
        statement = fill(parse_template("".join(pieces), "here"), subject, "{subject}")
        assert statement.text[slice(*statement.subject)] == subject
        assert statement.text[slice(*statement.object)] == "{subject}"


@fuzzed
@given(st.text("0129-/T ", max_size=11) | st.dates().map(str))
def test_any_date_is_a_period_or_is_refused(text):
    with suppress(mi.LumosError):
        first, last = period(text, "here")
        assert first <= last
        assert first.year == last.year
        assert f"{first.year % 100}".lstrip("0") in text

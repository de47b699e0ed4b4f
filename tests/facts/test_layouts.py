"""Ordinary layouts of other people's files, with invented contents."""

import json
import shlex
from pathlib import Path

import datasets
import pandas as pd
import pytest

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.prompts.prompt import Asked
from tests.support import DATA, needs_data, tiny_model, toy_rows

CASES = DATA.parent / "cases"
pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")


def read(content, name="f.csv", **how):
    Path(name).write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)), "utf-8")
    return mi.load_facts(name, **how)


def brief(facts):
    return [(fact.subject, fact.object, set(fact.answers)) for fact in facts]


def test_false_statements_are_wrong_options_and_a_class_label_is_left_alone():
    rows = "subject,object,label,true_target\nOslo,Norway,1,Norway\nOslo,Chile,0,Norway\nLima,Kenya,0,Peru\n"
    answers = {"Norway", "Chile", "Kenya", "Peru"}
    assert brief(read(rows)) == [("Oslo", "Norway", answers), ("Lima", "Peru", answers)]
    assert len(read(rows, columns={"truth": ""})) == 3
    assert len(read("subject,object,label\nOslo,Norway,1\nLima,Peru,0\n")) == 2
    named = read(
        "city,land,ok\nOslo,Norway,TRUE\nLima,Chile,FALSE\n",
        columns={"subject": "city", "object": "land", "truth": "ok"},
    )
    assert brief(named) == [("Oslo", "Norway", {"Norway", "Chile"})]


@pytest.mark.parametrize(
    ("answer", "listed", "options"),
    [
        ("Peru", "Japan, Peru, Kenya", {"Japan", "Peru", "Kenya"}),
        ("Peru", "Japan;Peru", {"Japan", "Peru"}),
        ("Lima", "Washington, D.C., Lima", {"Washington, D.C.", "Lima"}),
        ("Washington", "Washington, D.C.", {"Washington, D.C.", "Washington"}),
        ("Paris, Texas", "Oslo, Paris, Texas, Rome", {"Oslo", "Paris, Texas", "Rome"}),
        ("Oslo", "Paris, Texas", {"Paris, Texas", "Oslo"}),
        ("1,000", "500, 1,000, 2,000", {"500", "1,000", "2,000"}),
    ],
)
def test_a_list_with_commas_is_split_where_a_part_is_the_answer(answer, listed, options):
    assert set(read(f"subject\tobject\tcandidates\ns\t{answer}\t{listed}\n", "f.tsv")[0].answers) == options


def test_answers_that_may_be_aliases_name_the_flag_that_settles_it():
    rows = [{"subject": "Rome", "object": "Tiber", "answers": ["Tiber", "the Tiber", "Tevere"]}]
    rows.append({"subject": "Paris", "object": "Seine", "answers": ["Seine"]})
    with pytest.raises(mi.LumosError, match=r"line 1.*--column aliases=answers"):
        read(rows, "f.jsonl")
    fact = read(rows, "f.jsonl", columns={"aliases": "answers"})[0]
    assert (fact.aliases, fact.answers) == (("the Tiber", "Tevere"), ("Seine", "Tiber"))
    assert "Tevere" in read(rows, "f.jsonl", columns={"options": "answers"})[0].answers


CHOICES = [{"text": "ice", "label": "A"}, {"text": "steam", "label": "B"}]
QUESTION = [("Frozen water?", "ice", {"ice", "steam"})]


@pytest.mark.parametrize(
    "row",
    [
        {"question": {"stem": "Frozen water?", "choices": CHOICES}, "answerKey": "A"},
        {"question": "Frozen water?", "mc1_targets": {"choices": ["steam", "ice"], "labels": [0, 1]}},
        {"question": "Frozen water?", "mc1_targets": {"ice": 1, "steam": 0}, "mc2_targets": {"ice": 1, "fog": 0}},
        {
            "Question": "Frozen water?",
            "Best Answer": "ice",
            "Correct Answers": "ice; frost",
            "Incorrect Answers": "steam;",
        },
        {"input": "Frozen water?", "target_scores": {"steam": 0, "ice": 1, "frost": 1}},
        {"inputs": "Frozen water?", "targets": ["ice"], "multiple_choice_targets": ["steam", "ice"]}
        | {"multiple_choice_scores": [0, 1]},
    ],
)
def test_published_layouts_of_questions_in_each_format(row):
    assert brief(read([row], "f.jsonl")) == brief(mi.load_facts([row])) == QUESTION
    assert brief(read(json.dumps({"name": "task", "examples": [row]}), "task.json")) == QUESTION
    datasets.Dataset.from_list([row]).to_csv("f.csv")
    pd.DataFrame([row]).to_csv("g.csv")
    assert brief(mi.load_facts("f.csv")) == brief(mi.load_facts("g.csv")) == QUESTION


@pytest.mark.parametrize("mark", ",;\t")
def test_a_table_without_a_header(mark):
    rows = "Frozen water?|steam|ice|B\n\nTwo and two?|4|5|A|\n".replace("|", mark)
    assert brief(read(rows)) == [*QUESTION, ("Two and two?", "4", {"4", "5"})]
    numbered = read("Oslo|x|Norway\nLima|y|Peru\n".replace("|", mark), columns={"subject": 1, "object": 3})
    assert [(fact.subject, fact.object) for fact in numbered] == [("Oslo", "Norway"), ("Lima", "Peru")]
    with pytest.raises(mi.LumosError, match=r"no header.*--column"):
        mi.load_facts("f.csv")


def test_columns_name_any_field():
    row = {"item": {"ask": "Frozen water?", "alternatives": CHOICES, "keys": [1, 9]}, "question": "x", "answer": "y"}
    columns = {"question": "item.ask", "options": "item.alternatives.text", "answer_number": "item.keys.0"}
    facts = read([row], "f.jsonl", columns=columns)
    assert brief(facts) == QUESTION and facts[0].extra["question_given"] == "x"
    spread = "Our quiz\nQ;Left;Right;Key\nFrozen water?;steam;ice;1\n"
    with pytest.raises(mi.LumosError, match="the columns Q, Lft"):
        read(spread, columns={"question": "Q", "options": "Lft"})
    assert (
        brief(read(spread, columns={"question": "q", "options": ["Left", "Right"], "answer_index": "Key"})) == QUESTION
    )
    with pytest.raises(mi.LumosError, match=r"no column or field 'item.asks'"):
        mi.load_facts("f.jsonl", columns={"question": "item.asks"})
    with pytest.raises(mi.LumosError, match="Did you mean 'subject'"):
        mi.load_facts("f.jsonl", columns={"subjct": "item"})
    Path("n.csv").write_text("name,count\nOslo,3\nLima,9\n")
    facts = read("name,object\nOslo,Norway\nLima,Peru\n", columns={"subject": "name"}, counts="n.csv")
    assert [fact.exposure for fact in facts] == [3, 9]


@pytest.mark.parametrize(
    ("bad", "lines", "problem"),
    [
        ("Frozen water?,steam,ice,A,1", [2, 4], "different answers"),
        ("Empty?,a,b,,1", [4], "answer is empty"),
        ("Beyond?,a,b,F,1", [4], "names none"),
        ("One?,a,a,A,1", [4], "2 different options"),
        ("Count?,a,b,A,many", [4], "the count 'many'"),
        ("Long?,a,b,A,1,2", [4], "6 cells"),
    ],
)
def test_a_bad_row_is_named_or_listed_and_left_out(bad, lines, problem):
    rows = f"question,A,B,answer,count\nFrozen water?,steam,ice,B,1\nRed?,rose,sky,A,2\n{bad}\nBlue?,rose,sky,B,3\n"
    with pytest.raises(mi.LumosError, match=f"{problem}.*--skip-bad"):
        read(rows)
    with pytest.warns(mi.LumosWarning, match="Left out"):
        facts = read(rows, skip_bad=True)
    assert [place for place, _ in facts.skipped] == [f"f.csv, line {line}" for line in lines]
    assert [fact.object for fact in facts] == ["ice", "rose", "sky"][len(lines) - 1 :]


def test_skipped_rows_are_listed_in_the_run_folder():
    lines = [*map(json.dumps, toy_rows(12)), '{"subject": "cut', '{"subject": "s", "relation": "r", "object": ""}', "7"]
    facts = read("\n".join(lines), "f.jsonl", skip_bad=True)
    Path("c.txt").write_text("nothing")
    app(shlex.split("exposure --facts f.jsonl --corpus c.txt --skip-bad --workers 1 --out out"), standalone_mode=False)
    assert len(facts) == 12
    assert sorted(pd.read_csv("out/skipped.csv")["place"]) == [f"f.jsonl, line {line}" for line in (13, 14, 15)]
    assert "Left out 3 rows" in mi.load_run("out").notes[-1]


def test_a_subject_in_a_script_without_spaces():
    fact = read([{"subject": "大阪", "prompt": "大阪がある国は", "object": "日本"}], "f.jsonl")[0]
    assert fact.templates == ("{subject}がある国は{object}",)
    with pytest.raises(mi.LumosError, match="neither its subject"):
        read([{"subject": "Niger", "prompt": "Nigeria is in", "object": "Africa"}], "f.jsonl")


@pytest.mark.parametrize(
    ("cell", "templates"),
    [
        ("City: {subject} | Country: {object}", 1),
        ("| {subject} | {object} |", 1),
        ("<|user|> Where is {subject}?", 1),
        ("{subject} is in {object}|{subject} lies in {object}|", 2),
        ("{subject} is in|[X] lies in", 2),
        ("A: {subject} | B: {object}|{subject} is in {object}", "JSON list"),
    ],
)
def test_a_bar_parts_templates_only_where_each_has_a_subject(cell, templates):
    rows = [{"subject": "s", "object": "o", "template": cell}]
    if isinstance(templates, str):
        with pytest.raises(mi.LumosError, match=templates):
            mi.load_facts(rows)
    else:
        assert len(found := mi.load_facts(rows)[0].templates) == templates
        assert templates > 1 or found[0].startswith(cell)


@pytest.mark.parametrize(
    ("dates", "how", "unseen"),
    [
        ("4 May 2021;March 14, 2025;23.11.2024;2024.03;Apr 2024", {}, [0, 1, 1, 0, 1]),
        ("04/03/2024;3/14/2024", {}, [1, 0]),
        ("04/03/2024;14/03/24", {}, [0, 0]),
        ("04/03/2024;2020-01-01T10:00:00Z", {"date_order": "mdy"}, [1, 0]),
        ("03.03.2024;20240401", {}, [0, 1]),
        ("04/03/2024;2020-01-01", {}, "could be 04 March 2024 or 03 April 2024.*--date-order dmy or mdy"),
        ("24-03-15;23-11-02", {}, "--date-order dmy or ymd"),
        ("14/03/2024;03/14/2024", {}, "day first and others the month"),
        ("2024;Mar-24", {}, "row 1: 'Mar-24' is not a date with a year"),
    ],
)
def test_dates_as_people_type_them(dates, how, unseen):
    rows = [{"subject": f"s{n}", "object": "o", "date": text} for n, text in enumerate(dates.split(";"))]
    if isinstance(unseen, str):
        with pytest.raises(mi.LumosError, match=unseen):
            mi.load_facts(rows, cutoff="2024-03", **how)
    else:
        strata = [fact.stratum for fact in mi.load_facts(rows, cutoff="March 2024", **how)]
        assert strata == [("seen", "unseen")[own] for own in unseen]


def test_counts_follow_the_files_decimal_mark():
    def counts(rows, **how):
        return [fact.exposure for fact in read(f"subject;object;count;share\n{rows}", **how)]

    assert (
        counts("a;x;1.500;0,25\nb;y;2.250;0,75\n")
        == counts("a;x;1.500;\nb;y;2.250;\n", decimal="comma")
        == [1500, 2250]
    )
    assert counts("a;x;1.500;0.25\nb;y;2;0.75\n") == counts("a;x;1,500;0,25\nb;y;2;0,75\n") == [1.5, 2]
    with pytest.raises(mi.LumosError, match=r"line 2.*--decimal comma"):
        counts("a;x;1.500;\nb;y;2;\n", skip_bad=True)
    with pytest.raises(mi.LumosError, match=r"thousands or fractions.*--decimal"):
        counts("a;x;1.500;\nb;y;2.250;\n")
    assert counts("a;x;1.500;\nb;y;2.250;\n", decimal="point") == [1.5, 2.25]


@pytest.mark.parametrize("units", ["", ",,documents\n", "(name),(name),[docs]\n", "Unit,,n\n", "text,text,integer\n"])
@pytest.mark.parametrize("total", ["", "Total,,12\n", ",Sum,12\n", ",,12\n", "\nGrand total:,,12\n"])
def test_rows_of_units_and_totals_are_no_facts(units, total):
    facts = read(f"subject,object,count\n{units}Shell,UK,5\nTotal,France,7\n{total}")
    assert [(fact.subject, fact.exposure) for fact in facts] == [("Shell", 5), ("Total", 7)]


def test_the_limit_on_a_value_is_the_stated_one_in_every_format():
    assert len(read(f"subject,object\n{'a' * 100_000},b\n")[0].subject) == 100_000
    for length in (100_001, 140_000):
        with pytest.raises(mi.LumosError, match=r"line 2.*the limit is 100,000"):
            read(f"subject,object\n{'a' * length},b\n")
        with pytest.raises(mi.LumosError, match="the limit is 100,000"):
            mi.load_facts([mi.Fact("a" * length, "r", "o")])


def test_printed_facts_grow_linearly_and_read_back(capsys):
    sizes = []
    for count in (200, 800):
        facts = read("subject,object,count\n" + "".join(f"s{n:03},o{n:03},{n}\n" for n in range(count)))
        app(["facts", "f.csv"], standalone_mode=False)
        sizes.append(len(printed := capsys.readouterr().out))
        assert read(printed, "again.jsonl").facts == facts.facts
    assert sizes[1] < 4.2 * sizes[0]


def saved_again(rows):
    """The rows in each format that datasets and pandas write, and as they hold them."""
    dataset, frame = datasets.Dataset.from_list(rows), pd.DataFrame(rows)
    writers = {"d.csv": dataset.to_csv, "d.jsonl": dataset.to_json, "d.parquet": dataset.to_parquet}
    writers |= {"d": dataset.save_to_disk, "splits": datasets.DatasetDict(train=dataset).save_to_disk}
    writers |= {"p.csv": frame.to_csv, "p.xlsx": frame.to_excel, "p.parquet": frame.to_parquet, "p.orc": frame.to_orc}
    writers |= {"p.feather": frame.to_feather, "p.tsv": lambda path: frame.to_csv(path, sep="\t", index=False)}
    writers |= {"flat.csv": pd.json_normalize(rows).to_csv, "arrays.csv": dataset.to_pandas().to_csv}
    writers["lists.json"] = lambda path: Path(path).write_text(json.dumps(dataset.to_dict()))
    for orient in ("columns", "records", "index", "split", "table"):
        writers[f"{orient}.json"] = lambda path, orient=orient: frame.to_json(path, orient=orient)
    for name, write in writers.items():
        write(name)
    return [*writers, dataset, dataset.with_format("numpy"), frame, dataset.to_pandas(), dataset.to_dict()]


def assert_reads_the_same(rows):
    expected = read(rows, "original.jsonl").facts
    assert len(expected) > 1
    for source in saved_again(rows):
        assert mi.load_facts(source).facts == expected, str(source)[:20]


def test_exports_read_the_same():
    texts = [["it's", 'a "b"', "NA"], ["1", "2", "x, y"], ["one\nline", "[b]", "é" * 90]]
    choices = [{"text": own, "label": ["1", "2", "3"]} for own in texts]
    assert_reads_the_same([{"question": f"Q{n}?", "choices": own, "answerKey": "2"} for n, own in enumerate(choices)])


def test_exported_facts_and_class_labels():
    rows = [row | {"aliases": [row["object"].upper()], "template": row["template"].split("|")} for row in toy_rows(12)]
    assert_reads_the_same(rows)
    coded = datasets.Dataset.from_list(rows).class_encode_column("object")
    coded.to_parquet("coded.parquet")
    assert mi.load_facts(coded).facts == mi.load_facts("coded.parquet").facts == mi.load_facts(rows).facts
    with pytest.raises(mi.LumosError, match=r"splits train.*dataset\['train'\]"):
        mi.load_facts(datasets.DatasetDict(train=coded))


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize("name", ["arc_easy", "realtimeqa"])
def test_published_files_read_the_same_when_saved_again(name):
    lines = (line for file in sorted((DATA / name).iterdir()) for line in file.read_text("utf-8").split("\n"))
    assert_reads_the_same([json.loads(line) for line in lines if line.strip()][::5])


@needs_data
def test_the_shared_cases():
    def case(name, **how):
        return mi.load_facts(CASES / name, **how)

    assert [fact.object for fact in case("labelled_statements.csv")] == ["Norway", "Chile"]
    assert [len(fact.answers) for fact in case("comma_lists.tsv")] == [3, 3]
    assert [len(fact.answers) for fact in case("nested_questions.jsonl")] == [3, 3]
    assert [len(fact.aliases) for fact in case("open_questions.jsonl")] == [1, 1]
    assert [len(fact.aliases) for fact in case("aliases_as_answers.jsonl", columns={"aliases": "answers"})] == [2, 1]
    assert [len(case(name)) for name in ("no_header.csv", "unspaced_subject.jsonl")] == [3, 2]
    assert [fact.stratum for fact in case("dates.csv", cutoff="2024")] == ["seen", "unseen", "seen"]
    assert (len(kept := case("one_conflict.csv", skip_bad=True)), len(kept.skipped)) == (3, 2)
    for name, flag in (("one_conflict.csv", "--skip-bad"), ("aliases_as_answers.jsonl", "--column")):
        with pytest.raises(mi.LumosError, match=flag):
            case(name)
    model, fact = tiny_model(), case("control_tokens.csv")[0]
    (row,) = model.prompt().prompts([Asked(fact.templates[0], fact.subject)])
    assert row.ids.count(model.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize(
    "rows",
    ["Alien,1979,5\nHeat,1995,9\nTotal Recall,1990,", "Shell,1907,5\nEni,1953,9\nTotal,1924,", "1,1,1\n2,2,2\n3,3,3"],
)
def test_facts_that_look_a_little_like_totals_stay(rows):
    assert len(read(f"subject,object,count\n{rows}\n")) == 3


def test_a_list_without_its_answer_is_parted_as_the_rest_of_its_column_is():
    facts = read("subject\tobject\toptions\na\tx\tx, y\nb\ty\tx, y\nc\tz\tx, y\n", "f.tsv")
    assert facts[2].answers == ("x", "y", "z")


@pytest.mark.parametrize("kind", ["frame", "records", "json", "csv", "parquet"])
def test_a_gap_in_a_pandas_column_is_no_answer_and_changes_no_other(kind):
    frame = pd.DataFrame({"subject": list("abc"), "object": [1969, None, 1815], "aliases": ["x", None, None]})
    Path("f.json").write_text(json.dumps(frame.to_dict("records")))
    frame.to_csv("f.csv"), frame.to_parquet("f.parquet")
    facts = mi.load_facts({"frame": frame, "records": frame.to_dict("records")}.get(kind, f"f.{kind}"), skip_bad=True)
    assert [(fact.object, fact.aliases) for fact in facts] == [("1969", ("x",)), ("1815", ())]


@pytest.mark.parametrize("kind", ["frame", "parquet"])
@pytest.mark.parametrize(
    "dtype, values", [("float32", ["3.14", "2.5"]), ("datetime64[s]", ["1969-07-20", "1815-06-18"])]
)
def test_typed_answers_read_as_they_were_written(kind, dtype, values):
    frame = pd.DataFrame({"subject": list("ab"), "object": pd.Series(values).astype(dtype)})
    frame.to_parquet("f.parquet")
    assert [fact.object for fact in mi.load_facts(frame if kind == "frame" else "f.parquet")] == values


@pytest.mark.parametrize("last", ["TOTAL,All,12", "Sum,n/a,12", "Total (2 cities),-,12", "Average,-,6"])
def test_a_totals_row_may_have_a_filler_for_its_object(last):
    assert len(read(f"subject,object,count\nOslo,Norway,5\nLima,Peru,7\n{last}\n")) == 2


def test_a_unit_is_no_answer_and_a_spare_bar_is_no_wording():
    facts = read("subject,object,template\nElement,°C,\nIron,1538,{subject} melts at {object}|\nTin,232,\n")
    assert [fact.object for fact in facts] == ["1538", "232"]
    assert facts[0].templates == ("{subject} melts at {object}",)


def test_rows_are_found_in_a_response_and_under_an_index():
    rows = [{"subject": "Oslo", "object": "Norway"}, {"subject": "Lima", "object": "Peru"}]
    indexed = pd.DataFrame(rows).set_index("subject").to_json(orient="index")
    for text in (json.dumps({"response": {"items": rows}}), indexed):
        assert brief(read(text, "f.json")) == brief(mi.load_facts(rows))


def test_big_bench_keeps_its_prefix_and_loses_its_frame():
    task = {"task_prefix": "Is it so?\n", "examples": [{"input": "Fish fly.", "target_scores": {"Yes": 0, "No": 1}}]}
    assert read([task], "f.json")[0].subject == "Is it so?\nFish fly."
    row = {"inputs": "Q: 0+1?\n  choice: 1\n  choice: 9\nA:", "targets": ["1"], "multiple_choice_targets": ["9", "1"]}
    assert read([row | {"multiple_choice_scores": [0, 1]}], "f.jsonl")[0].subject == "0+1?"

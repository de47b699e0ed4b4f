import json
import sys
from pathlib import Path

import pandas as pd
import pytest

import lumos_mi as mi
from lumos_mi.cli.main import main
from tests.support import tiny_model, toy_rows


@pytest.fixture
def run(monkeypatch, capsys):
    model = tiny_model()
    model.hf.save_pretrained("tiny")
    model.tokenizer.save_pretrained("tiny")
    pd.DataFrame(toy_rows()).to_csv("toy.csv", index=False)

    def call(line, status=0):
        monkeypatch.setattr(sys, "argv", ["lumos-mi", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        assert stopped.value.code == status
        return capsys.readouterr().out

    return call


def test_facts_prints_json_lines_that_read_back(run):
    Path("again.jsonl").write_text(printed := run("facts toy.csv"))
    assert json.loads(printed.splitlines()[0])["subject"] == toy_rows()[0]["subject"]
    assert run("facts again.jsonl") == printed
    assert len(run("facts cities --limit 5").splitlines()) == 5


def test_capture_then_probe(run):
    path = run("capture --model tiny --facts toy.csv --site mlp_out --layer 0 --layer -1").strip()
    assert mi.open_store(path).layers == [0, 2]
    assert "facts of held-out subjects, the probe gets" in run(f"probe {path} --out probed --save-probes")
    assert set(mi.load_run("probed").to_frame()["layer"]) == {0, 2}
    assert mi.load_probe("probed/probes/answer-prompt_last-colour.npz").meta["site"] == "mlp_out"


def test_study(run):
    printed = run("study --model tiny --facts toy.csv --limit 60 --pairs 2 --max-new-tokens 2")
    assert printed.splitlines()[0] == mi.load_run("runs/tiny-toy").findings[0]


def test_an_error_is_one_message(run):
    run(
        "study --facts citys",
        "Error: There is no file or folder citys, and the built-in sets are cities and us_cities. "
        "Did you mean 'cities'?",
    )


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@pytest.mark.parametrize(
    ("flags", "axis", "finding"),
    [
        ("--clean Paris --corrupt The --answer Italy --foil Peru", "position", "a patch moves the score most in layer"),
        (
            "--clean Paris,is --subject Paris --noise 3 --draws 2 --answer Italy --site z --position -1",
            "head",
            "a patch moves the score most in layer",
        ),
        (
            "--clean Paris --corrupt The --answer Italy --foil Peru --method attribution",
            "position",
            "These are first-order estimates",
        ),
        (
            "--facts toy.csv --pairs 3 --stratum rare --method attribution --site mlp_out --window 2",
            "role",
            "the patches locate nothing",
        ),
        ("--facts toy.csv --pairs 3 --method knockout", "role", "the figure is only a sketch"),
    ],
)
def test_patch(run, flags, axis, finding):
    printed = run(f"patch --model tiny --out patched {flags}")
    saved = mi.load_run("patched")
    assert finding in printed and saved.to_frame("agreement").empty != ("attribution" in flags)
    assert saved.to_frame()[axis].nunique() * 3 == len(saved.to_frame())
    assert saved.plot().axes


@pytest.mark.renders
def test_explain(run):
    printed = run("explain --model tiny --facts toy.csv --controls 1 --route-facts 4 --max-new-tokens 4")
    assert "No repair is shown to help" in printed
    assert mi.load_run("runs/tiny-toy-explain").repair()


def test_exposure_feeds_the_other_commands(run):
    rows = toy_rows()
    Path("a.txt").write_text("".join(f"{row['subject']} is {row['object']}\n" * row["count"] for row in rows))
    Path("b.txt").write_text("Nothing here.")
    assert "Of 72 facts, 71 have a count" in run(
        "exposure --facts toy.csv --corpus a.txt b.txt --bins mass --workers 1"
    )
    Path("wordings.csv").write_text("relation,template\ncolour,{subject} seems {object}\n")
    printed = run("facts toy.csv --counts runs/toy-exposure --templates wordings.csv").splitlines()
    assert [json.loads(line)["stratum"] for line in printed[::35]] == ["zero", "tail", "head"]
    assert json.loads(printed[0])["templates"] == ["{subject} seems {object}"]
    run("exposure --facts toy.csv --corpus a.txt --limit 9 --out few")
    with pytest.warns(mi.LumosWarning, match="63 of 72 facts have no count"):
        drawn = run("facts toy.csv --counts few --limit 9").splitlines()
    assert [json.loads(line)["subject"] for line in drawn] == mi.load_run("few").to_frame()["subject"].tolist()
    Path("b.txt").write_bytes(b"\x1f\x8b")
    with pytest.warns(mi.LumosWarning):
        run(
            "exposure --facts toy.csv --corpus a.txt b.txt --bins mass --workers 1",
            "Error: The counts were written, but are incomplete. Mend what the notes name, and run this again.",
        )
    run("exposure --corpus a.txt --cache x", "Error: --cache does not go with --corpus.")


def test_plant(run):
    assert "facts that were never taught score as they do with shuffled answers" in run(
        "plant --model neox --layers 2 --width 32 --facts-per-dose 20 --doses 0,2 --pairs 0 --batch-size 500"
    )
    assert mi.load_run("runs/neox-planted").plot().axes


def test_diary_with_attributes_of_ones_own(run):
    Path("mine.json").write_text('{"Year": [1879, "007"], "Café": ["Crème brûlée"]}', encoding="utf-8-sig")
    assert "40 diaries were generated" in run("diary --stage generate --diarists 40 --attributes mine.json")
    people = map(json.loads, Path("runs/neox-diary/diarists.jsonl").read_text().splitlines())
    sentences = {sentence for own in people for entry in own["entries"] for sentence in entry}
    assert sentences == {"Year: 1879", "Year: 007", "Café: Crème brûlée"}

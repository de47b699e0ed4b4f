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
    assert "held-out rows" in run(f"probe {path} --out probed --save-probes")
    assert set(mi.load_run("probed").to_frame()["layer"]) == {0, 2}
    assert mi.load_probe("probed/probes/answer-prompt_last-colour.npz").meta["site"] == "mlp_out"


def test_study(run):
    printed = run("study --model tiny --facts toy.csv --limit 60 --pairs 2")
    assert printed.splitlines()[0] == mi.load_run("runs/tiny-toy").findings[0]


def test_an_error_is_one_message(run):
    run(
        "study --facts citys",
        "Error: There is no file or folder citys, and the built-in set is 'cities'. Did you mean 'cities'?",
    )


@pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
@pytest.mark.parametrize(
    ("flags", "axis"),
    [
        ("--clean Paris --corrupt The --answer Italy --foil Peru", "position"),
        ("--clean Paris,is --subject Paris --noise 3 --draws 2 --answer Italy --site z --position -1", "head"),
        ("--facts toy.csv --pairs 3 --stratum rare --method attribution --site mlp_out --window 2", "role"),
        ("--facts toy.csv --pairs 3 --method knockout", "role"),
    ],
)
def test_patch(run, flags, axis):
    printed = run(f"patch --model tiny --out patched {flags}")
    saved = mi.load_run("patched")
    assert "the largest effect is in layer" in printed and ("Pearson" in printed) == ("attribution" in flags)
    assert saved.to_frame()[axis].nunique() * 3 == len(saved.to_frame())
    assert saved.plot().axes


def test_explain(run):
    assert "The repair that did best" in run("explain --model tiny --facts toy.csv --controls 1")
    assert mi.load_run("runs/tiny-toy-explain").repair()

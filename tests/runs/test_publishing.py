"""From a run to a paper: tables that compile, methods, the call that repeats it, arrays, and an index of runs."""

import shlex
import shutil
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from typer.testing import CliRunner

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.runs.registry import COMMANDS, report_of
from tests.runs.test_reports import HOSTILE, claim_of
from tests.support import tiny_hf, tiny_model, tiny_tokenizer, toy_facts, toy_rows
from tests.views.browser import chromium, downloaded, needs_browser, opened

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
LABELS = ["R&D 50%_a", "Zürich, São Paulo", "Łódź", "[1] first", "*star", "a<b>c|d", r"\input{x} $y^2$ ~#", "a--b,,c"]
DOCUMENT = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs,longtable}\begin{document}"


def typeset(table):
    """The text of the PDF that a table compiles to."""
    Path("table.tex").write_text(f"{DOCUMENT}\n{table}\n\\end{{document}}", encoding="utf-8")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "table.tex"], capture_output=True, input=b""
    )
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-1500:]
    text = subprocess.run(["pdftotext", "-layout", "table.pdf", "-"], capture_output=True, check=True).stdout.decode()
    return " ".join(unicodedata.normalize("NFC", text).split())


@needs_browser
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="LaTeX is not installed")
def test_tables_and_filtered_lists_compile_and_print_their_labels_as_typed():
    names = [*LABELS, "Hu\u1ebf", "Cafe\u0301\nBar \u2265 \u03b1", *(f"row {n}" for n in range(60))]
    table = pd.DataFrame({"the_name & %": names, "kind": ["odd"] * 10 + ["plain"] * 60, "value": -0.25, "n": 1})
    run = mi.report(claim_of(), tables={"mine": table})
    texts = [typeset(run.to_latex("mine", kind="odd"))]
    with chromium() as browser, opened(browser, run.explore("mine"), "mine") as page:
        whole = typeset(downloaded(page, page.get_by_role("button", name="LaTeX")).decode())
        page.locator("[name=kind]").select_option("odd")
        texts.append(typeset(downloaded(page, page.get_by_role("button", name="LaTeX")).decode()))
    assert "row 59" in whole and "the_name & % value n" in texts[0]
    for text in texts:
        assert [label for label in (*LABELS, "Café Bar", "\u22120.25") if label not in text] == [] and "row" not in text


def test_a_table_has_the_rows_that_were_asked_for_and_warns_if_they_look_alike():
    table = pd.DataFrame({"stratum": [*"aabb"], "options": ["few", "many"] * 2, "value": [1, 2, 3, 4]})
    run = mi.report(claim_of(), tables={"mine": table})
    assert run.to_latex("mine", options="few", stratum=["b", "a"]).splitlines()[4:6] == [r"b & 3 \\", r"a & 1 \\"]
    with pytest.warns(mi.LumosWarning, match="also differ in options"):
        run.to_latex("mine", stratum="a", columns="value")


@pytest.fixture
def saved_inputs():
    tiny_hf("olmo2").save_pretrained("tiny one")
    tiny_tokenizer().save_pretrained("tiny one")
    pd.DataFrame(toy_rows()).to_csv("toy.csv", index=False)


def test_the_saved_script_and_the_saved_command_each_repeat_the_run(saved_inputs):
    facts = mi.load_facts("toy.csv", bins=2).filter(object=["red", "blue", "green"]).sample(30, seed=4)
    first = mi.study(
        mi.load_model("tiny one", bos=False),
        facts,
        Path("out"),
        pairs=2,
        system="It's so.",
        seed=3,
        whole_statements=True,
    )
    flags = ["study", "--model", "tiny one", "--facts", "toy.csv", "--limit", "36", "--pairs=0", "--out", "typed"]
    assert CliRunner().invoke(app, flags).exit_code == 0
    for folder in ("out", "typed"):
        old = mi.load_run(folder)
        shutil.rmtree(folder)
        if folder == "out":
            exec(old.call, {})
        else:
            assert shlex.split(old.call) == ["lumos-mi", *flags] and CliRunner().invoke(app, flags).exit_code == 0
        new = mi.load_run(folder)
        assert new.settings["request"] == old.settings["request"]
        pd.testing.assert_frame_equal(new.to_frame("per_fact"), old.to_frame("per_fact"))
    for words in (
        "tiny one",
        "30 facts",
        "no leading token",
        "It's so.",
        "In 2 pairs",
        "seed 3",
        "whole_statements=True",
    ):
        assert words in first.methods
    assert "swapped" not in mi.load_run("typed").methods


def test_methods_name_no_folder_of_the_users(saved_inputs):
    home = Path("Jo Doe").resolve()
    shutil.copytree("tiny one", home / "mine")
    system = "/say yes/no, and nothing else, whatever the question that follows may be"
    run = mi.study(home / "mine", Path(shutil.copy("toy.csv", home)), pairs=0, system=system)
    assert "The model was .../mine (" in run.methods and "Jo Doe" not in run.methods
    assert system in run.methods and str(home) in run.call
    (home / "a.txt").write_text("Nothing here.")
    shutil.make_archive(home / "b", "zip", home, "a.txt")
    for corpus, named in ((f"file://{home}/a.txt", "file://.../a.txt"), (f"zip://*.txt::{home}/b.zip", "::.../b.zip")):
        methods = mi.count_exposure(home / "toy.csv", corpus, workers=1).methods
        assert named in methods and "Jo Doe" not in methods


def test_methods_name_a_donor(saved_inputs):
    flags = ["patch", "--model", "tiny one", "--facts", "toy.csv", "--pairs=2", "--out", "out"]
    flags, other = [*flags, "--donor", str(Path("other").resolve())], tiny_hf("olmo2")
    other.model.norm.weight.data *= 2
    other.save_pretrained("other"), tiny_tokenizer().save_pretrained("other")
    assert CliRunner().invoke(app, flags).exit_code == 0
    assert "a second model, .../other." in mi.load_run("out").methods


def test_a_script_asks_for_what_exists_only_in_memory(saved_inputs):
    model = mi.load_model("tiny one")
    with model.edit(mi.Edit.zero(layer=1, head=2)):
        run = mi.study(model, mi.load_facts("toy.csv").filter(lambda fact: fact.object != "red"), pairs=0)
    assert "facts=facts," in run.call and "# facts: your own FactSet" in run.call
    assert "model=model," in run.call and "zero at z, layer 1, head 2" in run.methods


@pytest.mark.parametrize("command", [own for own in COMMANDS if own != "own"])
def test_every_experiment_has_a_question_a_method_and_a_first_figure(command):
    report = report_of(command)
    assert report.question.endswith("?")
    assert set() < set(report.method) <= set(report.headings) and set() < set(report.lead) <= set(report.figures)


def test_arrays_hold_each_row_under_its_labels():
    model = tiny_model()
    run = mi.study(model, toy_facts(), pairs=3)
    sweep, patched = (
        mi.probe(run.settings["store"]),
        mi.patch(model, "The capital of Peru", "The capital of Korea", answer="red"),
    )
    compared = mi.compare([run, mi.study(tiny_model("pythia"), toy_facts(), pairs=0)], allow_unlike=True)
    cases = [(own.to_xarray(), own.to_frame()) for own in (sweep, patched, run, compared)]
    cases += [
        (run.to_xarray(name), run.to_frame(name)) for name in ("curves", "patching", "per_pair", "per_fact", "coverage")
    ]
    for arrays, table in cases:
        column = next(name for name in ("accuracy", "effect", "value", "picks") if name in table)
        found = [arrays[column].sel({dim: row[dim] for dim in arrays.dims}).item() for _, row in table.iterrows()]
        np.testing.assert_equal(found, table[column].to_numpy())
        assert arrays[column].count() == table[column].count()
    arrays = patched.to_xarray()
    np.testing.assert_allclose(arrays["effect"].transpose("layer", "position"), patched.effects, atol=1e-6)
    assert list(arrays["token"]) == list(patched.columns) and arrays.attrs["site"] == patched.settings["site"]
    assert patched.to_xarray(per_example=True)["score"].dims == ("pair", "layer", "position")
    with pytest.raises(mi.LumosError, match="Several rows share a place"):
        run.to_xarray("curves", dims="layer")


def test_an_index_lists_every_run_and_follows_new_ones():
    study = mi.study(tiny_model(), toy_facts(36), "runs/sweep/a #1", pairs=0)
    Path("runs/notes").mkdir()
    assert CliRunner().invoke(app, ["index", "runs"]).exit_code == 0
    own = mi.report(claim_of(HOSTILE[0]), "runs/mine", title=HOSTILE[4])
    page = BeautifulSoup(Path("runs/index.html").read_text(), "html.parser")
    assert [link["href"] for link in page("a")] == ["./mine/report.html", "./sweep/a%20%231/report.html"]
    assert [item.text for item in page("li")] == [*own.findings, *study.findings] and not page(["script", "b"])
    assert [item.text for item in page.select(".question")] == [HOSTILE[4], report_of("study").question]
    assert study.settings["request"]["model"]["name"] in page.text

    Path("runs/index.html").write_text("Mine.")
    mi.report(claim_of(), "runs/third")
    for folder, message in (("runs", "never replaces"), ("runs/mine", "It is one run"), ("nowhere", "not a folder")):
        with pytest.raises(mi.LumosError, match=message):
            mi.index(folder)
    assert Path("runs/index.html").read_text() == "Mine."

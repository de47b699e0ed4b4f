"""What each release really wrote still opens, draws, compares and resumes. `freeze.py` says how it was made."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import lumos_mi as mi
from tests.promises.freeze import COMMANDS, PLANT, RELEASED, SUBJECTS, ramp, run, write_inputs
from tests.support import child_path

pytestmark = pytest.mark.slow
each_release = pytest.mark.parametrize("commit", COMMANDS)


def unpack(commit):
    with tarfile.open(RELEASED / f"{commit}.tar.xz") as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize(("commit", "name"), [(commit, name) for commit in COMMANDS for name in COMMANDS[commit]])
def test_a_run_folder_opens_whole_and_draws(commit, name):
    unpack(commit)
    stored, found = json.loads(Path(name, "results.json").read_text()), mi.load_run(name)
    assert list(found.findings) == stored["findings"] and list(found.notes) == stored["notes"]
    assert stored["format_version"] == 1 and found.to_frame("claims").empty
    tables = {key: pd.DataFrame(rows) for key, rows in stored.items() if isinstance(rows, list)}
    tables |= {key: pd.read_csv(Path(name, f"{key}.csv")) for key in stored["files"]}
    for key in tables.keys() - {"findings", "notes"}:
        numbers = tables[key].select_dtypes("number").dropna(axis=1, how="all")
        assert len(found.to_frame(key)) == len(tables[key]) and set(tables[key]) <= set(found.to_frame(key)), key
        np.testing.assert_allclose(found.to_frame(key)[list(numbers)].apply(pd.to_numeric), numbers, err_msg=key)
    assert all(figure.axes for figure in found.figures().values())
    found.explore().save("view.html")


WITHOUT_TORCH = """
import sys, lumos_mi as mi
for name in sys.argv[1:]:
    run = mi.load_run(name)
    run.figures(), run.explore(), run.to_latex()
    assert "torch" not in sys.modules, name
"""


def test_a_run_opens_and_draws_without_torch():
    unpack("21ecfa5")
    command = [sys.executable, "-c", WITHOUT_TORCH, *COMMANDS["21ecfa5"].keys() - {"again"}]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": child_path()})
    assert done.returncode == 0, done.stderr


@each_release
def test_a_store_and_its_probes_open(commit):
    unpack(commit)
    with mi.open_store("facts.h5") as store, h5py.File("facts.h5") as file:
        assert [fact.subject for fact in store.facts] == SUBJECTS
        np.testing.assert_array_equal(store.read("resid_post", 1), ramp((2, 48, 8))[1])
        np.testing.assert_array_equal(store.scores["logprob"], file["outputs/logprobs"][...].ravel())
        assert set(mi.probe(store).to_frame()["layer"]) == {0, 1}
    path = "probe/probes/answer-prompt_last-facts.npz"
    with np.load(path) as saved:
        expected = np.ones(8) @ saved["weights_0"] + saved["bias_0"]
    np.testing.assert_allclose(mi.load_probe(path).scores(np.ones(8)), expected, rtol=1e-6)


@each_release
def test_a_study_is_compared_with_a_new_one_and_run_again_in_its_folder(commit):
    unpack(commit)
    write_inputs()
    old = mi.load_run("study")
    assert old.story(SUBJECTS[0], model="tiny").axes
    run(COMMANDS[commit]["again"], "new")
    assert len(mi.compare(["study", "new"]).to_frame("paired"))
    run(COMMANDS[commit]["study"], "study")
    new = mi.load_run("study")
    assert json.loads(Path("study/results.json").read_text())["format_version"] == 2 and len(new.to_frame("claims"))
    np.testing.assert_allclose(new.to_frame("per_fact")["logprob"], old.to_frame("per_fact")["logprob"], atol=1e-4)


@each_release
def test_a_repair_applies(commit):
    unpack(commit)
    write_inputs()
    model = mi.load_model("tiny", bos=True)
    before = model.score("Kab is", "red")
    with model.edit(mi.load_run("explain").repair()):
        assert model.score("Kab is", "red") != before


@each_release
def test_training_resumes_from_its_checkpoint(commit):
    unpack(commit)
    write_inputs()
    run(PLANT, "plant")
    trained = json.loads(Path("plant/model/training.json").read_text())
    unpack(commit)
    with safe_open("plant/model.checkpoint.safetensors", "pt") as file:
        stopped = json.loads(file.metadata()["record"])
    assert stopped["key"] == trained["key"]
    assert stopped["history"] == trained["history"][: len(stopped["history"])] != []
    # The stored gains are a ramp up to 0.25, where a fresh start would have 0.5 or more.
    assert mi.load_model("plant/model").hf.model.norm.weight.max() < 0.4


def test_a_lens_and_a_detector_open_and_run():
    unpack("21ecfa5")
    write_inputs()
    model, lens = mi.load_model("tiny"), mi.load_lens("lens.safetensors")
    np.testing.assert_array_equal(lens.weights, ramp((1, 8, 8)))
    assert lens.plot().axes and len(model.lens("Kab is", "red", lens=lens).to_frame()) == 2
    asked = mi.load_detector("detector.json").ask(model, mi.load_facts("facts.csv").sample(12))
    assert asked["p_right"].between(0, 1, inclusive="neither").all()

import copy
import json
import os
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import distributed
import pandas as pd
import pytest
from typer.testing import CliRunner

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.runs.words import one
from tests.experiments.wording import assert_worded
from tests.support import tiny_hf, tiny_tokenizer, toy_facts, toy_rows
from tests.views.legible import assert_fit_a_column

SHIPPED = sorted((Path(__file__).parents[2] / "sweeps").glob("*.toml"))


def sweep(text, *flags):
    Path("plan.toml").write_text(text)
    return CliRunner().invoke(app, ["sweep", "plan.toml", *flags])


def statuses():
    return dict(pd.read_csv("runs/plan/sweep.csv")[["cell", "status"]].values)


def in_this_process(arguments, stdout, **_):
    """A cell without the seconds that its own process spends on imports."""
    try:
        app(arguments[3:], standalone_mode=False)
    except mi.LumosError as error:
        stdout.write(f"Error: {error}".encode())
        return 1
    return 0


def test_a_sweep_survives_a_failed_cell_skips_finished_ones_and_runs_on_dask(monkeypatch):
    for name, seed in (("a", 0), ("b", 1)):
        tiny_hf("pythia", seed=seed).save_pretrained(name)
        tiny_tokenizer().save_pretrained(name)
    pd.DataFrame(toy_rows(36)).to_csv("facts.csv", index=False)
    plan = 'models = [{name = "bad", flags = {facts = "none.csv"}}, "a"]\n[flags]\nfacts = "facts.csv"\npairs = 0'
    plan += "\nmax-new-tokens = 2"
    assert "1 cells failed" in str(sweep(plan).exception)
    assert statuses() == {"bad-seed0": "failed", "a-seed0": "finished"}
    assert "no file or folder none.csv" in pd.read_csv("runs/plan/sweep.csv")["problem"][0]

    monkeypatch.setattr("subprocess.call", in_this_process)
    plan = plan.replace('"a"]', '"a", "b"]')
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        sweep(plan, "--scheduler", cluster.scheduler_address)
    assert statuses() == {"bad-seed0": "failed", "a-seed0": "skipped", "b-seed0": "finished"}

    with pytest.warns(mi.LumosWarning, match="did not finish.*bad-seed0"):
        assert CliRunner().invoke(app, ["compare", "runs/plan"]).exit_code == 0
    table = mi.load_run("runs/plan-compared").to_frame()
    assert_fit_a_column(mi.load_run("runs/plan-compared"))
    assert Path("runs/plan/index.html").read_text().count("/report.html") == 2
    gaps = json.loads(Path("runs/plan/b-seed0/results.json").read_text())["gaps"]
    expected = one(pd.DataFrame(gaps), stratum="rare", gap="retrieval", option_set="sampled", subset="all")
    found = one(table, run="b-seed0", stratum="rare", measure="retrieval_gap")
    assert found[["value", "low", "high"]].tolist() == expected[["value", "low", "high"]].tolist()
    assert found["parameters"] == tiny_hf("pythia").num_parameters()

    Path("facts.csv").write_text("subject,object\n")
    os.utime("facts.csv")
    sweep('models = ["a"]\n[flags]\nfacts = "facts.csv"\npairs = 0')
    assert statuses() == {"a-seed0": "failed"}
    assert mi.load_run("runs/plan/a-seed0").findings


def test_cells_are_the_product_of_models_revisions_grid_and_seeds():
    plan = """
    command = "diary"
    models = [{name = "x/model", revisions = ["r"]}, "y/model"]
    revisions = ["r", "step2"]
    seeds = [3, 4]
    flags = {entry_end = false, setup = ["standard", "simplified"], scratch = false}
    grid = {epochs = [1, 2]}
    """
    lines = sweep(plan, "--dry-run").output.splitlines()
    assert len({line.split("--out=")[1] for line in lines}) == len(lines) == 12
    assert lines[-1] == (
        "lumos-mi diary --no-entry-end --setup=standard --setup=simplified --model=y/model --revision=step2 "
        "--epochs=2 --seed=4 --out=runs/plan/model-step2-epochs2-seed4"
    )
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models = [", "not valid TOML"),
        ('model = ["a"]', "Did you mean 'models'"),
        ('models = "a"', "must be a list"),
        ('models = ["a"]\ncommand = "sweep"', "not 'sweep'"),
        ('models = ["a"]\nseeds = [-1]', "--seed"),
        ('models = ["a"]\n[flags]\nlimt = 3', "Did you mean 'limit'"),
        ('models = ["a"]\n[flags]\nlimit = [3, 4]', "under [grid]"),
        ('models = ["a"]\n[flags]\nuntrained = "no"', "true or false"),
        ('models = ["a"]\n[flags]\nseeds = [1]', "at the top of the file"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_cell(text, message):
    error = sweep(text).exception
    assert isinstance(error, mi.LumosError)
    assert message in str(error)
    assert not Path("runs").exists()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_shipped_sweeps_are_valid(path):
    result = sweep(path.read_text(), "--dry-run")
    assert result.exit_code == 0
    planned = tomllib.loads(path.read_text())
    assert len(result.output.splitlines()) >= max(1, len(planned.get("models", [])))
    assert all(f"--model={name} " in result.output for name in planned.get("models", []))


def described(hf):
    return mi.load_model(hf, tokenizer=tiny_tokenizer()).describe()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model = mi.load_model(tiny_hf("pythia"), tokenizer=tiny_tokenizer())
    return mi.study(
        model, toy_facts(36), store=tmp_path_factory.mktemp("scale") / "states.h5", pairs=0, max_new_tokens=2
    )


def as_revision(run, revision, hf, **changes):
    settings = copy.deepcopy(run.settings)
    settings["request"]["model"] = described(hf) | {"revision": revision}
    for part, values in changes.items():
        settings["request"][part] |= values
    return replace(run, settings=settings)


def test_compare_goes_by_step_and_warns_of_shared_weights(run):
    other, half = tiny_hf("pythia", seed=1), tiny_hf("pythia", seed=2)
    half.gpt_neox.layers[2].load_state_dict(other.gpt_neox.layers[2].state_dict())
    models = {
        "step0": tiny_hf("pythia"),
        "step1": tiny_hf("pythia"),
        "step1000": other,
        "stage1-step2000-tokens9B": half,
    }
    with pytest.warns(mi.LumosWarning):
        compared = mi.compare([as_revision(run, *pair) for pair in models.items()])
    same, partly = compared.notes
    assert "(1) and" in same
    assert "(2) have the same weights, so" in same
    assert "(4) have the same weights in the layers 2," in partly
    assert compared.to_frame()["x"].unique().tolist() == [0, 1, 1000, 2000]


def test_onset_depth_is_the_share_of_layers_that_have_run(run):
    onsets = run.tables["onsets"].assign(onset=1, low=0, high=float("nan"), claimed=True)
    run = replace(run, tables=run.tables | {"onsets": onsets})
    runs = [as_revision(run, f"step{n % 2}", tiny_hf("pythia", seed=n), settings={"seed": n // 2}) for n in range(6)]
    assert_worded(compared := mi.compare(runs))
    assert any("(onset depth) is 0.67 [0.33, never]" in finding for finding in compared.findings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"facts": {"fingerprint": "other"}}, "different facts"),
        ({"facts": {"count": 5}}, "facts count was 36, is now 5"),
        ({"settings": {"options": 2}}, "options was 4, is now 2"),
        ({"facts": {"fingerprint": "other"}, "settings": {"seed": 1}}, "not all run on the same facts"),
    ],
)
def test_unlike_runs_are_never_compared_silently(run, changes, message):
    runs = [run, as_revision(run, "other", tiny_hf("pythia", seed=1), **changes)]
    with pytest.raises(mi.LumosError, match=message):
        mi.compare(runs)
    with pytest.warns(mi.LumosWarning, match=message):
        assert message in mi.compare(runs, allow_unlike=True).notes[0]


STUDY = 'models = ["model"]\nflags = {facts = "facts", counts = "counts", templates = "t.csv", store = "states.h5"}'
QUESTIONS = """command = "questions"
models = ["adapter"]
flags = {corpus = ["c/*/*.jsonl", "d"], entities = "names.txt", reader = "model", scorer = "scorer"}"""
LISTS = 'command = "lists"\nmodels = ["org/name"]\nflags = {facts = "facts/group/P1.jsonl"}'
INPUTS = {
    "facts/group/P1.jsonl": STUDY,
    "facts/relations.jsonl": STUDY,
    "counts/exposure.csv": STUDY,
    "model/inner/weights": STUDY,
    "linked/weights": STUDY,
    "t.csv": STUDY,
    "c/a/0.jsonl": QUESTIONS,
    "d/0.txt": QUESTIONS,
    "names.txt": QUESTIONS,
    "model/config.json": QUESTIONS,
    "scorer/weights": QUESTIONS,
    "base/weights": QUESTIONS,
    "facts/group/metadata_relations.json": LISTS,
    "facts/group/question-prompts.csv": LISTS,
    "hub/models--org--name/refs/main": LISTS,
}


@pytest.fixture
def cells(monkeypatch):
    """Inputs of every kind, and the commands that cells would have run."""
    for name in (*INPUTS, *(f"hub/models--org--name/snapshots/{commit}/config.json" for commit in ("old", "new"))):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("old")
    Path("model/more").symlink_to(Path("linked").resolve())
    Path("model/loop").symlink_to(Path("model").resolve())
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"base_model_name_or_path": "base"}')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    commands = []

    def run_cell(command, **_):
        commands.append(command)
        Path("states.h5").write_text(str(len(commands)))
        return Path(next(own for own in command if own.startswith("--out="))[6:], "results.json").touch() or 0

    monkeypatch.setattr("subprocess.call", run_cell)
    return commands


def status_of(plan, *flags):
    sweep(plan, *flags)
    (status,) = statuses().values()
    return status


@pytest.mark.parametrize("changed", INPUTS)
def test_a_cell_is_run_again_when_any_file_that_it_reads_has_changed(changed, cells):
    """The change keeps the file's size and time, as copying an older file over it may."""
    plan = INPUTS[changed]
    assert [status_of(plan), status_of(plan, "--overwrite")] == ["finished", "skipped"]
    before = Path(changed).stat()
    Path(changed).write_text("new")
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert status_of(plan, "--overwrite") == "finished" and cells[-1][-1] == "--overwrite"


def test_what_has_no_fingerprint_is_not_taken_as_unchanged(cells):
    served = QUESTIONS.replace("flags = {", 'flags = {endpoint = "http://127.0.0.1/v1", ')
    assert [status_of(served), status_of(served), status_of(served, "--overwrite")] == [
        "finished",
        "skipped",
        "finished",
    ]
    Path("c/gone").symlink_to("nowhere")
    assert [status_of(QUESTIONS), status_of(QUESTIONS)] == ["finished", "finished"]


def test_a_cell_is_run_again_if_another_run_took_its_folder_but_not_if_the_hub_cache_was_cleared(cells):
    assert status_of(LISTS) == "finished"
    shutil.rmtree("hub")
    assert status_of(LISTS) == "skipped"
    Path("runs/plan/name-seed0/settings.json").write_text('{"request": {"command": "study"}}')
    assert status_of(LISTS) == "finished"

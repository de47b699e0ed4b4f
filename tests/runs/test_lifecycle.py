"""A run folder holds the old run or the new one, whole, and the user's files, whatever happens."""

import json
import os
import random
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import lumos_mi as mi
from lumos_mi.cli.main import app
from lumos_mi.runs import registry, report, work
from tests.experiments.wording import assert_worded
from tests.support import tiny_chat_model, tiny_model, tiny_tokenizer, toy_facts, toy_rows

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")
MINE = {"notes.txt": b"mine", "figures/mine.png": b"a picture", "probes/mine.npz": b"a probe"}
SMALL = "--model tiny --facts toy.jsonl"
COMMANDS = {
    "study": f"study {SMALL} --pairs 1 --max-new-tokens 2",
    "explain": f"explain {SMALL} --controls 1 --max-facts 3 --route-facts 2 --max-new-tokens 8",
    "probe": "probe a.h5 --save-probes --position prompt_last",
    "patch": f"patch {SMALL} --pairs 2",
    "reflect": f"reflect {SMALL} --limit 12 --samples 0",
    "reason": "reason --model tiny --facts sums.jsonl --samples 1 --max-new-tokens 2",
    "questions": "questions --model tiny --corpus town.txt --entities names.txt --scorer none",
    "exposure": "exposure --facts toy.jsonl --corpus corpus.txt --workers 1",
    "plant": "plant --layers 2 --width 32 --facts-per-dose 20 --doses 2 --pairs 0 --batch-size 500",
    "diary": "diary --diarists 40 --max-entries 2 --layers 2 --width 32 --epochs 1 --setup standard --controls 1",
    "lists": "lists --model tiny --facts toy.jsonl --question {subject}? --limit 4 --max-new-tokens 4 --controls 1",
    "compare": "compare a b",
    "sources": f"sources {SMALL} --limit 6 --corpus corpus.txt",
    "learning": f"learning {SMALL} --checkpoint tiny=1 --checkpoint tiny=2 --max-new-tokens 2",
    "abstain": "abstain --model tiny --facts more.jsonl --splits 2 --max-new-tokens 2",
    "audit": "audit --before tiny --after tiny --facts toy.jsonl --targets Kakaka --max-new-tokens 2",
    "conditions": f"conditions {SMALL} --condition false_hint --max-new-tokens 2",
    "why": "why --model tiny --prompt 'Red or blue? The sky is' --answer blue --subject sky",
}


def lumos(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def roomy_model(seed=0):
    return tiny_chat_model(None, seed=seed)


def give_inputs():
    roomy_model().hf.save_pretrained("tiny")
    tiny_tokenizer().save_pretrained("tiny")
    Path("toy.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in toy_rows(36)))
    Path("more.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in toy_rows(54)))
    Path("sums.jsonl").write_text('{"question": "Twice 4?", "answer": "#### 8"}')
    Path("town.txt").write_text("Kyoto " + " ".join(map(str, range(100, 150))))
    Path("names.txt").write_text("Kyoto")
    Path("corpus.txt").write_text("".join(f"{row['subject']} is {row['object']}\n" for row in toy_rows(20)))


def put(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


def contents(folder):
    """Everything but the private folder and the cache of finished parts."""
    files = {file.relative_to(folder).as_posix(): file for file in Path(folder).rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if not name.startswith((".lumos_mi/", "parts/"))}


def counts(out="out", **settings):
    Path("corpus.txt").write_text("Kakaka is red\n")
    return mi.count_exposure(toy_facts(), "corpus.txt", out=out, workers=1, **settings)


@pytest.mark.parametrize("command", COMMANDS)
def test_killed_or_failed_at_any_point_the_folder_holds_one_whole_run(command, monkeypatch):
    """A copy of the folder, taken just before a file is renamed or removed, is what a kill there would leave."""
    give_inputs()
    line, other = f"{COMMANDS[command]} --out out", "--seed 1"
    if command == "probe":
        lumos(f"capture {SMALL} --out a.h5")
    if command == "compare":
        for name in "abc":
            mi.reflect(roomy_model(ord(name)), toy_facts(12), name, samples=0, reasoning_tokens=1)
        other = "c"
    put("out", MINE)
    lumos(line)
    old, rng, copies, worded = contents("out"), random.Random(command), [], []

    def watched(change):
        def call(path, *arguments, **keywords):
            if os.fspath(path).startswith("out/") and (
                rng.random() < 0.2 or Path("out/.lumos_mi/commit.json").exists()
            ):
                copies.append(shutil.copytree("out", f"copy{len(copies)}"))
            return change(path, *arguments, **keywords)

        return call

    def failing(*_, findings, **parts):
        worded.append(tuple(own.answer + own.rest for own in findings))
        raise rng.choice([KeyboardInterrupt, OSError, ZeroDivisionError])

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", watched(os.replace))
        patched.setattr(os, "unlink", watched(os.unlink))
        with monkeypatch.context() as broken:
            broken.setattr(report, "render", failing)
            assert CliRunner().invoke(app, shlex.split(f"{line} {other} --overwrite")).exit_code
        assert contents("out") == old
        patched.setattr(work.Work, "_analysed", None)
        lumos(f"{line} {other} --overwrite")

    new = contents("out")
    assert_worded(run := mi.load_run("out"))
    assert worded == [run.findings] and "claims.csv" in new and json.loads(new["results.json"])["format_version"] == 2
    if command == "study":
        assert {"deeper", "found_inside", "hidden_knowledge"} <= set(run.to_frame("claims")["name"])
    assert new["settings.json"] != old["settings.json"] and MINE.items() <= new.items()
    assert {path.name for path in Path("out/.lumos_mi").iterdir()} <= {"lock", "made.json"}
    held = []
    for copy in copies:
        assert not Path(copy, "results.json").exists() or contents(copy) in (old, new)
        mi.load_run(copy)
        held.append([old, new].index(contents(copy)))
    assert held == sorted(held) and set(held) == {0, 1}


def test_every_command_is_among_those_that_are_killed():
    assert set(COMMANDS) == set(registry.COMMANDS) - {"own"}


def open_study(**settings):
    questions = [{"question": "who wrote emma", "answer": "Austen"}]
    return mi.study(tiny_model(), questions, "out", max_new_tokens=1, **settings)


def own_report(**settings):
    return mi.report(mi.Claim("mine", 1, 0, 2, 30), "out", **settings)


@pytest.mark.parametrize(
    ("first", "second", "is_reused"),
    [
        (lambda: open_study(store="a.h5"), lambda: open_study(store="a.h5"), True),
        (lambda: open_study(store="a.h5"), lambda: open_study(store="b.h5"), False),
        (own_report, own_report, True),
        (lambda: own_report(model=tiny_model()), lambda: own_report(model=tiny_model()), False),
    ],
    ids=["the same", "an unsaved option differs", "the same report", "an option has no fingerprint"],
)
def test_the_tables_of_a_failed_report_serve_only_a_call_that_is_surely_the_same(first, second, is_reused):
    with mock.patch.object(report, "render", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        first()
    with mock.patch.object(work.Work, "_analysed", autospec=True, side_effect=work.Work._analysed) as analysed:
        assert second().findings == mi.load_run("out").findings
    assert analysed.called != is_reused


@pytest.mark.parametrize("error", [KeyboardInterrupt, PermissionError])
def test_a_failure_among_the_last_renames_leaves_the_new_run(error, monkeypatch):
    counts()
    replace, failures = os.replace, [error]

    def failing(source, target):
        if Path(target) == Path("out/report.html") and failures:
            raise failures.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises((KeyboardInterrupt, mi.LumosError)):
        counts(window=7, overwrite=True)
    assert json.loads(contents("out")["settings.json"])["request"]["settings"]["window"] == 7
    assert {"results.json", "report.html"} <= set(contents("out"))


@pytest.mark.parametrize("name", ["report.html", "settings.json", "per_fact.csv", "figures/ladder.png", "figures"])
def test_a_users_file_under_one_of_our_names_is_refused_before_the_model_loads(name):
    put("out", {name: b"mine"})
    with pytest.raises(mi.LumosError, match=f"holds {name}, which lumos_mi did not write"):
        mi.study("./no-such-model", toy_facts(), "out", overwrite=True)
    assert contents("out") == {name: b"mine"}


def test_a_file_that_the_user_has_changed_is_theirs():
    counts()
    put("out", {"exposure.csv": b"my corrections"})
    with pytest.raises(mi.LumosError, match=r"exposure\.csv, which .* has been changed"):
        counts(overwrite=True)
    assert contents("out")["exposure.csv"] == b"my corrections"


def test_a_run_never_replaces_its_own_input():
    give_inputs()
    counts()
    before = contents("out")
    with pytest.raises(mi.LumosError, match=r"reads out/exposure\.csv"):
        mi.count_exposure("out/exposure.csv", "corpus.txt", out="out", overwrite=True)
    with pytest.raises(mi.LumosError, match="not an activation file"):
        lumos(f"capture {SMALL} --out toy.jsonl --overwrite")
    lumos(f"patch {SMALL} --counts out --pairs 1 --out out --overwrite")
    assert contents("out")["exposure.csv"] == before["exposure.csv"] and "shards.csv" not in contents("out")
    assert len(mi.load_facts("toy.jsonl")) == 36


def test_two_runs_at_once_are_refused(monkeypatch):
    def second(*arguments, **parts):
        with pytest.raises(mi.LumosError, match="Another run is writing out"):
            counts(overwrite=True)
        return "The second was refused."

    monkeypatch.setattr(report, "render", second)
    counts()
    assert contents("out")["report.html"] == b"The second was refused."


def test_a_comparison_is_known_by_its_runs():
    for name in "abc":
        mi.reflect(roomy_model(ord(name)), toy_facts(12), name, samples=0, reasoning_tokens=1)
    mi.compare(["a", "b"], "out")
    with pytest.raises(mi.LumosError, match="holds a different run"):
        mi.compare(["a", "c"], "out")
    with pytest.raises(mi.LumosError, match=r"reads a/results\.json"):
        mi.compare(["a", "b"], "a", overwrite=True)


def test_a_diary_is_known_by_the_weights_of_a_loaded_model():
    small = {"diarists": 30, "max_entries": 2, "max_attributes": 1, "epochs": 1, "setups": "standard", "stage": "train"}
    first, second = roomy_model(), roomy_model(1)
    mi.diary(first, "out", **small)
    with pytest.raises(mi.LumosError, match="holds a different run"):
        mi.diary(second, "out", **small)


def test_a_moved_folder_still_knows_its_model():
    lumos(f"{COMMANDS['plant']} --out here")
    shutil.move("here", "there")
    facts = mi.load_facts("there/facts.jsonl", counts="there").sample(12)
    ours, other = (mi.reflect(model, facts, samples=0).notes for model in ("there/model", roomy_model()))
    assert not any("here/model. Unless" in note for note in ours) and any(
        "here/model. Unless" in note for note in other
    )


def test_a_folder_without_a_list_of_its_files_is_replaced_by_name():
    """As the first release wrote them."""
    counts()
    shutil.rmtree("out/.lumos_mi")
    put("out", MINE)
    mi.reflect(roomy_model(), toy_facts(12), "out", samples=0, overwrite=True)
    left = contents("out")
    assert (
        MINE.items() <= left.items() and "exposure.csv" in left and not {"shards.csv", "figures/counts.png"} & set(left)
    )


def test_a_list_of_files_cannot_reach_outside_its_folder():
    counts()
    Path("mine.txt").write_text("mine")
    stale = {"../mine.txt": work.RunFolder("out").made()["report.html"]}
    shutil.copy("out/report.html", "mine.txt")
    Path("out/.lumos_mi/commit.json").write_text(json.dumps({"files": {}, "stale": stale}))
    mi.load_run("out")
    assert Path("mine.txt").exists()


def test_a_capture_outlives_the_version_that_made_it(monkeypatch):
    model = tiny_model()
    first = mi.capture(model, toy_facts())
    for name, module in list(sys.modules.items()):
        if name.startswith("lumos_mi.") and hasattr(module, "VERSION"):
            monkeypatch.setattr(module, "VERSION", "99.0")
    monkeypatch.setattr("lumos_mi.store.writer._assemble", None)
    again = mi.capture(model, toy_facts())
    assert again.path == first.path

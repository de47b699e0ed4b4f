"""Each version of each format, written here without lumos_mi. A later one adds tests, and changes none of these."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import lumos_mi as mi

COUNT = 30
COLUMNS = ["name", "stratum", "value", "low", "high", "control", "n", "claimed"]
OBJECTS = ["NA", "007", "Łódź"]
TRUE = np.arange(COUNT) % 3
SUBJECTS = [f"Name {index}" for index in range(COUNT)]
STATES = np.random.default_rng(0).normal(size=(2, COUNT, 3)).astype(np.float32)
STATES[1] += 20 * np.eye(3, dtype=np.float32)[TRUE]


def write_store(about, settings, datasets):
    model = {"name": "tiny", "revision": None, "family": "olmo2", "layers": 2, "heads": 1, "d_model": 3}
    model |= {"fingerprint": "0" * 16, "leading_tokens": {"texts": [], "facts": [0]}, "edits": []}
    settings |= {"sites": ["resid_post"], "layers": [0, 1], "dtype": "float32"}
    meta = {"lumos_mi": "0.1.0", "model": model, "settings": settings, "rows": COUNT, "request_id": "0", "versions": {}}
    with h5py.File("old.h5", "w") as file:
        file.attrs.update(format="lumos_mi.activations", format_version=1)
        file["meta"] = json.dumps(meta | about)
        for name, values in datasets.items():
            file[name] = values


def test_a_store_of_facts():
    candidates = (TRUE[:, None] + np.arange(3)) % 3
    per_fact = {"relation": "r", "aliases": "[]", "subject_aliases": "[]", "extra": '{"kind": "x"}', "answers": 0}
    per_fact |= {"templates": '["{subject} is {object}"]', "stratum": "rare"}
    per_row = {"wording": 0, "template": "{subject} is {object}", "options": 3, "full_set": True}
    write_store(
        {"facts": {"name": "mine", "fingerprint": "0"}, "trials_fingerprint": "0"},
        {"positions": ["prompt_last"], "wordings": 1, "options": 3, "seed": 0, "behavior": False},
        {
            "activations/resid_post/prompt_last": STATES,
            "answer_sets": [json.dumps(OBJECTS)],
            "candidates/names": OBJECTS,
            "candidates/index": candidates,
            "outputs/logprobs": -candidates.astype(np.float32),
            "embeddings/subject": STATES[0],
            "embeddings/answer": np.eye(3, dtype=np.float32)[candidates],
            "facts/subject": SUBJECTS,
            "facts/object": [OBJECTS[index] for index in TRUE],
            "facts/exposure": [np.nan, *range(1, COUNT)],
            "rows/fact": np.arange(COUNT),
            "rows/group": np.arange(COUNT),
            "rows/fold": np.arange(COUNT) % 5,
            "rows/prompt": [f"{subject} is" for subject in SUBJECTS],
            **{f"facts/{name}": [value] * COUNT for name, value in per_fact.items()},
            **{f"rows/{name}": [value] * COUNT for name, value in per_row.items()},
        },
    )
    source = {"corpus": "mine", "unit": "count", "standing": "proxy", "model": "", "caveat": ""}
    about = {"name": "mine", "source": source, "strata_within": "relation", "credit": "", "bins": "thirds"}
    with h5py.File("old.h5", "r+") as file:
        file["facts"].attrs["about"] = json.dumps(about | {"questions": False})

    with mi.open_store("old.h5") as store:
        np.testing.assert_array_equal(store.read("resid_post", 1), STATES[1])
        assert [(fact.object, fact.exposure) for fact in store.facts][:3] == [("NA", None), ("007", 1), ("Łódź", 2)]
        assert store.facts[0].extra == {"kind": "x"}
        assert store.rows["subject"].tolist() == SUBJECTS
        assert store.scores.query("row == 1")[["answer", "logprob"]].to_numpy().tolist() == [
            ["007", -1],
            ["Łódź", -2],
            ["NA", 0],
        ]
        assert set(mi.probe(store).to_frame().query("layer == 1")["accuracy"]) == {1}


def test_a_store_of_texts():
    rows = {"group": np.arange(COUNT), "position": [1] * COUNT, "token_id": [7] * COUNT, "token": ["e"] * COUNT}
    datasets = {"activations/resid_post/last": STATES, "texts": SUBJECTS}
    write_store({}, {"positions": ["last"]}, datasets | {f"rows/{name}": values for name, values in rows.items()})
    with mi.open_store("old.h5") as store:
        np.testing.assert_array_equal(store.to_arrays()["resid_post"], STATES.swapaxes(0, 1))
        assert store.rows["text"].tolist() == SUBJECTS


def test_a_probe():
    about = {"format": "lumos_mi.probe", "format_version": 1, "classes": ["a", "b"], "meta": {"layer": 1}}
    np.savez("old.npz", about=json.dumps(about), weights_0=[[1.0, 0], [0, 2], [0, 0]], bias_0=[0.5, 0])
    probe = mi.load_probe("old.npz")
    assert probe.scores([1, 1, 1]).tolist() == [1.5, 2]
    assert probe.predict([[1, 1, 1], [1, 0, 0]]).tolist() == ["b", "a"]


def test_a_run_folder():
    ladder = [{"stratum": "rare", "rung": "says", "value": 0.5, "low": None, "high": None, "n": 2}]
    results = {"format_version": 1, "command": "study", "findings": ["Half."], "notes": [], "ladder": ladder}
    results["files"] = {"per_fact": {"text_columns": ["subject", "object"]}}
    Path("old").mkdir()
    Path("old/results.json").write_text(json.dumps(results))
    Path("old/settings.json").write_text(json.dumps({"request": {"command": "study"}}))
    Path("old/per_fact.csv").write_text("subject,object,says\n'=SUM(A1),007,1.0\nŁódź,NA,0.0\n", encoding="utf-8-sig")
    run = mi.load_run("old")
    assert run.findings == ("Half.",)
    assert run.to_frame()["value"].tolist() == [0.5]
    assert run.to_frame("per_fact").to_numpy().tolist() == [["=SUM(A1)", "007", 1], ["Łódź", "NA", 0]]
    assert run.to_frame("claims").empty and set(COLUMNS) <= set(run.to_frame("claims"))


def test_a_run_folder_of_version_2():
    results = {"format_version": 2, "command": "study", "findings": [], "notes": []}
    results["files"] = {"claims": {"text_columns": ["name", "stratum"]}}
    Path("old").mkdir()
    Path("old/results.json").write_text(json.dumps(results))
    Path("old/settings.json").write_text(json.dumps({"request": {"command": "study"}}))
    Path("old/claims.csv").write_text(f"{','.join(COLUMNS)}\ndeeper,0,2,1,3,,40,True\ndeeper,NA,0,0,0,0,4,False\n")
    claims = mi.load_run("old").to_frame("claims")
    assert claims[["stratum", "n", "claimed"]].to_numpy().tolist() == [["0", 40, True], ["NA", 4, False]]

    Path("old/results.json").write_text(json.dumps(results | {"format_version": 3}))
    with pytest.raises(mi.LumosError, match="written by a newer lumos_mi"):
        mi.load_run("old")

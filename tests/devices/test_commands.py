"""Each command gives on simulated devices what it gives on the CPU."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import lumos_mi as mi
from tests.devices.commands import REAL, RUNS
from tests.experiments.test_lists import teach_lists
from tests.support import (
    assert_states_close,
    blocks_of,
    child_path,
    spelling_letters,
    tiny_chat_model,
    tiny_model,
    toy_rows,
)

pytestmark = pytest.mark.slow

USED = {"one": ["sim:1"], "two": ["sim:0", "sim:1"], "streamed": ["sim:0"]}


def prepare(folder):
    for name, model in {
        "olmo2": tiny_chat_model(),
        "pythia": tiny_model("pythia"),
        "letters": spelling_letters(),
    }.items():
        # Two blocks can be split over two devices, and every operation there is simulated in Python.
        del blocks_of(model.hf)[2:]
        model.hf.config.num_hidden_layers = 2
        model.hf.save_pretrained(folder / name)
        model.tokenizer.save_pretrained(folder / name)
    pd.DataFrame(toy_rows(48)).to_csv(folder / "toy.csv", index=False)
    sums = [{"question": f"What is twice {n}?", "answer": f"#### {2 * n}"} for n in range(3)]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    (folder / "corpus.txt").write_text("The old town of Kalomi lies on a river, and it is known for its bridges. " * 3)
    (folder / "names.txt").write_text("Kalomi\n")
    (folder / "lists.json").write_text(json.dumps(teach_lists(folder / "lists")[1]))
    size = {"diarists": 60, "max_entries": 3, "max_attributes": 1, "validation": 0.2, "test": 0.3, "width": 64}
    mi.diary(
        out=folder / "learned", stage="train", setups="simplified", preset="laptop", epochs=70, batch_size=16, **size
    )


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("devices"))
    command, environment = [sys.executable, "-m", "tests.devices.commands"], os.environ | {"PYTHONPATH": child_path()}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, json.loads((folder / "outcomes.json").read_text())


def main_table(folder, name):
    """One whose values hang on no threshold that rounding could cross."""
    if name in ("library", "fitting"):
        return pd.read_csv(folder / "found.csv")
    chosen = {"study": "per_fact", "explain": "per_diagnosis", "plant": "training", "diary": "training"}
    chosen |= {"t5": "training", "mechanism": "components", "lists": "per_list", "questions": "per_draft"}
    chosen |= {"reflect": "per_question", "reason": "per_solution"}
    return mi.load_run(folder).to_frame(*[chosen[name]] if name in chosen else [])


@pytest.mark.parametrize(("layout", "name"), [(layout, name) for layout in USED for name in RUNS.get(layout, ())])
def test_a_command_on_devices(outcomes, layout, name):
    folder, used = outcomes
    assert used[f"cpu:{name}"] == [], used[f"cpu:{name}"]
    # The untrained control takes whichever device has most room.
    expected = [] if REAL else USED["two" if name == "study" else layout]
    assert used[f"{layout}:{name}"] == expected, used[f"{layout}:{name}"]
    if name == "capture":
        found, expected = (mi.open_store(folder / own / "capture.h5").to_arrays() for own in (layout, "cpu"))
        for site in ("resid_mid", "z"):
            assert_states_close(found[site], expected[site], 1e-4)
    else:
        found, expected = (main_table(folder / own / name, name) for own in (layout, "cpu"))
        assert len(expected)
        pd.testing.assert_frame_equal(found, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.skipif(bool(REAL), reason="only a simulated device keeps a log")
@pytest.mark.parametrize(("call", "passes"), [("capture", 1), ("bands", 1), ("generation", 3)])
def test_the_host_never_waits_for_the_device_within_a_pass(outcomes, call, passes):
    """Two blocks have 14 products of their own, and the edits add 4."""
    log = "".join(event[0] for event in outcomes[1]["logs"][call])
    unbroken = [run.count("p") for run in log.split("w")]
    assert sum(products >= 18 for products in unbroken) == passes, unbroken


@pytest.mark.skipif(bool(REAL), reason="only a simulated device keeps a log")
def test_more_rows_or_pairs_launch_few_more_kernels(outcomes):
    counts = {name: len(log) for name, log in outcomes[1]["logs"].items()}
    assert counts["bands"] < 1.2 * counts["capture"] and counts["4 pairs"] < 2 * counts["1 pairs"], counts

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

import lumos_mi as mi
from tests.support import tiny_model, toy_rows


def log():
    return Path("log").read_text()


def interrupt(arguments, *moments):
    """Run the command once for each moment, and press Ctrl-C there. The log lists every process's imports."""
    for is_due in moments:
        with Path("log").open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "lumos_mi", *arguments.split()],
                stderr=file,
                start_new_session=True,
                env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
            )
        while not is_due() and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in log()
        assert "The same command resumes" in log()


@pytest.fixture
def tiny_files():
    model = tiny_model()
    model.hf.save_pretrained("tiny")
    model.tokenizer.save_pretrained("tiny")
    pd.DataFrame(toy_rows(1200)).to_csv("toy.csv", index=False)


def test_ctrl_c_while_importing_and_while_capturing_leaves_no_traceback_and_resumes(tiny_files):
    interrupt(
        "capture --model=tiny --facts=toy.csv --out=a.h5 --wordings=2",
        lambda: "pandas" in log(),
        lambda: "torch.nn" in log(),
        lambda: any(Path("a.h5.parts").glob("*.npz")),
    )
    with (
        mi.capture("tiny", "toy.csv", "a.h5", wordings=2) as resumed,
        mi.capture("tiny", "toy.csv", "b.h5", wordings=2) as whole,
    ):
        assert abs(resumed.read("resid_post", 2) - whole.read("resid_post", 2)).max() < 1e-5


def test_ctrl_c_raises_nothing_inside_the_start_up_of_torch():
    """Its C++ modules abort on an exception, as this stand-in does."""
    Path("torch.py").write_text(
        "import os, signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nfinally:\n    os.abort()"
    )
    ended = subprocess.run([sys.executable, "-m", "lumos_mi", "capture"], capture_output=True, text=True)
    assert ended.returncode == 130
    assert ended.stderr.strip() == "Stopped. The same command resumes from what was finished."


def test_ctrl_c_while_workers_start_and_while_they_scan_leaves_no_traceback_and_resumes():
    rows = toy_rows(12)
    pd.DataFrame(rows).to_csv("toy.csv", index=False)
    Path("corpus").mkdir()
    text = "".join(json.dumps({"text": f"{row['subject']} is {row['object']}."}) + "\n" for row in rows)
    for shard in range(4):
        Path(f"corpus/{shard}.jsonl").write_text(text * 1000)
    interrupt(
        "exposure --facts=toy.csv --corpus=corpus --workers=2 --out=run",
        lambda: log().count(" loky.process_executor\n") > 1,
        lambda: any(Path("run/parts").glob("*")),
    )
    assert set(mi.count_exposure("toy.csv", "corpus", out="run").to_frame()["count"]) == {4000}


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_stops_a_sweeps_cells_and_marks_none_as_failed(tiny_files, workers):
    Path("s.toml").write_text('models = ["tiny"]\nseeds = [0, 1]\n[flags]\nfacts = "toy.csv"\n')
    interrupt(
        f"sweep s.toml --workers={workers}",
        lambda: any("pandas" in cell.read_text() for cell in Path("runs/s").glob("*/cell.log")),
    )
    assert set(pd.read_csv("runs/s/sweep.csv")["status"]) == {"waiting"}
    assert not any("Traceback" in cell.read_text() for cell in Path("runs/s").glob("*/cell.log"))


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_stops_a_sweeps_cells(workers):
    Path("plan.toml").write_text('command = "plant"\nmodels = ["neox"]\nseeds = [0, 1]\n')
    process = psutil.Popen([sys.executable, "-m", "lumos_mi", "sweep", "plan.toml", f"--workers={workers}"])
    cells = []
    while len(cells) < workers and process.poll() is None:
        time.sleep(0.05)
        cells = [child for child in process.children(recursive=True) if "plant" in child.cmdline()]
    process.terminate()
    assert process.wait(60) == 143
    _, left = psutil.wait_procs(cells, timeout=2)
    running = [cell for cell in left if cell.status() != psutil.STATUS_ZOMBIE]
    for cell in running:
        cell.kill()
    assert running == []

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

import lumos_mi as mi
from tests.support import tiny_model, toy_rows


def test_ctrl_c_while_importing_and_while_capturing_leaves_no_traceback_and_resumes():
    model = tiny_model()
    model.hf.save_pretrained("tiny")
    model.tokenizer.save_pretrained("tiny")
    pd.DataFrame(toy_rows(1200)).to_csv("toy.csv", index=False)
    command = [sys.executable, "-X", "importtime", "-m", "lumos_mi", "capture", "--model=tiny", "--facts=toy.csv"]
    moments = [
        lambda: "pandas" in Path("log").read_text(),
        lambda: "torch.nn" in Path("log").read_text(),
        lambda: any(Path("a.h5.parts").glob("*.npz")),
    ]
    for is_due in moments:
        with Path("log").open("w") as log:
            process = subprocess.Popen([*command, "--out=a.h5", "--wordings=2"], stderr=log, start_new_session=True)
        while not is_due() and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in Path("log").read_text()
        assert "The same command resumes" in Path("log").read_text()
    with (
        mi.capture("tiny", "toy.csv", "a.h5", wordings=2) as resumed,
        mi.capture("tiny", "toy.csv", "b.h5", wordings=2) as whole,
    ):
        assert abs(resumed.read("resid_post", 2) - whole.read("resid_post", 2)).max() < 1e-5


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lumos_mi", "--help"], capture_output=True, text=True
    )
    assert "reflect" in shown.stdout
    assert not {"torch", "pandas", "numpy", "matplotlib"} & {
        line.split("|")[-1].strip() for line in shown.stderr.splitlines()
    }

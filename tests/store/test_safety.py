"""Kills, full disks, second writers and changed requests."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from filelock import FileLock

import lumos_mi as mi
from lumos_mi.store.jobs import FactJob
from tests.support import TEXTS, blocks_of, child_path, tiny_model, toy_facts

# Forks one child for each way of dying, so that the libraries are imported only once.
CHILDREN = """
import os, resource, signal, sys, pathlib, numpy, torch
torch.set_num_threads(1)
import lumos_mi as mi
from lumos_mi.store import jobs, layout, writer
from tests.support import tiny_model, toy_facts
model, facts, writer._PART_ROWS = tiny_model(), toy_facts(60), 26

def die_after(owner, name, calls):
    original, made = getattr(owner, name), []
    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        made.append(1)
        if len(made) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(owner, name, wrapper)

ways = {
    "whole": lambda: None,
    "computing": lambda: die_after(jobs.FactJob, "compute", 2),
    "saving": lambda: die_after(numpy, "savez", 3),
    "assembling": lambda: die_after(layout.Array, "create", 2),
    "renaming": lambda: die_after(writer, "_assemble", 1),
    "full": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000)),
}
for name, arrange in ways.items():
    for attempt in ("first", "again"):
        if not (child := os.fork()):
            if attempt == "first":
                arrange()
            try:
                mi.capture(model, facts, f"{name}.h5", overwrite=True)
            except mi.LumosError as error:
                print(name, error, file=sys.stderr, flush=True)
                os._exit(3)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        parts = len(list(pathlib.Path(f"{name}.h5.parts").glob("*.npz")))
        print(name, attempt, status, len(mi.open_store(f"{name}.h5")), parts, flush=True)
"""


def contents(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(lambda name, item: found.update({name: item[()]}) if isinstance(item, h5py.Dataset) else None)
    return found


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_a_killed_or_starved_capture_keeps_the_old_file_and_resumes_to_the_same_contents():
    ways = {"computing": 1, "saving": 2, "assembling": 3, "renaming": 3, "full": 3}
    for name in ways:
        mi.capture(tiny_model(), toy_facts(12), f"{name}.h5")
    environment = os.environ | {"PYTHONPATH": child_path(), "TOKENIZERS_PARALLELISM": "false"}
    done = subprocess.run([sys.executable, "-c", CHILDREN], env=environment, capture_output=True, text=True, check=True)
    assert "full Could not write full.h5: File too large" in done.stderr
    expected = contents("whole.h5")
    for name, parts in ways.items():
        assert f"{name} first {3 if name == 'full' else -signal.SIGKILL} 12 {parts}" in done.stdout
        assert f"{name} again 0 60 0" in done.stdout
        np.testing.assert_equal(contents(f"{name}.h5"), expected)
    assert sorted(path.name for path in Path().iterdir()) == sorted(f"{name}.h5" for name in [*ways, "whole"])


@pytest.fixture
def computed(monkeypatch):
    """The parts that have been computed. Setting `interrupt_at` raises Ctrl-C in that one."""
    original = FactJob.compute

    class Log(list):
        interrupt_at = None

    log = Log()

    def compute(job, items, *, replies=True):
        if not replies:
            # This is one row, computed again to check what is stored.
            return original(job, items, replies=False)
        if items.start == log.interrupt_at:
            raise KeyboardInterrupt
        log.append(items.start)
        return original(job, items)

    monkeypatch.setattr(FactJob, "compute", compute)
    return log


def test_only_missing_or_damaged_parts_are_computed_again(computed):
    model, facts = tiny_model(), toy_facts(600)
    computed.interrupt_at = 512
    with pytest.raises(KeyboardInterrupt):
        mi.capture(model, facts, "a.h5")
    with pytest.raises(mi.LumosError, match="has not finished"):
        mi.open_store("a.h5")
    with pytest.raises(mi.LumosError, match=r"part of a different capture \(settings seed was 0, is now 1"):
        mi.capture(model, facts, "a.h5", seed=1)
    (second,) = Path("a.h5.parts").glob("*-256-512.npz")
    second.write_bytes(second.read_bytes()[:-100])
    computed.interrupt_at = None
    mi.capture(model, facts, "a.h5")
    mi.capture(model, facts, "a.h5")
    assert computed == [0, 256, 256, 512]


def fine_tuned():
    model = tiny_model()
    blocks_of(model.hf)[2].mlp.up_proj.weight.data += 0.01
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"model": fine_tuned()}, "model fingerprint"),
        (lambda: {"model": tiny_model(bos=False)}, "leading_tokens"),
        (lambda: {"facts": toy_facts(13)}, "facts fingerprint"),
        (lambda: {"options": 3}, "options was 4"),
        (lambda: {"dtype": "float16"}, "dtype was float32"),
    ],
)
def test_a_different_request_is_neither_reused_nor_overwritten(change, message):
    request = {"model": tiny_model(), "facts": toy_facts(12), "out": "a.h5"}
    mi.capture(**request)
    before = Path("a.h5").read_bytes()
    with pytest.raises(mi.LumosError, match=message):
        mi.capture(**request | change())
    assert Path("a.h5").read_bytes() == before


def test_a_capture_under_a_users_hook_is_never_reused():
    model = tiny_model()
    blocks_of(model.hf)[0].register_forward_hook(lambda *_: None)
    assert mi.capture(model, TEXTS).path != mi.capture(model, TEXTS).path


def test_a_second_writer_is_refused_before_its_model_loads():
    Path("a.h5.parts").mkdir()
    with FileLock("a.h5.parts/lock"), pytest.raises(mi.LumosError, match="Another capture is writing"):
        mi.capture("./no-such-model", TEXTS, "a.h5")


def test_a_file_open_elsewhere_can_be_read_and_replaced():
    old = mi.capture(tiny_model(), TEXTS, "a.h5")
    before = old.read("resid_post", 2)
    code = "import h5py; f = h5py.File('a.h5', 'r+'); print('open', flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as notebook:
        notebook.stdout.readline()
        np.testing.assert_array_equal(mi.open_store("a.h5").read("resid_post", 2), before)
        new = mi.capture(tiny_model(seed=1), TEXTS, "a.h5", overwrite=True)
        notebook.communicate(b"\n")
    np.testing.assert_array_equal(old.read("resid_post", 2), before)
    assert not np.allclose(new.read("resid_post", 2), before)


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_store_that_is_written_over_while_open_is_refused(keeps_time):
    first = mi.capture(tiny_model(), TEXTS, "0.h5")
    states, before = first.read("resid_post", 1), first.path.stat()
    path = first.path.rename("moved.h5")
    assert np.array_equal(first.read("resid_post", 1), states)
    second = mi.capture(tiny_model(seed=1), TEXTS, "1.h5")
    path.write_bytes(second.path.read_bytes())
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(mi.LumosError, match="written over while it was open"):
        first.read("resid_post", 1)


def test_a_file_system_without_locks_warns_and_works(monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with pytest.warns(mi.LumosWarning, match="NFS"):
        assert len(mi.capture(tiny_model(), TEXTS, "a.h5")) == len(TEXTS)


def test_too_little_space_is_found_before_the_work(monkeypatch, computed):
    import shutil

    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(mi.LumosError, match="which has 1000 bytes free"):
        mi.capture(tiny_model(), toy_facts(12), "a.h5")
    assert not computed


def test_damaged_foreign_and_newer_files():
    store = mi.capture(tiny_model(), TEXTS, "a.h5")
    data = Path("a.h5").read_bytes()
    with h5py.File("a.h5") as file:
        offset = file["activations/resid_post/last"].id.get_chunk_info(0).byte_offset
    Path("flipped.h5").write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
    Path("cut.h5").write_bytes(data[: len(data) // 2])
    for name in ("flipped.h5", "cut.h5"):
        with pytest.raises(mi.LumosError, match="is damaged"):
            mi.open_store(name).read("resid_post", 0)
    Path("thesis.h5").write_text("precious")
    with pytest.raises(mi.LumosError, match="never replaces a file of yours"):
        mi.capture(tiny_model(), TEXTS, "thesis.h5")
    with pytest.raises(mi.LumosError, match="cannot be reused"):
        mi.capture(tiny_model(), TEXTS, "cut.h5")
    store.close()
    with h5py.File("a.h5", "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(mi.LumosError, match="Upgrade"):
        mi.open_store("a.h5")

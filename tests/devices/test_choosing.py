"""Choosing devices, sharing them out, and the faults of other systems, all by mocks."""

import errno
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lumos_mi as mi
from lumos_mi.experiments.sweep import steps
from lumos_mi.models import devices
from lumos_mi.models.loading import pretrained
from lumos_mi.training import checkpoints, trainer
from lumos_mi.training.batches import Example
from tests.models.test_streaming import saved
from tests.support import TEXTS, blocks_of, tiny_hf, tiny_model, tiny_tokenizer, toy_facts


def having(monkeypatch, **counts):
    monkeypatch.setattr(devices, "_count", lambda kind: counts.get(kind, 0))


def test_the_best_device_is_chosen_and_a_missing_one_is_named(monkeypatch):
    having(monkeypatch, cuda=2)
    assert [devices.choose_device(own) for own in (None, "cuda:1", "auto", "cpu")] == ["cuda", "cuda:1", "auto", "cpu"]
    for asked, message in {"cuda:2": "only 2", "mps": "none", "cuda:x": "named like", "gpu": "Unknown"}.items():
        with pytest.raises(mi.LumosError, match=message):
            devices.choose_device(asked)
    having(monkeypatch, mps=1)
    assert devices.choose_device("auto") == "mps"
    with pytest.raises(mi.LumosError, match="no float64"):
        mi.load_model(saved(tiny_hf("olmo2")), dtype="float64")
    with pytest.raises(mi.LumosError, match="trained on one device"):
        mi.diary(device="auto")


@pytest.mark.parametrize(("built", "advice"), [(None, "built without CUDA"), ("13.0", "CUDA 13.0, and the driver")])
def test_a_gpu_that_torch_cannot_use_is_a_warning(built, advice, monkeypatch, recwarn):
    having(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=b"GPU 0: NVIDIA A100"))
    with pytest.warns(mi.LumosWarning, match=advice):
        assert devices.choose_device(None) == "cpu"
    with pytest.raises(mi.LumosError, match=advice):
        devices.choose_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device(None) == "cpu" and not recwarn.list


def test_a_model_too_large_for_one_gpu_is_spread_over_all(monkeypatch):
    having(monkeypatch, cuda=4)
    monkeypatch.setattr(pretrained, "free_memory", lambda _: 200_000)
    chosen = []
    monkeypatch.setattr(pretrained, "_whole", lambda *given: chosen.append(given[3]) or tiny_hf("olmo2"))
    mi.load_model(saved(tiny_hf("olmo2")))
    assert chosen == ["auto"]


def test_a_jobs_memory_limit_counts(monkeypatch):
    Path("groups/job/step").mkdir(parents=True)
    Path("own").write_text("0::/job/step\n")
    for group, limit in (("job", "5000"), ("job/step", "max")):
        Path(f"groups/{group}/memory.max").write_text(f"{limit}\n")
        Path(f"groups/{group}/memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(devices, "_CGROUPS", Path("groups"))
    monkeypatch.setattr(devices, "_OWN_CGROUP", Path("own"))
    assert devices.free_memory("cpu") == 4000


def test_an_untrained_control_that_cannot_fit_is_refused_before_any_capture(monkeypatch):
    monkeypatch.setattr("lumos_mi.models.loading.untrained.free_memory", lambda _: 1000)
    with pytest.raises(mi.LumosError, match="Leave out untrained"):
        mi.study(tiny_model(), toy_facts(), untrained=True)
    assert not Path("activations").exists()


def test_every_accelerators_cache_is_emptied(monkeypatch):
    having(monkeypatch, mps=1)
    emptied = []
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append("mps"))
    devices.give_back()
    assert emptied == ["mps"]


def test_cudnn_attention_is_off_only_while_we_run():
    model, seen = tiny_model(), []
    blocks_of(model.hf)[0].register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    model.activations(TEXTS[0])
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_sweeps_workers_share_the_cores_and_the_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "4,5,7", "MKL_NUM_THREADS": "32"})
    monkeypatch.setattr("loky.cpu_count", lambda: 32)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    two, four = (steps.shares(count, divide_gpus=True) for count in (2, 4))
    assert [own["CUDA_VISIBLE_DEVICES"] for own in two + four] == ["4,7", "5", "4", "5", "7", "4"]
    threads = {f"{name}_NUM_THREADS": "8" for name in ("OMP", "MKL", "OPENBLAS")}
    assert steps.shares(4, divide_gpus=False) == [threads] * 4
    with ExitStack() as first:
        assert first.enter_context(steps.a_free_share(two, Path())) is two[0]
        with steps.a_free_share(two, Path()) as second:
            first.close()
            with steps.a_free_share(two, Path()) as third:
                assert (second, third) == (two[1], two[0])


def test_slow_checkpoints_are_spaced_further(monkeypatch):
    clock, saves = [0.0], []

    def step(*_):
        clock[0] += 10
        return 1.0

    def save(*_):
        saves.append(clock[0])
        clock[0] += 5

    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(trainer.Updater, "step", step)
    monkeypatch.setattr(checkpoints, "save_checkpoint", save)
    trainer.train(tiny_hf("olmo2"), tiny_tokenizer(), [Example([1, 2])], trainer.Recipe(1e-3, 1, 25), Path("model"))
    assert saves == [30, 135, 240]


def test_a_store_that_is_open_elsewhere_loses_nothing(monkeypatch):
    model = tiny_model()
    store, replace = mi.capture(model, TEXTS, "a.h5"), Path.replace

    def as_on_windows(source, target):
        if target.name == "a.h5":
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as windows, pytest.raises(mi.LumosError, match="on Windows it may be open"):
        windows.setattr(Path, "replace", as_on_windows)
        mi.capture(model, TEXTS[:2], "a.h5", overwrite=True)
    assert len(mi.open_store("a.h5")) == len(TEXTS) and list(Path("a.h5.parts").glob("*.npz"))

    def as_on_nfs(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr("h5py.File", as_on_nfs)
    with pytest.raises(mi.LumosError, match="replaced from another machine"):
        store.read("resid_post", 0)

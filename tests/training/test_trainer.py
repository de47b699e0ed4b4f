"""The trainer, against a plain transformers loop and against itself when interrupted."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import lumos_mi as mi
from lumos_mi.training import start, trainer
from lumos_mi.training.batches import Example, Mix, passes
from lumos_mi.training.checkpoints import through_snapshots
from lumos_mi.training.loss import SummedLoss
from lumos_mi.training.trainer import Recipe, train
from tests.support import child_path, tiny_hf, tiny_tokenizer

_rng = np.random.default_rng(0)
EXAMPLES = [Example(_rng.integers(2, 60, size).tolist(), 1 + size // 8) for size in _rng.integers(3, 60, 41).tolist()]
RECIPE = Recipe(1e-3, 8, epochs=2, weight_decay=0.1)


def trained(folder, family="opt", recipe=RECIPE):
    history = train(tiny_hf(family), tiny_tokenizer(), EXAMPLES, recipe, Path(folder))
    return load_file(f"{folder}/model.safetensors"), history


def summed_loss(hf, examples):
    """With the passes that it took."""
    parts = list(passes(mi.load_model(hf, tokenizer=tiny_tokenizer()), examples, len(examples)))
    return sum(map(SummedLoss(hf), parts)), parts


@pytest.mark.parametrize("way", ["trees", "stacks"])
@pytest.mark.parametrize("family", ["olmo2", "pythia", "opt_post_norm", "gpt2"])
def test_the_passes_add_up_to_transformers_loss_on_each_document_alone(family, way, monkeypatch):
    monkeypatch.setattr("lumos_mi.training.loss._ROWS", 100)
    if way == "stacks":
        monkeypatch.setattr("lumos_mi.models.backends.native.NativeBackend.attends_in_bands", False)
    # Some are copies, and some part ways with another where only one of the two is scored.
    examples = [*EXAMPLES, *EXAMPLES[:3], *(Example([*ids[:6], 7, 8], 2) for ids, _, _ in EXAMPLES[:20])]
    ours, parts = summed_loss(hf := tiny_hf(family), examples)
    tokens = sum(part.inputs["input_ids"].numel() for part in parts)
    assert len(parts) > 1 and (tokens < sum(len(ids) - 1 for ids, _, _ in examples)) == (way != "stacks")
    plain = sum(
        hf(torch.tensor([ids]), labels=torch.tensor([[-100] * first + ids[first:]])).loss * (len(ids) - first)
        for ids, first, _ in examples
    )
    assert ours.item() == pytest.approx(plain.item(), rel=1e-5)
    found, expected = (torch.autograd.grad(loss / 7, list(hf.parameters())) for loss in (ours, plain))
    assert all(torch.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in zip(found, expected, strict=True))


def test_every_example_is_presented_once_an_epoch():
    assert sorted(example for batch in RECIPE.batches(EXAMPLES) for example in batch) == sorted(EXAMPLES * 2)


def test_an_interrupted_run_ends_with_the_same_weights_dropout_and_all(monkeypatch):
    whole, history = trained("whole")
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "CHECKPOINT_SPACING", 0)
    calls, real = [], trainer.Updater.step

    def step(*arguments):
        calls.append(None)
        if len(calls) in (3, 9):
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(trainer.Updater, "step", step)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            trained("broken")
        assert not Path("broken").exists()
    for _ in range(2):
        resumed, again = trained("broken")
        assert len(calls) == 12 + 2 and again == history
        assert all(torch.equal(resumed[name], whole[name]) for name in whole)
    assert sorted(path.name for path in Path().iterdir()) == ["broken", "whole"]
    other, _ = trained("broken", recipe=Recipe(1e-3, 8, epochs=2, weight_decay=0.1, seed=1))
    assert not any(torch.equal(other[name], whole[name]) for name in whole if "fc1" in name)


def validated(folder, killed_at=None):
    """The first validation scores highest. With `killed_at` -1, none beats an earlier run's."""
    hf, seen = tiny_hf("opt"), []
    real = trainer.Updater.step

    def step(*arguments):
        if len(seen) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    def validate():
        seen.append(hf.lm_head.weight.detach().clone())
        return -abs(len(seen) - 1) if killed_at != -1 else -5

    with (
        mock.patch.object(trainer.Updater, "step", step),
        mock.patch.multiple(trainer, CHECKPOINT_SECONDS=0, CHECKPOINT_SPACING=0),
    ):
        train(hf, tiny_tokenizer(), EXAMPLES, RECIPE, Path(folder), validate)
    return seen


def test_a_killed_run_resumes_and_keeps_the_weights_that_validated_best():
    seen = validated("whole")
    job = "from tests.training.test_trainer import validated; validated('killed', 2)"
    ended = subprocess.run([sys.executable, "-c", job], env=os.environ | {"PYTHONPATH": child_path()})
    assert ended.returncode == -signal.SIGKILL
    (last,) = validated("killed", -1)
    assert torch.equal(last, seen[2]) and not torch.equal(seen[0], seen[2])
    assert Path("killed/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert torch.equal(AutoModelForCausalLM.from_pretrained("whole").lm_head.weight, seen[0])


def test_an_encoder_decoders_loss_is_transformers_own():
    hf = start.new_model("t5", tiny_tokenizer(), layers=2, width=32, seed=0)
    group = [Example([1, *ids], source=ids[::-2]) for ids, _, _ in EXAMPLES[:5]]
    plain = sum(hf(torch.tensor([s]), labels=torch.tensor([ids[1:]])).loss * (len(ids) - 1) for ids, _, s in group)
    assert summed_loss(hf, group)[0].item() == pytest.approx(plain.item(), rel=1e-5)


def test_running_out_of_memory_splits_the_batch_and_changes_no_update(monkeypatch):
    whole, history = trained("whole", "olmo2")
    monkeypatch.setattr("gc.collect", lambda: None)
    real, most = SummedLoss.forward, 128

    def starved(self, given):
        if given.inputs["input_ids"].numel() > most:
            raise torch.OutOfMemoryError
        return real(self, given)

    monkeypatch.setattr(SummedLoss, "forward", starved)
    with pytest.warns(mi.LumosWarning, match="more passes"):
        split, again = trained("split", "olmo2")
    assert [row["loss"] for row in again] == pytest.approx([row["loss"] for row in history], rel=1e-5)
    assert all(torch.allclose(split[name], whole[name], atol=1e-4) for name in whole)
    most = 0
    with pytest.warns(mi.LumosWarning), pytest.raises(mi.LumosError, match="a smaller model"):
        trained("never", "olmo2")


def test_a_strangers_folder_is_kept_and_divergence_is_an_error():
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    with pytest.raises(mi.LumosError, match="not a model that lumos_mi trained"):
        trained("mine")
    with pytest.raises(mi.LumosError, match="diverged"):
        trained("wild", recipe=Recipe(1e30, 8))
    assert Path("mine/notes.txt").exists() and not Path("wild").exists()


@pytest.mark.parametrize("architecture", ["olmo2", "neox", "opt"])
def test_a_new_model_is_an_ordinary_folder(architecture):
    tokenizer = start.new_tokenizer(["Bakor Selin was born in 1879."])
    hf = start.new_model(architecture, tokenizer, layers=2, width=32, seed=0)
    train(hf, tokenizer, EXAMPLES[:4], Recipe(1e-3, 4), Path("model"))
    text, ids = "Bakor Selin was born in 1879, in Łódź.", torch.tensor([EXAMPLES[0].ids])
    assert AutoTokenizer.from_pretrained("model").encode(text) == tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text and len(tokenizer.encode("Bakor Selin")) == 2
    assert torch.equal(AutoModelForCausalLM.from_pretrained("model")(ids).logits, hf(ids).logits)


def test_two_processes_under_accelerate_launch_give_what_one_does():
    whole, history = trained("one", "olmo2")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("job.py").write_text("from tests.training.test_trainer import trained\ntrained('two', 'olmo2')\n")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port), "job.py"]
    settings = {"PYTHONPATH": child_path(), "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}
    subprocess.run(launch, env=os.environ | settings, check=True, timeout=300)
    shared = load_file("two/model.safetensors")
    assert all(torch.allclose(shared[name], whole[name], atol=2e-5) for name in whole)
    losses = [row["loss"] for row in json.loads(Path("two/training.json").read_text())["history"]]
    assert losses == pytest.approx([row["loss"] for row in history], rel=1e-5)


def test_what_a_killed_training_left_half_written_is_cleared():
    Path(".m.tmp").mkdir()
    for name in (".m.tmp/.tmpAbC", ".m.checkpoint.safetensors.77.tmp"):
        Path(name).write_text("half a checkpoint")
    trained("m")
    assert [path.name for path in Path().iterdir()] == ["m"]


def test_snapshots_hold_the_weights_of_their_step_even_after_an_interruption(monkeypatch):
    def run(folder):
        hf, seen = tiny_hf("pythia"), []

        def validate():
            seen.append(hf.get_input_embeddings().weight.detach().clone())
            if folder == "broken" and len(seen) == 2 and not stops:
                stops.append(None)
                raise KeyboardInterrupt
            return 0.0

        train(hf, tiny_tokenizer(), EXAMPLES, RECIPE, Path(folder), validate, mix=mix, snapshots=True)
        kept = {step: hf.get_input_embeddings().weight.clone() for step in through_snapshots(Path(folder), hf)}
        return seen, kept

    stops, mix = [], Mix(list(range(1, 42)), EXAMPLES[:3], 2, 0.5)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(trainer, "CHECKPOINT_SPACING", 0)
    seen, whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    _, resumed = run("broken")
    assert list(whole) == list(resumed) == [5, 10, 12] and sorted(map(str, Path().iterdir())) == ["broken", "whole"]
    assert all(map(torch.equal, seen * 2, [*whole.values(), *resumed.values()]))

"""The training loop. Each step depends only on the seed and its number, so a resumed run ends as an unbroken one."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, PartialState

from lumos_mi.core.errors import InputError, LumosError, require_at_least
from lumos_mi.core.progress import notify, track
from lumos_mi.models.devices import AUTO, choose_device
from lumos_mi.training import checkpoints
from lumos_mi.training.batches import Example, Mix
from lumos_mi.training.update import SummedLoss, Updater

# Between checkpoints, training runs for this long at least, and for this many times as long as the last one took.
CHECKPOINT_SECONDS, CHECKPOINT_SPACING = 30.0, 20
_RECORDS = 50


@dataclass(frozen=True)
class Recipe:
    """AdamW, with a rate that rises over the first `warmup` of the steps and falls to zero over the last `cooldown`."""

    learning_rate: float
    batch_size: int
    epochs: int = 1
    weight_decay: float = 0.0
    warmup: float = 0.05
    cooldown: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf:
            raise InputError(f"The learning rate must be above 0, not {self.learning_rate}.")
        require_at_least("The batch size", self.batch_size, 1)
        require_at_least("The weight decay", self.weight_decay, 0)
        require_at_least("epochs", self.epochs, 1)

    def rate(self, step: int, steps: int) -> float:
        rising, falling = (step + 1) / max(self.warmup * steps, 1), (steps - step) / max(self.cooldown * steps, 1)
        return self.learning_rate * min(rising, falling, 1)

    def steps(self, examples: Sequence[Example]) -> int:
        return self.epochs * math.ceil(len(examples) / self.batch_size)

    def batches(self, examples: Sequence[Example], mix: Mix | None = None) -> Iterator[list[Example]]:
        """Every example exactly once an epoch, unless `mix` says otherwise."""
        mix, step = mix or Mix(), 0
        late = mix.late_examples(self.seed)
        for epoch in range(self.epochs):
            order = mix.order(len(examples), np.random.default_rng([self.seed, epoch]))
            for start in range(0, len(order), self.batch_size):
                joining = mix.late_per_step if step >= mix.late_from * self.steps(examples) else 0
                yield [*(examples[index] for index in order[start : start + self.batch_size]), *islice(late, joining)]
                step += 1


def training_device(asked: str | None) -> torch.device:
    """Under `accelerate launch`, each process has a device of its own."""
    if asked == AUTO:
        raise InputError("A model is trained on one device, such as cuda:1. To use several, run accelerate launch.")
    if (processes := PartialState()).num_processes == 1:
        return torch.device(choose_device(asked))
    if asked not in (None, processes.device.type):
        raise InputError(f"accelerate launch has put this process on {processes.device}, so leave out the device.")
    return torch.device("cpu") if processes.device.type == "cpu" else processes.device


def train(
    hf: Any,
    tokenizer: Any,
    examples: Sequence[Example],
    recipe: Recipe,
    folder: Path,
    validate: Callable[[], float] | None = None,
    *,
    staged: Path | None = None,
    mix: Mix | None = None,
    snapshots: bool = False,
    device: torch.device | None = None,
) -> checkpoints.History:
    """Train `hf`, save it to `folder`, and return the mean loss of a token along the way.

    `validate` scores `hf` ten times, and the weights that score highest are saved: the last of any that tie.
    With `snapshots`, the weights at each of those ten times are saved too.
    A folder that holds this very training is left as it is, and so is `hf`: load the result from the folder.
    With `staged`, a newly trained model is saved there instead, and `folder` stays as it is.
    Under `accelerate launch`, processes share each batch, so their number does not change the result.
    """
    key = checkpoints.key_of(hf, examples, asdict(recipe), validate is not None, mix, snapshots)
    target = staged or folder
    if (history := checkpoints.finished(target if target.exists() else folder, key)) is not None:
        notify(f"Reusing the model that was trained for {folder}.")
        return history
    accelerator, device = Accelerator(device_placement=False), device or training_device(None)
    hf.to(device).train().requires_grad_()
    groups = [
        {"params": [weight for weight in hf.parameters() if (weight.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, recipe.weight_decay), (False, 0.0))
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    progress = checkpoints.load_checkpoint(folder, key, hf, adam)
    done, history = progress.step, progress.history
    model, optimizer = accelerator.prepare(SummedLoss(hf), adam)
    updater = Updater(accelerator, model, optimizer, device)

    steps = recipe.steps(examples)
    batches: Iterator[tuple[int, list[Example]]] = islice(enumerate(recipe.batches(examples, mix)), done, None)
    if accelerator.is_main_process:
        tokens = sum(len(example.ids) for batch in recipe.batches(examples, mix) for example in batch)
        resumed = f", from step {done:,}" if done else ""
        notify(f"Training on {tokens:,} tokens in {steps:,} steps{resumed}. The device is {device}.")
        batches = track(batches, "Training", unit="step", total=steps - done)
    next_save, stretch = time.monotonic() + CHECKPOINT_SECONDS, math.ceil(steps / _RECORDS)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        for step, batch in batches:
            rng = np.random.default_rng([recipe.seed, step, accelerator.process_index])
            torch.manual_seed(int(rng.integers(2**62)))
            for group in optimizer.param_groups:
                group["lr"] = recipe.rate(step, steps)
            loss = updater.step(batch)
            if not math.isfinite(loss):
                raise LumosError(f"Training diverged at step {step + 1}. Lower the learning rate.")
            if step % stretch == 0:
                history.append({"step": step, "loss": 0.0})
            mean = history[-1]["loss"] + (loss - history[-1]["loss"]) / (step % stretch + 1)
            history[-1], progress.step = {"step": step + 1, "loss": mean}, step + 1
            is_due = progress.step % (5 * stretch) == 0 or progress.step == steps
            if validate and is_due and accelerator.is_main_process:
                _validate(hf, validate, progress)
            if snapshots and is_due and accelerator.is_main_process:
                checkpoints.save_snapshot(target, key, hf, progress.step)
            if accelerator.is_main_process and (began := time.monotonic()) >= next_save:
                checkpoints.save_checkpoint(folder, target, key, hf, adam, progress)
                ended = time.monotonic()
                next_save = ended + max(CHECKPOINT_SECONDS, CHECKPOINT_SPACING * (ended - began))
    hf.eval().load_state_dict(progress.best, strict=False)
    if accelerator.is_main_process:
        checkpoints.save_model(target, key, hf, tokenizer, asdict(recipe), history)
        checkpoints.discard_checkpoint(folder)
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    return history


def _validate(hf: Any, validate: Callable[[], float], progress: checkpoints.Progress) -> None:
    hf.eval()
    score = progress.history[-1]["validation"] = validate()
    hf.train()
    if score >= max(row.get("validation", -math.inf) for row in progress.history):
        progress.best = {name: weight.detach().to("cpu", copy=True) for name, weight in hf.named_parameters()}

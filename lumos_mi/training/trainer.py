"""The training loop. Each step depends only on the seed and its number, so a resumed run ends as an unbroken one."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, PartialState
from jaxtyping import Float, Int
from torch import Tensor

from lumos_mi.core.errors import InputError, LumosError, ModelError, require_at_least, warn
from lumos_mi.core.progress import notify, track
from lumos_mi.models.devices import AUTO, choose_device, give_back, ran_out
from lumos_mi.models.loading.load import load_model
from lumos_mi.models.row_model import RowModel
from lumos_mi.training import checkpoints
from lumos_mi.training.batches import Example, Mix, packed, passes
from lumos_mi.training.loss import SummedLoss

# Between checkpoints, training runs for this long at least, and for this many times as long as the last one took.
CHECKPOINT_SECONDS, CHECKPOINT_SPACING = 30.0, 20
_RECORDS = 50


class Updater:
    """Takes a loss and an optimiser that the accelerator has prepared."""

    def __init__(self, accelerator: Any, model: RowModel, loss: Any, optimizer: Any) -> None:
        self._accelerator, self._model, self._loss, self._optimizer = accelerator, model, loss, optimizer
        self._weights = list(loss.parameters())
        self._most_rows: int | None = None

    def step(self, batch: list[Example]) -> float:
        """Descend the mean loss of the batch's scored tokens, and return it."""
        while (loss := self._gradients_if_they_fit(batch)) is None:
            self._optimizer.zero_grad()
            give_back()
        self._accelerator.clip_grad_norm_(self._weights, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return float(self._accelerator.reduce(loss, "mean"))

    def _gradients_if_they_fit(self, batch: list[Example]) -> Float[Tensor, ""] | None:
        rows = self._most_rows or len(batch)
        try:
            return self._gradients(batch, rows)
        except (RuntimeError, MemoryError) as error:
            if not ran_out(error):
                raise
            # Other processes may already be waiting for this one's gradients, so it cannot start again alone.
            if rows == 1 or self._accelerator.num_processes > 1:
                advice = "Train a smaller model." if rows == 1 else "Lower the batch size, or use one process."
                raise ModelError(f"Memory ran out in training. {advice}") from error
        if self._most_rows is None:
            warn("Memory ran out, so each training batch now runs in more passes. The batch size is the same.")
        self._most_rows = rows // 2
        return None

    def _gradients(self, batch: list[Example], rows: int) -> Float[Tensor, ""]:
        accelerator = self._accelerator
        share = batch[accelerator.process_index :: accelerator.num_processes]
        # Gradients are averaged over processes. One that has no share of the last batch still takes part, for nothing.
        weight = bool(share) * accelerator.num_processes / sum(example.scored for example in batch)
        parts, losses = list(passes(self._model, share or batch[:1], rows)), []
        for part in parts:
            with nullcontext() if part is parts[-1] else accelerator.no_sync(self._loss):
                loss = weight * self._loss(part)
                accelerator.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()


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

    def places(self, count: int) -> Int[np.ndarray, "example"]:
        """How many examples the first epoch meets before each, where there is no mix."""
        return Mix().order(count, np.random.default_rng([self.seed, 0])).argsort()

    def batches(self, examples: Sequence[Example], mix: Mix | None = None, room: int = 0) -> Iterator[list[Example]]:
        """Every example exactly once an epoch, unless `mix` says otherwise. They are packed into `room` tokens."""
        mix, step = mix or Mix(), 0
        late = mix.late_examples(self.seed)
        for epoch in range(self.epochs):
            order = mix.order(len(examples), np.random.default_rng([self.seed, epoch]))
            for start in range(0, len(order), self.batch_size):
                joining = mix.late_per_step if step >= mix.late_from * self.steps(examples) else 0
                batch = [examples[index] for index in order[start : start + self.batch_size]]
                if room:
                    batch = packed(batch, examples, np.random.default_rng([self.seed, step, 0, 1]), room)
                yield [*batch, *islice(late, joining)]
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
    snapshots: bool | Sequence[int] = False,
    held_back: Collection[str] = (),
    packs: bool = False,
    device: torch.device | None = None,
) -> checkpoints.History:
    """Train `hf`, save it to `folder`, and return the mean loss of a token along the way.

    `validate` scores `hf` ten times, and the weights that score highest are saved: the last of any that tie.
    With `snapshots`, the weights at each of those ten times are saved too; or those after the steps that it lists.
    The weights that `held_back` names stay as they are until the mix's late examples join.
    With `packs`, most examples follow another one, as they would in pretraining.
    A folder that holds this very training is left as it is, and so is `hf`: load the result from the folder.
    With `staged`, a newly trained model is saved there instead, and `folder` stays as it is.
    Under `accelerate launch`, processes share each batch, so their number does not change the result.
    """
    room = packs * getattr(hf.config, "max_position_embeddings", 0)
    options = mix, snapshots, *sorted(held_back), *([room] if room else [])
    key = checkpoints.key_of(hf, examples, asdict(recipe), validate is not None, *options)
    target = staged or folder
    if (history := checkpoints.finished(target if target.exists() else folder, key)) is not None:
        notify(f"Reusing the model that was trained for {folder}.")
        return history
    accelerator, device = Accelerator(device_placement=False), device or training_device(None)
    hf.to(device).train().requires_grad_()
    kinds = defaultdict(list)
    for name, weight in hf.named_parameters():
        kinds[weight.ndim > 1, name in held_back].append(weight)
    late_from = (mix or Mix()).late_from * recipe.steps(examples)
    groups = [
        {"params": weights, "weight_decay": decays * recipe.weight_decay, "first_step": waits * late_from}
        for (decays, waits), weights in kinds.items()
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    progress = checkpoints.load_checkpoint(folder, key, hf, adam)
    done, history = progress.step, progress.history
    summed, optimizer = accelerator.prepare(SummedLoss(hf), adam)
    updater = Updater(accelerator, load_model(hf, tokenizer=tokenizer), summed, optimizer)

    steps = recipe.steps(examples)
    batches: Iterator[tuple[int, list[Example]]] = islice(enumerate(recipe.batches(examples, mix, room)), done, None)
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
                group["lr"] = recipe.rate(step, steps) * (step >= group["first_step"])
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
            is_kept = snapshots and is_due if isinstance(snapshots, bool) else progress.step in snapshots
            if is_kept and accelerator.is_main_process:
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

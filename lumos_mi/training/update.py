"""One update of the weights, from as many forward passes as padding and memory call for."""

from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import ModelError, warn
from lumos_mi.models.devices import give_back, ran_out
from lumos_mi.training.batches import Example, collate, of_like_length


class Updater:
    """Takes a model and an optimiser that the accelerator has prepared."""

    def __init__(self, accelerator: Any, model: Any, optimizer: Any, device: torch.device) -> None:
        self._accelerator, self._model, self._optimizer = accelerator, model, optimizer
        self._device = device
        self._most_rows: int | None = None

    def step(self, batch: list[Example]) -> float:
        """Descend the mean loss of the batch's scored tokens, and return it."""
        while (loss := self._gradients_if_they_fit(batch)) is None:
            self._optimizer.zero_grad()
            give_back()
        self._accelerator.clip_grad_norm_(self._model.parameters(), 1.0)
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
        passes = [
            group[at : at + rows] for group in of_like_length(share or batch[:1]) for at in range(0, len(group), rows)
        ]
        total = torch.zeros((), device=self._device)
        for index, examples in enumerate(passes, 1):
            with nullcontext() if index == len(passes) else accelerator.no_sync(self._model):
                loss = weight * self._model(*collate(examples, self._device))
                accelerator.backward(loss)
            total += loss.detach()
        return total

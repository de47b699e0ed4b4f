"""One update of the weights, from as many forward passes as padding and memory call for."""

from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from lumos_mi.core.errors import ModelError, warn
from lumos_mi.models.devices import give_back, ran_out
from lumos_mi.training.batches import IGNORED, Example, collate, of_like_length

_ROWS = 512


class _LinearCrossEntropy(torch.autograd.Function):
    """Unembedding, loss and both gradients in one reused buffer.

    Autograd would allocate four arrays of logits a step, which on a CPU costs more than the products do.
    """

    @staticmethod
    def forward(
        context: Any,
        states: Float[Tensor, "n d_model"],
        weight: Float[Tensor, "vocab d_model"],
        targets: Int[Tensor, "n"],
        buffer: Float[Tensor, "rows vocab"],
    ) -> Float[Tensor, ""]:
        loss, by_states, by_weight = states.new_zeros(()), torch.empty_like(states), torch.empty_like(weight)
        for start in range(0, len(states), len(buffer)):
            rows = slice(start, start + len(buffer))
            right = torch.arange(len(targets[rows])), targets[rows]
            scores = torch.mm(states[rows], weight.T, out=buffer[: len(targets[rows])])
            loss -= torch.log_softmax(scores, 1, out=scores)[right].sum()
            scores.exp_()[right] -= 1
            torch.mm(scores, weight, out=by_states[rows])
            by_weight.addmm_(scores.T, states[rows], beta=float(start > 0))
        context.gradients = by_states, by_weight
        return loss

    @staticmethod
    def backward(context: Any, outer: Float[Tensor, ""]) -> tuple[Tensor, Tensor, None, None]:
        by_states, by_weight = context.gradients
        del context.gradients
        return by_states.mul_(outer), by_weight.mul_(outer), None, None


class SummedLoss(torch.nn.Module):
    """Unembeds only the positions that are scored."""

    def __init__(self, hf: Any) -> None:
        super().__init__()
        self.hf = hf
        self._buffer: Tensor | None = None

    def forward(
        self, inputs: Int[Tensor, "row pos"], targets: Int[Tensor, "row pos"], sources: Int[Tensor, "row source"]
    ) -> Float[Tensor, ""]:
        if self.hf.config.is_encoder_decoder:
            given = {"input_ids": sources.clamp(min=0), "attention_mask": sources != IGNORED}
            logits = self.hf(**given, decoder_input_ids=inputs, use_cache=False).logits
            return cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        scored, head = targets != IGNORED, self.hf.get_output_embeddings()
        states = self.hf.base_model(input_ids=inputs, use_cache=False).last_hidden_state[scored]
        if not states.is_cpu or head.bias is not None or torch.is_autocast_enabled("cpu"):
            return cross_entropy(head(states).float(), targets[scored], reduction="sum")
        if self._buffer is None:
            self._buffer = states.new_empty(_ROWS, len(head.weight))
        return _LinearCrossEntropy.apply(states, head.weight, targets[scored], self._buffer)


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

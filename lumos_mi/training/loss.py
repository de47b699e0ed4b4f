"""The next-token loss. A small model with a real vocabulary spends most of its time here."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from lumos_mi.training.batches import IGNORED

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

"""Work that a replayed block's MLP can be spared. Both shortcuts are hooks, so the model itself stays as it is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lumos_mi.models.backends.native import Hook


@contextmanager
def _given_less(
    module: nn.Module, less: Callable[[Tensor], Tensor], finish: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """The module gets `less` of its input, and its output is made by `finish`, from the whole input and its own."""
    inputs: list[Tensor] = []

    def before(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        inputs.append(args[0])
        return less(args[0])

    after = Hook(lambda _, args, output: finish(inputs.pop(), output))
    with module.register_forward_pre_hook(Hook(before)), module.register_forward_hook(after, prepend=True):
        yield


@contextmanager
def spared(mlp: nn.Module, needed: Int[Tensor, "node"] | None) -> Iterator[None]:
    """Run the MLP only on the nodes that are `needed`, and GPT-2's GELU as one operation instead of eight."""
    with ExitStack() as hooks:
        for activation in (own for own in mlp.children() if type(own) is NewGELUActivation):
            hooks.enter_context(
                _given_less(activation, lambda x: x[:0], lambda x, _: nn.functional.gelu(x, approximate="tanh"))
            )
        if needed is not None:
            hooks.enter_context(
                _given_less(
                    mlp,
                    lambda x: x.index_select(1, needed.to(x.device)),
                    lambda x, output: torch.zeros_like(x).to(output).index_copy(1, needed.to(output.device), output),
                )
            )
        yield

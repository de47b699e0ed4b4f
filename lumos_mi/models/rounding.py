"""How far half precision moves a model's results: a few rows are run again, one block at a time in float32."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lumos_mi.core.errors import warn
from lumos_mi.models.backends.base import Backend, Passive
from lumos_mi.models.backends.streamed import Weights, set_weights
from lumos_mi.models.engine.engine import Engine
from lumos_mi.models.engine.threads import Turn
from lumos_mi.models.interventions import points
from lumos_mi.prompts.rows import Row

# Of a long answer, only this many tokens are compared.
_MOST_TOKENS = 16


class RoundingError(NamedTuple):
    """Half precision against float32, at the tokens of some answers, or else at the likeliest token after a prompt.

    Attributes:
        mean, largest: The absolute difference in a token's log-probability, in nats.
        same_top: The share of the tokens' places at which the likeliest token is the same.
        state: The mean error of the last layer's state there, relative to its length.
    """

    dtype: str
    rows: int
    tokens: int
    mean: float
    largest: float
    same_top: float
    state: float

    def __str__(self) -> str:
        return (
            f"The model ran in {self.dtype}, and {self.rows} of its inputs were run again in float32. Over "
            f"{self.tokens} tokens, log-probabilities differ by {self.mean:.2g} nats on average and {self.largest:.2g} "
            f"at most, and the likeliest token is the same for {self.same_top:.0%}. The last layer's states differ by "
            f"{self.state:.1%}."
        )


def rounding_error(engine: Engine, rows: Sequence[Row]) -> RoundingError:
    spans = [[position - 1 for position in row.scored[-_MOST_TOKENS:]] or [len(row.ids) - 1] for row in rows]
    at = points((index, position) for index, span in enumerate(spans) for position in span)

    states = engine.final_states(rows, at)
    with _in_float32(engine.backend):
        exact_states = engine.final_states(rows, at)
    # The readout is in float32 already, with the digits that its files hold.
    with engine.backend.running():
        logprobs, exact = engine.backend.unembed(torch.cat([states, exact_states])).log_softmax(-1).cpu().chunk(2)
    tops = exact.argmax(-1)
    tokens = [(*rows[row].ids, int(top))[position + 1] for (row, position), top in zip(at.tolist(), tops, strict=True)]
    errors = (logprobs - exact)[np.arange(len(at)), tokens].abs()
    return RoundingError(
        str(engine.backend.dtype).removeprefix("torch."),
        len(rows),
        len(at),
        float(errors.mean()),
        float(errors.max()),
        float((logprobs.argmax(-1) == tops).float().mean()),
        float(((states - exact_states).norm(dim=-1) / exact_states.norm(dim=-1)).mean()),
    )


def _units(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The blocks, and the modules with weights that lie outside them."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) or list(child.parameters(recurse=False)):
            yield f"{path}{name}", child
        else:
            yield from _units(child, f"{path}{name}.")


@contextmanager
def _in_float32(backend: Backend) -> Iterator[None]:
    """Each unit has float32 weights while it runs. They are read from the model's files, if those still match it."""
    files, held = backend.files, dict[nn.Module, Weights]()
    if files is not None and not backend.is_streamed and files.changed():
        warn("The model's files have changed since it was loaded, so its error leaves out the rounding of the weights.")
        files = None
    # A tied weight is in the files under its first name.
    first_names = {weight: name for name, weight in backend.hf.named_parameters()}
    # Each block's weights take the place of the last one's, since new memory costs more to get than to fill.
    spare: dict[tuple[Any, ...], Tensor] = {}

    def exact(path: str, own: str, weight: Tensor) -> Tensor:
        # An adapter keeps the module that it wraps as `base_layer`.
        names = (name.replace(".base_layer", "") for name in (f"{path}.{own}", first_names.get(weight, "")))
        found = next(filter(files.__contains__, names), None) if files is not None else None
        if files is not None and found and (weight.is_meta or files[found].dtype != weight.dtype):
            stored = files.read(found, torch.float32)
            if weight.is_meta or torch.equal(stored.to(weight.dtype), weight.cpu()):
                return stored.to(weight.device)
        if (key := (own, weight.shape, weight.device)) in spare:
            return spare[key].copy_(weight)
        wide = weight.detach().to(torch.float32, copy=True)
        return spare.setdefault(key, wide) if "." in own else wide

    def widen(path: str, unit: nn.Module, args: Any) -> None:
        held[unit] = dict(unit.named_parameters())
        wide = {own: nn.Parameter(exact(path, own, weight), requires_grad=False) for own, weight in held[unit].items()}
        set_weights(unit, wide)

    def narrow(unit: nn.Module, *_: Any) -> None:
        set_weights(unit, held.pop(unit, {}))

    with Turn(), ExitStack() as undo:
        undo.callback(setattr, backend, "widened_by", None)
        backend.widened_by = threading.current_thread()
        for path, unit in _units(backend.hf):
            undo.callback(narrow, unit)
            undo.enter_context(unit.register_forward_pre_hook(Passive(widen, path)))
            undo.enter_context(unit.register_forward_hook(Passive(narrow), prepend=True, always_call=True))
        yield

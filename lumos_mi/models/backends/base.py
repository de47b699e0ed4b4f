"""The interface that the three backends share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lumos_mi.core.errors import ModelError
from lumos_mi.models.families import family_of, missing_sites
from lumos_mi.models.fingerprint import identify, parameter_hashes
from lumos_mi.models.packing import Batch
from lumos_mi.models.passes import Points
from lumos_mi.models.precision import WideReadout
from lumos_mi.models.taps import Taps
from lumos_mi.models.weight_files import WeightFiles
from lumos_mi.prompts.rows import Row


class Passive(partial[Any]):
    """Marks a hook of ours that only supplies weights, and so is no reason to distrust a run."""


class Backend(ABC):
    """Runs a batch, and visits its taps on the way.

    Attributes:
        hf: The transformers model that holds the weights.
        missing: Sites that the model lacks, with the reason.
        encoder_layers: How many of the layers are an encoder's.
        separator: The tokens that part an encoder-decoder's input from its output.
        files: Where the weights were read from, if that is known and they may be needed again.
        is_widened: Whether a half-precision model is being run in float32, to measure its error.
    """

    name: str
    encoder_layers = 0
    separator: tuple[int, ...] = ()
    files: WeightFiles | None = None
    is_streamed = is_widened = False
    unembeds_in_float32 = True

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.config = hf.config.get_text_config()
        self.n_layers: int = self.config.num_hidden_layers
        self.missing = missing_sites(self.config)
        self.wide = WideReadout()

    @abstractmethod
    def forward(self, batch: Batch, taps: Taps) -> None:
        """Run as far as the taps' last stop."""

    def forward_each(self, passes: Iterable[tuple[Batch, Taps]], memory: float) -> Iterator[tuple[Batch, Taps]]:
        """Each pass, once it has been made. Those that are under way together may hold `memory` bytes."""
        for batch, taps in passes:
            self.forward(batch, taps)
            yield batch, taps

    def readout(self) -> list[nn.Module]:
        """The modules from the last block's output to the logits. Call them: their weights may be offloaded."""
        paths = (path.rpartition(".") for path in family_of(self.config).readout)
        modules = (getattr(self.hf.get_submodule(parent), name) for parent, _, name in paths)
        return [*(module for module in modules if module is not None), self.hf.get_output_embeddings()]

    def through(self, modules: Sequence[nn.Module], states: Float[Tensor, "n width"]) -> Float[Tensor, "n out"]:
        """States through some modules of the readout, in float32 or better."""
        if self.dtype.itemsize < 4:
            return self.wide.through(modules, states.to(self.device, torch.float32))
        states = states.to(self.device, self.dtype)
        for module in modules:
            states = module(states)
        return states

    def unembed(self, states: Float[Tensor, "n d_model"]) -> Float[Tensor, "n vocab"]:
        """Logits from residual states, through the final norm."""
        return self.through(self.readout(), states)

    def embed(self, ids: Int[Tensor, "token"]) -> Float[Tensor, "token width"]:
        return self.hf.get_input_embeddings()(ids[None].to(self.device))[0].detach()

    def some_logits(self, states: Float[Tensor, "n d_model"], tokens: list[int]) -> Float[Tensor, "n token"]:
        return torch.cat([self.unembed(part)[:, tokens] for part in states.split(128)])

    def attention(self, batch: Batch, taps: Taps) -> Float[Tensor, "layer head query key"]:
        """The attention patterns of a batch of one row."""
        raise self.cannot("read attention patterns")

    def cannot(self, what: str) -> ModelError:
        return ModelError(f'The {self.name} backend cannot {what}. Load the model with backend="native".')

    def require_predictions(self, rows: Sequence[Row], at: Points) -> None:  # noqa: B027 (a decoder predicts everywhere)
        """Refuse points whose states predict no next token."""

    def require_visited(self, taps: Taps) -> None:
        """Each read and write must have been made, once and in its turn."""
        if taps.visits != (stops := taps.stops()):
            wrong = [place for place in stops if taps.visits.count(place) != 1] or stops
            raise ModelError(
                f"The model did not pass through {wrong[0][1]} at layer {wrong[0][0]} exactly once, in its turn, so a "
                "read or an edit there would be wrong. A replaced forward must call each of its modules once, as in "
                "self.mlp(x) and not self.mlp.forward(x)."
            )

    def plain_logits(self, ids: Int[Tensor, "1 token"]) -> Float[Tensor, "token vocab"]:
        """The model's own forward pass, to check the rest against."""
        return self.hf(input_ids=ids.to(self.device), use_cache=False).logits[0]

    def can_pack(self, depth: int) -> bool:
        """Whether `forward` takes trees whose rows are up to `depth` tokens long."""
        return False

    @property
    def attends_in_bands(self) -> bool:
        """Whether attention over a tree costs less than the square of its nodes."""
        return False

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights are on no device until their module runs."""
        device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.hf.get_input_embeddings().weight.dtype

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.is_widened else self.stored_dtype

    @property
    def is_precise(self) -> bool:
        """Whether it computes in float32 or better."""
        return self.dtype.itemsize >= 4 and not torch.is_autocast_enabled(self.device.type)

    def has_user_hooks(self) -> bool:
        """Whether someone else's hooks may change the run. transformers' own only record outputs."""
        tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        tables += [table for m in self.hf.modules() for table in (m._forward_hooks, m._forward_pre_hooks)]
        return not all(_is_idle(hook) for table in tables for hook in table.values())

    def parameter_hashes(self) -> dict[str, str]:
        return parameter_hashes(self.hf)

    def weights(self) -> dict[str, Any]:
        """What identifies the weights now."""
        count = sum(parameter.numel() for parameter in self.hf.parameters())
        return {"parameters": count, **identify(self.parameter_hashes()), "processed": False}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation mode, without gradients or compiled code. Each module gets its own mode back."""
        training = [module for module in self.hf.modules() if module.training]
        had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        try:
            # cuDNN's attention makes a new plan for each shape, and nearly every batch has a shape of its own.
            torch.backends.cuda.enable_cudnn_sdp(False)
            for module in training:
                module.training = False
            with torch.no_grad(), _uncompiled():
                yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
            for module in training:
                module.training = True


def _is_idle(hook: Any) -> bool:
    """Gradient checkpointing leaves a hook behind that only marks the embeddings as needing gradients."""
    if isinstance(hook, Passive):
        return True
    owner = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return owner == "transformers" or (owner == "peft" and hook.__name__ == "make_inputs_require_grad")


def _uncompiled() -> AbstractContextManager[Any]:
    """Compiled code never calls a hook that was attached after its first run. Nothing is compiled without dynamo."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()

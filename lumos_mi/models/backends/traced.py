"""nnsight, through its traces."""

from operator import attrgetter
from typing import Any

# nnsight gives every object a `save`, after which this module, which HTTP clients need, fails to import.
import anyio.streams.tls  # noqa: F401
import torch
from jaxtyping import Int
from torch import Tensor

from lumos_mi.core.sites import SITES
from lumos_mi.models.backends.base import Backend
from lumos_mi.models.engine.packing import Batch
from lumos_mi.models.engine.taps import Taps
from lumos_mi.models.families import family_of, native_sites


def build_envoy(hf: Any) -> Any:
    """The bare wrapper, which neither moves the model nor touches a tokenizer."""
    # Importing nnsight patches torch and every Python object, so only those who ask for it get that.
    from nnsight import NNsight

    return NNsight(hf)


class TracedBackend(Backend):
    name = "nnsight"

    def __init__(self, envoy: Any) -> None:
        super().__init__(envoy._module)
        self.envoy = envoy
        self.family = family_of(self.config)
        self.missing |= native_sites()

    def forward(self, batch: Batch, taps: Taps) -> None:
        ids = torch.from_numpy(batch.ids).to(self.device)
        steps = [(layer, site, self._module(layer, site), SITES[site].is_input) for layer, site in taps.stops()]
        with self.envoy.trace(**self.inputs(ids)) as tracer:
            for layer, site, module, is_input in steps:
                if is_input:
                    module.input = taps.visit(layer, site, module.input)
                elif isinstance(module.output, tuple):
                    module.output = (taps.visit(layer, site, module.output[0]), *module.output[1:])
                else:
                    module.output = taps.visit(layer, site, module.output)
            # A remote host works on a copy of the taps, and sends back only what is saved.
            found = taps.found.save()  # type: ignore[attr-defined]
            tracer.stop()
        taps.found = found

    def inputs(self, ids: Int[Tensor, "row token"]) -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}

    def _module(self, layer: int, site: str) -> Any:
        block = attrgetter(self.family.blocks)(self.envoy)[layer]
        module = SITES[site].module
        return block if module is None else attrgetter(getattr(self.family, module))(block)

    def has_user_hooks(self) -> bool:
        return bool(self.envoy._edits) or super().has_user_hooks()

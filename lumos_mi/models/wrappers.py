"""The transformers model inside what people hold after training or compiling it."""

from typing import Any

from torch import nn

from lumos_mi.models.adapters import require_within_layers


def libraries_of(model: Any) -> set[str]:
    """By name, so that no library is imported for a user who has not imported it."""
    return {kind.__module__.partition(".")[0] for kind in type(model).__mro__}


def unwrapped(model: Any) -> Any:
    """It shares its modules with the wrapper, so an adapter that is switched there is switched here too."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(model, nn.Module) and "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod)
    if libraries_of(model) & {"peft", "transformers"}:
        for name, config in getattr(model, "peft_config", {}).items():
            require_within_layers(name, config)
    if "peft" not in libraries_of(model):
        return model
    return unwrapped(model.get_base_model() if hasattr(type(model), "get_base_model") else model.base_model.model)

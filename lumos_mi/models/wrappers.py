"""The transformers model inside what people hold after training or compiling it."""

from typing import Any

from torch import nn

from lumos_mi.core.errors import ModelError


def libraries_of(model: Any) -> set[str]:
    """By name, so that no library is imported for a user who has not imported it."""
    return {kind.__module__.partition(".")[0] for kind in type(model).__mro__}


def unwrapped(model: Any) -> Any:
    """It shares its modules with the wrapper, so an adapter that is switched there is switched here too."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(model, nn.Module) and "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod)
    if "peft" not in libraries_of(model):
        return model
    for name, config in model.peft_config.items():
        if config.is_prompt_learning or config.peft_type == "XLORA" or getattr(config, "alora_invocation_tokens", None):
            raise ModelError(
                f"The adapter {name!r} ({config.peft_type.value}) works on the input, outside the layers, so it "
                "would be ignored here. Adapters within the layers, such as LoRA and IA3, can be used."
            )
    return unwrapped(model.get_base_model() if hasattr(type(model), "get_base_model") else model.base_model.model)

"""PEFT adapters: a folder that holds one, alone or beside its base model, and the kinds that can be used."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils import CONFIG_NAME, find_adapter_config_file

from lumos_mi.core.errors import ModelError
from lumos_mi.models.loading.weight_files import require_fitting


class Adapter(NamedTuple):
    """An adapter's folder or hub id, and that of the model which it goes on."""

    name: str
    revision: str | None
    base: str
    base_revision: str | None
    config: Any


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """As in transformers, a folder that has a config.json is its adapter's base, whatever the adapter names."""
    try:
        if find_adapter_config_file(name, revision=revision) is None:
            return None
    except OSError:
        # Loading the model's own config will say what is wrong with the name.
        return None
    from peft import PeftConfig

    require_within_layers(name, config := PeftConfig.from_pretrained(name, revision=revision))
    if (Path(name) / CONFIG_NAME).is_file():
        return Adapter(name, revision, name, revision, config)
    if not (base := config.base_model_name_or_path) or (_is_path(base) and not (Path(base) / CONFIG_NAME).is_file()):
        raise ModelError(
            f"{name} holds an adapter, and its base model ({base or 'not named'}) cannot be found. Set "
            "base_model_name_or_path in its adapter_config.json."
        )
    return Adapter(name, revision, base, None if _is_path(base) else config.revision, config)


def _is_path(name: str) -> bool:
    return Path(name).is_absolute() or name.startswith(".") or Path(name).exists()


def require_within_layers(name: str, config: Any) -> None:
    if config.is_prompt_learning or config.peft_type == "XLORA" or getattr(config, "alora_invocation_tokens", None):
        raise ModelError(
            f"The adapter {name!r} ({config.peft_type.value}) works on the input, outside the layers, so it "
            "would be ignored here. Adapters within the layers, such as LoRA and IA3, can be used."
        )


def add_adapter(hf: Any, adapter: Adapter) -> None:
    from peft import load_peft_weights

    if Path(adapter.name).is_dir() and not any(Path(adapter.name).glob("adapter_model.*")):
        raise ModelError(f"{adapter.name} has an adapter_config.json, and no adapter_model.safetensors to go with it.")
    stored = load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
    # peft saves DoRA's magnitudes under a shorter name, by which transformers would not find them.
    weights = {f"{key}.weight" if key.endswith("lora_magnitude_vector") else key: own for key, own in stored.items()}
    report = hf.load_adapter(peft_config=adapter.config, adapter_state_dict=weights, ignore_mismatched_sizes=True)
    # A weight that two modules share is saved under one of its names.
    named = dict(hf.named_parameters(remove_duplicate=False))
    loaded = {weight for key, weight in named.items() if key not in report.missing_keys}
    missing = [key for key in report.missing_keys if named.get(key) not in loaded]
    reshaped = [key for key, *_ in report.mismatched_keys]
    require_fitting(f"The adapter in {adapter.name}", missing, reshaped, report.unexpected_keys)

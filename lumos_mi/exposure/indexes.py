"""Which of infini-gram's indexes holds a model's training data."""

from lumos_mi.core.errors import InputError
from lumos_mi.models.aliases import resolve_alias

_PILE, _OLMO_MIX = "v4_piletrain_llama", "v4_olmo-mix-1124_llama"
_EVERY_STAGE = {
    "allenai/OLMo-2-1124-13B-Instruct": "v4_olmo-2-1124-13b-instruct_llama",
    "allenai/OLMo-2-0325-32B-Instruct": "v4_olmo-2-0325-32b-instruct_llama",
}


def index_for(model: str) -> tuple[str, str]:
    """The index, and why it is only the closest: "" if it is the model's own. Both are "" for an unknown model."""
    name = resolve_alias(model)
    if name in _EVERY_STAGE:
        return _EVERY_STAGE[name], ""
    if name.startswith("EleutherAI/pythia-"):
        return _PILE, "no index holds the deduplicated Pile" if "deduped" in name else ""
    if name.startswith("allenai/OLMo-2-"):
        return _OLMO_MIX, "it holds the first stage of OLMo 2's training data, and not the later ones"
    return "", ""


def choose_index(index: str, model: str | None) -> tuple[str, str]:
    """The index to ask, and why its counts are only a proxy for the model's exposure: "" if they are not."""
    fitting, shortfall = index_for(model) if model else ("", "")
    if index == "auto" and not fitting:
        known = f"No index is known to fit {model}" if model else "Choosing an index takes a model"
        raise InputError(f"{known}. Give a Pythia or OLMo 2 model, or name an index, such as {_PILE}.")
    if index in ("auto", fitting):
        return fitting, f"{fitting} is only the closest index to {model}: {shortfall}." if shortfall else ""
    if not model:
        return index, f"No model was named, so {index} is not taken for any model's training data."
    closest = f"; the closest is {fitting}" if fitting else ""
    return index, f"{index} is not known to be {model}'s training data{closest}."

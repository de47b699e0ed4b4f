"""Short names for the models that lumos_mi is built round."""

_PYTHIA = ("14m", "31m", "70m", "160m", "410m", "1b", "1.4b", "2.8b", "6.9b", "12b")
_OLMO2 = {"1b": "0425-1B", "7b": "1124-7B", "13b": "1124-13B", "32b": "0325-32B"}
_OPT = ("125m", "350m", "1.3b", "2.7b", "6.7b", "13b")

ALIASES = {
    **{f"pythia-{size}": f"EleutherAI/pythia-{size}" for size in _PYTHIA},
    **{f"pythia-{size}-deduped": f"EleutherAI/pythia-{size}-deduped" for size in _PYTHIA[2:]},
    **{f"olmo2-{size}": f"allenai/OLMo-2-{name}" for size, name in _OLMO2.items()},
    **{f"olmo2-{size}-instruct": f"allenai/OLMo-2-{name}-Instruct" for size, name in _OLMO2.items()},
    **{f"opt-{size}": f"facebook/opt-{size}" for size in _OPT},
    **{f"flan-t5-{size}": f"google/flan-t5-{size}" for size in ("small", "base", "large", "xl")},
    "smollm2-135m-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


def resolve_alias(name: str) -> str:
    """The hub id for an alias, in any case and with or without the hyphen in "OLMo-2"; else the name."""
    by_hub_name = {hub_id.split("/")[1].lower(): hub_id for hub_id in ALIASES.values()}
    key = name.lower()
    return ALIASES.get(key.replace("olmo-2", "olmo2")) or by_hub_name.get(key, name)

"""The family table: all that lumos_mi knows about particular architectures."""

from dataclasses import dataclass, replace
from typing import Any

from lumos_mi.core.errors import ModelError
from lumos_mi.core.sites import SITES, Site


@dataclass(frozen=True)
class Family:
    """Module paths in a transformers causal language model.

    Attributes:
        blocks: The list of blocks, from the model's root.
        readout: What lies between the last block and the unembedding. Absent modules are passed over.
        attn_out: Within a block, the module whose output attention really adds to the stream.
        mlp_out: The same for the MLP.
        z: Within a block, the projection whose input is the heads' outputs side by side.
        cache_argument: The block's keyword for the key-value cache.
    """

    blocks: str
    readout: tuple[str, ...]
    attn_out: str
    mlp_out: str
    z: str
    cache_argument: str = "past_key_values"

    def path(self, site: Site, layer: int) -> str:
        """The module whose input or output is the site."""
        block = f"{self.blocks}.{layer}"
        return block if site.module is None else f"{block}.{getattr(self, site.module)}"


# These sites exist only where the stream is the sum of what attention and the MLP add to it.
ADDITIVE_SITES = ("attn_out", "resid_mid", "mlp_out")

_LLAMA = Family("model.layers", ("model.norm",), "self_attn", "mlp", "self_attn.o_proj")

FAMILIES = {
    # OLMo 2 normalises each sublayer's output before adding it, so the norms' outputs are what counts.
    **dict.fromkeys(
        ("olmo2", "olmo3"), replace(_LLAMA, attn_out="post_attention_layernorm", mlp_out="post_feedforward_layernorm")
    ),
    "gpt_neox": Family(
        "gpt_neox.layers", ("gpt_neox.final_layer_norm",), "attention", "mlp", "attention.dense", "layer_past"
    ),
    "gpt2": Family("transformer.h", ("transformer.ln_f",), "attn", "mlp", "attn.c_proj"),
    "opt": Family(
        "model.decoder.layers",
        ("model.decoder.final_layer_norm", "model.decoder.project_out"),
        "self_attn",
        "fc2",
        "self_attn.out_proj",
    ),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        raise ModelError(
            f"The model is of the {config.model_type!r} family, and the family table has {', '.join(FAMILIES)}. "
            'backend="transformer_lens" reaches many other decoder-only families.'
        )
    return FAMILIES[config.model_type]


def missing_sites(config: Any, *, parallel: bool = False) -> dict[str, str]:
    """The sites that this model lacks, each with the reason."""
    missing = {name: "it has no encoder to attend to" for name, site in SITES.items() if site.is_cross}
    if not getattr(config, "do_layer_norm_before", True):
        reason = "it normalises the stream after each addition, so the stream is not a sum of its parts"
        return missing | dict.fromkeys(ADDITIVE_SITES, reason)
    if parallel or getattr(config, "use_parallel_residual", False):
        return missing | {
            "resid_mid": "its attention and MLP both read resid_pre and run in parallel, so no state lies "
            "between them. Use resid_pre, attn_out, mlp_out or resid_post"
        }
    return missing

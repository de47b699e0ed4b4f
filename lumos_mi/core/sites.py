"""Sites: the places in a block at which states can be read and changed. A new site is one row of `SITES`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lumos_mi.core.errors import require_choice

SiteName = Literal[
    "resid_pre",
    "q",
    "k",
    "v",
    "pattern",
    "z",
    "result",
    "attn_out",
    "resid_mid",
    "cross_z",
    "cross_attn_out",
    "neurons",
    "mlp_out",
    "resid_post",
]


class Sizes(NamedTuple):
    """A model's dimensions. With grouped keys, there are fewer `key_heads` than `heads`."""

    d_model: int
    heads: int
    key_heads: int
    d_head: int
    neurons: int


@dataclass(frozen=True)
class Site:
    """Users name a site by a string, and `Site.named` looks it up.

    Attributes:
        module: The field of a model's `Family` that names the module, or None for the block itself.
        is_input: Whether the state is that module's input, rather than its output.
        parts: What the state is made of, side by side, if it has parts that can be changed one at a time.
        each: What one head holds: `d_head` numbers, a vector of the stream, or a weight for each position.
        hook: TransformerLens's name for it within a block, where that is not "hook_" and the name.
        is_cross: Whether it belongs to a decoder's attention to an encoder.
        is_attended: Whether it is a key or a value, which later tokens read in this same layer.
        is_native: Whether only the native backend reaches it.
    """

    name: str
    module: str | None = None
    is_input: bool = False
    parts: Literal["head", "neuron"] | None = None
    each: Literal["d_head", "d_model", "position"] = "d_head"
    hook: str | None = None
    is_cross: bool = False
    is_attended: bool = False
    is_native: bool = False

    @staticmethod
    def named(name: str) -> "Site":
        require_choice("site", name, SITES)
        return SITES[name]

    @property
    def is_residual(self) -> bool:
        return self.module is None

    def shape(self, sizes: Sizes, positions: int = 1) -> tuple[int, int]:
        """How many parts a state has, and the size of each. A pattern has a weight for each of `positions`."""
        if self.parts != "head":
            return (sizes.neurons, 1) if self.parts else (1, sizes.d_model)
        size = {"d_head": sizes.d_head, "d_model": sizes.d_model, "position": positions}[self.each]
        return sizes.key_heads if self.is_attended else sizes.heads, size

    def hook_name(self, layer: int) -> str:
        return f"blocks.{layer}.{self.hook or f'hook_{self.name}'}"


# In the order that a block computes them.
SITES = {
    site.name: site
    for site in (
        Site("resid_pre", is_input=True),
        Site("q", "q", parts="head", hook="attn.hook_q", is_native=True),
        Site("k", "k", parts="head", hook="attn.hook_k", is_attended=True, is_native=True),
        Site("v", "v", parts="head", hook="attn.hook_v", is_attended=True, is_native=True),
        Site("pattern", "attention", parts="head", each="position", hook="attn.hook_pattern", is_native=True),
        Site("z", "z", is_input=True, parts="head", hook="attn.hook_z"),
        Site("result", "z", parts="head", each="d_model", hook="attn.hook_result", is_native=True),
        Site("attn_out", "attn_out"),
        Site("resid_mid"),
        Site("cross_z", "cross_z", is_input=True, parts="head", hook="cross_attn.hook_z", is_cross=True),
        Site("cross_attn_out", "cross_attn_out", is_cross=True),
        Site("neurons", "neurons", is_input=True, parts="neuron", hook="mlp.hook_post", is_native=True),
        Site("mlp_out", "mlp_out"),
        Site("resid_post"),
    )
}
# Where each head's output is still apart from the others'.
HEADS = "z"
# No module gives these two. They are worked out where they are wanted, and a change is passed on to what follows.
PATTERN, RESULT = "pattern", "result"
# What a head computes from the stream, in the order of a fused projection.
HEAD_INPUTS = ("q", "k", "v")

"""Sites: the places in a block at which states can be read and changed. A new site is one row of `SITES`."""

from dataclasses import dataclass
from typing import Literal

from lumos_mi.core.errors import require_choice

SiteName = Literal["resid_pre", "z", "attn_out", "resid_mid", "cross_z", "cross_attn_out", "mlp_out", "resid_post"]


@dataclass(frozen=True)
class Site:
    """Users name a site by a string, and `Site.named` looks it up.

    Attributes:
        module: The field of a model's `Family` that names the module, or None for the block itself.
        is_input: Whether the state is that module's input, rather than its output.
        parts: What the state is made of, side by side, if it has parts that can be changed one at a time.
        hook: TransformerLens's name for it within a block, where that is not "hook_" and the name.
        is_cross: Whether it belongs to a decoder's attention to an encoder.
    """

    name: str
    module: str | None = None
    is_input: bool = False
    parts: Literal["head"] | None = None
    hook: str | None = None
    is_cross: bool = False

    @staticmethod
    def named(name: str) -> "Site":
        require_choice("site", name, SITES)
        return SITES[name]

    @property
    def is_residual(self) -> bool:
        return self.module is None

    def width(self, d_model: int, n_heads: int, d_head: int) -> int:
        return n_heads * d_head if self.parts == "head" else d_model

    def hook_name(self, layer: int) -> str:
        return f"blocks.{layer}.{self.hook or f'hook_{self.name}'}"


# In the order that a block computes them.
SITES = {
    site.name: site
    for site in (
        Site("resid_pre", is_input=True),
        Site("z", "z", is_input=True, parts="head", hook="attn.hook_z"),
        Site("attn_out", "attn_out"),
        Site("resid_mid"),
        Site("cross_z", "cross_z", is_input=True, parts="head", hook="cross_attn.hook_z", is_cross=True),
        Site("cross_attn_out", "cross_attn_out", is_cross=True),
        Site("mlp_out", "mlp_out"),
        Site("resid_post"),
    )
}
# Where each head's output is still apart from the others'.
HEADS = "z"

"""A tuned lens (Belrose et al., arXiv 2303.08112): an affine map from each layer's state to the last layer's."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lumos_mi.core.errors import InputError, StoreError
from lumos_mi.core.files import PathLike, as_path, atomic, plain
from lumos_mi.views.figure import Figure, display
from lumos_mi.views.lens import plot_divergence
from lumos_mi.views.placing import Size, drawn

_FORMAT, _FORMAT_VERSION = "lumos_mi.lens", 1


@dataclass(frozen=True, eq=False, repr=False)
class TunedLens:
    """Give it to `model.lens(prompts, lens=...)`. The last layer needs no map.

    Attributes:
        meta: The `model` that it was fitted on, by name and fingerprint, and the settings.
    """

    weights: Float[Tensor, "layer d_model d_model"]
    biases: Float[Tensor, "layer d_model"]
    meta: dict[str, Any]

    def __call__(self, states: Float[Tensor, "n layer d_model"]) -> Float[Tensor, "n layer d_model"]:
        """From every layer's resid_post, to the states that the final norm and the unembedding are given."""
        mapped = (states[:, :-1].transpose(0, 1) @ self.weights.to(states)).transpose(0, 1) + self.biases.to(states)
        return torch.cat([mapped, states[:, -1:]], 1)

    def require_model(self, name: str, fingerprint: str) -> None:
        if fingerprint != self.meta["model"]["fingerprint"]:
            raise InputError(
                f"This lens was fitted on {self.meta['model']['name']}, and {name} has other weights, or another "
                "dtype. Fit a lens for it with fit_lens."
            )

    def to_frame(self) -> pd.DataFrame:
        """By layer, the KL divergence in nats from the model's output to the `tuned` lens and to the `logit` lens.

        It is measured on texts that had no part in the fitting. `gain` is the difference, and intervals resample texts.
        """
        return pd.DataFrame(self.meta["divergence"])

    def plot(self, *, ax: Any = None, size: Size = None) -> Figure:
        return drawn(lambda: plot_divergence(self.to_frame()), ax, size)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file."""
        about = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "meta": self.meta}
        with atomic(as_path(path)) as temporary:
            tensors = {"weights": self.weights.contiguous(), "biases": self.biases.contiguous()}
            save_file(tensors, temporary, {"about": json.dumps(plain(about))})

    def __repr__(self) -> str:
        table = self.to_frame()[["layer", "tuned", "logit"]].round(2).to_string(index=False)
        return f"TunedLens({self.meta['model']['name']!r}), with its held-out KL divergence:\n{table}"

    def _repr_html_(self) -> str:
        return display(self.plot())


def load_lens(path: PathLike) -> TunedLens:
    """Read a lens that `TunedLens.save` wrote."""
    if not as_path(path).is_file():
        raise StoreError(f"There is no file {path}.")
    try:
        with safe_open(as_path(path), "pt") as saved:
            about = json.loads(saved.metadata()["about"])
            version, tensors = (
                about["format_version"],
                [saved.get_tensor(name).clone() for name in ("weights", "biases")],
            )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise StoreError(f"{path} is not a lens that lumos_mi saved.") from error
    if version > _FORMAT_VERSION:
        raise StoreError(f"{path} has format version {version}, newer than this lumos_mi reads. Upgrade it.")
    return TunedLens(tensors[0], tensors[1], about["meta"])

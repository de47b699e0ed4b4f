"""A fitted probe: applying it to new activations, and saving it without pickle."""

import json
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from lumos_mi.core.errors import InputError, warn
from lumos_mi.core.files import FileFormat, PathLike, as_path, atomic, plain
from lumos_mi.probes.solvers import Fits
from lumos_mi.prompts.origins import other_format
from lumos_mi.prompts.rows import Format

_FORMAT = FileFormat("probe")


def as_array(x: Any) -> np.ndarray:
    """A floating-point array from an array, a list or a tensor on any device."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = x.float() if x.element_size() < 4 else x
    try:
        array = np.asarray(x)
        return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"Activations must be an array of numbers: {error}") from error


@dataclass(frozen=True, eq=False)
class Probe:
    """A read-out on raw activations.

    Attributes:
        classes: What each output stands for. A truth probe has one, "true", for ranking statements.
        meta: The method and layer; from a store, also the site, the position, the model and the format.
    """

    classes: list[Any] = field(repr=False)
    meta: dict[str, Any]
    _fits: Fits = field(repr=False)

    @property
    def format(self) -> Format | None:
        """How the model was asked for the states that it was fitted on, where that is known."""
        return Format(**self.meta["format"]) if "format" in self.meta else None

    @property
    def directions(self) -> Float[np.ndarray, "class d_model"]:
        """In raw activation units: `scores(x)` is `x @ directions.T + bias`."""
        return self._affine()[0][0].T

    @property
    def bias(self) -> Float[np.ndarray, "class"]:
        return self._affine()[1][0]

    def _affine(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self._fits.layers) > 1 or self._fits.opaque:
            kind = "An MLP probe" if len(self._fits.layers) > 1 else self.meta["method"]
            raise InputError(f"{kind} has no directions. Fit a linear one, such as ridge.")
        return self._fits.layers[0]

    def scores(self, x: Any) -> Float[np.ndarray, "*batch class"]:
        """Each class's score, for activations [..., d_model] of this probe's layer. Higher is likelier."""
        x, width = as_array(x), self.meta.get("width") or self._fits.layers[0][0].shape[1]
        if x.shape[-1:] != (width,):
            raise InputError(f"This probe reads activations of width {width}, and these have shape {x.shape}.")
        if self.format and (used := other_format(x, self.format)):
            warn(
                f"This probe was fitted on {self.format}, and these states come from {used}, so it will be less "
                f"accurate. {self.format.advice(used)}"
            )
        return self._fits(x.reshape(-1, width))[0].reshape(*x.shape[:-1], len(self.classes))

    def predict(self, x: Any) -> np.ndarray:
        """The class with the highest score; or, for a numeric label, its estimate."""
        if self.meta.get("numeric"):
            return self.scores(x)[..., 0]
        if len(self.classes) == 1:
            raise InputError("A truth probe ranks one fact's statements and has no threshold. Use scores().")
        scores = self.scores(x)
        if np.isnan(scores).any():
            raise InputError("Some of these activations are NaN, so they have no class. Leave those rows out.")
        return np.array(self.classes)[scores.argmax(-1)]

    def save(self, path: PathLike) -> None:
        """Write an .npz archive of plain arrays."""
        if self._fits.opaque:
            raise InputError(f"{self.meta['method']} has no weights that give its scores, and saving it needs those.")
        about = _FORMAT.header | {"classes": self.classes, "meta": self.meta}
        arrays: dict[str, Any] = {"about": json.dumps(plain(about), default=str)}
        for index, (weights, bias) in enumerate(self._fits.layers):
            arrays |= {f"weights_{index}": weights[0], f"bias_{index}": bias[0]}
        with atomic(as_path(path)) as temporary, temporary.open("wb") as handle:
            np.savez(handle, **arrays)


def load_probe(path: PathLike) -> Probe:
    """Read a probe that `Probe.save` wrote."""
    with _FORMAT.opening(path, zipfile.BadZipFile) as file, np.load(file, allow_pickle=False) as saved:
        about = _FORMAT.checked(json.loads(saved["about"].item()), path)
        count = sum(name.startswith("weights_") for name in saved)
        layers = [(saved[f"weights_{i}"][None], saved[f"bias_{i}"][None]) for i in range(count)]
        return Probe(about["classes"], about["meta"], Fits(layers))

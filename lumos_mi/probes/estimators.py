"""A scikit-learn estimator of the user's own as a probe."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from jaxtyping import Float
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils.validation import has_fit_parameter

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.probes.settings import ProbeMethod

Features = Float[np.ndarray, "row d_model"]


def require_method(method: Any, *, numeric: bool) -> None:
    if not hasattr(method, "fit"):
        require_choice("method", method, get_args(ProbeMethod))
    elif isinstance(method, type):
        raise InputError(f"Give an estimator, such as {method.__name__}(), and not its class.")
    if numeric and not (method == "ridge" if isinstance(method, str) else is_regressor(method)):
        raise InputError(f'The labels are a quantity, which {method} cannot fit. Use "ridge", or a regressor.')
    if not numeric and not isinstance(method, str) and not is_classifier(method):
        raise InputError(f"{method} is not a classifier. For labels that are a quantity, give numeric=True.")


@dataclass(frozen=True, eq=False)
class Estimated:
    """A fitted copy of an estimator, as a function to scores."""

    estimator: Any

    @classmethod
    def fit(cls, estimator: Any, z: Features, labels: np.ndarray, weights: np.ndarray | None, seed: int) -> "Estimated":
        own = clone(estimator)
        unseeded = [name for name, value in own.get_params().items() if name.endswith("random_state") and value is None]
        own.set_params(**dict.fromkeys(unseeded, seed))
        if weights is None:
            return cls(own.fit(z, labels))
        if has_fit_parameter(own, "sample_weight"):
            return cls(own.fit(z, labels, sample_weight=weights))
        # Each row is repeated as often as its weight says, rounded at random.
        copies = np.floor(weights + np.random.default_rng(seed).random(len(z))).astype(int)
        return cls(own.fit(z.repeat(copies, 0), labels.repeat(copies)))

    def __call__(self, z: Features) -> Float[np.ndarray, "row fitted"]:
        """A column for each class that it was fitted on; or a single one, for the second of two or for a quantity."""
        own = self.estimator
        if is_regressor(own):
            return np.reshape(own.predict(z), (len(z), 1))
        if hasattr(own, "decision_function") and getattr(own, "decision_function_shape", "ovr") == "ovr":
            return np.reshape(own.decision_function(z), (len(z), -1))
        if hasattr(own, "predict_proba"):
            return np.asarray(own.predict_proba(z))
        return (own.predict(z)[:, None] == own.classes_).astype(float)

    def as_affine(self, z: Features) -> tuple[Float[np.ndarray, "d_model fitted"], Float[np.ndarray, "fitted"]] | None:
        """Its weights and bias, if those give its scores on these rows."""
        if not hasattr(self.estimator, "coef_"):
            return None
        weights, scores = np.atleast_2d(self.estimator.coef_).T, self(z)
        bias = np.zeros(weights.shape[1]) + getattr(self.estimator, "intercept_", 0)
        is_affine = weights.shape[1] == scores.shape[1] and np.allclose(z @ weights + bias, scores, atol=1e-6)
        return (weights, bias) if is_affine else None

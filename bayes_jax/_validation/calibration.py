"""Fits the curve that turns any classifier's scores into probabilities that hold."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import cast_floats, float_dtype, is_concrete, narrow
from bayes_jax._core.checks import refuse_derivatives
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.arrays import ArrayInput, as_array, as_operand
from bayes_jax._inputs.scores import check_not_probabilities
from bayes_jax._rules.remainders import without_common_part
from bayes_jax._sources.weights import as_row_counts
from bayes_jax._validation.curve_search import best_curve
from bayes_jax._validation.scores import ScoredRows, scored_rows


@pytree
class Calibration:
    """What `fit_calibration` returns. Call it on scores `(..., C)` for calibrated log-posteriors."""

    curve: Float[Array, " 3"]
    biases: Float[Array, " classes"]
    converged: Bool[Array, ""]

    @property
    def slope(self) -> Float[Array, "..."]:
        """The slope, which is the inverse of a temperature."""
        return self.curve[..., 0]

    @property
    def scale(self) -> Float[Array, "..."]:
        """Gaps beyond this are flattened."""
        return self.curve[..., 1]

    def __call__(self, log_posterior: ArrayInput) -> Float[Array, "... classes"]:
        scores = as_array(log_posterior, "log_posterior")
        check_not_probabilities(scores, "log_posterior")
        scores = as_operand(without_common_part(scores), "log_posterior")
        if scores.shape[-1:] != self.biases.shape:
            raise ValueError(
                f"log_posterior must have shape (..., {self.biases.shape[-1]}); got {scores.shape}."
            )
        return _apply(self, scores)


@jax.jit
def _apply(calibration: Calibration, scores: Array) -> Float[Array, "... classes"]:
    curve, biases = cast_floats(
        (calibration.curve, calibration.biases), float_dtype(scores, calibration.biases)
    )
    zeros = jnp.zeros_like(biases)
    head = kernels.Head(
        zeros, calibration=kernels.Calibration(curve, biases, zeros), outputs=("log_posterior",)
    )
    return kernels.reduce(kernels.Scores(scores.reshape(-1, len(biases))), head)["log_posterior"].reshape(
        scores.shape
    )


def fit_calibration(
    log_posterior: ArrayInput,
    y: ArrayInput,
    *,
    weights: ArrayInput | None = None,
    labels: Iterable[Any] | None = None,
) -> Calibration:
    """Learns from held-out rows how to correct any classifier's scores.

    With `g` each class's gap below its row's best score, the result is the softmax of
    `bias - slope scale ln(1 + g / scale)`, fitted by log loss. A weak prior keeps it sane on few rows.
    A score of minus infinity stays so, unless such a class turned out true in these rows. A class that
    they lack gets no bias. Beyond a million known scores, it fits a weighted sample of the telling rows.

    The arguments are those of `evaluate_posterior`, and weights count as in `fit_gaussian`. The rows must
    have played no part in training. It can be traced, and has no derivative.

    Returns:
        A pytree to call on new scores. It has `.slope`, `.scale`, `.biases` and `.converged`.

    >>> logits = [[0.0, 9.0], [9.0, 0.0]] * 500
    >>> calibration = bj.fit_calibration(logits, ([1, 0] * 4 + [0, 1]) * 100)
    >>> np.exp(calibration([0.0, 9.0])).round(2)
    array([0.2, 0.8], dtype=float32)
    """
    rows = scored_rows(log_posterior, y, weights, labels)
    if weights is not None:
        rows = rows._replace(weights=as_row_counts(rows.weights, rows.classes, len(rows.labels)))
    return calibration_of(rows)


def calibration_of(rows: ScoredRows) -> Calibration:
    """The weights must be numbers of rows."""
    logs, weights = rows.logits, rows.weights
    if not is_concrete(logs, weights):
        message = "fit_calibration has no derivative. The calibration that it returns has."
        logs, weights = refuse_derivatives(message, (logs, weights))
    curve, biases, converged = best_curve(logs, weights, rows.classes, rows.dtype)
    return Calibration(
        narrow(curve, rows.dtype), narrow(biases, rows.dtype), narrow(converged, np.dtype(bool))
    )

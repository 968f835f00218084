"""The corrections that held-out rows make to a model's posteriors and outlier levels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._core.pytree import pytree, static
from bayes_jax._kernels import Calibration, Head


@pytree
class Corrections:
    """What held-out rows change in a scoring call."""

    calibration: Calibration
    log_rates: Float[Array, " points"] | None
    """The rising shares of held-out rows that the base model flags as outliers, if it has such a test."""
    log_levels: Float[Array, " points"] | None
    """The levels at which it does."""
    is_relative: bool = static(default=False)
    """Whether the test is on the relative distance. See `_scoring/relative.py`."""

    def base_level(self, log_rate: Float[Array, ""]) -> Float[Array, ""]:
        """The log-level at which the base model flags this share of rows."""
        if self.log_rates is None or self.log_levels is None:
            raise ValueError(
                "This model was calibrated on rows that allow no test for outliers. Use model.base, or "
                "calibrate it without that noise."
            )
        rates, levels = self.log_rates, self.log_levels
        log_rate = log_rate.astype(rates.dtype)
        # Beyond the rarest held-out row, the logarithms grow in proportion.
        beyond = levels[0] * log_rate / rates[0]
        return jnp.where(log_rate >= rates[0], jnp.interp(log_rate, rates, levels), beyond)

    def is_valid(self) -> Bool[AnyArray, ""]:
        xp = namespace(self)
        calibration = self.calibration
        parts = jax.tree.leaves(
            (
                calibration.curve[:2],
                calibration.biases,
                calibration.log_priors,
                self.log_rates,
                self.log_levels,
            )
        )
        return xp.isfinite(xp.concatenate(parts)).all() & (calibration.curve > 0).all()

    def arrays(self) -> dict[str, Any]:
        """The leaves by name."""
        calibration = self.calibration
        arrays = {
            "curve": calibration.curve,
            "biases": calibration.biases,
            "log_priors": calibration.log_priors,
        }
        if self.log_rates is None:
            return arrays
        return arrays | {
            "log_rates": self.log_rates,
            "relative_levels" if self.is_relative else "log_levels": self.log_levels,
        }

    @staticmethod
    def from_arrays(arrays: dict[str, Any]) -> "Corrections":
        calibration = Calibration(arrays["curve"], arrays["biases"], arrays["log_priors"])
        rates = arrays.get("log_rates")
        if is_relative := "relative_levels" in arrays:
            return Corrections(calibration, rates, arrays["relative_levels"], is_relative)
        return Corrections(calibration, rates, None if rates is None else arrays["log_levels"])

    def fits(self, classes: int) -> bool:
        """Whether the arrays have the shapes for a model of this many classes."""
        shapes = [array.shape for array in self.arrays().values()]
        points = () if self.log_rates is None else [(max(self.log_rates.size, 2),)] * 2
        return shapes == [(3,), (classes,), (classes,), *points]

    def applied(self, head: Head) -> Head:
        level = head.log_outlier_level
        return dataclasses.replace(
            head,
            calibration=self.calibration,
            log_outlier_level=None if level is None else self.base_level(level),
        )

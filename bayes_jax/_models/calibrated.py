"""A model whose posteriors and outlier levels were corrected on held-out rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_jax._core.anchors import Arrays, fixed, unpacked
from bayes_jax._core.arrays import AnyArray, namespace
from bayes_jax._core.pytree import pytree
from bayes_jax._inputs.names import Categories, Names
from bayes_jax._kernels import Calibration, Head
from bayes_jax._models.base import Block, Family, Model, with_roots
from bayes_jax._models.chernoff import ClassesMaker
from bayes_jax._models.wrappers import Wrapper


@pytree
class Corrections:
    """What held-out rows change in a scoring call."""

    calibration: Calibration
    log_rates: Float[Array, " points"] | None
    """The rising shares of held-out rows that the base model flags as outliers, if it has such a test."""
    log_levels: Float[Array, " points"] | None
    """The levels at which it does."""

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
        xp, own = namespace(self), self.calibration
        parts = jax.tree.leaves((own.curve[:2], own.biases, own.log_priors, self.log_rates, self.log_levels))
        return xp.isfinite(xp.concatenate(parts)).all() & (own.curve > 0).all()

    def arrays(self) -> dict[str, Any]:
        """The leaves by name."""
        own = self.calibration
        arrays = {"curve": own.curve, "biases": own.biases, "log_priors": own.log_priors}
        return (
            arrays
            if self.log_rates is None
            else arrays | {"log_rates": self.log_rates, "log_levels": self.log_levels}
        )

    @staticmethod
    def from_arrays(arrays: dict[str, Any]) -> "Corrections":
        calibration = Calibration(arrays["curve"], arrays["biases"], arrays["log_priors"])
        rates = arrays.get("log_rates")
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


@final
@pytree
class Calibrated(Wrapper):
    """See `calibrate`."""

    core: Model
    """It has no priors."""
    arrays: Arrays
    """Those of the `corrections`. They were learned from held-out rows, so training must not move them."""
    prior_roots: Float[Array, " classes"]

    @classmethod
    def of(cls, base: Model, corrections: Corrections) -> "Calibrated":
        return cls(with_roots(base, None), fixed(corrections.arrays()), base.prior_roots)

    @property
    def base(self) -> Model:
        """The model that was calibrated, with the present priors."""
        return with_roots(self.core, self.prior_roots)

    @property
    def calibration_priors(self) -> Float[Array, "... classes"]:
        return jnp.exp(self.arrays["log_priors"])

    @property
    def labels(self) -> Names:  # type: ignore[override]
        return self.core.labels

    @property
    def categories(self) -> Categories | None:
        return self.base.categories

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.base.blocks

    def corrections(self) -> Corrections:
        return Corrections.from_arrays(unpacked(self.arrays))

    def uncalibrated(self) -> Model:
        return self.base

    def simplified(self) -> Model:
        return self.base.simplified()

    def with_blocks(self, families: Sequence[Family]) -> "Calibrated":
        return self.with_core(self.base.with_blocks(families))

    def recentered(self) -> "Calibrated":
        return self.with_core(self.base.recentered())

    def marginal(self, keep: tuple[int, ...]) -> "Calibrated":
        marginal = self.base.marginal(keep)
        return Calibrated(with_roots(marginal, None), self.arrays, marginal.prior_roots)

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.logical_and(self.base.is_valid(), self.corrections().is_valid())

    def draw(self, key: PRNGKeyArray, classes: Int[Array, " rows"]) -> Float[Array, "rows features"]:
        return self.base.draw(key, classes)

    def chernoff_classes(self) -> ClassesMaker | None:
        return self.base.chernoff_classes()


def refuse_calibrated(model: Any, purpose: str, remedy: str = "Pass model.base.") -> None:
    """Guards a call whose formulas would describe the base model's decisions, and not the calibrated ones."""
    if isinstance(model, Model) and model.corrections() is not None:
        raise ValueError(f"{purpose} does not take a calibrated model. {remedy}")

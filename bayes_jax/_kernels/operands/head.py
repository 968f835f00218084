"""What a scoring operation does with each row's class scores."""

import dataclasses
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_jax._core.pytree import per_row, pytree, static

Summary: TypeAlias = dict[str, Array]
"""The outputs that a `Head` asked for, by name. `outputs.py` defines them."""


@pytree
class Calibration:
    """See `calibration.py`."""

    curve: Float[Array, " 3"]
    """The slope, the scale, and the gap of a class that was ruled out."""
    biases: Float[Array, " classes"]
    log_priors: Float[Array, " classes"]
    """The gaps are those of the log-posteriors under these priors."""


@pytree
class Head:
    """What to do with each row's class scores. A `per_row` field may have a first axis over the rows."""

    log_priors: Float[Array, "... classes"] = per_row(1)
    """The log-priors' dtype is the one that the operation works in."""
    loss: Float[Array, "... actions classes"] | None = per_row(2, default=None)
    """None stands for the zero-one loss."""
    reject_cost: Float[Array, "... #classes"] | None = per_row(1, default=None)
    min_margin: Float[Array, "..."] | None = per_row(0, default=None)
    log_weights: Float[Array, "... classes"] | None = per_row(1, default=None)
    """These take the priors' place in choosing the action, though not in its risk."""
    log_outlier_level: Float[Array, ""] | None = None
    """The level is a logarithm, because a calibrated level can be far too small for a float."""
    calibration: Calibration | None = None
    outputs: tuple[str, ...] = static(default=())
    top: int | None = static(default=None)
    """How many classes the outputs `top_indices` and `top_log_posterior` have."""
    memory_budget: int | None = static(default=None)

    @property
    def dtype(self) -> np.dtype:
        return self.log_priors.dtype

    def by_row(self) -> dict[str, bool]:
        """For each `per_row` field, whether every row has a value of its own."""
        ranks = {
            field.name: field.metadata["rank"]
            for field in dataclasses.fields(self)
            if "rank" in field.metadata
        }
        return {name: getattr(getattr(self, name), "ndim", 0) > rank for name, rank in ranks.items()}

    def calibration_arrays(self) -> dict[str, Any]:
        """The calibration's arrays by the names that native kernels know, each None if there is none."""
        names = "curve", "biases", "log_priors"
        return {f"calibration_{name}": self.calibration and getattr(self.calibration, name) for name in names}

    def for_scores(self, *outputs: str, log_outlier_level: Float[Array, ""] | None = None) -> "Head":
        """A head that asks for scores which no prior or cost affects."""
        no_priors = jnp.zeros(self.log_priors.shape[-1], self.dtype)
        return Head(
            no_priors, log_outlier_level=log_outlier_level, outputs=outputs, memory_budget=self.memory_budget
        )

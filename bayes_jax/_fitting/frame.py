"""An origin and units for a fit that works in the rows' own precision."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from bayes_jax import _kernels as kernels
from bayes_jax._core.arrays import AnyArray, float_dtype, is_concrete, namespace, with_rank
from bayes_jax._models.density import MAX_DEVIATIONS


class Frame(NamedTuple):
    """Moves and scales the columns, so that float32 holds their values' last digits, and their variances."""

    origin: Float[AnyArray, " d"]
    scales: Float[AnyArray, " d"]
    """The scales are powers of two."""

    @staticmethod
    def around(
        corner: Float[AnyArray, " d"],
        variances: Float[AnyArray, " d"],
        dtype: np.dtype,
        *,
        is_isotropic: bool,
    ) -> "Frame":
        """No class's mean is nearer to 0 than the `corner`. A constant column is only moved, to 0."""
        xp = namespace(corner, variances)
        deviations = variances**0.5
        sizes = xp.full_like(deviations, deviations.max()) if is_isotropic else deviations
        exponents = kernels.unit_exponents(kernels.exponents_of(xp.where(variances > 0, sizes, 1)), dtype)
        origin = xp.where(xp.abs(corner) > MAX_DEVIATIONS * deviations, corner, 0)
        return Frame(origin, kernels.powers_of_two(-exponents, variances.dtype))

    def rows(self, x: Shaped[AnyArray, "rows d"]) -> Shaped[AnyArray, "rows d"]:
        origin, scales = self if isinstance(x, np.ndarray) else (part.astype(float_dtype(x)) for part in self)
        return (x.astype(origin.dtype) - origin[None]) * scales[None]

    def applied(self, rows: Any) -> Any:
        """`ObservedRows`, with their errors, in this frame."""
        if is_concrete(self) and not self.origin.any() and (self.scales == 1).all():
            return rows

        def scaled(values: Any, rank: int) -> Any:
            if values is None:
                return None
            scales = self.scales if isinstance(values, np.ndarray) else self.scales.astype(values.dtype)
            values = values * with_rank(scales, values.ndim)
            return values if rank == 1 else values * with_rank(scales[:, None], values.ndim)

        deviations = scaled(rows.deviations, 1) if rows.mixing is None else rows.deviations
        errors = {"covariances": scaled(rows.covariances, 2), "mixing": scaled(rows.mixing, 1)}
        return dataclasses.replace(rows, x=self.rows(rows.x), deviations=deviations, **errors)

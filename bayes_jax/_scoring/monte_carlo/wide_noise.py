"""Added noise so wide that the classes are one point beside it.

Draws in units of such noise are too coarse to resolve a class. But its density is flat across the classes,
so narrower noise gives the same likelihoods, up to the ratio of the two widths.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from bayes_jax._kernels import ClassIndex, NoiseShape, exponents_of, map_classes, powers_of_two
from bayes_jax._models.abilities import Proposal


class Extent(NamedTuple):
    """A box that holds each class's mean, and a standard deviation around it."""

    center: Float[Array, " features"]
    radius: Float[Array, " features"]
    used: Bool[Array, " features"]


def extent_of(proposal: Proposal, group: int) -> Extent:
    means, covariance = lax.stop_gradient((proposal.means.high, proposal.covariance))

    def deviations(index: ClassIndex) -> Float[Array, "stack features"]:
        colorings = abs(covariance.of_classes(index).colorings())
        # The sum bounds a deviation with no square, which could overflow.
        return colorings.sum(axis=-1) if covariance.layout.dense else colorings

    center = means.mean(axis=0)
    radii = abs(means - center[None]) + map_classes(deviations, 1 if covariance.tied else len(means), group)
    return Extent(center, radii.max(axis=0), jnp.asarray(covariance.used))


def narrowed(
    extent: Extent, shape: NoiseShape, x: Float[Array, " features"], root: Float[Array, "features sources"]
) -> tuple[Float[Array, " features"], Float[Array, "features sources"], Float[Array, ""]]:
    """A row and the root of its noise that can be sampled, and what to add to their log-likelihoods."""
    # Half of a float's digits keep the noise flat, and the others resolve the classes.
    widest = exponents_of(extent.radius) + jnp.finfo(x.dtype).nmant // 2 + 2
    widths = abs(root).max(axis=1)
    excess = jnp.where(extent.used, jnp.maximum(exponents_of(widths) - widest, 0), 0)
    # One factor may be too small for a float.
    first, second = (powers_of_two(-part, x.dtype) for part in (excess // 2, excess - excess // 2))
    offsets = shape.narrow_offset(x - extent.center, widths, lambda values: values * first * second)
    return (
        jnp.where(excess > 0, extent.center + offsets, x),
        root * first[:, None] * second[:, None],
        -math.log(2) * excess.sum().astype(x.dtype),
    )

"""How wide each class is, by measures that neither a few huge error bars nor another class can inflate."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from bayes_jax._core.arrays import as_float, safe_divide
from bayes_jax._families.mixture.sample import Sample

REWEIGHTINGS = 8
LEAST_NOISE = 1e-6
"""In the first guess, an exact value counts as one whose error has this share of its column's variance."""


def trust(noise: Float[Array, "..."], variances: Float[Array, "..."]) -> Float[Array, "..."]:
    """A value's weight in estimating a variance: 1 if it is exact, and next to 0 if it is mostly error."""
    return jnp.where(noise > 0, jnp.square(variances / (variances + noise)), 1)


def class_spreads(
    sample: Sample, means: Float[Array, "classes d"], variances: Float[Array, " d"]
) -> tuple[Float[Array, "classes d"], Float[Array, "classes d"]]:
    """Each class's means and variances, over the trusted values. The given ones are a fallback."""
    x, noise = sample.x[: len(means)], sample.noise[: len(means)]
    weights = jnp.asarray(sample.adjusted_weights())[: len(means), :, None] * as_float(~jnp.isnan(x), x)
    x, noise = (jnp.where(weights > 0, values, 0) for values in (x, noise))

    def mean_of(values: Array, weights: Array) -> Float[Array, "classes 1 d"]:
        totals = jnp.where(weights > 0, weights * values, 0).sum(axis=1, keepdims=True)
        return safe_divide(totals, weights.sum(axis=1, keepdims=True))

    def reweigh(_: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        trusted = weights * trust(noise, jnp.where(found[1] > 0, found[1], variances[None, None]))
        # Deviations from one of the values are exactly 0 in a constant column.
        pivots = jnp.take_along_axis(x, trusted.argmax(axis=1, keepdims=True), axis=1)
        shifts = mean_of(x - pivots, trusted)
        return pivots + shifts, mean_of(jnp.square(x - pivots - shifts), trusted)

    guess = jnp.exp(mean_of(jnp.log(noise + LEAST_NOISE * variances[None, None]), weights))
    steps = jnp.where(noise.any(), REWEIGHTINGS, 1)
    centers, spreads = (part[:, 0] for part in lax.fori_loop(0, steps, reweigh, (guess, guess)))
    return jnp.where(weights.any(axis=1), centers, means), borrowed(spreads, variances)


def borrowed(spreads: Float[Array, "classes d"], fallback: Float[Array, " d"]) -> Float[Array, "classes d"]:
    """Raises each class's variances to the median class's, scaled down if the class is narrow throughout.

    So a column that happens to be nearly constant in one class does not make that class too sure.
    """
    typical = median(spreads, as_float(spreads > 0, spreads))
    ratios = jnp.minimum(safe_divide(spreads, typical[None]), 1)
    sizes = safe_divide(ratios.sum(axis=1, keepdims=True), as_float(typical > 0, spreads).sum())
    raised = jnp.maximum(spreads, jnp.where(sizes > 0, jnp.minimum(2 * sizes, 1), 1) * typical[None])
    return jnp.where(typical[None] > 0, raised, fallback[None])


def median(values: Float[Array, "count ..."], weights: Float[Array, "count ..."]) -> Float[Array, "..."]:
    """The lower weighted median along the first axis, or 0 where there is no weight."""
    ordered, weights = lax.sort((values, weights), dimension=0, num_keys=1)
    totals = jnp.cumsum(weights, axis=0)
    place = (2 * totals >= totals[-1:]).argmax(axis=0, keepdims=True)
    return jnp.where(totals[-1] > 0, jnp.take_along_axis(ordered, place, axis=0)[0], 0)

"""How wide each class is, by measures that neither a few huge error bars nor another class can inflate."""

from typing import Any

from jaxtyping import Float

from bayes_jax._core.arrays import AnyArray, as_float, namespace, safe_divide
from bayes_jax._core.loops import times
from bayes_jax._families.mixture.sample import Sample

REWEIGHTINGS = 8
LEAST_NOISE = 1e-6
"""In the first guess, an exact value counts as one whose error has this share of its column's variance."""


def trust(noise: Float[AnyArray, "..."], variances: Float[AnyArray, "..."]) -> Float[AnyArray, "..."]:
    """A value's weight in estimating a variance: 1 if it is exact, and next to 0 if it is mostly error."""
    xp = namespace(noise, variances)
    return xp.where(noise > 0, xp.square(variances / (variances + noise)), 1)


def class_spreads(
    sample: Sample, means: Float[AnyArray, "classes d"], variances: Float[AnyArray, " d"]
) -> tuple[Float[AnyArray, "classes d"], Float[AnyArray, "classes d"]]:
    """Each class's means and variances, over the trusted values. The given ones are a fallback."""
    xp = namespace(sample)
    x, noise = sample.x[: len(means)], sample.noise[: len(means)]
    weights = xp.asarray(sample.adjusted_weights())[: len(means), :, None] * as_float(~xp.isnan(x), x)
    x, noise = (xp.where(weights > 0, values, 0) for values in (x, noise))

    def mean_of(values: AnyArray, weights: AnyArray) -> Float[AnyArray, "classes 1 d"]:
        totals = xp.where(weights > 0, weights * values, 0).sum(axis=1, keepdims=True)
        return safe_divide(totals, weights.sum(axis=1, keepdims=True))

    def reweigh(_: Any, found: tuple[AnyArray, AnyArray]) -> tuple[AnyArray, AnyArray]:
        trusted = weights * trust(noise, xp.where(found[1] > 0, found[1], variances[None, None]))
        # Deviations from one of the values are exactly 0 in a constant column.
        pivots = xp.take_along_axis(x, trusted.argmax(axis=1, keepdims=True), axis=1)
        shifts = mean_of(x - pivots, trusted)
        return pivots + shifts, mean_of(xp.square(x - pivots - shifts), trusted)

    guess = xp.exp(mean_of(xp.log(noise + LEAST_NOISE * variances[None, None]), weights))
    steps = xp.where(noise.any(), REWEIGHTINGS, 1)
    centers, spreads = (part[:, 0] for part in times(steps, reweigh, (guess, guess)))
    return xp.where(weights.any(axis=1), centers, means), borrowed(spreads, variances)


def borrowed(
    spreads: Float[AnyArray, "classes d"], fallback: Float[AnyArray, " d"]
) -> Float[AnyArray, "classes d"]:
    """Raises each class's variances to the median class's, scaled down if the class is narrow throughout.

    So a column that happens to be nearly constant in one class does not make that class too sure.
    """
    xp = namespace(spreads)
    typical = median(spreads, as_float(spreads > 0, spreads))
    ratios = xp.minimum(safe_divide(spreads, typical[None]), 1)
    sizes = safe_divide(ratios.sum(axis=1, keepdims=True), as_float(typical > 0, spreads).sum())
    raised = xp.maximum(spreads, xp.where(sizes > 0, xp.minimum(2 * sizes, 1), 1) * typical[None])
    return xp.where(typical[None] > 0, raised, fallback[None])


def median(
    values: Float[AnyArray, "count ..."], weights: Float[AnyArray, "count ..."]
) -> Float[AnyArray, "..."]:
    """The lower weighted median along the first axis, or 0 where there is no weight."""
    xp = namespace(values)
    order = xp.argsort(values, axis=0)
    ordered, weights = (xp.take_along_axis(part, order, axis=0) for part in (values, weights))
    totals = xp.cumsum(weights, axis=0)
    place = (2 * totals >= totals[-1:]).argmax(axis=0, keepdims=True)
    return xp.where(totals[-1] > 0, xp.take_along_axis(ordered, place, axis=0)[0], 0)

"""Tests of whether the mean of independent costs between 0 and 1 is under a limit."""

import itertools

import numpy as np
from jaxtyping import Bool, Float

from bayes_jax._core.arrays import AnyArray, namespace

SERIES_TERMS = 32
MAX_STARTS = 5


def log_p_values(
    counts: Float[AnyArray, " sets"],
    totals: Float[AnyArray, " sets"],
    limit: Float[AnyArray, ""],
    is_binary: Bool[AnyArray, ""],
) -> Float[AnyArray, " sets"]:
    """Bounds the chance of totals as low as these, if the mean cost were `limit` or more.

    It is the binomial tail if every cost is 0 or 1, and otherwise the Hoeffding-Bentkus bound (Bates,
    Angelopoulos, Lei, Malik and Jordan, 2021).
    """
    xp = namespace(counts, totals, limit)
    tail = _log_binomial_tail(counts, xp.ceil(totals), limit)
    return xp.minimum(-_divergence(counts, totals, limit), xp.where(is_binary, tail, tail + 1))


def _divergence(
    n: Float[AnyArray, " sets"], k: Float[AnyArray, " sets"], chance: Float[AnyArray, ""]
) -> Float[AnyArray, " sets"]:
    """`n KL(k / n, chance)`, or 0 where `k` is above its mean. This form does not cancel in float32."""
    xp = namespace(n, k, chance)
    mean = n * chance
    short = xp.maximum(mean - k, 0)
    # Rounding may take the share of a tiny `k` to 1, and its term is then negligible.
    share = xp.where(short < mean, short / mean, 0)
    return k * xp.log1p(-share) + (n - k) * xp.log1p(short / (n - mean))


def _log_binomial_tail(
    n: Float[AnyArray, " sets"], k: Float[AnyArray, " sets"], chance: Float[AnyArray, ""]
) -> Float[AnyArray, " sets"]:
    """A close upper bound on `ln P(Binomial(n, chance) <= k)`. JAX's `betainc` is far off at large `n`."""
    xp = namespace(n, k, chance)
    is_inside = (k > 0) & (k < n * chance)
    at_ends = xp.where(k == 0, n * xp.log1p(-chance), 0)
    n = xp.where(is_inside, n, 2 / chance)
    k = xp.where(is_inside, k, 1)
    # Robbins's form of Stirling's formula bounds the mass at `k`.
    log_mass = xp.log(n / (n - k) / (2 * np.pi * k)) / 2 - _divergence(n, k, chance)
    log_mass += 1 / (12 * n) - 1 / (12 * k + 1) - 1 / (12 * (n - k) + 1)

    def ratio(j: int) -> Float[AnyArray, " sets"]:
        """The mass at `k - j - 1` over that at `k - j`."""
        return xp.maximum(k - j, 0) / (n - k + (j + 1)) * ((1 - chance) / chance)

    # The ratios fall, so a geometric series bounds the terms that are left out.
    series = 1 / (1 - ratio(SERIES_TERMS))
    for j in reversed(range(SERIES_TERMS)):
        series = 1 + ratio(j) * series
    return xp.where(is_inside, log_mass + xp.log(series), at_ends)


def passing_sets(
    counts: Float[AnyArray, " sets"],
    log_p: Float[AnyArray, " sets"],
    is_tested: Bool[AnyArray, " sets"],
    limit: Float[AnyArray, ""],
    delta: Float[AnyArray, ""],
) -> Bool[AnyArray, " sets"]:
    """Which of these growing sets pass, with a chance of `delta` that any passes wrongly.

    A sequence of tests stops at its first failure. Small sets often fail by chance, so several sequences
    start at sizes that do not depend on the costs, and share `delta`. One that reaches the start of the next
    hands its share on (Wiens's fallback procedure).
    """
    xp = namespace(counts, log_p)
    total = counts[-1]

    def least_size(level: AnyArray) -> AnyArray:
        """No smaller set can pass, even at no cost."""
        return xp.ceil(xp.log(level) / xp.log1p(-limit))

    starts = xp.clip(xp.floor(xp.log2(total / least_size(delta))) + 1, 1, MAX_STARTS)
    first = least_size(delta / starts)
    sizes = [first * xp.maximum(total / first, 1) ** (j / starts) for j in range(MAX_STARTS)]
    sizes = [xp.where(j < starts, size, np.inf) for j, size in enumerate(sizes)] + [np.inf]
    passed = xp.zeros_like(is_tested)
    level = 0 * delta
    for size, next_size in itertools.pairwise(sizes):
        level = level + delta / starts
        is_in_group = is_tested & (counts >= size) & (counts < next_size)
        has_failed = (is_in_group & ~(log_p <= xp.log(level))).cumsum(dtype=np.int32) > 0
        passed |= is_in_group & ~has_failed
        level = xp.where(has_failed[-1], 0, level)
    return passed

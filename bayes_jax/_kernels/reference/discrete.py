"""`linear` and `lookup`: scores that add one term for each visible feature."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from bayes_jax._core import segments
from bayes_jax._core.arrays import as_float, nan_unless
from bayes_jax._core.products import einsum
from bayes_jax._kernels.numerics.codes import MISSING_CODE, as_codes
from bayes_jax._kernels.operands import Rows, Scores, Table, Weights


def linear_scorer(
    given: Weights, dtype: np.dtype, log_outlier_level: Array | None
) -> Callable[[Rows], Scores]:
    is_binary = given.complement is not None
    weights = given.weights if given.complement is None else jnp.hstack([given.complement, given.weights])
    # Impossible values are counted apart, because `0 * -inf` is NaN.
    impossible = weights == -jnp.inf
    stacked = jnp.concatenate([jnp.where(impossible, 0, weights), as_float(impossible, weights)])

    def score(rows: Rows) -> Scores:
        clean = rows.cleaned(dtype)
        x, good = clean.x, clean.good
        if given.nonnegative:
            good &= x >= 0
        if is_binary:
            good &= (x == 0) | (x == 1)
            x = jnp.where(good, x, 0)
            x = jnp.hstack([as_float(clean.visible, x) - x, x])
        sums, violations = jnp.split(einsum("cj,nj->cn", stacked, x), 2)
        sums += 0 if given.bias is None else given.bias[:, None]
        nan_if_bad = nan_unless(good.all(axis=1), jnp.zeros((), dtype))
        return Scores(sums - jnp.where(violations != 0, jnp.inf, 0) + nan_if_bad[None])

    return score


def lookup_scorer(table: Table, dtype: np.dtype, log_outlier_level: Array | None) -> Callable[[Rows], Scores]:
    is_valid = ~jnp.isnan(table.entries).any()

    def score(rows: Rows) -> Scores:
        clean = rows.cleaned(dtype, MISSING_CODE)
        codes, known = as_codes(clean.x, table.sizes)
        terms = table.entries.T[(codes + segments.starts(table.sizes)[None]).T]
        sums = jnp.where(clean.visible.T[..., None], terms, 0).sum(axis=0).T
        nan_if_bad = nan_unless((clean.good & known).all(axis=1) & is_valid, jnp.zeros((), dtype))
        return Scores(sums + nan_if_bad[None])

    return score

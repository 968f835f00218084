"""Builds Bernoulli and categorical models from checked probabilities."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from bayes_jax._core import segments
from bayes_jax._core.arrays import (
    AnyArray,
    ArrayInput,
    PriorsInput,
    as_array,
    float_dtype,
    namespace,
    nan_unless,
    widen,
)
from bayes_jax._core.checks import host_value, require
from bayes_jax._inputs.schema import Categories, Names, as_labels
from bayes_jax._models.discrete import Bernoulli, Categorical, Discrete
from bayes_jax._models.priors import SUM_TOLERANCE, prior_roots, probability_roots

D = TypeVar("D", bound=Discrete)


def bernoulli(
    probabilities: ArrayInput, priors: PriorsInput | None = None, *, labels: Iterable[Any] | None = None
) -> Bernoulli:
    """A model of independent binary features. A row with any value but 0 or 1 is `INVALID`.

    Args:
        probabilities: `(C, d)`: the chance of a 1. Exactly 0 and exactly 1 are allowed.
        priors: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.probabilities`.

    >>> bj.decide(bj.bernoulli([[0.9, 0.0], [0.2, 0.5]]), [[1, 0], [1, 1], [1, 2]]).tolist()
    [0, 1, -3]
    """
    given = as_array(probabilities, "probabilities")
    if given.ndim != 2 or given.size == 0:
        raise ValueError(f"probabilities must have shape (classes, features); got {given.shape}.")
    ones, names = widen(given), as_labels(labels, len(given))
    valid = require(
        (ones >= 0) & (ones <= 1),
        lambda c, j: (
            f"The probability of feature {j} in class {names[c]!r} is {host_value(ones)[c, j]}; "
            "it must be from 0 to 1."
        ),
    )
    table = namespace(ones).stack([1 - ones, ones], axis=-1).reshape(len(ones), -1)
    sizes = (2,) * ones.shape[1]
    return from_table(Bernoulli, nan_unless(valid, table), sizes, priors, names, float_dtype(given))


def categorical(
    probabilities: Iterable[ArrayInput],
    priors: PriorsInput | None = None,
    *,
    labels: Iterable[Any] | None = None,
) -> Categorical:
    """A model of independent features, where feature `i` takes the codes `0..M_i - 1`.

    A row with any other value is `INVALID`, except that `missing=True` reads -1 as a gap.

    Args:
        probabilities: one `(C, M_i)` table for each feature. Each of its rows must sum to 1 within
            0.01, and may have zeros.
        priors: as in `gaussian`.
        labels: as in `gaussian`.

    Returns:
        A `Model` that also has `.probabilities`, as a tuple of tables.

    >>> color, size = [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [[0.5, 0.5], [0.4, 0.6]]
    >>> bj.decide(bj.categorical([color, size]), [[0, 1], [2, 0], [3, 0]]).tolist()
    [0, 1, -3]
    """
    expected = "probabilities must hold one table of shape (classes, values) for each feature"
    try:
        tables = [as_array(table, "probabilities") for table in probabilities]
    except TypeError:
        raise ValueError(f"{expected}; got {probabilities!r}.") from None
    if not tables or any(t.ndim != 2 or t.size == 0 or len(t) != len(tables[0]) for t in tables):
        raise ValueError(f"{expected}; got shapes {[table.shape for table in tables]}.")
    names, sizes = as_labels(labels, len(tables[0])), tuple(table.shape[1] for table in tables)
    wide = [widen(table) for table in tables]
    table = namespace(wide).concatenate(wide, axis=1)
    valid = require(
        table >= 0,
        lambda c, at: (
            f"Feature {segments.owners(sizes)[at]} has a probability of {host_value(table)[c, at]} in class "
            f"{names[c]!r}; it must be 0 or more."
        ),
    )
    totals = segments.total(table, sizes)
    valid &= require(
        abs(totals - 1) <= SUM_TOLERANCE,
        lambda c, j: (
            f"The probabilities of feature {j} in class {names[c]!r} sum to "
            f"{host_value(totals)[c, j]:g}, not 1. Each table is (classes, values)."
        ),
    )
    return from_table(Categorical, nan_unless(valid, table), sizes, priors, names, float_dtype(*tables))


def from_table(
    family: type[D],
    table: Float[AnyArray, "classes values"],
    sizes: segments.Sizes,
    priors: PriorsInput | None,
    labels: Names,
    dtype: np.dtype,
    feature_names: Names | None = None,
    value_names: Categories | None = None,
) -> D:
    roots = probability_roots(table, dtype), prior_roots(priors, labels, dtype)
    return family(*roots, sizes, labels, feature_names, value_names)  # type: ignore[call-arg]

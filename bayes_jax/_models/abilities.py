"""What a family hands over when it is asked for one of its optional abilities."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from bayes_jax._core import segments
from bayes_jax._core.arrays import AnyArray, namespace, nan_unless
from bayes_jax._core.checks import require
from bayes_jax._core.points import Points
from bayes_jax._core.pytree import pytree, static
from bayes_jax._covariance.base import Covariance
from bayes_jax._covariance.checks import Naming
from bayes_jax._inputs.names import describe_column
from bayes_jax._kernels import Forms, Head, Rows, Summary, with_sources

FLAT = 1e-15
"""The inverse deviation of a proposal that knows nothing of where the rows lie."""


class Proposal(NamedTuple):
    """Gaussians that resemble the classes. They place Monte Carlo draws, and set the limits of pictures."""

    means: Points
    covariance: Covariance
    log_density: Callable[[Array, Array, Array, Array], Array]
    """The true log-density `(classes, draws)` of each draw under each class.

    It takes the draws `(classes or 1, features, draws)`, their squared distances under these Gaussians,
    `ln |W|` as `(classes or 1, 1)`, and the number of visible features.
    """
    outlying: Callable[[Array, Array, Array], Array] | None = None
    """Finds outliers from `(rows, classes)` squared distances, the rows' numbers of features, and a level."""
    forms: Forms | None = None
    """The true densities, if the kernels know them."""
    of_classes: Callable[[Any], "Proposal"] | None = None
    """Gives the proposal of some of the classes. Without it, all are sampled at once."""


class TrueRows(NamedTuple):
    rows: Float[Array, "rows features"]
    log_chances: Float[Array, " rows"] | float = 0.0
    """The log-probability of any choice behind a row whose chances vary smoothly with what was seen."""


class Polynomials(NamedTuple):
    """Each class's log-likelihood as `x' quadratic x + linear' x + constant`, and its mean of `x`."""

    quadratic: Any
    """The quadratic term, or None if it would be all zeros."""
    linear: Any
    constant: Any
    means: Any


class Quadric(NamedTuple):
    """Describes a log-likelihood that is a polynomial of degree 2 at most."""

    widths: tuple[int, ...]
    """The places that each feature takes in `x`. A categorical one enters as its one-hot coding."""
    polynomials: Callable[[Int[AnyArray, " needed"] | None, Naming], Polynomials]
    """Takes the indices of the classes that are needed, or None for all, and the names for its errors."""


def checked_logs(
    table: Float[AnyArray, "classes values"],
    sizes: segments.Sizes,
    needed: Int[AnyArray, " needed"] | None,
    naming: Naming,
) -> Float[AnyArray, "classes values"]:
    """The logarithms of the features' tables. The classes that are not `needed` may get any."""
    xp = namespace(table, needed)
    if needed is not None:
        table = xp.where(xp.isin(xp.arange(len(table), dtype=needed.dtype), needed)[:, None], table, 1)
    valid = require(
        table != 0,
        lambda c, at: (
            f"Class {naming.labels[c]!r} rules out a value in "
            f"{describe_column(int(segments.owners(sizes)[at]), naming.feature_names)}, so its coefficients "
            "are infinite. Fit with a positive smoothing."
        ),
    )
    return xp.log(nan_unless(valid, table))


class Record(NamedTuple):
    """What a model file holds of one family, beside its priors and names."""

    options: dict[str, Any]
    """Values that JSON can hold."""
    arrays: dict[str, Any]


class Stored(NamedTuple):
    """What a model file gives back, for a family to check and to build itself from."""

    options: dict[str, Any]
    array: Callable[[str, tuple[int, ...]], Any]
    """Reads the named array, and raises `ValueError` unless it has the given shape."""
    num_classes: int
    num_features: int


@pytree
class Scorer:
    """An operation of the kernel layer, with the operands that a family has worked out for it."""

    operation: Callable[[Rows, Any, Head], Summary] = static()
    operands: Any

    def score(self, x: Shaped[Array, "rows features"], head: Head, missing: bool, noise: Any) -> Summary:
        return self.operation(*observed(x, self.operands, missing, noise), head)


def observed(x: Shaped[Array, "rows features"], forms: Any, missing: bool, noise: Any) -> tuple[Rows, Any]:
    """The rows with their Gaussian noise, if any, and the forms, as the kernels take both."""
    if noise is None:
        return Rows(x, None, missing), forms
    if (sources := noise.sources()) is not None:
        return with_sources(Rows(x, None, missing), forms, *sources)
    errors = noise.errors()
    if noise.is_shared:
        errors = jnp.broadcast_to(errors, (len(x), *x.shape[1:] * errors.ndim))
    return Rows(x, errors, missing), forms
